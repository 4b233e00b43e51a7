"""How each attention runs: through cuDNN, along its band, or in blocks as it is written."""

import dataclasses
from collections.abc import Hashable, Sequence
from functools import cache
from typing import Any

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Var

from jaxgraph._analysis import Index, index
from jaxgraph._analysis.sameness import SameValues, structure_of
from jaxgraph._core import Graph, Node, Region
from jaxgraph._core.replacement import Pretraced
from jaxgraph._jax.equations import assemble, rewire
from jaxgraph._jax.subjaxprs import subjaxprs
from jaxgraph._jax.types import conform, dtype_of, size_of, variables
from jaxgraph._primitives import TABLE, terms_per_result
from jaxgraph.partition.backends._cudnn import is_installed, limits, no_log_sum_exp
from jaxgraph.passes._blocks.callee import Blocking
from jaxgraph.passes._blocks.chains import WideChain
from jaxgraph.passes._blocks.flatten import flattened, is_light
from jaxgraph.passes._blocks.planner import BlockPlanner, Proposal, Refusal
from jaxgraph.passes._blocks.stages import between, stage_regions, with_wide_sources
from jaxgraph.passes._blocks.tiling import Tiled

from .fused import FusedAttention
from .probe import NotStandard
from .search import is_attention
from .standard import StandardAttention

NAME = "attention"
# The most nodes that are followed to make a scale or a mask known.
_MAX_CONSTANT_NODES = 64
# A closed-over array up to this size is compared by value, as each layer may have its own copy.
_MAX_COMPARED_BYTES = 2**20


