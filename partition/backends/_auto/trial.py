"""Choosing the fastest way to run one graph, or to differentiate it."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax

from jaxgraph._analysis import samples
from jaxgraph._core import Graph
from jaxgraph._errors import MismatchError

from . import check
from .candidates import Candidate, candidates, summary
from .race import race
from .safety import hazard

_XLA = "XLA alone"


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
    scopes = (str(node.eqn.source_info.name_stack) for node in graph.walk())
    has_gradients = varying is not None or any("transpose(" in scope for scope in scopes)
    contenders: dict[str, Callable[[], object]] = {_XLA: partial(plain, *arguments)}
    for name, rival, is_exact in rivals:
        run = partial(_workload(rival, varying), *arguments)
        try:
            check.compare(expected, run(), is_exact=is_exact, has_gradients=has_gradients)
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
