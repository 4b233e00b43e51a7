"""The fewest bytes to keep for later, when cheap nodes may run again. That is a minimum cut."""

from collections.abc import Callable, Collection, Iterable

import numpy as np
from jax.extend.core import Var
from scipy.sparse import csgraph, csr_array

from jaxgraph._core import Node
from jaxgraph._jax.types import byte_size, variables

from .index import Index

# SciPy's capacities are 32-bit integers.
_UNCUT, _TOTAL = 2**30, 2**29


def cheapest_to_keep(
    facts: Index, needed: Iterable[Var], passing: Collection[Var], is_cheap: Callable[[Node], bool]
) -> set[Var]:
    """Values from which cheap nodes can make all that is `needed`.

    Only the `passing` values are gone unless they are kept. Of equally small sets, it is the one
    nearest to what is needed, so that least runs again.
    """
    values = list(dict.fromkeys(value for value in needed if value in passing))
    places, wanted = {value: place for place, value in enumerate(values)}, len(values)
    # Value i is an edge from vertex 2i + 2 to 2i + 3. Vertex 0 is the need, and 1 the past.
    edges = {(0, 2 * place + 2): _UNCUT for place in range(wanted)}
    for place, value in enumerate(values):
        node = facts.producer(value)
        if node is None or not is_cheap(node):
            edges[2 * place + 3, 1] = _UNCUT
            continue
        for operand in (x for x in variables(node.eqn.invars) if x in passing):
            if operand not in places:
                places[operand] = len(values)
                values.append(operand)
            edges[2 * place + 3, 2 * places[operand] + 2] = _UNCUT
    if not values:
        return set()
    unit = 1 + sum(map(byte_size, values)) // _TOTAL
    edges |= {(2 * i + 2, 2 * i + 3): 1 + byte_size(x) // unit for i, x in enumerate(values)}
    size = 2 * len(values) + 2
    ends = tuple(np.array(list(edges), np.int32).T)
    network = csr_array((np.array(list(edges.values()), np.int32), ends), (size, size))
    room = network - csgraph.maximum_flow(network, 0, 1).flow
    room.eliminate_zeros()
    reached = set(csgraph.breadth_first_order(room, 0, return_predecessors=False).tolist())
    return {x for i, x in enumerate(values) if 2 * i + 2 in reached and 2 * i + 3 not in reached}
