"""Runs softmax attention through cuDNN or in blocks, so that its weights never exist in full."""

from collections.abc import Sequence
from typing import Literal

from jax.extend.core import JaxprEqn

from jaxgraph._compose import ENCLOSING, ENGINES, Reach, maker_of
from jaxgraph._core import Graph, Node, Note
from jaxgraph._jax.tracing import default_platform
from jaxgraph.partition import Backend
from jaxgraph.partition.backends._cudnn import is_installed
from jaxgraph.passes._blocks.callee import Blocking, checked_block_size
from jaxgraph.passes._blocks.tiling import sizes_for

from .planner import NAME, AttentionPlanner
from .search import makes_scores

# The fewest scores that this backend cuts, on a CPU and on an accelerator.
_LEAST_SCORES = 2**24, 2**28
# With fewer tokens for each feature of a head, the scores are not worth computing twice.
_LEAST_GROWTH = 8


def _may_hold_attention(node: Node, eqns: Sequence[JaxprEqn]) -> bool:
    is_planned = node.op == "shard_map" or maker_of(node) == "blockwise"
    return not is_planned and {e.primitive.name for e in eqns} >= {
        "dot_general",
        "reduce_max",
        "exp",
    }


@Reach(
    NAME,
    AttentionPlanner.label,
    precedes=("bfloat16", "blockwise", "rematerialize", *ENGINES),
    enters=ENCLOSING,
    seeks="what may be attention",
    is_in=_may_hold_attention,
)
def _run_attention(
    graph: Graph,
    *,
    blocking: Blocking,
    platform: str,
    cudnn: bool,
    take_short: bool = False,
    dedup: bool = True,
) -> Graph:
    return AttentionPlanner(blocking, platform, graph, dedup, cudnn, take_short).run(graph)


def attention_where_it_pays(graph: Graph, platform: str, cudnn: bool, shrink: int) -> Graph:
    least, growth = sizes_for(platform, shrink).least_chain, _LEAST_GROWTH // shrink
    blocking = Blocking(NAME, makes_scores, least, None, growth, shrink)
    return _run_attention(graph, blocking=blocking, platform=platform, cudnn=cudnn)


def _attention(
    graph: Graph,
    *,
    dedup_subgraph: bool,
    block_size: int | None = None,
    take_short: Literal[True, False] = True,
    cudnn: Literal[True, False] = True,
) -> Graph:
    block_size = checked_block_size(block_size, f"Backend {NAME!r}", "queries")
    platform = default_platform()
    least = _LEAST_SCORES[platform != "cpu"] if block_size is None else 0
    result = _run_attention(
        graph,
        blocking=Blocking(NAME, makes_scores, least, block_size),
        platform=platform,
        # A plan made on a CPU may yet be compiled for a GPU.
        cudnn=cudnn and (platform == "gpu" or is_installed()),
        take_short=take_short,
        dedup=dedup_subgraph,
    )
    if result.notes != graph.notes:
        return result
    message = f"Backend {NAME!r} found no softmax attention left to take."
    if any(node.region and not node._maker for node in graph.walk()):
        message += f" To let it see what other backends take, list {NAME!r} before them."
    return graph.with_notes(Note(message))


BACKEND = Backend(NAME, passes=[_attention])
