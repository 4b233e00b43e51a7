"""Finding the matches of one pattern in a graph or body."""

import itertools
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import jax

from jaxgraph._core import Node

from . import sides
from .findings import Findings
from .match import Match
from .pattern import Pattern
from .proof import Binding, argument_goals, binding_of, proof_step, root_goal
from .search import Attempt, Goal, outline_step, solve
from .space import SearchSpace
from .terms import Term, Terms, ancestors, core, is_step, root_op
from .typings import Shape, Typing, typings

# Given the nodes that compute a match, says why it must not be taken, if it must not.
Veto = Callable[[list[Node]], str | None]
_MAX_OUTLINES = 64
_NEIGHBOURS = 16
_MAX_REORDERED_RANK = 5
_CROSSED = (
    "the graph has the operands of its matrix product the other way round, and the replacement "
    "treats them differently. Write the product in the model's order, such as w @ x for Equinox"
)
_AMBIGUOUS = (
    "either operand of its matrix product could bind either argument, a batch would swap them, and "
    "the replacement treats them differently. Give example_args for one example, and spell the "
    "product as the model does"
)


class _Reading(NamedTuple):
    """One way in which the pattern equals the graph."""

    roots: Sequence[Term]
    typing: Typing
    traced: Terms
    proof: Attempt
    order: tuple[int, ...] | None


