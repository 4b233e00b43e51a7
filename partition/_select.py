"""Ways to choose nodes."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from jax.extend.core import Primitive, primitives

from jaxgraph._core import Graph, Node, Note
from jaxgraph._errors import GraphError, did_you_mean
from jaxgraph._jax.source import current_line, short


@dataclass(frozen=True)
class OpSelector:
    names: frozenset[str]

    def __call__(self, node: Node) -> bool:
        return node.op in self.names

    def unmatched(self, graph: Graph) -> list[Note]:
        """A note for each name that no node has, since it may be misspelt."""
        present = {node.op for node in graph.walk()}
        present |= {node.op for region in graph.regions for node in region.nodes}
        return [
            Note(f"by_op({name!r}) matches no node.{_hint(name, present)}")
            for name in sorted(self.names - present)
        ]


def _hint(name: str, present: set[str]) -> str:
    in_jax = {p.name for p in vars(primitives).values() if isinstance(p, Primitive)}
    near = did_you_mean(name, present) or ("" if name in in_jax else did_you_mean(name, in_jax))
    return near or f" This graph has {', '.join(sorted(present)) or 'no nodes'}."


@dataclass(frozen=True)
class GroupSelector:
    propose: Callable[..., Iterable[Iterable[Node]]]


def by_op(*names: str) -> Callable[[Node], bool]:
    """Select the nodes whose primitive has one of these names.

    >>> [n.op for n in trace(lambda x: jnp.sin(x) + x, 1.0).nodes if by_op("sin")(n)]
    ['sin']
    """
    if not all(isinstance(name, str) for name in names):
        raise GraphError(
            f"by_op at {short(current_line())} got {names!r}. "
            "Give the names of primitives as separate strings: by_op('sin', 'add')."
        )
    return OpSelector(frozenset(names))


def by_groups(propose: Callable[..., Iterable[Iterable[Node]]]) -> GroupSelector:
    """Select with a function that sees a whole graph and returns groups of its `nodes`.

    It is called for the graph and again for each body. A group becomes one region, unless it
    overlaps an earlier group or would close a cycle: then it is left out whole, with a note.

    >>> pairs = by_groups(lambda graph: zip(graph.nodes[::2], graph.nodes[1::2]))
    >>> graph = trace(lambda x: jnp.exp(-jnp.sin(-x)), 1.0)
    >>> [[n.op for n in r.nodes] for r in split(Backend("pairs", pairs))(graph).regions]
    [['neg', 'sin'], ['neg', 'exp']]
    """
    if not callable(propose):
        raise GraphError(
            f"by_groups at {short(current_line())} got {propose!r}. "
            "Give a function from a graph to groups of its nodes."
        )
    return GroupSelector(propose)