class AttentionPlanner(BlockPlanner):
    label = f"backend {NAME!r}"
    too_small = "it is too short to gain from blocks"

    def __init__(
        self,
        blocking: Blocking,
        platform: str,
        graph: Graph,
        dedup: bool,
        cudnn: bool,
        take_short: bool,
    ) -> None:
        super().__init__(blocking, platform, graph, dedup)
        self._cudnn, self._take_short = cudnn, take_short
        self._known: dict[Hashable, tuple[FusedAttention | None, list[str]]] = {}

    def wants(self, graph: Graph, chain: WideChain) -> bool:
        is_half = dtype_of(chain.seeds[0].inputs[0]).name in limits.HALVES
        is_long = self.blocking.is_large(chain)
        if not is_attention(index(graph), chain):
            return False
        if not (is_worth := is_long or self._take_short or (self._cudnn and is_half)):
            self.leave_out(self.too_small, chain.seeds[0])
        return is_worth

    def describe(self, chain: WideChain, plan: Tiled | None) -> str | None:
        return _how(chain, plan) if plan or self._take_short else None

    def propose(
        self, graph: Graph, chain: WideChain, stages: Sequence[Sequence[Node]]
    ) -> Sequence[Proposal] | Refusal:
        remarks: list[str] = []
        if self._cudnn or self.blocking.is_large(chain):
            facts = index(graph)
            rows = (node for node in chain.sinks if node.op != "dot_general")
            own = {*chain.nodes, *between(facts, chain, chain.nodes, rows)}
            members = _with_constants(facts, with_wide_sources(facts, chain, own))
            (whole,) = stage_regions(graph, [(own, members)])
            fused, remarks = self._fused(facts, chain, whole)
            if fused:
                return self._halves(graph, chain, whole, fused, remarks)
        verdict = super().propose(graph, chain, stages)
        verdict = verdict or Refusal(self.too_small)
        if isinstance(verdict, Refusal):
            return Refusal(". It ".join([verdict.reason, *remarks]))
        first, *others = verdict
        return [first._replace(remarks=[*first.remarks, *remarks] * bool(first.remarks)), *others]

    def _fused(
        self, facts: Index, chain: WideChain, whole: Region
    ) -> tuple[FusedAttention | None, list[str]]:
        """The attention as a standard one, if that is faster, and what to say of it."""
        same, inputs = SameValues(facts), whole.inputs
        twins = tuple(next(i for i, x in enumerate(inputs) if same(x, value)) for value in inputs)
        multiplied = {
            x for node in chain.nodes if node.op == "dot_general" for x in variables(node.inputs)
        }
        fixed = {
            inputs.index(x): array for x, array in whole.constants.items() if x not in multiplied
        }
        structure = structure_of((node.eqn for node in whole.nodes), (*inputs, *whole.outputs))
        key = structure, twins, *((slot, _identity(array)) for slot, array in fixed.items())
        if key not in self._known:
            try:
                self._known[key] = self._decide(chain, self._standard(whole, fixed, twins))
            except NotStandard as reason:
                self._known[key] = None, [f"cannot use cuDNN, as {reason}"] * self._cudnn
        return self._known[key]

    def _standard(
        self, whole: Region, fixed: dict[int, Any], twins: Sequence[int]
    ) -> StandardAttention:
        for node in whole.nodes:
            if node.op not in TABLE and subjaxprs(node.eqn) and not _is_jax_softmax(node):
                raise NotStandard(f"{node} has a custom derivative")
        flat = flattened(whole.jaxpr)
        if len(chains := self.blocking.chains(flat)) != 1:
            raise NotStandard("its weights are needed in full")
        known = {flat.inputs[slot]: array for slot, array in fixed.items()}
        return StandardAttention(
            flat,
            chains[0],
            known,
            zip(flat.inputs, map(flat.inputs.__getitem__, twins), strict=True),
        )

    def _decide(
        self, chain: WideChain, attention: StandardAttention
    ) -> tuple[FusedAttention | None, list[str]]:
        fused, remarks = FusedAttention(attention, self.blocking), []
        plan = fused.plan(self.platform)
        if self._cudnn:
            obstacle = fused.cudnn_obstacle() or (None if is_installed() else "it is not installed")
            if obstacle is None:
                fused.use_cudnn()
                capability = f"compute capability {limits.MIN_COMPUTE_CAPABILITY} or more"
                how = f"runs through cuDNN on NVIDIA GPUs of {capability}"
                return fused, [f"{how}. Elsewhere it {_how(chain, plan)}"]
            remarks.append(f"cannot use cuDNN, as {obstacle}")
        # A large mask or bias is best made block by block, by the graph's own nodes.
        if plan and fused.has_small_terms:
            streams = ". On one CPU, XLA's own kernel streams its forward pass"
            is_streamed = fused.is_streamed and fused.result is not None
            return fused, [_how(chain, plan) + streams * is_streamed, *remarks]
        return None, remarks

    def _halves(
        self,
        graph: Graph,
        chain: WideChain,
        whole: Region,
        fused: FusedAttention,
        remarks: list[str],
    ) -> list[Proposal]:
        """A region for the result and one for the gradients, where there are such."""
        facts, members = index(graph), set(whole.nodes)
        own = members - whole._borrowed
        values = dict(zip(fused.attention.flat.outputs, whole.outputs, strict=True))
        proposals: list[Proposal] = []
        saved: list[Var] = []
        if fused.result:
            result = values[fused.result.value]
            early = members.intersection(facts.ancestors([result], members.__contains__))
            region = graph.region(early, dedup_subgraph=self.dedup)
            uses = 1 if self.dedup else graph._use_counts[result]
            body = fused.forward(tuple(map(whole.inputs.index, region.inputs)))
            extra = [_no_log_sum_exp(aval) for aval in body.out_avals[1:]]
            rows = [node.outputs[0] for node in extra]
            saved = [result, *rows] if rows else []
            region = dataclasses.replace(
                region,
                nodes=(*region.nodes, *extra),
                outputs=(*[result] * uses, *rows),
                _borrowed=frozenset([*(early - own), *extra]),
            )
            body = _in_scope(body, chain.seeds[0], [0] * uses + [1] * len(rows))
            proposals.append(Proposal(region, Pretraced(body), remarks))
            own -= early
            members -= {facts.producers[result]}
        if fused.gradients:
            region = graph.region(members)
            inputs = [value for value in whole.inputs if value not in saved]
            slots = (*map(whole.inputs.index, inputs),)
            region = dataclasses.replace(
                region,
                inputs=(*inputs, *saved),
                outputs=tuple(values[output.value] for output in fused.gradients),
                _borrowed=frozenset(members - own),
            )
            last = max(own, key=facts.positions.__getitem__)
            body = _in_scope(fused.backward(slots, saved), last, range(len(region.outputs)))
            proposals.append(Proposal(region, Pretraced(body), remarks))
        return proposals


