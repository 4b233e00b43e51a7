"""What became of one pattern: where it fired, what it was refused, and how near it came."""

from collections import Counter
from collections.abc import Iterator

from jaxgraph._core import Graph, Node, Note
from jaxgraph._core.report import count

from .match import Match
from .pattern import Pattern
from .search import Attempt, Goal, differ, outline_step, solve
from .space import SearchSpace
from .terms import Term, Terms, ancestors, core, is_step, root_op
from .typings import Typing

# How far a miss got: to the outline, to the tracing of the pattern, or to the proof.
_OUTLINE, _TYPES, _PROOF = range(3)
_MAX_LINES = 5


class Findings:
    def __init__(self, pattern: Pattern) -> None:
        self.searched: list[SearchSpace] = []
        self._pattern = pattern
        self._fired: Counter[str] = Counter()
        self._kept_derivatives: Counter[str] = Counter()
        self._crossed: Counter[str] = Counter()
        self._refusals: dict[object, Note] = {}
        self._score = (-1, 0)
        # The last node of the nearest miss, the node at which it differs, and how.
        self._nearest: tuple[Node | None, Node | None, str] = (None, None, "")

    def fire(self, match: Match, keeps_derivatives: bool) -> None:
        self._fired[source := match.source] += 1
        if keeps_derivatives:
            self._kept_derivatives[source] += 1
        if match.is_crossed and self._pattern.replacement and not self._pattern.has_examples:
            self._crossed[source] += 1

    def refuse(self, root: Term, reason: str) -> None:
        message = f"{self._pattern.label} matches here but is not applied: {reason.rstrip('.')}."
        if root.node:
            self._refusals[root.node._lineage] = Note(message, root.node)

    def miss(self, root: Term, in_proof: bool, attempt: Attempt, goal: Goal, how: str) -> None:
        found = goal.found.base
        at = found if found.node and found.op != "scalar" else goal.reader
        self._consider((_PROOF if in_proof else _OUTLINE, _progress(attempt)), root, at, how)

    def lacks_result(self, root: Term, attempt: Attempt, position: int) -> None:
        how = f"nothing beside it gives result {position} of the pattern"
        self._consider((_OUTLINE, _progress(attempt)), root, None, how)

    def overlap(self, root: Term, owner: str) -> None:
        self._consider((_OUTLINE, 1), root, None, f"{owner} has already taken it")

    def other_types(self, root: Term, how: str) -> None:
        self._consider((_TYPES, 0), root, None, how)

    def other_shapes(self, root: Term, typing: Typing, traced: Terms | None) -> None:
        if self._score < (_TYPES, 0):
            types = ", ".join(f"{x.dtype}{list(x.shape)}" for x in typing.arguments)
            if traced is None:
                self.other_types(root, f"the pattern cannot be traced with ({types})")
            else:
                shapes = differ(f"a result of shape {traced.outputs[0].shape}", root.shape)
                self.other_types(root, f"for ({types}), {shapes}")

    def notes(self, verb: str, graph: Graph) -> Iterator[Note]:
        label, present = self._pattern.label, {node._lineage for node in graph.walk()}
        refusals = [note for lineage, note in self._refusals.items() if lineage in present]
        if self._fired:
            times = count(self._fired.total(), "time")
            yield Note(f"{label} {verb} {times}: {_lines(self._fired)}.")
        elif self._refusals:
            first = next(iter(self._refusals.values()))
            reason = first.message.partition("not applied: ")[2]
            yield Note(f"{label} never {verb}. The nearest miss ends in {first.node}: {reason}")
            refusals = [note for note in refusals if note is not first]
        else:
            yield Note(f"{label} never {verb}. {self._nearest_miss()}")
        if self._kept_derivatives:
            yield Note(
                f"{label} keeps the original's derivatives at {_lines(self._kept_derivatives)}, "
                "where the graph and the pattern differ in a custom derivative or a stop_gradient. "
                "To use the replacement's, write the pattern with the model's own function."
            )
        if self._crossed:
            yield Note(
                f"{label} reads a matrix product the other way round at {_lines(self._crossed)}: "
                "its left operand is the graph's right one. If the replacement needs to know "
                "which is which, give example_args for one example."
            )
        yield from refusals

    def _consider(self, score: tuple[int, int], root: Term, at: Term | None, how: str) -> None:
        if score > self._score:
            self._score, self._nearest = score, (root.node, at.node if at else None, how)

    def _nearest_miss(self) -> str:
        if self._score[0] <= _OUTLINE:
            self._search_for_parts()
        end, at, how = self._nearest
        if end is None:
            op = root_op(self._pattern.outline.outputs[0], self._pattern.literal)
            return f"Its pattern ends in {op}, and the graph has no {op}, nor any part before it."
        place = f", and differs at {at}" if at and str(at) != str(end) else ""
        return f"The nearest miss ends in {end}{place}: {how}."

    def _search_for_parts(self) -> None:
        """The index finds no miss that differs in the last operation, so look for the rest."""
        outline, literal = self._pattern.outline, self._pattern.literal
        step = outline_step(literal)
        for user in ancestors(outline.outputs[:1]):
            if not is_step(user, literal):
                continue
            for part in (core(operand, literal) for operand in user.operands):
                if part.op == "input" or not part.varies:
                    continue
                for space in self.searched:
                    for root in space.roots(root_op(part, literal), literal):
                        solved = next(solve(Attempt([Goal(part, root)]), step, _ignore), None)
                        if solved and (score := (_OUTLINE, _progress(solved))) > self._score:
                            after = _next_operation(root, space.terms(literal), literal)
                            how = differ(f"{user} next", after or "nothing more")
                            if after and after.op == user.op:
                                how = f"the pattern gives {user} other operands than the graph does"
                            self._consider(score, root, after, how)


def _ignore(attempt: Attempt, goal: Goal, how: str) -> None:
    pass


def _next_operation(term: Term, terms: Terms, literal: bool) -> Term | None:
    while users := terms.users.get(term):
        term = users[0]
        if core(term, literal) is term:
            return term
    return None


def _progress(attempt: Attempt) -> int:
    """How many of the pattern's operations have been paired."""
    wanted = {core(goal.wanted) for goal in attempt.done}
    return sum(term.op != "input" and not term.inside for term in wanted)


def _lines(lines: Counter[str]) -> str:
    shown = [line if n == 1 else f"{line} x{n:,}" for line, n in lines.most_common(_MAX_LINES)]
    more = len(lines) - len(shown)
    return ", ".join(shown) + (f" and {count(more, 'other line')}" if more else "")
