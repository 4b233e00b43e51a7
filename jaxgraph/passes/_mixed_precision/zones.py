"""The parts of a graph that stay in float32 for where they are, whatever their operands."""

from collections.abc import Iterator

from jax.extend.core import JaxprEqn, Var

from jaxgraph._analysis import index
from jaxgraph._analysis.precision import Feeders, Float32Needs, is_exempt
from jaxgraph._core import Graph, Node
from jaxgraph._jax.names import is_differentiated
from jaxgraph._jax.subjaxprs import equations, primal_of
from jaxgraph._jax.types import Value, dtype_of, is_float
from jaxgraph._primitives import (
    COMPARISONS,
    CONTRACTIONS,
    ELEMENTWISE,
    MOVES,
    REDUCTIONS,
    multiplies,
)
from jaxgraph.partition import Decline
from jaxgraph.passes._bfloat16.support import may_round
from jaxgraph.passes._blocks.mapped import mapped
from jaxgraph.passes._remat.steps.phases import holds_backward_pass, needs_cotangents

from .accumulations import accumulations

_LOGARITHMS = {"log", "log1p", "log2", "atanh"}
_EXPONENTIALS = {"exp", "exp2", "expm1", "cumlogsumexp", *_LOGARITHMS}
STATISTICS = REDUCTIONS | _EXPONENTIALS | {"cbrt", "pow", "reduce_prod", "rsqrt", "sqrt"}
"""What norms, softmax and losses are made of. Their results need float32's digits."""


