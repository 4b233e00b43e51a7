"""Ways to choose nodes."""

import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from jaxgraph._attrs import plain_key
from jaxgraph._core import Graph, Node, Note
from jaxgraph._errors import GraphError, did_you_mean
from jaxgraph._jax.primitives import all_names, exported_names
from jaxgraph._jax.source import current_line, short
from jaxgraph._patterns import Matcher, Pattern, Rule, SearchSpace


@dataclass(frozen=True)
class OpSelector:
    names: frozenset[str]

    def __call__(self, node: Node) -> bool:
        return node.op in self.names

    def unmatched(self, graph: Graph) -> list[Note]:
        """A note for each name that no node has, since it may be misspelt."""
        present = {node.op for node in _every_node(graph)}
        return [
            Note(f"by_op({name!r}) matches no node.{_hint(name, present)}")
            for name in sorted(self.names - present)
        ]


def _hint(name: str, present: set[str]) -> str:
    in_jax = exported_names()
    elsewhere = "" if name in in_jax else did_you_mean(name, in_jax)
    here = f" This graph has {', '.join(sorted(present)) or 'no nodes'}."
    return did_you_mean(name, present) or elsewhere + here


@dataclass(frozen=True)
class AttrSelector:
    # The value wanted for each key, or `...` for any but False and None.
    wanted: Mapping[str, object]

    def __call__(self, node: Node) -> bool:
        attrs = node.attrs
        return all(key in attrs and _fits(attrs[key], value) for key, value in self.wanted.items())

    def unmatched(self, graph: Graph) -> list[Note]:
        present = {key for node in _every_node(graph) for key in node.attrs}
        return [
            Note(
                f"by_attr({key!r}) matches no node.{did_you_mean(key, present)} "
                "jg.annotate must open inside the function that is traced."
            )
            for key in self.wanted
            if key not in present
        ]


def _fits(found: object, wanted: object) -> bool:
    return found is not False and found is not None if wanted is ... else found == wanted


def _every_node(graph: Graph) -> list[Node]:
    return [*graph.walk(), *(node for region in graph.regions for node in region.nodes)]


@dataclass(frozen=True)
class GroupSelector:
    propose: Callable[..., Iterable[Iterable[Node]]]


@dataclass(frozen=True)
class PatternProposer:
    pattern: Pattern
    replacement: Callable[..., Any] | None

    def __call__(self, graph: Graph) -> list[list[Node]]:
        return [match.nodes for match in Matcher(self.pattern).matches(SearchSpace(graph))]


def by_op(*names: str) -> Callable[[Node], bool]:
    """Select the nodes whose primitive has one of these names. Warns of a name that none has.

    >>> [n.op for n in trace(lambda x: jnp.sin(x) + x, 1.0).nodes if by_op("sin")(n)]
    ['sin']
    """
    if not all(isinstance(name, str) for name in names):
        raise GraphError(
            f"by_op at {short(current_line())} got {names!r}. "
            "Give the names of primitives as separate strings: by_op('sin', 'add')."
        )
    if not exported_names().issuperset(names):
        known = all_names()
        for name in sorted(set(names) - known):
            warnings.warn(
                f"by_op at {short(current_line())} got {name!r}, which is no primitive, so it "
                f"selects nothing.{did_you_mean(name, known)} Print jg.trace(fn, *args) to see "
                "the names. To select a function such as jax.nn.softmax, use by_pattern.",
                stacklevel=2,
            )
    return OpSelector(frozenset(names))


def by_attr(
    key: str | None = None, value: object = ..., /, **more: object
) -> Callable[[Node], bool]:
    """Select the nodes that have all these attributes.

    Write `by_attr("ctx_group", "head")` or `by_attr(ctx_group="head")`. A key alone matches any
    value but False and None.

    >>> graph = trace(lambda x: -annotate(lr_mult=2)(jnp.sin)(x), 1.0)
    >>> [n.op for n in graph.nodes if by_attr("lr_mult")(n)]
    ['sin']
    """
    if not (isinstance(key, str) or (key is None and more)):
        raise GraphError(
            f"by_attr at {short(current_line())} got {key!r}. Write by_attr(ctx_group='head')."
        )
    wanted = more if key is None else {key: value, **more}
    return AttrSelector({plain_key(name): value for name, value in wanted.items()})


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


def by_pattern(
    pattern: Callable[..., Any] | Rule,
    /,
    *,
    example_args: Sequence[Any] | None = None,
    condition: Callable[..., object] | None = None,
) -> GroupSelector:
    """Select each match of a plain JAX function as one region. It matches as in a `Rule`.

    Given a `Rule`, a backend with no `lower` runs the rule's replacement in each region.

    >>> backend = Backend("dense", by_pattern(lambda x, w: jnp.tanh(x @ w)))
    >>> graph = trace(lambda x: -jnp.tanh(x @ x), jnp.eye(2))
    >>> [[n.op for n in r.nodes] for r in split(backend)(graph).regions]
    [['dot_general', 'tanh']]
    """
    if not isinstance(pattern, Rule):
        label = f"Pattern {getattr(pattern, '__name__', type(pattern).__name__)!r}"
        traced = Pattern(label, pattern, example_args, condition)
        return GroupSelector(PatternProposer(traced, None))
    if example_args is not None or condition is not None:
        raise GraphError(
            f"by_pattern at {short(current_line())} got a Rule and settings of its own. "
            "Give example_args and condition to the Rule."
        )
    return GroupSelector(PatternProposer(pattern._pattern, pattern._replacement))
