"""The scopes of a train step's boxes: forward, loss, backward and update, and then modules."""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from jax.extend.core import Var

from jaxgraph._analysis.module_paths import ModulePath
from jaxgraph._analysis.tree import NestedNode, NodeTree
from jaxgraph._analysis.weights import Steps, weight_paths
from jaxgraph._jax.subjaxprs import CALL
from jaxgraph._jax.types import is_float, shape_of, variables
from jaxgraph._primitives import multiplies

from .nesting import common_start


class Arrangement:
    """The scopes that each node is drawn in, and the order of the nodes."""

    def __init__(self, tree: NodeTree, paths: Mapping[NestedNode, ModulePath]) -> None:
        self._paths = paths
        self.scopes = {x: (x.phase,) * tree.has_backward + paths[x].modules for x in tree.nodes}
        self._layers = _layers_of_weights(tree, paths) if tree.has_backward else {}

    def arranged(self, body: Sequence[NestedNode]) -> list[NestedNode]:
        """The nodes in an order that they could run in. Call it before asking for their scopes."""
        if (
            body
            and (parent := body[0].parent)
            and (parent.is_differentiated or parent.phase == "update")
        ):
            return list(body)
        arranged: list[NestedNode] = []
        for is_update, group in itertools.groupby(
            _update_last(body), lambda x: x.phase == "update"
        ):
            run = list(group)
            if not is_update and any(x.phase == "backward" for x in run):
                self._mark_phases(run)
            arranged += self._by_layer(run) if is_update else run
        return arranged

    def _mark_phases(self, run: Sequence[NestedNode]) -> None:
        start = next(i for i, x in enumerate(run) if x.phase == "backward")
        end = 1 + max((i for i, x in enumerate(run) if x.phase == "forward"), default=-1)
        # A pass may compute the loss together with its gradient, and then they are one group.
        joined = run[start:end]
        if any(multiplies(x.node.eqn) and not (x.node.region or x.node.op == CALL) for x in joined):
            joined = []
        loss = self._loss(run[:start], joined) if start else []
        lines = {self._paths[x].steps for x in loss if not self._paths[x].modules}
        for nested in run[start:]:
            if nested.phase == "backward":  # also what it computes again
                self._rename(nested, "backward", *["loss"] * (self._paths[nested].steps in lines))
        for nested in loss:
            self._rename(nested, "loss")

    def _rename(self, nested: NestedNode, *phase: str) -> None:
        for inner in nested.walk():
            self.scopes[inner] = (*phase, *self._paths[inner].modules)

    def _loss(
        self, forward: Sequence[NestedNode], joined: Sequence[NestedNode]
    ) -> list[NestedNode]:
        """What follows the model, or else the last function, if it comes down to one number."""

        def is_model(nested: NestedNode) -> bool:
            frames = self._paths[nested].frames
            return multiplies(nested.node.eqn) or bool(frames and frames[-1].is_module)

        def part_of(nested: NestedNode) -> Steps:
            path = self._paths[nested]
            is_own_line = not path.modules and len(path.steps) == 2 and path.steps[0] == outermost
            return path.steps[: 1 + is_own_line]

        outermost = self._paths[forward[-1]].steps[0]
        parts = [list(part) for _, part in itertools.groupby(forward, part_of)]
        tail = list(itertools.takewhile(lambda part: not any(map(is_model, part)), parts[::-1]))
        tail = tail or parts[-1:] * (not joined)
        nodes = [*itertools.chain(*tail), *joined]
        is_scalar = any(is_float(v) and not shape_of(v) for x in nodes for v in x.node.outputs)
        return nodes if is_scalar and len(tail) < len(parts) else []

    def _by_layer(self, update: Sequence[NestedNode]) -> Iterator[NestedNode]:
        """An optimizer goes over all weights many times. Here what serves several layers comes
        first, then the work for each layer, and last what serves none."""
        serves: dict[Var, set[Steps]] = defaultdict(set)
        groups: dict[Steps | bool, list[NestedNode]] = defaultdict(list)
        for nested in reversed(update):
            reads = variables(nested.node.inputs)
            layers = {self._layers[value] for value in reads if value in self._layers}
            layers.update(*(serves[value] for value in nested.node.outputs))
            for value in reads:
                # Two are enough to tell that it serves several.
                serves[value] = set(sorted(serves[value] | layers)[:2])
            groups[min(layers) if len(layers) == 1 else bool(layers)].append(nested)
        order = {layer: rank for rank, layer in enumerate(dict.fromkeys(self._layers.values()))}
        for key in sorted(
            groups, key=lambda x: -1 if x is True else order.get(x or ("",), len(order))
        ):
            for nested in reversed(groups[key]):
                for inner in nested.walk():
                    path = self._paths[nested]
                    names = path.modules or path.functions[-1:] * (not path.line)
                    self.scopes[inner] = ("update", *(names if isinstance(key, bool) else key))
                yield nested


def _update_last(body: Sequence[NestedNode]) -> list[NestedNode]:
    """A pass may have put parts of the backward pass off until the update needs them."""
    needed: set[Var] = set()
    early, late = [], []
    for nested in reversed(body):
        if nested.phase == "update" and needed.isdisjoint(nested.node.outputs):
            late.append(nested)
        else:
            early.append(nested)
            needed.update(variables(nested.node.inputs))
    return [*reversed(early), *reversed(late)]


def _layers_of_weights(tree: NodeTree, paths: Mapping[NestedNode, ModulePath]) -> dict[Var, Steps]:
    """For each input of the forward pass, the module that first reads it, or else its own path."""
    weights = weight_paths(tree, {})
    readers: dict[Steps, Steps] = {}
    for nested in tree.nodes:
        if nested.phase == "forward" and nested.is_differentiated and not nested.children:
            for value in variables(nested.node.inputs):
                if value in weights and is_float(value):
                    readers.setdefault(weights[value], paths[nested].modules)
    shared = len(common_start([path[:-1] for path in readers] or [()]))
    names = {path: found or path[shared:-1] or path[-1:] for path, found in readers.items()}
    by_path = defaultdict(list)
    for value, path in weights.items():
        by_path[path].append(value)
    return {value: name for path, name in names.items() for value in by_path[path]}
