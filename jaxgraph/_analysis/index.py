"""What every pass asks of a graph, computed once for each graph or body."""

import math
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from weakref import WeakKeyDictionary

from jax.extend.core import Var

from jaxgraph._core import Graph, Node
from jaxgraph._core.order import live_nodes
from jaxgraph._jax.equations import is_ordered
from jaxgraph._jax.types import Value, variables


class Index:
    """Facts about the graph's own nodes. A body has an index of its own."""

    def __init__(self, graph: Graph) -> None:
        # Not the graph itself, or the cache below would keep it alive.
        self.nodes = graph.nodes
        self.returned = frozenset(variables(graph.outputs))
        self._fixed = graph._fixed

    @cached_property
    def positions(self) -> dict[Node, int]:
        return {node: position for position, node in enumerate(self.nodes)}

    @cached_property
    def producers(self) -> dict[Var, Node]:
        return {value: node for node in self.nodes for value in node.eqn.outvars}

    def producer(self, value: Value | None) -> Node | None:
        """None for an input, a closed-over array or a literal."""
        return self.producers.get(value) if isinstance(value, Var) else None

    def users(self, value: Var) -> list[Node]:
        """The nodes that read it, each once and in order, dead ones too."""
        return self._users.get(value, [])

    def live_users(self, value: Var) -> list[Node]:
        return [node for node in self.users(value) if node in self.live]

    @cached_property
    def live(self) -> dict[Node, None]:
        """The nodes that have an effect or feed a result, in order."""
        return dict.fromkeys(live_nodes(self.nodes, self.returned))

    @cached_property
    def constants(self) -> frozenset[Var]:
        """The closed-over arrays, and all that is computed from them and literals alone."""
        known = set(self._fixed)
        for node in self.nodes:
            varies = is_ordered(node.eqn) or node.op == "rng_uniform"
            if known.issuperset(variables(node.eqn.invars)) and not varies:
                known.update(node.eqn.outvars)
        return frozenset(known)

    def is_constant(self, node: Node) -> bool:
        """Whether its results are the same on every call."""
        return bool(node.eqn.outvars) and node.eqn.outvars[0] in self.constants

    def ancestors(
        self,
        values: Iterable[Value],
        through: Callable[[Node], bool] = lambda _: True,
        limit: float = math.inf,
    ) -> list[Node]:
        """The nodes that these values come from, in order, or the nearest `limit` of them. The
        search ends at a node that it may not go `through`, which is still listed."""
        found: set[Node] = set()
        pending = deque(values)
        while pending and len(found) < limit:
            if (node := self.producer(pending.popleft())) and node not in found:
                found.add(node)
                pending += node.eqn.invars if through(node) else ()
        return sorted(found, key=self.positions.__getitem__)

    def descendants(self, nodes: Iterable[Node], through: Callable[[Node], bool]) -> Iterator[Node]:
        """The other live nodes that read from these, nearest first. The search ends at a node that
        it may not go `through`, which is still given."""
        pending = list(nodes)
        found = set(pending)
        for node in pending:
            for user in (user for value in node.eqn.outvars for user in self.live_users(value)):
                if user not in found:
                    found.add(user)
                    yield user
                    pending += [user] * through(user)

    @cached_property
    def _users(self) -> dict[Var, list[Node]]:
        users = defaultdict(list)
        for node in self.nodes:
            for value in dict.fromkeys(variables(node.eqn.invars)):
                users[value].append(node)
        return dict(users)


_indexes: WeakKeyDictionary[Graph, Index] = WeakKeyDictionary()


def index(graph: Graph) -> Index:
    if (found := _indexes.get(graph)) is None:
        found = _indexes[graph] = Index(graph)
    return found


def constant_values(graph: Graph) -> set[Var]:
    """The `constants` of the graph and of all its bodies."""
    bodies = (body for node in graph.walk() for body in node.bodies)
    return {value for part in (graph, *bodies) for value in index(part).constants}
