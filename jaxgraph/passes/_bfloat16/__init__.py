"""Multiplies in bfloat16 and accumulates in float32. Everything else stays as it is."""

from collections.abc import Callable, Hashable, Sequence
from functools import cache, partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Var

from jaxgraph._analysis.precision import Float32Needs
from jaxgraph._compose import ENCLOSING, Reach
from jaxgraph._core import Graph, Node, Region
from jaxgraph._jax.equations import at_source_of
from jaxgraph._jax.interpreter import rebind
from jaxgraph._primitives import CONTRACTIONS
from jaxgraph.partition import Backend, Decline, split

from .._frozen import frozen_values, frozen_views
from .rounded import NAME, Rounded
from .support import select


@Reach(
    NAME,
    f"backend {NAME!r}",
    enters=(*ENCLOSING, "attention", "blockwise", "channels_last"),
    seeks="a matmul or convolution",
    is_in=lambda _, eqns: any(select(Node(eqn)) for eqn in eqns),
    idle=f"Backend {NAME!r} found no product left to take.",
)
def _bfloat16(graph: Graph, *, dedup_subgraph: bool) -> Graph:
    needs = Float32Needs.of(graph)

    def may_round(node: Node) -> bool | Decline:
        verdict = select(node)
        return Decline(needs.reason(node)) if verdict and node in needs.nodes else verdict

    views = frozen_views(graph, filter(may_round, graph.walk()))
    backend = Backend(
        NAME,
        lambda node: node in views or may_round(node),
        lower=partial(_lower, {}),
        connected=True,
        differentiable=True,
        quiet=True,
    )
    return split(backend, dedup_subgraph)(graph)


def _lower(shared: dict[Hashable, Rounded], region: Region) -> Callable[..., Any]:
    """Equal nodes share a callee, which is then traced once."""

    def rounded(*inputs: Any) -> list[Any]:
        frozen = frozen_values(region)

        @cache
        def weight(value: Var) -> Any:
            with jax.ensure_compile_time_eval():
                return jnp.asarray(frozen[value]).astype(jnp.bfloat16)

        def run(node: Node, operands: list[Any]) -> Sequence[Any]:
            if node.op not in CONTRACTIONS:  # a view, of a weight or of an earlier region's result
                (result,) = node.outputs
                return [frozen[result]] if result in frozen else rebind(node, operands)
            pairs = zip(node.inputs, operands, strict=True)
            operands = [weight(v) if isinstance(v, Var) and v in frozen else x for v, x in pairs]
            if (key := (node.op, *node.params.items(), node.eqn.ctx)) not in shared:
                shared[key] = Rounded.of(node)
            with at_source_of(node.eqn):
                return [shared[key](*operands)]

        return region._run(inputs, run)

    return rounded


BACKEND = Backend(NAME, passes=[_bfloat16])
