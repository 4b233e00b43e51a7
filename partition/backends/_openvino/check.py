"""Comparing a compiled region with XLA on seeded inputs, before it is trusted."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jaxgraph._analysis.folding import apart, start
from jaxgraph._analysis.samples import LARGE, TAME, WIDE, is_inexact, is_telling, samples
from jaxgraph._core import Node
from jaxgraph._errors import MismatchError

from .layers import Rounding
from .program import Program
from .support import computes_in_bfloat16

Arrays = list[NDArray[Any]]

_RECIPES = (WIDE, *TAME, LARGE)
_RTOL = {"f32": 1e-4, "int8": 1e-3, "bf16": 5e-2}
# A result may be off by `_LEEWAY` times what it moves when every number moves by this share.
_NUDGE = {"f32": 2.0**-17, "int8": 2.0**-11, "bf16": 2.0**-8}
_LEEWAY = 8
# Nudges are random, so they miss a few of the places that are sensitive to rounding.
_UNEXPLAINED_SHARE = 0.1
_MAX_NUDGED_IN_INT8 = 2**18
_Reference = Callable[[Sequence[Any], float], Arrays]


class SelfCheck:
    def __init__(self, program: Program, precision: str) -> None:
        self._program, self._precision = program, precision
        self._reference: Future[_Reference] | None = None

    def start(self, roundings: Mapping[Node, Sequence[Rounding]]) -> None:
        """Have XLA compile on another core, if it has not yet. It rounds as the engine will."""
        if self._reference is None:
            if computes_in_bfloat16(self._program.graph.nodes):
                self._precision = "bf16"
            elif self._precision == "int8" and not roundings:
                self._precision = "f32"
            self._reference = start(lambda: self._program.compile_quickly(roundings))

    def compare(self, engine: Callable[[Arrays], Arrays | None]) -> bool:
        """Whether any inputs were found to check it on. Raises `MismatchError`."""
        assert self._reference
        program, reference, was_compared = self._program, self._reference.result(), False
        inputs_left = samples(program.graph, program.graph.inputs, _RECIPES)
        while (inputs := apart(lambda: next(inputs_left, None))) is not None:
            if (actual := engine(inputs)) is None:  # XLA would recompute the call.
                continue
            arguments = [*program.frozen.values(), *inputs]
            expected = apart(partial(reference, arguments, 1.0))
            nudged = _nudged_runs(reference, arguments, self._precision)
            _compare(expected, actual, self._precision, nudged)
            was_compared = True
            if is_telling(expected):
                break
        return was_compared


def _compare(expected: Arrays, actual: Arrays, precision: str, nudged: Iterator[Arrays]) -> None:
    """A gap counts unless rounding explains it, as it does beside a step or a pole."""
    others: list[Arrays] = []
    for position, (wanted, given) in enumerate(zip(expected, actual, strict=True)):
        if not (suspect := _differs(wanted, given, _RTOL[precision])).any():
            continue
        others = others or list(nudged)
        there = wanted[suspect]
        moved = np.max([_gaps(there, run[position][suspect]) for run in others], axis=0)
        gaps = _gaps(there, given[suspect])
        unexplained = gaps > _LEEWAY * moved if is_inexact(wanted) else moved == 0
        if unexplained.mean() > _UNEXPLAINED_SHARE:
            worst = np.argmax(np.where(unexplained, gaps, 0))
            index = np.argwhere(suspect)[worst].tolist()
            raise MismatchError(
                f"output {position} differs in {unexplained.sum():,} of {wanted.size:,} places; "
                f"at {index} it is {given[suspect][worst]}, not {there[worst]}"
            )


def _differs(wanted: NDArray[Any], given: NDArray[Any], rtol: float) -> NDArray[np.bool_]:
    differs = np.asarray(wanted != given)
    if not is_inexact(wanted) or not differs.any():
        return differs
    sizes = np.nan_to_num(abs(wanted.astype(np.float32)), nan=0, posinf=0)
    # A sum that is near zero carries the rounding of terms of the usual size. Masks are equal on
    # both sides, so they do not count towards that.
    among = sizes[differs]
    usual = np.quantile(among[:: 1 + among.size // 4096], 0.9)
    return np.asarray(_gaps(wanted, given) > rtol * (sizes + usual))


def _gaps(a: NDArray[Any], b: NDArray[Any]) -> NDArray[Any]:
    """Infinite where only one is NaN."""
    wide: Any = np.float32 if is_inexact(a) else np.float64
    a, b = a.astype(wide, copy=False), b.astype(wide, copy=False)
    with np.errstate(invalid="ignore", over="ignore"):
        same = (a == b) | (np.isnan(a) & np.isnan(b))
        return np.where(same, 0, np.nan_to_num(abs(a - b), nan=np.inf, posinf=np.inf))


def _nudged_runs(reference: _Reference, arguments: Arrays, precision: str) -> Iterator[Arrays]:
    """XLA's results with every float moved a little, each way, since a step lies on one side."""

    def run(seed: int, size: float) -> Arrays:
        rng = np.random.default_rng(seed)

        def nudged(x: NDArray[Any]) -> NDArray[Any]:
            factors = 1 + size * (2 * rng.random(x.shape, np.float32) - 1)
            with np.errstate(over="ignore"):
                moved = np.asarray(x * factors).astype(x.dtype)
            return np.where(np.isfinite(moved), moved, x)

        # In int8 it is the rounding of each layer's input that can go either way.
        most = _MAX_NUDGED_IN_INT8 if precision == "int8" else math.inf
        moved = [nudged(x) if is_inexact(x) and x.size <= most else x for x in arguments]
        return apart(lambda: reference(moved, 1 + size / (1 + seed)))

    return (run(seed, sign * _NUDGE[precision]) for seed in (0, 1) for sign in (1, -1))
