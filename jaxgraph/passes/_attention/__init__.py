"""Runs softmax attention in blocks, so that its weights never exist in full."""

from collections.abc import Callable, Iterator
from functools import cache
from typing import Any, Literal

from jaxgraph._analysis import index
from jaxgraph._compose import ENCLOSING, ENGINES, Reach
from jaxgraph._core import Graph, Node, Note, Region
from jaxgraph._errors import GraphError
from jaxgraph._jax.tracing import default_platform
from jaxgraph.partition import Backend, Decline, by_groups, split
from jaxgraph.partition.backends._cudnn import is_installed
from jaxgraph.partition.backends._cudnn.limits import MIN_COMPUTE_CAPABILITY

from .axes import Role, having, volume
from .blocks import Loops, has_spans, in_blocks, plan_loops
from .cudnn import obstacle_in_region, obstacle_in_shapes, through_cudnn
from .prepare import with_own_masks, without_dead_readers
from .search import Attention, AttentionFinder
from .sharing import Bind, SharedReplacements
from .standard import ConstantTerms, StandardAttention, as_standard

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
    planner = _AttentionPlanner(block_size, take_short, cudnn)
    for edit in (without_dead_readers, with_own_masks):
        graph = edit(graph, planner.to_cut(graph))
    backend = Backend(
        _NAME, by_groups(planner.propose), lower=planner.lower, differentiable=True, quiet=True
    )
    result = split(backend, dedup_subgraph)(graph)
    if not planner.notes and result.notes == graph.notes:
        message = f"Backend {_NAME!r} found no softmax attention left to take."
        if any(node.region and not node._maker for node in graph.walk()):
            message += f" To let it see what other backends take, list {_NAME!r} before them."
        return graph.with_notes(Note(message))
    return result.with_notes(*planner.notes)


class _AttentionPlanner:
    def __init__(self, block_size: int | None, take_short: bool, cudnn: bool) -> None:
        self.notes: list[Note] = []
        self._block_size, self._take_short = block_size, take_short
        self._platform = default_platform()
        self._wants_cudnn = cudnn and self._platform == "gpu"
        # A plan made on a CPU may yet be compiled for a GPU.
        self._has_cudnn = cudnn and is_installed()
        self._dead: set[Node] = set()
        self._finder = cache(AttentionFinder)
        self._constants = cache(ConstantTerms)
        self._proposed: dict[frozenset[Node], tuple[Attention, Graph]] = {}
        self._replacements = SharedReplacements()

    def to_cut(self, graph: Graph) -> Iterator[tuple[Graph, list[Attention]]]:
        yield (
            graph,
            [attention for attention in self._finder(graph).found if self._loops(attention)],
        )
        for node in graph.nodes:
            for body in node.bodies:
                if node in index(graph).live:
                    yield from self.to_cut(body)
                else:
                    self._dead.update(body.walk())

    def propose(self, graph: Graph) -> Iterator[list[Node]]:
        if not self._dead.isdisjoint(graph.nodes):
            return
        finder = self._finder(graph)
        for node, reason in finder.declined.items():
            self._leave_out(node, reason)
        for attention in finder.found:
            if self._take_short or self._wants_cudnn or self._loops(attention):
                self._proposed[frozenset(attention.nodes)] = attention, graph
                yield attention.nodes
            else:
                self._leave_out(attention.result.node, "it is too short to gain from blocks")

    def lower(self, region: Region) -> Callable[..., Any]:
        attention, graph = self._proposed[frozenset(region.nodes)]
        loops, constants = self._loops(attention), self._constants(graph)
        fused = self._for_cudnn(attention, region, constants)
        skips_keys = False
        if loops and has_spans(attention, loops) and {*region.outputs} == {attention.result.value}:
            standard = fused or as_standard(attention, constants)
            skips_keys = isinstance(standard, StandardAttention) and standard.is_causal
        how = _describe(attention, loops, skips_keys)
        if fused:
            how = (
                "runs through cuDNN on NVIDIA GPUs of compute capability "
                f"{MIN_COMPUTE_CAPABILITY} or more. Elsewhere it {how}"
            )
        self.notes.append(Note(f"Region {region.name} {how}."))
        if not (loops or fused):
            return region

        def replacement(bind: Bind) -> Callable[..., Any]:
            def as_written(*inputs: Any) -> list[Any]:
                return region._run(inputs, bind)

            plain: Callable[..., Any] = as_written
            if loops:
                plain = in_blocks(attention, loops, region, bind, is_causal=skips_keys)
            return through_cudnn(attention, fused, region, plain) if fused else plain

        kernel = fused and (fused.scale, fused.is_causal)
        plan = tuple(term.dims for term in attention.terms), tuple(loops), skips_keys, kernel
        scores = [term.node for term in attention.terms if term.node and term.has_scores]
        return self._replacements.get(region, scores, plan, replacement)

    def _for_cudnn(
        self, attention: Attention, region: Region, constants: ConstantTerms
    ) -> StandardAttention | None:
        """What the kernel is to compute. If it cannot, a note says why."""
        if not (self._has_cudnn or self._wants_cudnn):
            return None
        reason = obstacle_in_region(attention, region) if self._has_cudnn else "it is not installed"
        if reason is None:
            standard = as_standard(attention, constants)
            if isinstance(standard, Decline):
                reason = standard.reason
            elif (reason := obstacle_in_shapes(attention, standard)) is None:
                return standard
        self.notes.append(Note(f"Region {region.name} cannot use cuDNN, as {reason}."))
        return None

    def _loops(self, attention: Attention) -> Loops:
        return plan_loops(attention, self._block_size, self._platform)

    def _leave_out(self, node: Node | None, reason: str) -> None:
        self.notes.append(Note(f"left out by backend {_NAME!r}: {reason}.", node))


def _describe(attention: Attention, loops: Loops, skips_keys: bool) -> str:
    keys = volume(having(Role.KEY, attention.axes))
    rows = volume(attention.axes) // keys
    if not loops:
        return f"runs as written, as {rows:,} rows of {keys:,} scores are too few for blocks"
    size = rows // volume(axis for axis, _ in loops) * loops[-1][1]
    how = f"runs {size:,} of its {rows:,} rows of {keys:,} scores at a time"
    return how + ", and skips most of those that its causal mask hides" * skips_keys


BACKEND = Backend(_NAME, passes=[_attention])
