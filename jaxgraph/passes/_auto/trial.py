"""Choosing the fastest way to run one graph, or to differentiate it."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import JaxprEqn

from jaxgraph._analysis import samples
from jaxgraph._core import Graph
from jaxgraph._errors import MismatchError
from jaxgraph._jax.names import is_backward
from jaxgraph._jax.subjaxprs import CALL, equations
from jaxgraph._primitives import multiplies
from jaxgraph._verify import verify

from .candidates import Candidate, candidates, summary
from .race import race

_XLA = "XLA alone"
_EXACT_RTOL, _ROUNDED_RTOL = 1e-4, 2e-2
# A gradient that should be zero is rounding noise, up to this share of the largest result.
_NOISE_FLOOR = 1e-3
_FOREIGN = ("pure_callback", "buffer_callback", "ffi_call", "pallas_call", "custom_partitioning")
_OPEN_ENDED = ("while", "random_gamma")


class Choice(NamedTuple):
    # None if XLA alone is kept.
    graph: Graph | None
    why: str
    had_rivals: bool


class _CannotMeasure(Exception):
    pass


def choose(graph: Graph, allow_bf16: bool, varying: Sequence[bool] | None = None) -> Choice:
    """With `varying`, it times the results and the gradient for those inputs."""
    remarks: list[str] = []
    rivals = list(
        candidates(graph, allow_bf16=allow_bf16, for_grad=varying is not None, remarks=remarks)
    )
    if not rivals:
        return Choice(None, f"keeps {_XLA}: {'; '.join(remarks)}.", False)
    try:
        # The caller may be tracing, but these runs are real.
        with (
            jax.core.eval_context(),
            jax.disable_jit(False),
            jax.debug_nans(False),
            jax.debug_infs(False),
            jax.transfer_guard("allow"),
        ):
            contenders = _checked(graph, rivals, varying, remarks)
            winner, seconds = race(contenders) if len(contenders) > 1 else (_XLA, {})
    except _CannotMeasure as reason:
        names = ", ".join(rival.name for rival in rivals)
        cure = f"Time these yourself, by name: {names}."
        return Choice(None, f"keeps {_XLA}, unmeasured, as {reason}. {cure}", False)
    table = "; ".join([*(f"{name} {t * 1e3:.3g} ms" for name, t in seconds.items()), *remarks])
    if winner == _XLA:
        return Choice(None, f"keeps {_XLA}, as nothing beat it beyond noise: {table}.", True)
    verdict = f"takes {winner}, {seconds[_XLA] / seconds[winner]:.2f}x as fast as {_XLA}"
    return Choice(next(r.graph for r in rivals if r.name == winner), f"{verdict}: {table}.", True)


def hazard(eqn: JaxprEqn) -> str | None:
    """Why the equation must not run on made-up inputs, or would tell nothing if it did."""
    for inner in equations(eqn):
        op = inner.primitive.name
        if inner.effects:
            return "it has an effect, which measuring must not cause"
        if op in _FOREIGN or (op == CALL and inner.params["kernel"] is not None):
            return "it calls code that made-up inputs may not suit"
        if op in _OPEN_ENDED:
            return "its loop may not end on made-up inputs"
        if op == "shard_map":
            return "it runs on several devices"
        if op == "cond" and multiplies(inner):
            return "made-up inputs may take another branch than yours"
    return None


def _checked(
    graph: Graph, rivals: Sequence[Candidate], varying: Sequence[bool] | None, remarks: list[str]
) -> dict[str, Callable[[], object]]:
    """XLA's run, and that of each rival that agrees with it, compiled and given their inputs."""
    try:
        plain, arguments, expected = _reference(graph, varying)
    except _CannotMeasure:
        raise
    except Exception as error:
        raise _CannotMeasure(f"it does not run by itself ({summary(error)})") from None
    has_gradients = varying is not None or any(is_backward(node.eqn) for node in graph.walk())
    contenders: dict[str, Callable[[], object]] = {_XLA: partial(plain, *arguments)}
    for name, rival, is_exact in rivals:
        run = partial(_workload(rival, varying), *arguments)
        try:
            _compare(expected, run(), is_exact=is_exact, has_gradients=has_gradients)
        except MismatchError as error:
            remarks.append(f"{name} failed the check ({str(error).rstrip('.')})")
        except Exception as error:
            remarks.append(f"{name} failed ({summary(error)})")
        else:
            contenders[name] = run
    return contenders


def _reference(
    graph: Graph, varying: Sequence[bool] | None
) -> tuple[Callable[..., Any], tuple[Any, Any], list[Any]]:
    """XLA's compiled run, inputs on which it gives results worth comparing, and those results."""
    plain = _workload(graph, varying)
    floats = [value.aval for value in graph.outputs if samples.is_inexact(value.aval)]
    cotangents = [] if varying is None else jax.device_put(samples.cotangents(floats))
    for arrays in map(jax.device_put, samples.samples(graph, graph.inputs, samples.TAME)):
        if varying is not None:  # A custom derivative may hold what its function does not.
            for eqn in plain.trace(arrays, cotangents).jaxpr.eqns:
                if reason := hazard(eqn):
                    raise _CannotMeasure(f"in its derivative {reason}")
        if samples.is_telling(results := plain(arrays, cotangents)):
            return plain, (arrays, cotangents), results
    raise _CannotMeasure("made-up inputs give NaN or infinity, so no result can be checked")


def _workload(graph: Graph, varying: Sequence[bool] | None) -> Any:
    def run(arrays: list[Any], cotangents: list[Any]) -> list[Any]:
        if varying is None:
            return graph(*arrays)

        def floats(varied: dict[int, Any]) -> list[Any]:
            results = graph(*(varied.get(i, array) for i, array in enumerate(arrays)))
            return list(filter(samples.is_inexact, results))

        results, pull_back = jax.vjp(floats, {i: x for i, x in enumerate(arrays) if varying[i]})
        return [*results, *pull_back(cotangents)[0].values()]

    return jax.jit(run)


def _compare(
    expected: Sequence[Any], actual: Sequence[Any], *, is_exact: bool, has_gradients: bool
) -> None:
    """Raises `MismatchError`."""
    if not has_gradients:
        verify(lambda: expected, lambda: actual, rtol=None if is_exact else _ROUNDED_RTOL)
        return
    # Rounding flips the few ReLUs that are that near to zero, and each flip changes some entries
    # of a gradient completely. So only the norm of the gap is small: the root of the rounding.
    rtol = math.sqrt(_EXACT_RTOL if is_exact else _ROUNDED_RTOL)
    floor = _NOISE_FLOOR * max((_norm(x) for x in expected if samples.is_inexact(x)), default=0.0)
    for position, (wanted, given) in enumerate(zip(expected, actual, strict=True)):
        if not samples.is_inexact(wanted):
            _compare([wanted], [given], is_exact=True, has_gradients=False)
            continue
        wanted, given = np.asarray(wanted), np.asarray(given)
        with np.errstate(invalid="ignore"):
            gaps = np.where(wanted == given, 0, wanted - given)
        size = max(_norm(wanted), floor)
        if not np.isfinite(gaps).all() or _norm(gaps) > rtol * size:
            raise MismatchError(f"output[{position}] differs by more than {rtol:.2g} of its norm.")


def _norm(array: Any) -> float:
    sizes = np.abs(np.asarray(array)).astype(np.float64)
    return math.sqrt(np.square(sizes[np.isfinite(sizes)]).sum())
