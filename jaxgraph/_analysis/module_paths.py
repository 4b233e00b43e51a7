"""What a user calls the part of the model that made each node."""

import itertools
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping
from types import CodeType
from typing import NamedTuple

from jax.extend.core import Var

from jaxgraph._jax.names import Frame
from jaxgraph._jax.source import short

from .context import whole_callers, whole_scopes
from .instances import instance_paths, module_calls
from .tree import NestedNode, NodeTree
from .weights import KeyPath, Steps, weight_paths

_COMPREHENSIONS = ("<genexpr>", "<listcomp>", "<dictcomp>")


class ModulePath(NamedTuple):
    modules: Steps
    """The named scopes and the modules around the node, outermost first."""
    functions: Steps
    """The plain functions within the innermost of those."""
    line: str
    """The file and line, for a node that is in no module."""
    frames: tuple[Frame, ...]

    @property
    def steps(self) -> Steps:
        return tuple(filter(None, (*self.modules, *self.functions, self.line))) or ("(unnamed)",)

    def __str__(self) -> str:
        return "/".join(self.steps)


def module_paths(
    tree: NodeTree, closed_over: Mapping[Var, tuple[str, KeyPath]] | None = None
) -> dict[NestedNode, ModulePath]:
    """`closed_over` is as for `weight_paths`."""
    callers, parents = whole_callers(tree)
    scopes, recomputed = whole_scopes(parents)
    stacks = {
        nested: calls
        for nested, found in callers.items()
        if not found.has_module_scopes and (calls := module_calls(found.frames))
    }
    instances: dict[NestedNode, Steps] = {}
    if stacks:
        backward = {nested for nested in stacks if nested.phase == "backward"}
        weights = weight_paths(tree, closed_over or {})
        instances = instance_paths(stacks, weights, backward - recomputed)

    # A function that all nodes of a scope are in lies outside the scope, and tells nothing more.
    is_model = {x: x.is_differentiated or parents[x] is not x.parent for x in tree.nodes}
    shared: dict[Hashable, set[CodeType]] = {}
    for nested, found in callers.items():
        if nested.phase != "backward" and (codes := {frame.code for frame in found.frames}):
            inner = (scopes[nested][:n] for n in range(1, len(scopes[nested]) + 1))
            for group in (is_model[nested], *inner):
                shared[group] = shared.get(group, codes) & codes
    tails = {}
    for nested, (frames, _, _) in callers.items():
        modules = (*scopes[nested], *instances.get(nested, ()))
        outside = shared.get(scopes[nested] or is_model[nested], set())
        known = (x.code in outside or (x.is_module and nested in instances) for x in frames)
        start = max((depth + 1 for depth, is_known in enumerate(known) if is_known), default=0)
        # Plain code always names its function.
        start = start if modules else min(start, len(frames) - 1)
        line = "" if modules else frames[-1].source if frames else nested.node.source
        tails[nested] = _Tail(modules, frames, start, line)
    paths = _named(set(tails.values()))
    return {nested: paths[tail] for nested, tail in tails.items()}


class _Tail(NamedTuple):
    modules: Steps
    frames: tuple[Frame, ...]
    start: int
    """The first of the frames that lies within the modules."""
    line: str

    def calls(self) -> Iterator[tuple[Hashable, str, str]]:
        """For each function: a key for its calls from one caller, its name, and the line."""
        start = max(self.start, 0)
        for depth, frame in enumerate(self.frames[start:], start):
            codes = tuple(x.code for x in self.frames[max(start - 1, 0) : depth + 1])
            line = self.frames[depth - 1].source.rpartition(":")[2] if depth else ""
            if frame.code.co_name not in _COMPREHENSIONS:
                yield (self.modules, codes), frame.title, line


def _named(tails: set[_Tail]) -> dict[_Tail, ModulePath]:
    """A function that its caller calls from several lines is told apart by the line."""
    calls = {tail: list(tail.calls()) for tail in tails}
    lines: dict[Hashable, set[str]] = defaultdict(set)
    for key, _, line in itertools.chain(*calls.values()):
        lines[key].add(line)
    paths = {}
    for tail, found in calls.items():
        names = tuple(f"{x} (line {n})" if n and len(lines[key]) > 1 else x for key, x, n in found)
        paths[tail] = ModulePath(tail.modules, names, tail.line and short(tail.line), tail.frames)
    return paths
