"""The scopes and the Python frames around each node, from the traced function down.

JAX records them only from the start of a body, and loses or repeats some in a derivative.
"""

import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from types import CodeType
from typing import TypeAlias

from jaxgraph._attrs import is_attr_scope
from jaxgraph._jax.names import REPEATED, Callers, Frame, callers_of, scopes_of
from jaxgraph._jax.subjaxprs import is_checkpoint

from .tree import NestedNode, NodeTree
from .weights import Steps

_Parents: TypeAlias = dict[NestedNode, NestedNode | None]

# Equinox names only a layer's class, and einsum opens a scope with its subscripts.
_UNTELLING = re.compile(rf"{REPEATED}|eqx\.nn\..*|[\w. ]*(,[\w., ]*(->[\w. ]*)?|->[\w. ]*)")


def whole_callers(tree: NodeTree) -> tuple[dict[NestedNode, Callers], _Parents]:
    """Also the node that each was written in, which it may since have been moved out of."""
    found = {nested: callers_of(nested.node.eqn) for nested in tree.nodes}
    parents = {nested: nested.parent for nested in tree.nodes}
    for body in (tree.top, *(body for nested in tree.nodes for body in nested.children)):
        for nested, loop, start in _hoisted(body, found):
            parents[nested] = loop
            found[nested] = Callers(found[nested].frames[start:], False, found[nested][2])
    starts = {x: _first_functions(x, found) for x in tree.nodes if is_checkpoint(x.node.eqn)}
    for nested in _parents_first(parents):
        if (parent := parents[nested]) and not (own := found[nested]).is_whole:
            outer = found[parent]
            has_scopes = own.has_module_scopes or outer.has_module_scopes
            found[nested] = Callers(outer.frames + own.frames, outer.is_whole, has_scopes)
    lost = {code: found[x].frames for x, codes in reversed(starts.items()) for code in codes}
    for nested, own in found.items() if lost else ():
        found[nested] = own._replace(frames=_restored(own.frames, lost))
    return found, parents


def _first_functions(holder: NestedNode, callers: Mapping[NestedNode, Callers]) -> set[CodeType]:
    inside = (callers[nested] for nested in holder.children[0])
    return {found.frames[0].code for found in inside if found.frames and not found.is_whole}


def _restored(
    frames: tuple[Frame, ...], lost: Mapping[CodeType, tuple[Frame, ...]]
) -> tuple[Frame, ...]:
    """A checkpoint's forward pass is inlined without the frames that its backward pass keeps."""
    for depth, frame in enumerate(frames):
        if len(outer := lost.get(frame.code, ())) > depth and outer[:depth] == frames[:depth]:
            others = {code: x for code, x in lost.items() if code is not frame.code}
            return _restored(outer + frames[depth:], others)
    return frames


def _hoisted(
    body: Sequence[NestedNode], callers: Mapping[NestedNode, Callers]
) -> Iterator[tuple[NestedNode, NestedNode, int]]:
    """A derivative moves what is the same in each iteration ahead of its loop, and drops the
    loop's names from it. Gives such a node, its loop, and the place of its frame of the body."""
    for position, loop in enumerate(body):
        if loop.node.op == "scan" and loop.is_differentiated:
            starts = _first_functions(loop, callers)
            for nested in itertools.takewhile(
                lambda x: not x.is_differentiated, reversed(body[:position])
            ):
                frames = enumerate(callers[nested].frames)
                if (start := next((i for i, x in frames if x.code in starts), None)) is not None:
                    yield nested, loop, start


def _parents_first(parents: _Parents) -> list[NestedNode]:
    def depth(nested: NestedNode | None) -> int:
        return depth(parents[nested]) + 1 if nested else 0

    return sorted(parents, key=depth)


def whole_scopes(parents: _Parents) -> tuple[dict[NestedNode, Steps], set[NestedNode]]:
    """The scopes that a user would know, and the nodes that a checkpoint computes again."""
    found: dict[NestedNode, Steps] = {}
    recomputed = set()
    for nested in _parents_first(parents):
        own, parent = scopes_of(nested.node.eqn), parents[nested]
        if REPEATED in own or parent in recomputed:
            recomputed.add(nested)
        names = tuple(x for x in own if not (is_attr_scope(x) or _UNTELLING.fullmatch(x)))
        found[nested] = (*found[parent], *names) if parent else names
    whole = {names for nested, names in found.items() if nested.phase != "backward"}
    forward = {names[:n] for names in whole for n in range(len(names) + 1)}
    for nested, names in found.items():
        if names not in forward:
            found[nested] = next((x for x in _without_echoes(names) if x in forward), names)
    return found, recomputed


def _without_echoes(names: Steps) -> Iterator[Steps]:
    """JAX repeats the scopes around a checkpoint or a custom derivative in its backward pass."""
    for start in range(len(names)):
        for end in range(start + 1, len(names)):
            if names[start:end] == names[end : 2 * end - start]:
                yield (shorter := names[:start] + names[end:])
                yield from _without_echoes(shorter)
