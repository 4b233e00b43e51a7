"""The step of `tables`, with torch's sparse embedding and `SparseAdam`."""

import dataclasses
import itertools
from collections.abc import Iterator
from functools import partial

import numpy as np
import torch

from ..sparse import new_table
from . import tables
from .rows import Row, Setting, Trial
from .torch_device import device_for, temporary_bytes, wait


class Loop:
    """Takes `run` steps each time it is called."""

    run = 1

    def __init__(self, setting: Setting, device: str) -> None:
        ids, self.targets = (torch.tensor(x, device=device) for x in tables.batches(setting))
        self.device, self.ids = device, itertools.cycle(ids.long())
        block = torch.tensor(np.asarray(new_table(1000)), device=device)
        weights = block.repeat(tables.table_rows(setting) // len(block), 1)
        self.table = torch.nn.Embedding.from_pretrained(weights, freeze=False, sparse=True)
        # It adds epsilon before correcting the bias, and this one is optax's at the first step.
        self.optimizer = torch.optim.SparseAdam(self.table.parameters(), 1e-3, eps=1e-8 * 1e-3**0.5)

    def __call__(self) -> None:
        for _ in range(self.run):
            ((self.table(next(self.ids)) - self.targets) ** 2).mean().backward()
            self.optimizer.step()
            self.optimizer.zero_grad()
        wait(self.device)

    def read(self, ids: np.ndarray) -> np.ndarray:
        return self.table.weight.detach()[torch.tensor(ids, device=self.device)].cpu().numpy()


def start(setting: Setting, device: str, _: None) -> Trial:
    loop = Loop(setting, device)
    trial = tables.trial(setting, loop, loop.read, is_dense=False)
    return dataclasses.replace(trial, temporary_bytes=partial(temporary_bytes, device, loop))


def rows(setting: Setting) -> Iterator[Row]:
    yield Row(
        tables.group(setting),
        "torch SparseAdam",
        partial(start, setting, device_for(setting)),
        kind=tables.LAZY,
        tolerance=tables.TOLERANCE,
    )
