"""A user's function and arguments, traced for a tool that only looks and must change nothing."""

import dataclasses
import functools
import inspect
import types
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import Var
from jax.tree_util import keystr

from jaxgraph._analysis.weights import KeyPath, array_paths
from jaxgraph._core import Graph
from jaxgraph._core.signature import Template, argument_name, is_array, is_array_or_number
from jaxgraph._core.trace import check_callable, record
from jaxgraph._jax.jitted import JitOptions, is_jitted, without_jit
from jaxgraph._jax.tracing import default_platform


class _WithUpdates(NamedTuple):
    """What is returned in place of the result if the function changes its arguments, as in nnx."""

    result: Any
    arguments: dict[str, Any]


class Examined(NamedTuple):
    graph: Graph
    options: JitOptions | None
    """Those of its `jit`, if the function is one."""
    arrays: list[Any]
    closed_over: dict[Var, tuple[str, KeyPath]]
    """The Python variable and the path in it, for those of the graph's constants that have one."""
    function: Callable[..., Any]
    """What was traced."""

    @property
    def is_concrete(self) -> bool:
        values = (*self.arrays, *self.graph._closed_over.values())
        return not any(isinstance(x, jax.ShapeDtypeStruct | jax.core.Tracer) for x in values)

    @property
    def platform(self) -> str:
        """That of the arguments, or else JAX's default."""
        arrays = self.arrays if self.is_concrete else []
        placed = (x for x in arrays if isinstance(x, jax.Array) and x.committed)
        return next((device.platform for x in placed for device in x.devices()), default_platform())

    def input_names(self) -> list[str]:
        assert self.graph._templates
        return list(map(argument_name, array_paths(self.graph._templates[0], len(self.arrays))))

    def output_names(self) -> list[str]:
        assert self.graph._templates
        paths = array_paths(template := self.graph._templates[1], len(self.graph.outputs))
        if (root := template.structure.node_data()) and root[0] is _WithUpdates:
            return [
                x[1].key if x[0].name == "arguments" else f"output{keystr(x[1:])}" for x in paths
            ]
        return [f"output{keystr(path)}" for path in paths]

    def spare_arrays(self) -> list[Any]:
        """The arrays, with a copy of each that a run would donate or write to."""
        donated = self.options.donated if self.options else [False] * len(self.arrays)
        pairs = zip(self.arrays, donated, strict=True)
        return [
            copy_of(x) if is_donated or isinstance(x, jax.Ref) else x for x, is_donated in pairs
        ]

    def run(self) -> list[Any]:
        """The graph's outputs, from the user's own function and whatever it has compiled."""
        assert self.graph._templates
        arrays = self.spare_arrays() if self.options else list(map(copy_of, self.arrays))
        args, kwargs = self.graph._templates[0].fill(arrays)
        return Template.split(self.function(*args, **kwargs), is_array_or_number)[1]


def copy_of(array: Any) -> Any:
    if isinstance(array, jax.Ref):
        return jax.new_ref(array[...])
    return jnp.copy(array) if isinstance(array, jax.Array) else array


def examine(
    fn: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], reads_refs: bool = False
) -> Examined:
    """With `reads_refs`, what the Refs among the arguments hold in the end is a result too."""
    check_callable(fn)

    def on_copies(*args: Any, **kwargs: Any) -> Any:
        leaves, structure = jax.tree.flatten((args, kwargs))
        arguments = jax.tree.unflatten(structure, leaves)
        result = _copy_of_module(fn)(*arguments[0], **arguments[1])
        given, after = set(map(id, leaves)), jax.tree.leaves_with_path(arguments)
        new = {argument_name(path): x for path, x in after if is_array(x) and id(x) not in given}
        new |= {argument_name(path): x[...] for path, x in after if reads_refs and _is_ref(x)}
        return _WithUpdates(result, new) if new else result

    recording = record(on_copies, (args, kwargs))
    is_one_jit = is_jitted(fn) or (
        hasattr(fn, "lower") and is_jitted(inspect.unwrap(fn, stop=is_jitted))
    )
    jaxpr, options = without_jit(recording.jaxpr, is_one_jit)
    graph = recording._replace(jaxpr=jaxpr).graph()
    names = dict(_closed_over_names(fn, graph))
    own = {v: copy_of(x) if isinstance(x, jax.Ref) else x for v, x in graph._closed_over.items()}
    arrays = recording.templates[0].arrays_of((args, kwargs))
    return Examined(dataclasses.replace(graph, _closed_over=own), options, arrays, names, on_copies)


def _copy_of_module(fn: Any) -> Any:
    """A module that is the function, or whose method is, may change its state, as nnx's do."""
    if inspect.ismethod(fn):
        return types.MethodType(fn.__func__, _copy_of_module(fn.__self__))
    if not hasattr(fn, "__dict__") or inspect.isclass(fn):
        return fn
    leaves, structure = jax.tree.flatten(fn)
    return jax.tree.unflatten(structure, leaves) if any(map(is_array, leaves)) else fn


def _is_ref(leaf: Any) -> bool:
    return is_array(leaf) and isinstance(jax.typeof(leaf), jax.ref.AbstractRef)


def _closed_over_names(fn: Any, graph: Graph) -> Iterator[tuple[Var, tuple[str, KeyPath]]]:
    # JAX keeps a view of a NumPy array.
    wanted = {
        id(x): value
        for value, array in graph._closed_over.items()
        for x in (array, getattr(array, "base", None))
        if x is not None
    }
    for name, held in _held_by(fn) if wanted else ():
        try:
            leaves = jax.tree.leaves_with_path(held)
        except (TypeError, ValueError):  # Any variable may turn up, such as a dict of mixed keys.
            continue
        yield from ((wanted.pop(id(x)), (name, path)) for path, x in leaves if id(x) in wanted)


def _held_by(fn: Any, name: str = "model", depth: int = 4) -> Iterator[tuple[str, Any]]:
    """The function, which may be a module, and the objects that it refers to."""
    inner: dict[str, Any] = {}
    if inspect.ismethod(fn):
        inner = {name: fn.__self__}
    elif isinstance(fn, functools.partial):
        inner = {name: fn.func, **{f"bound[{i}]": x for i, x in enumerate(fn.args)}, **fn.keywords}
    elif callable(fn) and hasattr(fn, "__wrapped__"):
        inner = {name: fn.__wrapped__}
    elif inspect.isfunction(fn):
        found = inspect.getclosurevars(fn)
        inner = {**found.globals, **found.nonlocals}
    if not inner:
        yield name, fn
    for key, value in inner.items() if depth else ():
        yield from _held_by(value, key, depth - 1)