def _how(chain: WideChain, plan: Tiled | None) -> str:
    scores, keys = size_of(chain.seeds[0].outputs[0]), _key_count(chain)
    if plan is None:
        return (
            f"runs as written, as {scores // keys:,} rows of {keys:,} scores are too few for blocks"
        )
    rows = max(plan.block * scores // chain.size // keys, 1)
    how = f"runs {rows:,} of its {scores // keys:,} rows of {keys:,} scores at a time"
    return how + ", and on one device skips most of those that its causal mask hides" * plan.skips


def _key_count(chain: WideChain) -> int:
    """The length of the long axis that its first matmul with the weights sums along."""
    matmuls = [node for node in chain.sinks if node.op == "dot_general"]
    summed = [terms_per_result(node.eqn) for node in matmuls if not node._is_backward]
    return int(summed[0]) if summed else chain.lengths[1]


def _with_constants(facts: Index, nodes: set[Node]) -> set[Node]:
    """With those that make the constants which they read, such as a scale."""
    read = (x for node in nodes if node.op != "dot_general" for x in variables(node.eqn.invars))
    outside = (x for x in read if x in facts.constants and facts.producer(x) not in nodes)
    found = facts.ancestors(outside, is_light, _MAX_CONSTANT_NODES)
    return nodes.union(filter(is_light, found))


def _identity(array: Any) -> Hashable:
    is_small = isinstance(array, np.ndarray) and array.nbytes <= _MAX_COMPARED_BYTES
    return array.tobytes() if is_small else id(array)


def _in_scope(body: ClosedJaxpr, node: Node, results: Sequence[int]) -> ClosedJaxpr:
    """These results of a body that layers share, under one layer's line and scopes."""
    jaxpr, source = body.jaxpr, node.eqn.source_info
    eqns = (
        eqn.replace(
            source_info=source.replace(name_stack=source.name_stack + eqn.source_info.name_stack)
        )
        for eqn in jaxpr.eqns
    )
    constants = dict(zip(jaxpr.constvars, body.consts, strict=True))
    return assemble(constants, jaxpr.invars, eqns, [jaxpr.outvars[slot] for slot in results])


def _no_log_sum_exp(aval: Any) -> Node:
    """What a region's own nodes give in place of the kernel's second result."""
    traced = jax.make_jaxpr(jax.jit(lambda: conform(no_log_sum_exp(aval.shape), aval)))()
    return Node(rewire(traced.eqns[0], [], [Var(aval)]))


def _is_jax_softmax(node: Node) -> bool:
    """JAX's own custom derivatives are the true ones. A user's may be anything."""
    known = _definitions(jax.config.jax_softmax_custom_jvp)  # type: ignore[attr-defined]
    return node.op == "custom_jvp_call" and _definition(node) in known


def _definition(node: Node) -> str:
    """The function's name, file and line."""
    return node.params["call_jaxpr"].jaxpr.debug_info.func_src_info


@cache
def _definitions(_setting: bool) -> set[str]:
    traced = jax.make_jaxpr(lambda x: (jax.nn.softmax(x), jax.nn.logsumexp(x)))(np.ones(2, "f"))
    return {_definition(n) for n in Graph.from_jaxpr(traced).nodes if n.op == "custom_jvp_call"}
