"""A part whose rows go wrong in each way, between rows that do not."""

import os
from functools import partial

import numpy as np

from benchmarks.gpu.rows import Row, Trial


def gives(value, _):
    return Trial({"answer": np.array([value])}, lambda: None)


def raises(_):
    raise MemoryError("the card is full")


def rows(_):
    starts = {
        "not a number": partial(gives, np.nan),
        "first": partial(gives, 1.0),
        "raises": raises,
        "wrong": partial(gives, 1.5),
        "crashes": lambda _: os._exit(7),
        "last": partial(gives, 1.001),
    }
    return [Row("Faults", name, start, tolerance=0.01) for name, start in starts.items()]