class Matcher:
    """Serves one run of a pass: traces depend on JAX's settings, and findings on the graph."""

    def __init__(self, pattern: Pattern) -> None:
        self.pattern = pattern
        self.findings = Findings(pattern)
        self._traces: dict[Typing, Terms | None] = {}
        self._step = outline_step(pattern.literal)
        self._is_plain = sides.is_plain_matmul(pattern)

    def matches(self, space: SearchSpace, veto: Veto = lambda nodes: None) -> Iterator[Match]:
        """The matches among the free nodes, in order. Each is taken as it is found."""
        literal = self.pattern.literal
        self.findings.searched.append(space)
        for root in space.roots(root_op(self.pattern.outline.outputs[0], literal), literal):
            if root.node not in space.taken and (match := self._match_at(space, root, veto)):
                yield match
            elif root.node in space.taken and space.taken[root.node] != self.pattern.label:
                self.findings.overlap(root, space.taken[root.node])

    def _match_at(self, space: SearchSpace, root: Term, veto: Veto) -> Match | None:
        refusal = None
        for reading in self._readings(space, root):
            if self._changes_with_batching(space, root, reading):
                refusal = _AMBIGUOUS
                break
            if self._is_wrong_way_round(reading):
                refusal = refusal or _CROSSED
                continue
            result = self._claim(space, reading, veto)
            if isinstance(result, Match):
                return result
            refusal = result if refusal in (None, _CROSSED) else refusal
        if refusal:
            self.findings.refuse(root, refusal)
        return None

    def _readings(self, space: SearchSpace, root: Term) -> Iterator[_Reading]:
        """The proofs that end in `root`, those that give its axes in its own order first."""
        tried: dict[tuple[tuple[Term, ...], Typing], None] = {}
        outlines = self._outlines(space, Attempt([]), (), root)
        for outline, roots in itertools.islice(outlines, _MAX_OUTLINES):
            if not any(term.node in space.index.live for term in roots):
                continue
            for typing in self._typings(outline, root):
                if (roots, typing) not in tried:
                    tried[roots, typing] = None
                    yield from self._proofs(typing, roots, None)
        # vmap leaves a matmul's batch axes where they fall, and a result can be transposed.
        for roots, typing in tried if self._is_plain and not self.pattern.has_examples else ():
            if (traced := self._traces[typing]) is not None:
                for order in _orders(traced.outputs[0].shape, root.shape):
                    for reading in self._proofs(typing, roots, order):
                        proof = reading.proof
                        is_bare = sides.matmuls(proof) and not sides.other_arguments(proof)
                        if is_bare and not sides.is_crossed(proof):
                            yield reading

    def _is_wrong_way_round(self, reading: _Reading) -> bool:
        """Whether it crosses a matmul where that matters, and nothing in the pattern asks to."""
        if not (self._is_plain and sides.is_crossed(reading.proof)):
            return False
        rank, examples = len(reading.roots[0].shape), self.pattern.has_examples
        if any(examples or len(x.shape) < rank for x in sides.other_arguments(reading.proof)):
            return False  # A bias shows which operand has the features.
        return not self._treats_alike(reading)

    def _changes_with_batching(self, space: SearchSpace, root: Term, reading: _Reading) -> bool:
        """Whether it has the written order, where a batch would give the other, and it matters."""
        if sides.is_crossed(reading.proof):
            return False
        matmuls = sides.matmuls(reading.proof)
        if self._is_plain and not sides.other_arguments(reading.proof):
            turns = any(sides.is_einsum_of_one_example(x, reading.traced) for x in matmuls)
        else:  # In a batch, a bias or a reduction ties the features to the right operand.
            turns = any(map(sides.is_matrix_by_vector, matmuls)) and any(
                sides.is_crossed(other.proof) for other in self._readings(space, root)
            )
        return turns and not self._treats_alike(reading)

    def _treats_alike(self, reading: _Reading) -> bool:
        matmuls = sides.matmuls(reading.proof)
        return sides.treats_alike(self.pattern, reading.typing, reading.traced, matmuls)

    def _outlines(
        self, space: SearchSpace, attempt: Attempt, roots: tuple[Term, ...], root: Term
    ) -> Iterator[tuple[Attempt, tuple[Term, ...]]]:
        """The loose matches with `root` as the pattern's next result."""
        outputs = self.pattern.outline.outputs
        start, roots = attempt.fork([Goal(outputs[len(roots)], root)]), (*roots, root)
        for solved in solve(start, self._step, partial(self.findings.miss, roots[0], False)):
            if len(roots) == len(outputs):
                yield solved, roots
                continue
            self.findings.lacks_result(roots[0], solved, len(roots))
            for other in self._candidates(space, solved, outputs[len(roots)], root):
                if other not in roots and other.node not in space.taken:
                    yield from self._outlines(space, solved, roots, other)

    def _candidates(
        self, space: SearchSpace, solved: Attempt, output: Term, near: Term
    ) -> list[Term]:
        """Where a further result may be: downstream of something that is already matched."""
        literal = self.pattern.literal
        op, users = root_op(output, literal), space.terms(literal).users
        paired = {core(goal.wanted, literal): core(goal.found, literal) for goal in solved.done}
        depth = {output: 0}
        for term in ancestors([output]):
            if term in paired and term.varies and paired[term].op != "scalar":
                found = _downstream(paired[term], depth[term], users, literal)
                return [x for x in found if x.value and x.node and root_op(x, literal) == op]
            for operand in filter(None, (*term.operands, term.inside)):
                depth.setdefault(operand, depth[term] + is_step(term, literal))

        def position(term: Term) -> int:
            return space.index.positions[term.node] if term.node else 0

        everywhere = space.roots(op, literal)
        middle = bisect_left(everywhere, position(near), key=position)
        nearby = everywhere[max(0, middle - _NEIGHBOURS) : middle + _NEIGHBOURS]
        return sorted(nearby, key=lambda term: abs(position(term) - position(near)))

    def _typings(self, outline: Attempt, root: Term) -> list[Typing]:
        pattern, batch = self.pattern, None
        if pattern.has_examples:
            batch = root.shape[: max(0, len(root.shape) - len(pattern.outline.outputs[0].shape))]
        found = typings(outline, pattern.outline.inputs, batch, pattern.literal)
        if not found:
            self.findings.other_types(root, "its arguments have other ranks than example_args")
        return found

    def _proofs(
        self, typing: Typing, roots: Sequence[Term], order: tuple[int, ...] | None
    ) -> Iterator[_Reading]:
        if typing not in self._traces:
            self._traces[typing] = self.pattern.traced(typing)
        traced = self._traces[typing]
        shapes = [tuple(x.shape[axis] for axis in order) if order else x.shape for x in roots]
        if traced is None or [x.shape for x in traced.outputs] != shapes:
            self.findings.other_shapes(roots[0], typing, traced)
            return
        start = Attempt(list(map(partial(root_goal, order=order), traced.outputs, roots)))
        step = partial(proof_step, any_order=bool(typing.batch))
        for proof in solve(start, step, partial(self.findings.miss, roots[0], True)):
            if proof.bound.keys() == set(traced.inputs):
                yield _Reading(roots, typing, traced, proof, order)

    def _claim(self, space: SearchSpace, reading: _Reading, veto: Veto) -> Match | str:
        roots, typing, traced, proof, order = reading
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
        terms = space.terms(self.pattern.literal)
        nodes = space.enclose(terms, [*(x.node for x in roots if x.node), *computed], roots, kept)
        if isinstance(nodes, str):
            return nodes
        if reason := self._declined(bindings, typing) or veto(computed):
            return reason
        if reason := space.take(nodes, self.pattern.label):
            return reason
        keeps_derivatives = any(goal.opened for goal in proof.done)
        return Match(
            self.pattern,
            nodes,
            roots,
            bindings,
            typing,
            terms,
            keeps_derivatives,
            order,
            sides.is_crossed(proof),
        )

    def _declined(self, bindings: Sequence[Binding], typing: Typing) -> str | None:
        if (condition := self.pattern.condition) is None:
            return None
        arguments = [
            base.constant
            if base.op == "scalar" and not (x.shape or any(x.mapped))
            else jax.ShapeDtypeStruct(x.shape, x.dtype)
            for (base, _), x in zip(bindings, typing.arguments, strict=True)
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


def _orders(wanted: Shape, found: Shape) -> list[tuple[int, ...]]:
    """The transposes that take the shape `found` to `wanted`."""
    if len(found) > _MAX_REORDERED_RANK:
        return []
    orders = itertools.islice(itertools.permutations(range(len(found))), 1, None)
    return [order for order in orders if tuple(found[axis] for axis in order) == wanted]


def _downstream(
    start: Term, steps: int, users: dict[Term, list[Term]], literal: bool
) -> list[Term]:
    reached, queue = {start: 0}, [start]
    for term in queue:
        for user in users.get(term, ()):
            if user not in reached and (depth := reached[term] + is_step(user, literal)) <= steps:
                reached[user] = depth
                queue.append(user)
    return queue
