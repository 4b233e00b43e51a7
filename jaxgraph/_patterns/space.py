"""A graph or body, indexed for matching, with the nodes that matches have taken."""

from collections import defaultdict
from collections.abc import Collection, Iterable
from functools import cached_property

from jax.extend.core import Var

from jaxgraph._analysis import index
from jaxgraph._core import Graph, Node
from jaxgraph._core.contraction import Contraction, Refused
from jaxgraph._core.order import describe_path
from jaxgraph._jax.types import variables

from .terms import Term, Terms, root_op


class SearchSpace:
    def __init__(self, graph: Graph) -> None:
        self.graph, self.index = graph, index(graph)
        self.taken: dict[Node, str] = {}
        """The label of the pattern that has each node."""
        self._readings: dict[bool, tuple[Terms, dict[str, list[Term]]]] = {}

    def terms(self, literal: bool) -> Terms:
        return self._reading(literal)[0]

    def roots(self, op: str, literal: bool) -> list[Term]:
        """The values that this operation gives, in order."""
        return self._reading(literal)[1].get(op, [])

    def enclose(
        self, terms: Terms, matched: Iterable[Node], roots: Collection[Term], kept: Collection[Term]
    ) -> list[Node] | str:
        """The matched nodes with the views, constants and dead code that serve them alone.

        The nodes that give the `kept` terms stay outside. Returns the reason if it cannot be done.
        """
        nodes = list(dict.fromkeys(matched))
        inside = set(nodes)
        for node in nodes:
            for term in map(terms.of.__getitem__, variables(node.eqn.invars)):
                helper = term.node
                if helper is None or helper in inside or helper.region or term in kept:
                    continue
                serves_others = any(self._is_needed(x, inside) for x in helper.eqn.outvars)
                if (term.op == "view" or not term.varies) and not serves_others:
                    inside.add(helper)
                    nodes.append(helper)
        results = {term.value for term in roots}
        for node in nodes:
            for value in (value for value in node.eqn.outvars if value not in results):
                readers = [reader for reader in self.index.users(value) if reader not in inside]
                if self._is_needed(value, inside):
                    live = (f"by {x}" for x in readers if x in self.index.live)
                    user = next(live, "as an output")
                    return f"the result of {node} is also needed outside the match, {user}"
                inside.update(readers)
                nodes += readers
        for term in kept:
            if term.node in inside:
                return f"the result of {term.node} is both inside the match and an argument of it"
        return sorted(nodes, key=self.index.positions.__getitem__)

    def take(self, nodes: list[Node], label: str) -> str | None:
        """Claim the nodes, or say why not."""
        for node in nodes:
            if node in self.taken:
                return f"{self.taken[node]} has already taken {node}"
        group = [self.index.positions[node] for node in nodes]
        members = set(group)
        # If every path leads to the last node, taking them as one makes no new dependency.
        if not all((x := self._followers[p]) and members.issuperset(x) for p in group[:-1]):
            try:
                self._contraction.merge(group)
            except Refused as cycle:
                path = describe_path([self.graph.nodes[position] for position in cycle.path])
                return f"replacing it would close a cycle along {path}"
        self.taken |= dict.fromkeys(nodes, label)
        return None

    def _is_needed(self, value: Var, inside: set[Node]) -> bool:
        live = self.index.live
        return value in self.index.returned or any(
            reader in live and reader not in inside for reader in self.index.users(value)
        )

    def _reading(self, literal: bool) -> tuple[Terms, dict[str, list[Term]]]:
        if literal not in self._readings:
            terms, by_op = Terms(self.graph, literal), defaultdict(list)
            for term in terms.of.values():
                if term.node:
                    by_op[root_op(term, literal)].append(term)
            self._readings[literal] = terms, by_op
        return self._readings[literal]

    @cached_property
    def _followers(self) -> list[list[int]]:
        followers: list[list[int]] = [[] for _ in self.graph.nodes]
        for position, earlier in enumerate(self.graph._predecessors):
            for other in earlier:
                followers[other].append(position)
        return followers

    @cached_property
    def _contraction(self) -> Contraction:
        return Contraction(self.graph._predecessors)