class Zones:
    def __init__(self, graph: Graph) -> None:
        self.bodies: dict[Node, tuple[Graph, ...]] = {}
        self.optimizer: set[Node] = set()
        """What follows a backward pass, and is not differentiated itself."""
        self.before_statistics: set[Node] = set()
        """Such as the squares of a norm, and the masked scores of a softmax."""
        self.before_logarithms: set[Node] = set()
        """Such as `1 - sigmoid(x)`, which must not round to 0 even if a matmul reads it too."""
        self._models: list[Node] = []
        self.is_step = any(map(holds_backward_pass, graph.nodes))
        self._survey(graph, self.is_step)
        self.accumulations = accumulations(graph, self.bodies)
        updated = {value for node in self.optimizer for value in node.outputs}
        self.needs = Float32Needs(updated)
        self._trace(self.needs, graph)
        self.rounded = {node for node in self._models if self._verdict(node) is True}
        forward = {node for node in self.rounded if not needs_cotangents(node)}
        self.before_matmuls = self._feeders(graph, self.rounded, updated)
        self.before_forward_matmuls = self._feeders(graph, forward, updated)

    def refusals(self) -> Iterator[tuple[Node, str]]:
        """The model's matmuls that stay in float32 unasked, once for each line and reason."""
        seen = set()
        for node in self._models:
            verdict = self._verdict(node)
            is_asked = is_exempt(node) or node.params.get("precision") is not None
            if isinstance(verdict, Decline) and not is_asked and any(map(is_float32, node.outputs)):
                if (key := (node.source, verdict.reason)) not in seen:
                    yield node, verdict.reason
                seen.add(key)

    def walk(self, graph: Graph) -> Iterator[Node]:
        """Unlike `Graph.walk`, it enters a `shard_map`."""
        for node in graph.nodes:
            yield node
            for body in self.bodies.get(node, ()):
                yield from self.walk(body)

    def is_exact(self, node: Node) -> bool:
        """Whether it is to have float32 operands in the backward pass too."""
        is_unrounded = node.op in CONTRACTIONS and node not in self.rounded
        return is_unrounded or is_exempt(node) or node in self.before_logarithms

    def _verdict(self, node: Node) -> bool | Decline:
        if node.op not in CONTRACTIONS:
            cure = (
                "Run this pass first" if node.region else "Optimize the step that differentiates it"
            )
            return Decline(f"it holds a matmul or convolution out of reach. {cure}")
        verdict = may_round(node)
        return Decline(self.needs.reason(node)) if verdict and node in self.needs.nodes else verdict

    def _survey(self, graph: Graph, is_step: bool) -> None:
        facts = index(graph)
        gradients = facts.descendants(filter(holds_backward_pass, facts.live), lambda _: True)
        self.optimizer.update(n for n in gradients if not _is_differentiated(n))
        # In a step, a matmul that no gradient needs may well be the optimizer's.
        operands = (x for n in facts.live if _is_differentiated(n) for x in n.inputs)
        used = set(facts.ancestors(operands, lambda node: node not in self.optimizer))
        for node in facts.nodes:
            is_model = not is_step or node in used or _is_differentiated(node)
            if node in self.optimizer or not is_model:
                self.optimizer.add(node)
            elif node.op in CONTRACTIONS or (_is_sealed(node) and multiplies(node.eqn)):
                self._models.append(node)
            elif (shards := mapped(node)) or node.bodies:
                self.bodies[node] = (shards.body,) if shards else node.bodies
                for body in self.bodies[node]:
                    self._survey(body, is_step and holds_backward_pass(node))
        self._find_statistics(graph)

    def _find_statistics(self, graph: Graph) -> None:
        facts = index(graph)
        # A residual of the backward pass has no say, and neither has a comparison.
        silent: set[Node] = set()
        for node in reversed(facts.live):
            is_late = needs_cotangents(node)
            users = [
                user
                for value in node.outputs
                for user in facts.live_users(value)
                if user not in silent and needs_cotangents(user) == is_late
            ]
            if node.op not in ELEMENTWISE and node.op not in MOVES:
                continue
            if any(x in self.before_logarithms or x.op in _LOGARITHMS for x in users):
                self.before_logarithms.update([node] * all(map(is_float, node.outputs)))
            is_returned = not facts.returned.isdisjoint(node.outputs) and not node._enclosing
            if node.op in COMPARISONS or not (users or is_returned or self._leaves(graph, node)):
                silent.add(node)
            elif users and all(x in self.before_statistics or has_statistics(x) for x in users):
                self.before_statistics.add(node)

    def _leaves(self, graph: Graph, node: Node) -> bool:
        """Whether a body gives its result to the rest of the forward pass."""
        return not index(graph).returned.isdisjoint(node.outputs) and not _is_differentiated(node)

    def _feeders(self, graph: Graph, matmuls: set[Node], updated: set[Var]) -> Feeders:
        eqns = {id(node.eqn) for node in matmuls}
        # The body of a shard_map is a copy, so there any matmul counts.
        outer = {id(e) for n in self.bodies if not n.bodies for e in equations(n.eqn)}

        def is_seed(eqn: JaxprEqn) -> bool:
            return id(eqn) in eqns or (id(eqn) in outer and eqn.primitive.name in CONTRACTIONS)

        self._trace(feeders := Feeders(is_seed, updated), graph)
        return feeders

    def _trace(self, feeders: Feeders, graph: Graph) -> None:
        feeders.add(graph)
        for node, (body, *_) in self.bodies.items():
            if not node.bodies:
                feeders.add(body, feeders.among(node.outputs))


def has_statistics(node: Node) -> bool:
    eqns = equations(node.eqn) if primal_of(node.eqn) else [node.eqn]
    return any(eqn.primitive.name in STATISTICS for eqn in eqns)


def is_float32(value: Value) -> bool:
    return is_float(value) and dtype_of(value).name == "float32"


def _is_sealed(node: Node) -> bool:
    return not node.bodies and node.op != "shard_map"


def _is_differentiated(node: Node) -> bool:
    records = (node.eqn.source_info, *node._enclosing)
    eqns = (node.eqn.replace(source_info=record) for record in records)
    return any(map(is_differentiated, eqns)) or holds_backward_pass(node)
