"""The user's calibration data: checking it, running it, and what comes of that."""

import hashlib
import importlib.metadata
import importlib.util
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr

from jaxgraph._core import Graph, trace
from jaxgraph._core.signature import is_array, is_array_or_float
from jaxgraph._errors import GraphError
from jaxgraph._jax.equations import assemble
from jaxgraph._jax.interpreter import evaluate
from jaxgraph._jax.types import aval_of, describe, dtype_of, is_ref

from . import program, weights
from .engine import Engine, Settings, persistent_store
from .layers import Int8Layer, Int8Layers
from .library import import_nncf
from .quantise import Observer, quantise

_EXAMPLE = "calibration=[(x,) for x in batches], with one tuple of arguments for each call"
# From a graph and the engine's settings to the graph with its regions, and their engines.
Partition = Callable[[Graph, Settings], tuple[Graph, list[Engine]]]


class Outcome(NamedTuple):
    layers: Int8Layers
    unusable: int
    """How many layers were given only zeros, or something that is not finite."""
    errors: Sequence[float | None]
    """Beside float32, on the worst call: the relative error and the cosine of a floating output,
    and the share of another that differs. None where there is no such output."""


class Calibration:
    """It is run once, when the first graph is planned, and then serves every shape."""

    def __init__(self, data: Any, function: Callable[..., Any] | None, where: str) -> None:
        self._function, self._where = function, where
        self._outcome: Outcome | None = None
        self._lock = threading.Lock()
        if data is None:
            raise self._fault(f"needs data for precision='int8'. Give {_EXAMPLE}.")
        if is_array(data) or isinstance(data, str | dict) or not hasattr(data, "__iter__"):
            raise self._fault(f"got {_kind(data)} as calibration. Give {_EXAMPLE}.")
        self._calls = [self._checked(number, args) for number, args in enumerate(data)]
        if not self._calls:
            raise self._fault(f"got no calibration data. Give {_EXAMPLE}.")
        try:
            is_installed = importlib.util.find_spec("nncf") is not None
        except ImportError:
            is_installed = False
        if not is_installed:
            raise self._no_nncf()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_outcome": None, "_lock": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _lock=threading.Lock())

    def outcome(self, graph: Graph, partition: Partition, options: object) -> Outcome:
        """`options` are those that `partition` depends on."""
        with self._lock:  # A server's threads may all make their first call at once.
            self._outcome = self._outcome or self._stored_or_new(graph, partition, options)
            return self._outcome

    def _stored_or_new(self, graph: Graph, partition: Partition, options: object) -> Outcome:
        runs, store = list(self._runs(graph)), persistent_store()
        key = store and (_key(runs), options, importlib.metadata.version("nncf"))
        if stored := store and store.load(key):
            layers = {name: Int8Layer(*layer) for name, layer in stored[1].items()}
            return Outcome(Int8Layers(stored[0], layers), *stored[2:])
        outcome = self._calibrate(runs, partition)
        if store:
            store.save(key, (*outcome.layers, *outcome[1:]))
        return outcome

    def _calibrate(self, runs: Sequence["_Run"], partition: Partition) -> Outcome:
        try:
            import_nncf()
        except ImportError as error:
            raise self._no_nncf() from error
        observer = Observer()
        settings = Settings("int8", check=False, max_copies=len(runs), is_passing=True)
        exact = _results(runs, partition, settings._replace(observe=observer))
        layers = Int8Layers.of(quantise(list(observer.statistics.values())))
        rounded = _results(runs, partition, settings._replace(layers=layers))
        return Outcome(
            layers, len(observer.statistics) - len(layers.by_key), _errors(exact, rounded)
        )

    def _checked(self, number: int, args: Any) -> tuple[Any, ...]:
        """A copy, since the caller may reuse its buffers."""
        if not isinstance(args, tuple | list):
            raise self._fault(f"got {_kind(args)} as calibration[{number}]. Give {_EXAMPLE}.")

        def copied(leaf: Any) -> Any:
            if not is_array(leaf):
                return leaf
            if isinstance(leaf, jax.core.Tracer | jax.Ref | jax.ShapeDtypeStruct):
                fault = f"a {type(leaf).__name__}, which has no fixed values"
            elif not isinstance(leaf, jax.Array) or not _is_key(leaf):
                leaf = np.array(leaf)
                is_finite = not jnp.issubdtype(leaf.dtype, jnp.inexact) or np.isfinite(leaf).all()
                fault = "" if is_finite or np.isneginf(leaf[~np.isfinite(leaf)]).all() else _NAN
            else:
                fault = ""
            if fault:
                raise self._fault(f"got {fault} in calibration[{number}]. Give typical inputs.")
            return leaf

        return tuple(jax.tree.map(copied, args))

    def _runs(self, graph: Graph) -> Iterator["_Run"]:
        graphs: dict[object, Graph] = {}
        for number, args in enumerate(self._calls):
            leaves, structure = jax.tree.flatten(args)
            arrays = [x for x in leaves if is_array_or_float(x)]
            if self._function is None:
                source, signature = graph, None
            else:
                signature = structure, repr([jax.typeof(x) if is_array(x) else x for x in leaves])
                source = graphs.get(signature) or self._traced(number, args)
            if len(arrays) != len(source.inputs):  # The function needs the values of its floats.
                arrays = [x for x in leaves if is_array(x)]
            self._check_fit(number, arrays, graph, source)
            yield _Run(graphs.setdefault(signature, source), arrays)

    def _traced(self, number: int, args: tuple[Any, ...]) -> Graph:
        assert self._function
        try:
            return trace(self._function, *args)
        except Exception as error:
            given = ", ".join(describe(jax.typeof(x)) for x in jax.tree.leaves(args) if is_array(x))
            cause = f"{type(error).__name__}: {next(iter(str(error).splitlines()), '')}"
            raise self._fault(
                f"cannot call the function on calibration[{number}], which holds ({given}). "
                f"{cause.rstrip('.')}. Give {_EXAMPLE}."
            ) from error

    def _check_fit(self, number: int, arrays: Sequence[Any], call: Graph, source: Graph) -> None:
        """Sizes may differ from those of the call, if the function is there to trace again."""
        given, wanted = [jax.typeof(x) for x in arrays], list(map(aval_of, call.inputs))
        if any(map(is_ref, (*source.inputs, *source._closed_over))):
            raise self._fault("cannot calibrate a function that uses a Ref, which it would change.")
        if any(
            aval.size == 0 and aval.shape != b.shape for aval, b in zip(given, wanted, strict=False)
        ):
            raise self._fault(f"got an empty array in calibration[{number}]. Give typical inputs.")
        is_exact = source is call
        if len(given) != len(wanted):
            fits = not is_exact  # The function may have defaults, or a list of any length.
        else:
            fits = all(
                a.dtype == b.dtype and (a.shape == b.shape if is_exact else a.ndim == b.ndim)
                for a, b in zip(given, wanted, strict=True)
            )
        if not fits:
            texts = [", ".join(map(describe, avals)) for avals in (given, wanted)]
            cure = (
                "Give the shapes of the first call, or use jg.optimize_for, which takes any sizes"
                if is_exact
                else "Their sizes may differ, but not their dtypes or numbers of axes"
            )
            raise self._fault(
                f"got ({texts[0]}) in calibration[{number}], but is called on ({texts[1]}). {cure}."
            )

    def _no_nncf(self) -> GraphError:
        return self._fault(
            "needs NNCF for precision='int8'. Install jaxgraph's int8 extra, with "
            'pip install ".[int8]" in a checkout, or run: pip install "nncf>=3.4"'
        )

    def _fault(self, text: str) -> GraphError:
        return GraphError(f"{self._where} {text}")


