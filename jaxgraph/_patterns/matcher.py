"""Finding the matches of one pattern, level by level."""

import itertools
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import jax

from jaxgraph._core import Node

from .findings import Findings
from .level import Level
from .match import Match
from .outline import core, outline_step, root_op
from .pattern import Pattern, ancestors
from .proof import Binding, argument_goals, binding_of, proof_step, root_goal
from .search import Attempt, Goal, solve
from .signatures import Signature, signatures
from .terms import Term, Terms

# Given the nodes that compute a match, says why it must not be taken, if it must not.
Veto = Callable[[list[Node]], str | None]
_MAX_OUTLINES = 64
_NEIGHBOURS = 16


class Matcher:
    """Serves one run of a pass: traces depend on JAX's settings, and findings on the graph."""

    def __init__(self, pattern: Pattern) -> None:
        self.pattern = pattern
        self.findings = Findings(pattern)
        self._traces: dict[Signature, Terms | None] = {}
        self._step = outline_step(pattern.literal)

    def matches(self, level: Level, veto: Veto = lambda nodes: None) -> Iterator[Match]:
        """The matches among the free nodes, in order. Each is taken as it is found."""
        literal = self.pattern.literal
        self.findings.searched.append(level)
        for root in level.roots(root_op(self.pattern.outline.outputs[0], literal), literal):
            if root.node not in level.taken and (match := self._match_at(level, root, veto)):
                yield match
            elif root.node in level.taken and level.taken[root.node] != self.pattern.label:
                self.findings.overlap(root, level.taken[root.node])

    def _match_at(self, level: Level, root: Term, veto: Veto) -> Match | None:
        tried: set[object] = set()
        refusal = None
        outlines = self._outlines(level, Attempt([]), (), root)
        for outline, roots in itertools.islice(outlines, _MAX_OUTLINES):
            if not any(term.node in level.live for term in roots):
                continue
            for signature in self._signatures(outline, root):
                if (roots, signature) in tried:
                    continue
                tried.add((roots, signature))
                for traced, proof in self._proofs(signature, roots):
                    result = self._claim(level, traced, proof, roots, signature, veto)
                    if isinstance(result, Match):
                        return result
                    refusal = refusal or result
        if refusal:
            self.findings.refuse(root, refusal)
        return None

    def _outlines(
        self, level: Level, attempt: Attempt, roots: tuple[Term, ...], root: Term
    ) -> Iterator[tuple[Attempt, tuple[Term, ...]]]:
        """The loose matches with `root` as the pattern's next result."""
        outputs = self.pattern.outline.outputs
        start, roots = attempt.fork([Goal(outputs[len(roots)], root)]), (*roots, root)
        for solved in solve(start, self._step, partial(self.findings.miss, roots[0], False)):
            if len(roots) == len(outputs):
                yield solved, roots
                continue
            self.findings.lacks_result(roots[0], solved, len(roots))
            for other in self._candidates(level, solved, outputs[len(roots)], root):
                if other not in roots and other.node not in level.taken:
                    yield from self._outlines(level, solved, roots, other)

    def _candidates(self, level: Level, solved: Attempt, output: Term, near: Term) -> list[Term]:
        """Where a further result may be: downstream of something that is already matched."""
        literal = self.pattern.literal
        op, users = root_op(output, literal), level.terms(literal).users
        paired = {core(goal.wanted, literal): core(goal.found, literal) for goal in solved.done}
        depth = {output: 0}
        for term in ancestors([output]):
            if term in paired and term.varies and paired[term].op != "scalar":
                found = _downstream(paired[term], depth[term], users, literal)
                return [x for x in found if x.value and x.node and root_op(x, literal) == op]
            for operand in filter(None, (*term.operands, term.inside)):
                depth.setdefault(operand, depth[term] + _counts(term, literal))

        def position(term: Term) -> int:
            return level.position[term.node] if term.node else 0

        everywhere = level.roots(op, literal)
        middle = bisect_left(everywhere, position(near), key=position)
        nearby = everywhere[max(0, middle - _NEIGHBOURS) : middle + _NEIGHBOURS]
        return sorted(nearby, key=lambda term: abs(position(term) - position(near)))

    def _signatures(self, outline: Attempt, root: Term) -> list[Signature]:
        pattern, batch = self.pattern, None
        if pattern.has_examples:
            batch = root.shape[: max(0, len(root.shape) - len(pattern.outline.outputs[0].shape))]
        found = signatures(outline, pattern.outline.inputs, batch, pattern.literal)
        if not found:
            self.findings.other_types(root, "its arguments have other ranks than example_args")
        return found

    def _proofs(
        self, signature: Signature, roots: Sequence[Term]
    ) -> Iterator[tuple[Terms, Attempt]]:
        if signature not in self._traces:
            self._traces[signature] = self.pattern.traced(signature)
        traced = self._traces[signature]
        if traced is None or [x.shape for x in traced.outputs] != [x.shape for x in roots]:
            self.findings.other_shapes(roots[0], signature, traced)
            return
        start = Attempt(list(map(root_goal, traced.outputs, roots)))
        step = partial(proof_step, any_order=bool(signature.batch))
        for proof in solve(start, step, partial(self.findings.miss, roots[0], True)):
            if proof.bound.keys() == set(traced.inputs):
                yield traced, proof

    def _claim(
        self,
        level: Level,
        traced: Terms,
        proof: Attempt,
        roots: Sequence[Term],
        signature: Signature,
        veto: Veto,
    ) -> Match | str:
        bound, kept = {}, set()
        for goal in argument_goals(proof):
            binding = bound[goal.wanted.base] = binding_of(goal)
            if binding.base.op != "scalar":
                layout = (goal.wanted.base.shape, binding.axes)
                same = [x for x in goal.found.views() if x.value and (x.shape, x.axes) == layout]
                kept.update([binding.base, *same[-1:]])
        bindings = [bound[argument] for argument in traced.inputs]
        computed = [
            goal.found.base.node
            for goal in proof.done
            if goal.wanted.varies and goal.wanted.base.op != "input" and goal.found.base.node
        ]
        terms = level.terms(self.pattern.literal)
        nodes = level.enclose(terms, [*(x.node for x in roots if x.node), *computed], roots, kept)
        if isinstance(nodes, str):
            return nodes
        if reason := self._declined(bindings, signature) or veto(computed):
            return reason
        if reason := level.take(nodes, self.pattern.label):
            return reason
        keeps_derivatives = any(goal.opened for goal in proof.done)
        return Match(self.pattern, nodes, roots, bindings, signature, terms, keeps_derivatives)

    def _declined(self, bindings: Sequence[Binding], signature: Signature) -> str | None:
        if (condition := self.pattern.condition) is None:
            return None
        arguments = [
            base.constant
            if base.op == "scalar" and not (x.shape or any(x.mapped))
            else jax.ShapeDtypeStruct(x.shape, x.dtype)
            for (base, _), x in zip(bindings, signature.arguments, strict=True)
        ]
        try:
            verdict = self.pattern.flat(condition)(*arguments)
        except Exception as error:
            error.add_note(
                f"This was raised by the condition of {self.pattern.label}, given {arguments}. "
                "Only a scalar that is written in the graph has a value there."
            )
            raise
        if verdict:
            return None
        reason = getattr(verdict, "reason", None)
        return f"its condition declined: {reason}" if reason else "its condition is false there"


def _counts(term: Term, literal: bool) -> bool:
    return core(term, literal) is term and not term.inside


def _downstream(
    start: Term, steps: int, users: dict[Term, list[Term]], literal: bool
) -> list[Term]:
    reached, queue = {start: 0}, [start]
    for term in queue:
        for user in users.get(term, ()):
            if user not in reached and (depth := reached[term] + _counts(user, literal)) <= steps:
                reached[user] = depth
                queue.append(user)
    return queue
