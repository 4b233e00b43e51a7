"""`find_nan`: from a run that goes wrong to the one number at which it begins."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax

from jaxgraph._analysis.tree import NestedNode, NodeTree
from jaxgraph._errors import GraphError
from jaxgraph._jax.source import current_line, short
from jaxgraph._transform.examined import Examined, examine

from .finding import Finding, Located, describe, describe_unreproduced
from .ranking import MASK, OTHER, Culprit, Ranking
from .start import SearchStart
from .stepping import LOOPS
from .tags import is_finite
from .tracker import Hit, Tracker
from .traps import find_traps


def find_nan(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Finding | None:
    """Where the first NaN or infinity comes from that reaches a result; None if none does.

    Those that are masked on the way are ignored. `fn` may be jitted, and may hold loops, branches
    and gradients. It is run several times, and nothing is donated. Print the finding.

    >>> def fn(x):
    ...     return jnp.where(x > 0, jnp.log(x), 0) + jnp.sqrt(x + 2)
    >>> found = find_nan(fn, jnp.array([-1.0, -3.0]))
    >>> found.node.op, found.index
    ('sqrt', (1,))
    """
    examined = examine(fn, args, kwargs, reads_refs=True)
    if not examined.is_concrete:
        raise GraphError(
            f"jg.find_nan at {short(current_line())} needs the arguments' values, and has only "
            "their shapes. Give arrays, and call it outside jit, grad and vmap."
        )
    with jax.debug_nans(False), jax.debug_infs(False), jax.numpy_dtype_promotion("standard"):
        return _find(examined)


def _find(examined: Examined) -> Finding | None:
    # The function itself would write to a Ref that it closes over.
    can_run = not any(isinstance(x, jax.Ref) for x in examined.graph._closed_over.values())
    # A compiled function is quick, and what it returns is what the user sees.
    outputs: Sequence[int] = range(len(examined.graph.outputs))
    if can_run and examined.options:
        outputs = [place for place, x in enumerate(examined.run()) if not is_finite(x)]
    if not outputs:
        return None
    tree = NodeTree(examined.graph)
    if located := _locate(tree, examined.arrays, outputs):
        return describe(examined, tree, located)
    for place, x in enumerate(examined.run() if can_run else ()):
        if not is_finite(x):
            return describe_unreproduced(examined, tree, place, x)
    return None


def _locate(tree: NodeTree, arrays: Sequence[Any], outputs: Sequence[int]) -> Located | None:
    start = SearchStart(tree, arrays)
    sources = len(start.sources)
    count = sources + len(tree.nodes)
    traps = find_traps(tree, most=OTHER // (2 * count + 2) - 1)
    widest = Ranking("origin", range(count), {sources + x.product.number: x for x in traps})
    # Without its NaN, a loop on a condition might never end.
    can_heal = all(nested.node.op != "while" for nested in tree.nodes)
    while hit := Tracker(start, widest).first_hit(*outputs, moves_start=True):
        ranking, culprit = _within_loops(start, widest, hit)
        # An infinity may be a mask that only came through beside another fault. Would it alone?
        is_doubtful = can_heal and culprit.is_infinity and hit.tag < MASK
        only = range(culprit.origin, culprit.origin + 1)
        by_index = dataclasses.replace(
            ranking, by="index", origins=only, is_infinity=culprit.is_infinity, heals=is_doubtful
        )
        tracker = Tracker(start, by_index)
        if (last := tracker.first_hit(hit.output)) or not is_doubtful:
            return Located(culprit, ranking.iterations, _rank(last), hit.output, tracker.operands)
        alike = _from_same_line(tree, culprit.origin - sources)
        excused = {culprit.origin, *(sources + nested.number for nested in alike)}
        widest = dataclasses.replace(widest, excused=widest.excused | excused)
    return None


def _within_loops(start: SearchStart, ranking: Ranking, hit: Hit) -> tuple[Ranking, Culprit]:
    """Narrows a loop down to its first faulty iteration, and then to the first origin in that."""
    tree, sources, culprit = start.tree, len(start.sources), ranking.culprit(hit.tag)
    while loops := _loops_around(tree, culprit.origin - sources)[len(ranking.iterations) :]:
        first = sources + loops[0].number
        ranking = dataclasses.replace(
            ranking, origins=range(first, first + len([*loops[0].walk()]))
        )
        by_iteration = dataclasses.replace(ranking, by="iteration")
        iteration = _rank(Tracker(start, by_iteration).first_hit(hit.output))
        ranking = dataclasses.replace(ranking, iterations=(*ranking.iterations, iteration))
        culprit = ranking.culprit(_rank(Tracker(start, ranking).first_hit(hit.output)))
    return ranking, culprit


def _loops_around(tree: NodeTree, number: int) -> list[NestedNode]:
    """A number below zero is an argument's."""
    return [x for x in tree.nodes[number].enclosing() if x.node.op in LOOPS] if number >= 0 else []


def _from_same_line(tree: NodeTree, number: int) -> list[NestedNode]:
    """The same operation in every layer."""
    if number < 0:
        return []
    node = tree.nodes[number].node
    return [x for x in tree.nodes if x.node.op == node.op and x.node.source == node.source]


def _rank(hit: Hit | None) -> int:
    """Of an origin that an earlier run has found."""
    if hit is None:
        raise GraphError(
            f"The function given to jg.find_nan at {short(current_line())} gives a NaN or an "
            "infinity on one run and not on the next. Pass in as arguments what it gets from "
            "callbacks or from the hardware's random numbers."
        )
    return hit.tag % MASK
