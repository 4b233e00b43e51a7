"""Multiplies in bfloat16 and accumulates in float32. Everything else stays as it is."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Literal, Var

from jaxgraph._analysis.precision import Float32Needs
from jaxgraph._core import Graph, Node, Note, Region

from ... import Backend, Decline, split
from .._nodes import (
    CONVOLUTION,
    PRODUCTS,
    closed_graph,
    equations,
    frozen_values,
    frozen_views,
    rebind,
    stand_in,
)
from .patches import convolve
from .product import Product
from .support import select

_NAME = "bfloat16"
# Their regions are plain JAX whose products are still to be run. Any other region is its owner's.
_OPEN_BACKENDS = ("attention", "channels_last")


def _bfloat16(graph: Graph, *, dedup_subgraph: bool) -> Graph:
    reached = _reach_into_regions(graph)
    result = _round_products(reached, Float32Needs.of(reached), dedup_subgraph)
    if result.nodes == graph.nodes and result.notes == graph.notes:
        return graph.with_notes(Note(f"Backend {_NAME!r} found no product left to take."))
    return result


def _round_products(graph: Graph, needs: Float32Needs, dedup_subgraph: bool = True) -> Graph:
    def may_round(node: Node) -> bool | Decline:
        verdict = select(node)
        return Decline(needs.reason(node)) if verdict and node in needs.nodes else verdict

    views = frozen_views(graph, [n for n in graph.walk() if n.op in PRODUCTS and may_round(n)])
    backend = Backend(
        _NAME,
        lambda node: node in views or may_round(node),
        lower=_lower,
        connected=True,
        differentiable=True,
        quiet=True,
    )
    return split(backend, dedup_subgraph)(graph)


def _reach_into_regions(graph: Graph) -> Graph:
    replacements: dict[Region, Callable[..., Any]] = {}
    notes: list[Note] = []
    needs = Float32Needs.of(graph)
    for call in graph.walk():
        if (region := call.region) and region.backend in _OPEN_BACKENDS:
            inner = closed_graph(region, partial(_run_call, call))
            inner = _round_products(inner, Float32Needs.of(inner, needs.among(call.outputs)))
            notes += inner.notes
            if count := sum(node.op in PRODUCTS for r in inner.regions for node in r.nodes):
                replacements[region] = stand_in(region, inner)
                notes.append(Note(f"Backend {_NAME!r} takes {count} of the products in {call}."))
        elif region and region.backend != _NAME and _holds_product(region):
            cure = f"List {_NAME!r} before the backend or pass that made it"
            message = f"left out by backend {_NAME!r}: its products are out of reach. {cure}."
            notes.append(Note(message, call))
    return graph.replace(replacements).with_notes(*notes)


def _holds_product(region: Region) -> bool:
    return any(e.primitive.name in PRODUCTS for node in region.nodes for e in equations(node.eqn))


def _run_call(call: Node, *inputs: Any) -> Any:
    return rebind(call, inputs)


def _lower(region: Region) -> Callable[..., Any]:
    def rounded(*inputs: Any) -> list[Any]:
        frozen = frozen_values(region)
        values = frozen | dict(zip(region.inputs, inputs, strict=True))

        def read(value: Var | Literal) -> Any:
            return value.val if isinstance(value, Literal) else values[value]

        @cache
        def weight(value: Var) -> Any:
            with jax.ensure_compile_time_eval():
                return jnp.asarray(frozen[value]).astype(jnp.bfloat16)

        for node in region.nodes:
            if node.op in PRODUCTS:
                operands = (
                    weight(v) if isinstance(v, Var) and v in frozen else read(v)
                    for v in node.inputs
                )
                values[node.outputs[0]] = _product(node)(*operands)
            elif node.outputs[0] not in frozen:  # a view of a view that an earlier region made
                (values[node.outputs[0]],) = rebind(node, [read(node.inputs[0])])
        return [values[value] for value in region.outputs]

    return rounded


def _product(node: Node) -> Product:
    def direct(left: Any, right: Any) -> Any:
        return rebind(node, [left, right])[0]

    return Product(direct, partial(convolve, node.params) if node.op == CONVOLUTION else direct)


BACKEND = Backend(_NAME, passes=[_bfloat16])
