"""Comparing a compiled region with XLA on seeded inputs, before it is trusted."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from jaxgraph._analysis.folding import apart, start
from jaxgraph._analysis.samples import LARGE, TAME, WIDE, is_inexact, is_telling, samples
from jaxgraph._core import Region
from jaxgraph._errors import MismatchError

from .engine import Engine
from .program import Program

Arrays = list[NDArray[Any]]

_RECIPES = (WIDE, *TAME, LARGE)
_RTOL = {"f32": 1e-4, "bf16": 5e-2}
# A result may be off by `_LEEWAY` times what it moves when every number moves by this share.
_NUDGE = {"f32": 2.0**-17, "bf16": 2.0**-8}
_LEEWAY = 8
# Nudges are random, so they miss a few of the places that are sensitive to rounding.
_UNEXPLAINED_SHARE = 0.1


def checked_engine(region: Region, precision: str) -> tuple[Engine, bool]:
    """The engine, and whether any inputs were found to check it on. Raises `MismatchError`."""
    program = Program(region)
    runs = _runs_on_xla(program, precision)
    first = start(lambda: next(runs))  # on another core, while OpenVINO compiles
    engine = Engine(region, precision, program)
    run: _Sample | None = first.result()
    was_compared = False
    while run:
        if (actual := engine.outputs(run.inputs)) is not None:  # or XLA would recompute the call
            _compare(run.outputs, actual, precision, run.nudged)
            was_compared = True
            if is_telling(run.outputs):
                break
        run = apart(lambda: next(runs, None))
    return engine, was_compared


class _Sample(NamedTuple):
    inputs: Arrays
    outputs: Arrays
    nudged: Iterator[Arrays]


def _runs_on_xla(program: Program, precision: str) -> Iterator[_Sample]:
    reference = program.compile_quickly()
    for inputs in samples(program.graph, program.inputs, _RECIPES):
        arguments = [*program.frozen.values(), *inputs]
        yield _Sample(inputs, reference(arguments), _nudged_runs(reference, arguments, precision))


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


def _nudged_runs(
    reference: Callable[[Sequence[Any]], Arrays], arguments: Arrays, precision: str
) -> Iterator[Arrays]:
    """XLA's results with every float moved a little, each way, since a step lies on one side."""

    def run(seed: int, size: float) -> Arrays:
        rng = np.random.default_rng(seed)

        def nudged(x: NDArray[Any]) -> NDArray[Any]:
            factors = 1 + size * (2 * rng.random(x.shape, np.float32) - 1)
            with np.errstate(over="ignore"):
                moved = np.asarray(x * factors).astype(x.dtype)
            return np.where(np.isfinite(moved), moved, x)

        return apart(lambda: reference([nudged(x) if is_inexact(x) else x for x in arguments]))

    return (run(seed, sign * _NUDGE[precision]) for seed in (0, 1) for sign in (1, -1))
