"""The pass that runs any chain of large intermediates in blocks."""

import math
from collections.abc import Iterable, Sequence
from functools import partial

from jax.extend.core import JaxprEqn

from jaxgraph._analysis import Index, index
from jaxgraph._compose import ENCLOSING, ENGINES, Reach, maker_of
from jaxgraph._core import Graph, Node, Note
from jaxgraph._jax.tracing import default_platform
from jaxgraph._jax.types import shape_of, size_of
from jaxgraph._primitives import terms_per_result
from jaxgraph._transform import Pass

from ._blocks.callee import Blocking, checked_block_size
from ._blocks.chains import WideChain, holds_exponential
from ._blocks.marks import has_fixed_shapes, is_outer_kind, varying_dims
from ._blocks.planner import BlockPlanner
from ._blocks.tiling import Tiled, sizes_for

NAME = "blockwise"
# A seed is this many times as large as its smaller operand.
_GROWTH = 8
# A matmul that sums no more terms than this costs about what storing its result does.
_SHALLOW = 256


def blockwise(*, block_size: int | None = None) -> Pass:
    """A pass that runs chains of large intermediates in blocks, so that they never exist in full.

    It takes the logits of a loss, pairwise scores and the like, in a function or a whole train
    step. `block_size` is the most rows in a block. If it is given, small chains are cut too.

    >>> def loss(h, words):
    ...     return jax.nn.logsumexp(h @ words.T, axis=-1).mean()
    >>> lean = transform(jax.grad(loss), passes.blockwise())
    >>> print(*lean.graph(jnp.ones((4096, 64)), jnp.ones((32000, 64))).notes)
    Region blockwise_0 runs its 4,096 x 32,000 array in 16 blocks.
    """
    block_size = checked_block_size(block_size, "passes.blockwise", "rows")

    def blockwise_pass(graph: Graph) -> Graph:
        result = run_blockwise(graph, block_size=block_size, platform=default_platform())
        idle = Note("passes.blockwise found no chain of intermediates that is large enough to cut.")
        return result.with_notes(idle) if result.notes == graph.notes else result

    return blockwise_pass


def _holds_large_matmul(node: Node, eqns: Sequence[JaxprEqn]) -> bool:
    least = sizes_for(default_platform()).least_chain
    matmuls = (Node(eqn) for eqn in eqns if eqn.primitive.name == "dot_general")
    return (
        maker_of(node) != "attention"
        and node.op != "shard_map"
        and any(
            _grows(x, map(size_of, x.inputs)) and size_of(x.outputs[0]) >= least for x in matmuls
        )
    )


@Reach(
    NAME,
    "passes.blockwise",
    precedes=("bfloat16", "rematerialize", *ENGINES),
    enters=ENCLOSING,
    seeks="a large intermediate",
    is_in=_holds_large_matmul,
)
def run_blockwise(
    graph: Graph, *, platform: str, block_size: int | None = None, shrink: int = 1
) -> Graph:
    least = sizes_for(platform, shrink).least_chain if block_size is None else 0
    return _BlockwisePlanner(
        Blocking(
            NAME,
            partial(_is_seed, least, max(_GROWTH // shrink, 2)),
            least,
            block_size,
            shrink=shrink,
        ),
        platform,
        graph,
    ).run(graph)


def _grows(node: Node, sources: Iterable[int], growth: int = _GROWTH) -> bool:
    if not has_fixed_shapes(node):
        return False
    size, (*_, smaller, larger) = size_of(node.outputs[0]), sorted(sources)
    return bool(size >= larger and size >= growth * smaller)


def _source_sizes(facts: Index, node: Node) -> list[int]:
    return [math.prod(shape_of(x)[dim] for dim in varying_dims(facts, x)) for x in node.inputs]


def _is_seed(least: int, growth: int, facts: Index, node: Node) -> bool:
    size = size_of(node.eqn.outvars[0]) if is_outer_kind(node) else None
    # A chain may grow after its seed.
    return (
        isinstance(size, int)
        and 4 * size >= least
        and _grows(node, _source_sizes(facts, node), growth)
    )


class _BlockwisePlanner(BlockPlanner):
    label = "passes.blockwise"
    too_small = "it has too few rows to gain from blocks"
    takes_tails = True

    def wants(self, graph: Graph, chain: WideChain) -> bool:
        """A hidden layer is cheaper to keep than to compute again, and is seldom much larger."""
        if chain.size < self.blocking.least_chain:
            return False
        facts = index(graph)
        matmuls = [seed for seed in chain.seeds if seed.op == "dot_general"]
        sources = max(size for seed in chain.seeds for size in _source_sizes(facts, seed))
        results = max((size_of(x) for node in chain.sinks for x in node.outputs), default=0)
        growth = chain.size / max(sources, results)
        depth = max((terms_per_result(seed.eqn) for seed in matmuls), default=0)
        summaries = [
            node
            for node in chain.sinks
            if node.op != "dot_general" and not (node.op == "reduce_sum" and node._is_backward)
        ]
        if growth >= _GROWTH * (2 if depth > _SHALLOW and not summaries else 1):
            return True
        # A loss head may have hardly more logits than weights, but holds several such arrays.
        longest = max(
            (max(map(size_of, x.inputs)) // size_of(x.outputs[0]) for x in summaries), default=0
        )
        return (
            growth > 1
            and longest * self.blocking.shrink >= _GROWTH * depth
            and any(map(holds_exponential, chain.nodes))
        )

    def describe(self, chain: WideChain, plan: Tiled | None) -> str | None:
        if plan is None:
            self.leave_out(self.too_small, chain.seeds[0])
            return None
        shape = " x ".join(f"{n:,}" for n in shape_of(chain.seeds[0].outputs[0]) if n > 1)
        blocks = sum(math.prod(span.blocks for span in spans) for spans in plan.tiling.loops)
        sweeps = plan.tiling.sweeps.count
        again = f", {sweeps} times over, as a sum runs across the blocks" * (sweeps > 1)
        return f"runs its {shape} array in {blocks:,} blocks{again}"
