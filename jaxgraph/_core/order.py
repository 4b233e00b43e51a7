"""What must run before what."""

import heapq
from collections.abc import Iterable, Sequence

from jax.extend.core import Literal, Var

from jaxgraph._jax.calls import donated_inputs
from jaxgraph._jax.equations import is_ordered
from jaxgraph._jax.types import Value, variables

from .node import Node


def predecessors(nodes: Sequence[Node]) -> list[list[int]]:
    """For each node, the positions of the nodes that it waits for, through data or effects."""
    producer: dict[Var, int] = {}
    donated = {v for n in nodes for v in donated_inputs(n.eqn) if not isinstance(v, Literal)}
    readers: dict[Var, list[int]] = {value: [] for value in donated}
    last_effect = None
    waits_for = []
    for position, node in enumerate(nodes):
        eqn = node.eqn
        operands = [value for value in eqn.invars if not isinstance(value, Literal)]
        earlier = [producer[value] for value in operands if value in producer]
        if is_ordered(eqn):
            if last_effect is not None:
                earlier.append(last_effect)
            last_effect = position
        if readers:
            # Donation deletes a buffer, so whatever read it first has to stay first.
            for value in donated_inputs(eqn):
                earlier += [] if isinstance(value, Literal) else readers[value]
            for value in donated.intersection(operands):
                readers[value].append(position)
        waits_for.append(earlier)
        for value in eqn.outvars:
            producer[value] = position
    return waits_for


def live_nodes(nodes: Sequence[Node], outputs: Iterable[Value]) -> list[Node]:
    """Those that have an effect or feed an output, in order."""
    needed, found = set(variables(outputs)), []
    for node in reversed(nodes):
        if is_ordered(node.eqn) or not needed.isdisjoint(node.eqn.outvars):
            needed.update(variables(node.eqn.invars))
            found.append(node)
    return found[::-1]


class CycleError(Exception):
    """`path` lists nodes, each waiting for the one before it or in one group with it."""

    def __init__(self, path: list[int]) -> None:
        self.path = path


def schedule(waits_for: Sequence[Sequence[int]], groups: Iterable[Sequence[int]]) -> list[int]:
    """Order the nodes with each group as one step, which its first member stands for.

    The order stays as near to the original as the groups allow.
    """
    leader = list(range(len(waits_for)))
    for group in groups:
        first = min(group)
        for member in group:
            leader[member] = first
    blockers = [0] * len(leader)
    followers: list[list[int]] = [[] for _ in leader]
    for position, earlier in enumerate(waits_for):
        step = leader[position]
        for other in earlier:
            if leader[other] != step:
                blockers[step] += 1
                followers[leader[other]].append(step)
    ready = [step for step, first in enumerate(leader) if step == first and not blockers[step]]
    order = []
    while ready:
        order.append(step := heapq.heappop(ready))
        for follower in followers[step]:
            blockers[follower] -= 1
            if not blockers[follower]:
                heapq.heappush(ready, follower)
    if any(blockers):
        raise CycleError(_find_cycle(waits_for, leader, blockers))
    return order


def _find_cycle(
    waits_for: Sequence[Sequence[int]], leader: list[int], blockers: list[int]
) -> list[int]:
    """Every blocked step waits for another, so walking back from one must come round."""
    edge_into = {
        leader[position]: (other, position)
        for position, earlier in enumerate(waits_for)
        for other in earlier
        if leader[other] != leader[position] and blockers[leader[other]]
    }
    visited: dict[int, int] = {}
    step = next(iter(edge_into))
    while step not in visited:
        visited[step] = len(visited)
        step = leader[edge_into[step][0]]
    loop = list(visited)[visited[step] :]
    edges = [edge_into[step] for step in reversed(loop)]
    start = edges.index(min(edges))
    return list(dict.fromkeys(end for edge in edges[start:] + edges[:start] for end in edge))


def describe_path(path: Sequence[Node]) -> str:
    steps = [*path[:3], f"({len(path) - 6} more)", *path[-3:]] if len(path) > 7 else path
    return " -> ".join(map(str, steps))