_NAN = "a NaN or an infinity"


class _Run(NamedTuple):
    graph: Graph
    arrays: Sequence[Any]


def _kind(value: object) -> str:
    return "an array" if is_array(value) else f"a value of type {type(value).__name__}"


def _is_key(array: Any) -> bool:
    return bool(jnp.issubdtype(array.dtype, jax.dtypes.prng_key))


def _on_host(array: Any) -> Any:
    return np.asarray(jax.random.key_data(array) if _is_key(jax.typeof(array)) else array)


def _key(runs: Sequence[_Run]) -> str:
    def values_of(var: Any, array: Any) -> Any:
        return _on_host(array) if _is_key(var.aval) else weights.snapshot(array, dtype_of(var))

    graphs = {graph: place for place, graph in enumerate(dict.fromkeys(run.graph for run in runs))}
    held = [values_of(*pair) for graph in graphs for pair in graph._closed_over.items()]
    weights.digests(held)
    texts = [program.describe(graph.jaxpr, values_of) for graph in graphs]
    data = [(graphs[graph], weights.digests(map(_on_host, arrays))) for graph, arrays in runs]
    return hashlib.sha256(repr((texts, data)).encode()).hexdigest()


def _results(runs: Sequence[_Run], partition: Partition, settings: Settings) -> list[list[Any]]:
    functions: dict[Graph, Any] = {}
    engines: list[Engine] = []
    x64 = jax.enable_x64.value

    def outputs(run: _Run) -> list[Any]:
        with jax.enable_x64(x64):
            return list(map(_on_host, functions[run.graph](run.arrays)))

    for graph in dict.fromkeys(run.graph for run in runs):
        planned, made = partition(graph, settings)
        functions[graph] = _jitted(planned.jaxpr)
        engines += made
    # The caller may be tracing, and a new thread is not.
    with ThreadPoolExecutor(1) as thread:
        results = list(thread.map(outputs, runs))
    for engine in engines:
        engine.release()
    return results


def _jitted(closed: ClosedJaxpr) -> Callable[[Sequence[Any]], list[Any]]:
    """Its constants are passed in, so that XLA does not copy them into the program."""
    jaxpr = closed.jaxpr
    opened = assemble({}, [*jaxpr.constvars, *jaxpr.invars], jaxpr.eqns, jaxpr.outvars)
    jitted = jax.jit(lambda arrays: evaluate(opened, *arrays))
    return lambda arrays: jitted([*closed.consts, *arrays])


def _errors(exact: Sequence[Sequence[Any]], rounded: Sequence[Sequence[Any]]) -> list[float | None]:
    gaps, cosines, changes = [], [], []
    for wanted, given in (
        pair for run in zip(exact, rounded, strict=True) for pair in zip(*run, strict=True)
    ):
        if not jnp.issubdtype(wanted.dtype, jnp.floating):
            changes += [float(np.mean(wanted != given))] if wanted.size else []
            continue
        a, b = (x[np.isfinite(wanted)].astype(np.float64) for x in (wanted, given))
        if size := np.linalg.norm(a):
            gaps.append(float(np.linalg.norm(b - a) / size))
            cosines.append(float(a @ b / (size * (np.linalg.norm(b) or 1))))
    return [max(gaps, default=None), min(cosines, default=None), max(changes, default=None)]
