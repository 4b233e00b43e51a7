"""Splitting a chain into stages, where other work lies between its nodes.

A backward pass reads the scores of the forward pass, with the rest of the model in between. Each
stage becomes a region that computes again the wide values which it needs from earlier ones.
"""

import dataclasses
from collections.abc import Collection, Iterable, Sequence
from functools import cache
from itertools import islice

from jax.extend.core import Var

from jaxgraph._analysis import Index, index
from jaxgraph._core import Graph, Node, Region
from jaxgraph._jax.types import variables

from .chains import WideChain, compared_to_itself
from .flatten import is_light

# A value has this many bits for each chain, one for each stage. The last means too many.
_BITS = 4
_STAGES = 2**_BITS - 1
# The most nodes after a loss head that it takes in.
_MAX_TAIL = 96


def find_stages(
    facts: Index, chains: Sequence[WideChain], late: Collection[Var]
) -> dict[WideChain, list[list[Node]] | None]:
    """The makers and sinks of each stage. None if there are too many stages.

    What depends on a `late` value is in no chain's first stage.
    """
    shifts = {node: _BITS * place for place, chain in enumerate(chains) for node in chain.nodes}
    # The stages that each value comes from, and those that it comes from by way of other work.
    first_stages = sum(1 << _BITS * place for place in range(len(chains)))
    origins = dict.fromkeys(late, (first_stages, first_stages))
    stage_of: dict[Node, int] = {}
    remaining = len(shifts)
    for node in facts.nodes:
        if not remaining:
            break
        near = far = 0
        for value in variables(node.eqn.invars):
            if (known := origins.get(value)) is not None:
                near, far = (
                    near | known[0] if near else known[0],
                    far | known[1] if far else known[1],
                )
        if (shift := shifts.get(node)) is not None:
            stage = stage_of[node] = min((far >> shift & _STAGES).bit_length(), _BITS - 1)
            far |= near & ~(_STAGES << shift)
            near |= 1 << shift + stage
            remaining -= 1
        elif near and not is_light(node):
            far = near
        if near:
            origins.update(dict.fromkeys(node.eqn.outvars, (near, far)))

    def stages(chain: WideChain) -> list[list[Node]] | None:
        found = [[node for node in chain.nodes if stage_of[node] == i] for i in range(_BITS)]
        return None if found[-1] else list(filter(None, found))

    return {chain: stages(chain) for chain in chains}


def between(
    facts: Index, chain: WideChain, nodes: Collection[Node], sinks: Iterable[Node]
) -> set[Node]:
    """The light nodes on paths from these sinks to these nodes, such as row statistics."""
    members, last = set(nodes), max(map(facts.positions.__getitem__, nodes))

    def is_between(node: Node) -> bool:
        is_other = node not in members and node not in chain.makers and node not in chain.sinks
        return is_other and facts.positions[node] < last and is_light(node)

    after = set(filter(is_between, facts.descendants(sinks, is_between)))
    if not after:
        return after
    operands = (value for node in nodes for value in node.eqn.invars)
    return after.intersection(facts.ancestors(operands, after.__contains__))


def tail(facts: Index, nodes: Collection[Node], taken: Collection[Node]) -> set[Node]:
    """All that follows these nodes up to those that are `taken`, if that is light and little."""
    found = facts.descendants(nodes, lambda node: node not in taken)
    after = set(islice((node for node in found if node not in taken), _MAX_TAIL + 1))
    return after if len(after) <= _MAX_TAIL and all(map(is_light, after)) else set()


def with_wide_sources(facts: Index, chain: WideChain, nodes: Iterable[Node]) -> set[Node]:
    """These nodes, and those that make the wide values and the thresholds which they read."""
    found = set(pending := list(nodes))
    for node in pending:
        wide = filter(chain.is_wide, variables(node.eqn.invars))
        for maker in (
            *map(facts.producers.__getitem__, wide),
            *compared_to_itself(facts, chain, node),
        ):
            if maker not in found:
                found.add(maker)
                pending.append(maker)
    return found


def stage_regions(
    graph: Graph,
    stages: Sequence[tuple[set[Node], set[Node]]],
    dedup: bool = True,
) -> list[Region]:
    """An unnamed region for each stage, given the nodes that it owns, and all that it runs."""
    facts, regions = index(graph), []
    owned, anywhere = (set().union(*nodes) for nodes in zip(*stages, strict=True))

    @cache
    def stays(node: Node) -> bool:
        """Whether it is still in the graph after the edit."""
        is_read = (is_read_elsewhere(value, node) for value in node.eqn.outvars)
        return node not in owned and (node not in anywhere or any(is_read))

    def is_read_elsewhere(value: Var, maker: Node) -> bool:
        return value in facts.returned or any(
            stays(user) or any(user in run and maker not in run for _, run in stages)
            for user in facts.users(value)
        )

    for own, members in stages:
        region = graph.region(members, dedup_subgraph=dedup)
        made = {x for node in own for x in node.eqn.outvars if is_read_elsewhere(x, node)}
        outputs = [value for value in region.outputs if value in made]
        # Another stage may read one through a node that both of them run.
        outputs += sorted(made.difference(outputs), key=lambda x: _place(facts, x))
        borrowed = frozenset(members - own)
        regions.append(dataclasses.replace(region, outputs=tuple(outputs), _borrowed=borrowed))
    return regions


def _place(facts: Index, value: Var) -> tuple[int, int]:
    maker = facts.producers[value]
    return facts.positions[maker], maker.eqn.outvars.index(value)
