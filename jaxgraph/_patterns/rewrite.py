"""Rules, and the pass that applies them."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import jax

from jaxgraph._compose import ENGINES, REPEATABLE
from jaxgraph._core import Graph, Node, Region
from jaxgraph._errors import GraphError
from jaxgraph._jax.source import current_line, short
from jaxgraph._jax.subjaxprs import primal_of

from .match import with_derivatives_of
from .matcher import Matcher
from .pattern import Pattern, reach
from .space import SearchSpace

_SCOPE = "rewritten_by_rule_"
Replacements = dict[Region, Callable[..., Any]]


class Rule:
    """Where a graph computes `pattern_fn(*args)`, compute `replacement_fn(*args)` instead.

    Both are plain JAX functions. An argument stands for any array, or for a scalar in the graph.
    `example_args` are what the pattern is first traced with, and fix the ranks that the
    replacement is given. `condition` takes each argument's shape and dtype, or a scalar's value,
    and says whether to apply the rule there.

    >>> rule = Rule("log1p", lambda x: jnp.log(1 + x), jnp.log1p)
    >>> graph = trace(lambda x: jnp.log(x + 1), jnp.ones(3))
    >>> [node.op for node in rewrite(rule)(graph).nodes]
    ['log1p']
    """

    def __init__(
        self,
        name: str,
        pattern_fn: Callable[..., Any],
        replacement_fn: Callable[..., Any],
        *,
        example_args: Sequence[Any] | None = None,
        condition: Callable[..., object] | None = None,
    ) -> None:
        if not isinstance(name, str) or not name:
            raise GraphError(
                f"The rule at {short(current_line())} has the name {name!r}. "
                "Write Rule('name', pattern_fn, replacement_fn)."
            )
        self.name = name
        self._pattern = Pattern(
            f"Rule {name!r}", pattern_fn, example_args, condition, replacement_fn
        )
        self._pattern.check_callable("replacement", replacement_fn, takes_arguments=True)
        self._replacement = replacement_fn

    def __repr__(self) -> str:
        return f"<Rule {self.name}>"


def rewrite(*rules: Rule) -> Callable[[Graph], Graph]:
    """A pass that applies the rules until none matches, in loop and branch bodies too.

    Where matches overlap, the earlier rule wins, and then the match that ends first. No rule is
    applied to what it made itself. The notes say what fired, and how near the others came.
    """
    for rule in rules:
        if not isinstance(rule, Rule):
            raise GraphError(
                f"rewrite at {short(current_line())} got a {type(rule).__name__}. Give rules as "
                "separate arguments: rewrite(jg.Rule(name, pattern_fn, replacement_fn), ...)."
            )

    patterns = [rule._pattern for rule in rules]
    plain = [name for name in REPEATABLE if name not in ENGINES]

    @reach("rewrite", "jg.rewrite", patterns, precedes=REPEATABLE, enters=plain)
    def rewrite_pass(graph: Graph) -> Graph:
        matchers = list(map(Matcher, patterns))
        graph = _Rewriter(rules, matchers, graph, None).run(graph)
        return graph.with_notes(*(n for m in matchers for n in m.findings.notes("fired", graph)))

    return rewrite_pass


class _Rewriter:
    """Rewrites a graph, or the function inside a wrapper, until nothing changes.

    A new node records in its name stack the rules that led to it. A match needs one node that
    its rule did not lead to, and its replacement inherits from them all, so the rounds must end.
    """

    def __init__(
        self,
        rules: Sequence[Rule],
        matchers: Sequence[Matcher],
        graph: Graph,
        wrapper_history: set[str] | None,
    ) -> None:
        self._rules, self._matchers = rules, matchers
        self._in_wrapper = wrapper_history is not None
        self._inherited = wrapper_history or set()
        self._original = {node._lineage for node in graph.walk()}

    def run(self, graph: Graph) -> Graph:
        while replacements := dict(self._round(graph)):
            graph = graph.replace(replacements)
        return graph.replace(self._inside_wrappers(graph))

    def _round(self, graph: Graph) -> Iterator[tuple[Region, Callable[..., Any]]]:
        space = SearchSpace(graph)
        for number, (rule, matcher) in enumerate(zip(self._rules, self._matchers, strict=True)):
            scope = f"{_SCOPE}{number}_{rule.name}"
            for match in matcher.matches(space, partial(self._loops, scope)):
                matcher.findings.fire(match, self._in_wrapper or match.keeps_derivatives)
                region = graph.region(match.nodes)
                history = {scope}.union(*map(self._history, match.nodes))
                new = history - _scopes(match.nodes[0])  # The rest come with its source line.
                yield region, partial(_under, new, match.stand_in(rule._replacement, region))
        for node in graph.nodes:
            for body in () if node in space.taken else node.bodies:
                yield from self._round(body)

    def _inside_wrappers(self, graph: Graph) -> Replacements:
        replacements = {}
        for node in graph.walk():
            if (primal := primal_of(node.eqn)) is not None and not node.eqn.effects:
                old = Graph.from_jaxpr(primal)
                new = _Rewriter(self._rules, self._matchers, old, self._history(node)).run(old)
                if new is not old:
                    region = graph.region([node])
                    replacements[region] = with_derivatives_of(region, _with_body(region, new))
        return replacements

    def _history(self, node: Node) -> set[str]:
        return self._inherited | (set() if node._lineage in self._original else _scopes(node))

    def _loops(self, scope: str, nodes: list[Node]) -> str | None:
        if all(scope in self._history(node) for node in nodes):
            return "it was stopped, as this came from its own replacement and it would loop"
        return None


def _scopes(node: Node) -> set[str]:
    records = (node.eqn.source_info, *node._enclosing)
    names = (entry.name for record in records for entry in record.name_stack.stack)
    return {name for name in names if name.startswith(_SCOPE)}


def _under(scopes: set[str], function: Callable[..., Any], *inputs: Any) -> Any:
    with ExitStack() as stack:
        for scope in sorted(scopes):
            stack.enter_context(jax.named_scope(scope))
        return function(*inputs)


def _with_body(region: Region, body: Graph) -> Callable[..., Any]:
    """The region of one wrapper, with `body` in that wrapper's place."""
    return lambda *inputs: region._run(inputs, lambda _, operands: body(*operands))
