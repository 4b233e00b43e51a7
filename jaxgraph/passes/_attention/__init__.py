"""Runs softmax attention in blocks, so that its weights never exist in full."""

from collections.abc import Callable, Iterator
from typing import Any, Literal

from jaxgraph._compose import ENCLOSING, ENGINES, Reach
from jaxgraph._core import Graph, Node, Note, Region
from jaxgraph._errors import GraphError
from jaxgraph._jax.tracing import default_platform
from jaxgraph.partition import Backend, Decline, by_groups, split

from .axes import Role, having, volume
from .blocks import Loops, has_spans, in_blocks, plan_loops
from .cudnn import through_cudnn
from .kernel import is_installed
from .prepare import with_own_masks, without_dead_readers
from .search import Attention, Search
from .shortcut import MIN_COMPUTE_CAPABILITY
from .standard import as_standard

_NAME = "attention"


@Reach(
    _NAME,
    f"backend {_NAME!r}",
    precedes=("bfloat16", "rematerialize", *ENGINES),
    enters=ENCLOSING,
    seeks="what may be attention",
    is_in=lambda _, eqns: {e.primitive.name for e in eqns} >= {"dot_general", "reduce_max", "exp"},
)
def _attention(
    graph: Graph,
    *,
    dedup_subgraph: bool,
    block_size: int | None = None,
    take_short: Literal[True, False] = True,
    cudnn: Literal[True, False] = True,
) -> Graph:
    if block_size is not None and (type(block_size) is not int or block_size < 1):
        raise GraphError(
            f"Backend {_NAME!r} cannot use block_size={block_size!r}. "
            "Give the number of queries in a block, 1 or more, or leave it out."
        )
    planner = _Planner(block_size, take_short, cudnn)
    for edit in (without_dead_readers, with_own_masks):
        graph = edit(graph, planner.to_cut(graph))
    backend = Backend(
        _NAME, by_groups(planner.propose), lower=planner.lower, differentiable=True, quiet=True
    )
    result = split(backend, dedup_subgraph)(graph)
    if not planner.notes and result.notes == graph.notes:
        message = f"Backend {_NAME!r} found no softmax attention left to take."
        if any(node.region or node.op == "remat2" for node in graph.walk()):
            message += (
                " It cannot see across the edge of a region or a checkpoint: "
                f"list {_NAME!r} before the backends and passes that make those."
            )
        return graph.with_notes(Note(message))
    return result.with_notes(*planner.notes)


class _Planner:
    def __init__(self, block_size: int | None, take_short: bool, cudnn: bool) -> None:
        self.notes: list[Note] = []
        self._block_size, self._take_short = block_size, take_short
        self._platform = default_platform()
        self._wants_cudnn = cudnn and self._platform == "gpu"
        # A plan made on a CPU may yet be compiled for a GPU.
        self._has_cudnn = cudnn and is_installed()
        self._dead: set[Node] = set()
        self._searches: dict[Graph, Search] = {}
        self._proposed: dict[frozenset[Node], tuple[Attention, Graph]] = {}

    def to_cut(self, level: Graph) -> Iterator[tuple[Search, list[Attention]]]:
        search = self._search(level)
        yield search, [attention for attention in search.found if self._loops(attention)]
        for node in level.nodes:
            for body in node.bodies:
                if node in search.live:
                    yield from self.to_cut(body)
                else:
                    self._dead.update(body.walk())

    def propose(self, level: Graph) -> Iterator[list[Node]]:
        if not self._dead.isdisjoint(level.nodes):
            return
        search = self._search(level)
        for node, reason in search.declined.items():
            self.leave_out(node, reason)
        for attention in search.found:
            if self._take_short or self._wants_cudnn or self._loops(attention):
                self._proposed[frozenset(attention.nodes)] = attention, level
                yield attention.nodes
            else:
                self.leave_out(attention.result.node, "it is too short to gain from blocks")

    def lower(self, region: Region) -> Callable[..., Any]:
        attention, level = self._proposed[frozenset(region.nodes)]
        function, how = self._without_cudnn(attention, level, region)
        fused: Callable[..., Any] | Decline = Decline("it is not installed")
        if self._has_cudnn:
            fused = through_cudnn(attention, level, region, function)
        if not isinstance(fused, Decline):
            function = fused
            how = (
                "runs through cuDNN on NVIDIA GPUs of compute capability "
                f"{MIN_COMPUTE_CAPABILITY} or more. Elsewhere it {how}"
            )
        elif self._has_cudnn or self._wants_cudnn:
            self.notes.append(Note(f"Region {region.name} cannot use cuDNN, as {fused.reason}."))
        self.notes.append(Note(f"Region {region.name} {how}."))
        return function

    def _without_cudnn(
        self, attention: Attention, level: Graph, region: Region
    ) -> tuple[Callable[..., Any], str]:
        """The region's replacement, and what a note says of it."""
        loops = self._loops(attention)
        keys = volume(having(Role.KEY, attention.axes))
        rows = volume(attention.axes) // keys
        is_causal = False
        if (
            loops
            and has_spans(attention, loops)
            and set(region.outputs) == {attention.result.value}
        ):
            standard = as_standard(attention, level)
            is_causal = not isinstance(standard, Decline) and standard.is_causal
        if loops:
            size = rows // volume(axis for axis, _ in loops) * loops[-1][1]
            how = f"runs {size:,} of its {rows:,} rows of {keys:,} scores at a time"
            how += ", and skips most of those that its causal mask hides" * is_causal
        else:
            how = f"runs as written, as {rows:,} rows of {keys:,} scores are too few for blocks"
        return in_blocks(attention, loops, region, is_causal=is_causal) if loops else region, how

    def _search(self, level: Graph) -> Search:
        if level not in self._searches:
            self._searches[level] = Search(level)
        return self._searches[level]

    def _loops(self, attention: Attention) -> Loops:
        return plan_loops(attention, self._block_size, self._platform)

    def leave_out(self, node: Node | None, reason: str) -> None:
        self.notes.append(Note(f"left out by backend {_NAME!r}: {reason}.", node))


BACKEND = Backend(_NAME, passes=[_attention])
