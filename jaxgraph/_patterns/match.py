"""A proven match, and the function that stands in for its nodes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxgraph._core import Node, Region
from jaxgraph._core.call import Call, Callee, Flat, batched, vmap_along
from jaxgraph._core.replacement import trace_replacement
from jaxgraph._errors import GraphError
from jaxgraph._jax.source import short
from jaxgraph._jax.tracing import jvp_keeping_zeros
from jaxgraph._jax.types import as_array, conform, describe

from .pattern import Pattern
from .proof import Binding
from .terms import Axes, Term, Terms
from .typings import Typing


@dataclass(frozen=True, eq=False)
class Match:
    pattern: Pattern
    nodes: list[Node]
    roots: Sequence[Term]
    bindings: Sequence[Binding]
    typing: Typing
    terms: Terms
    keeps_derivatives: bool
    """The graph and the pattern agree in their values, but not in their derivative rules."""
    order: tuple[int, ...] | None
    """The root's axis behind each axis of the pattern's one result, if that is transposed."""
    is_crossed: bool
    """The two sides of a matmul in the pattern are the other way round in the graph."""

    @property
    def source(self) -> str:
        return short((self.roots[0].node or self.nodes[-1]).source)

    def stand_in(self, replacement: Callable[..., Any], region: Region) -> Callable[..., Any]:
        """`replacement`, adapted to the slots of the region that holds `nodes`."""

        def run(*inputs: Any) -> list[Any]:
            given = {self.terms.of[v]: x for v, x in zip(region.inputs, inputs, strict=True)}
            pairs = zip(self.bindings, self.typing.types(), strict=True)
            arguments = [_argument(binding, wanted.shape, given) for binding, wanted in pairs]
            results = self.typing.lift(partial(self._call, replacement))(*arguments)
            if self.order is not None:
                results = [jnp.moveaxis(results[0], range(len(self.order)), self.order)]
            by_value = {root.value: y for root, y in zip(self.roots, results, strict=True)}
            return [conform(by_value[value], value.aval) for value in region.outputs]

        return with_derivatives_of(region, run) if self.keeps_derivatives else run

    def _call(self, replacement: Callable[..., Any], *arguments: Any) -> list[Any]:
        takes = ", ".join(describe(jax.typeof(x)) for x in arguments)
        where = f"{self.pattern.label} matched at {self.source}, with arguments ({takes})"
        cure = "give the rule example_args or a condition that rules these arguments out."
        try:
            results = jax.tree.leaves(returned := self.pattern.flat(replacement)(*arguments))
            given = [jax.typeof(y) for y in results]
        except Exception as error:
            error.add_note(f"{where}, and its replacement raised this. Fix it, or {cure}")
            raise
        mapped = len(self.typing.batch)
        wanted = [jax.core.ShapedArray(root.shape[mapped:], root.dtype) for root in self.roots]
        if self.order is not None:
            wanted = [x.update(shape=tuple(x.shape[axis] for axis in self.order)) for x in wanted]
        if [(x.shape, x.dtype) for x in given] != [(x.shape, x.dtype) for x in wanted]:
            raise GraphError(
                f"{where}. Its replacement returns ({', '.join(map(describe, given))}) where its "
                f"pattern returns ({', '.join(map(describe, wanted))}). Make them agree, or {cure}"
            )
        if len(results) > 1 and _keys(returned) != _keys(self.pattern.results):
            raise GraphError(
                f"{where}. Its replacement returns {jax.tree.structure(returned)} where its "
                f"pattern returns {jax.tree.structure(self.pattern.results)}. Use the same keys."
            )
        return results


def _keys(tree: Any) -> list[list[Any]]:
    """The dictionary keys of each leaf. They, and not the order written, decide its position."""
    paths = (path for path, _ in jax.tree.leaves_with_path(tree))
    return [[step for step in path if isinstance(step, jax.tree_util.DictKey)] for path in paths]


def _argument(binding: Binding, shape: tuple[Any, ...], given: dict[Term, Any]) -> Any:
    base = binding.base
    if base.op == "scalar":
        return jnp.full(shape, base.constant) if shape else base.constant
    # Any view of the base holds all of it.
    views = [term for term in given if term.base is base]
    view = next((x for x in views if (x.shape, x.axes) == (shape, binding.axes)), views[0])
    array = as_array(given[view], jax.typeof(given[view]).update(weak_type=False))
    if (view.shape, view.axes) == (shape, binding.axes):
        return array
    return _rearrange(array, view.axes, binding.axes, shape)


def _rearrange(array: Any, have: Axes, want: Axes, shape: tuple[Any, ...]) -> Any:
    array = array[tuple(0 if axis is None else slice(None) for axis in have)]
    kept = [axis for axis in have if axis is not None]
    array = lax.transpose(array, [kept.index(axis) for axis in want if axis is not None])
    return lax.broadcast_in_dim(array, shape, [i for i, x in enumerate(want) if x is not None])


def with_derivatives_of(region: Region, function: Flat) -> Flat:
    """A function that runs `function`, or the region when it is differentiated."""
    return lambda *inputs: Call(_Replaced(region), trace_replacement(region, function))(*inputs)


class _Replaced(Callee):
    """Its reference is the replacement. `original` is what that stands in for."""

    is_wrapper = True

    def __init__(self, original: Flat) -> None:
        self._original = original

    def __repr__(self) -> str:
        return "<with the original's derivatives>"

    def remake(self, function: Flat) -> Flat:
        return lambda *inputs: Call(self, jax.make_jaxpr(lambda *xs: function(*xs))(*inputs))(
            *inputs
        )

    def jvp(self, call: Call, primals: Sequence[Any], tangents: Sequence[Any]) -> Any:
        # The original's results too, since higher derivatives flow through them.
        return jvp_keeping_zeros(self._original, primals, tangents)

    def batch(self, call: Call, axis: Any, operands: Sequence[Any], dims: Sequence[Any]) -> Any:
        functions = (self._original, call.run_reference)
        found = zip(*(batched(f, axis, operands, dims)[1] for f in functions), strict=True)
        out_dims = [0 if 0 in pair else None for pair in found]
        vmap = partial(vmap_along(axis, dims), out_axes=out_dims)
        original = vmap(lambda *inputs: list(self._original(*inputs)))
        return _Replaced(original).remake(vmap(call.run_reference))(*operands), out_dims
