"""Which instance of a module made a node, in libraries that open no scope for it.

Flax nnx and Equinox leave only Python frames, and those are the same for every layer of a loop.
But a layer reads its own weights, whose path names it. Other nodes go with their neighbours.
"""

import bisect
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import NamedTuple

from jax.extend.core import Var

from jaxgraph._jax.names import Frame
from jaxgraph._jax.types import variables

from .tree import NestedNode
from .weights import Steps


class ModuleCall(NamedTuple):
    """A frame of a module's `__call__`."""

    site: Hashable
    """The same for all calls that come through the same lines."""
    frame: Frame


Stacks = Mapping[NestedNode, Sequence[ModuleCall]]


def module_calls(frames: tuple[Frame, ...]) -> list[ModuleCall]:
    return [ModuleCall((frames[:i], x.code), x) for i, x in enumerate(frames) if x.is_module]


def instance_paths(
    stacks: Stacks, weights: Mapping[Var, Steps], reversed_nodes: set[NestedNode]
) -> dict[NestedNode, Steps]:
    """The path of each node's innermost module. One without weights is named by its class.

    `reversed_nodes` are those that run in the opposite order to their source.
    """
    owners = _owners(stacks, weights)
    lengths: dict[Hashable, int] = {}
    for nested, owner in owners.items():
        # Each module is one attribute of the module that calls it.
        for above, call in enumerate(reversed(stacks[nested])):
            lengths[call.site] = max(1, min(len(owner) - above, lengths.get(call.site, len(owner))))
    roots = {owner[: lengths[stacks[nested][0].site]] for nested, owner in owners.items()}
    roots = {x for x in roots if not any(x[:n] in roots for n in range(len(x)))}
    owners |= dict(_backward_owners(stacks, owners))
    anchors: dict[Hashable, list[NestedNode]] = defaultdict(list)
    for nested in sorted(owners, key=lambda x: x.number):
        for call in stacks[nested]:
            anchors[call.site, nested in reversed_nodes].append(nested)

    def path_of(nested: NestedNode) -> Steps:
        calls, is_reversed = stacks[nested], nested in reversed_nodes
        classes = tuple(call.frame.title for call in calls)
        for depth, call in reversed(list(enumerate(calls))):
            if near := anchors[call.site, is_reversed] or anchors[call.site, not is_reversed]:
                owner = owners[_in_same_call(nested, near, stacks, depth, is_reversed)]
                # One of several models keeps its own name.
                root = next((len(x) for x in roots if owner[: len(x)] == x), 1)
                hidden = root - (len(roots) > 1)
                return (*(owner[hidden : lengths[call.site]] or classes[:1]), *classes[depth + 1 :])
        return classes

    return {nested: path_of(nested) for nested in stacks}


def _owners(stacks: Stacks, weights: Mapping[Var, Steps]) -> dict[NestedNode, Steps]:
    """The path of the module whose weight a node reads, for those that read one."""
    reads = {
        nested: [weights[x] for x in variables(nested.node.inputs) if len(weights.get(x, ())) > 1]
        for nested in stacks
        if not nested.children and nested.phase != "update"
    }
    # A batch has paths too. The model is the argument of which a module reads the most arrays.
    arrays: dict[Hashable, dict[str, set[Steps]]] = defaultdict(lambda: defaultdict(set))
    for nested, paths in reads.items():
        for path in paths:
            arrays[stacks[nested][0].site][path[0]].add(path)
    models = {site: max(found, key=lambda x: len(found[x])) for site, found in arrays.items()}
    return {
        nested: _without_streams(path[:-1])
        for nested, paths in reads.items()
        for path in paths
        if path[0] == models[stacks[nested][0].site]
    }


def _without_streams(path: Steps) -> Steps:
    """An nnx dropout layer reads the key in its `rngs`, which is no module."""
    return path[: path.index("rngs", 1)] if "rngs" in path[1:] else path


def _backward_owners(
    stacks: Stacks, owners: Mapping[NestedNode, Steps]
) -> Iterator[tuple[NestedNode, Steps]]:
    """A weight's gradient does not read the weight, but what the weight was multiplied by."""
    readers: dict[Hashable, set[Steps]] = defaultdict(set)
    for nested, owner in owners.items():
        for value in variables(nested.node.inputs):
            readers[stacks[nested][-1], value].add(owner)
    for nested, calls in stacks.items():
        if nested.phase == "backward" and nested not in owners:
            for value in variables(nested.node.inputs):
                if len(found := readers.get((calls[-1], value), set())) == 1:
                    yield nested, min(found)


def _in_same_call(
    nested: NestedNode, anchors: list[NestedNode], stacks: Stacks, depth: int, is_reversed: bool
) -> NestedNode:
    """Of the anchors before and after it, the nearer one that no new call lies between."""

    def is_apart(other: NestedNode) -> tuple[bool, int]:
        later = other.number - nested.number
        further = stacks[other][depth].frame.offset - stacks[nested][depth].frame.offset
        return later * (-further if is_reversed else further) < 0, abs(later)

    place = bisect.bisect_left(anchors, nested.number, key=lambda x: x.number)
    return min(anchors[max(place - 1, 0) : place + 1], key=is_apart)
