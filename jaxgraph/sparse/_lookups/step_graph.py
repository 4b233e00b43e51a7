"""The graph of a function whose first inputs are a state, made ready for finding its tables."""

from collections import defaultdict
from collections.abc import Hashable

import numpy as np
from jax.extend.core import Literal, Var

from jaxgraph._analysis import index
from jaxgraph._analysis.sameness import SameValues
from jaxgraph._core import Graph
from jaxgraph._jax.types import Value

from .candidates import Candidates
from .straighten import straightened


class StepGraph:
    """Its first `count` inputs are a state's arrays, and its first `kept` results the next's."""

    def __init__(self, graph: Graph, count: int, kept: int = 0) -> None:
        self.original = graph
        self.candidates = Candidates(graph, range(count))
        self.graph = graph = straightened(graph, self.candidates.shapes)
        self.index = index(graph)
        self.before = graph.inputs[:count]
        self.after, self.rest = graph.outputs[:kept], graph.outputs[kept:]
        self.positions = {var: position for position, var in enumerate(self.before)}
        self._places: dict[Var, list[int]] = defaultdict(list)
        for position, pair in enumerate(zip(self.before, self.after, strict=False)):
            for var in pair:
                if isinstance(var, Var):
                    self._places[var].append(position)
        self._is_same = SameValues(self.index)
        self._identities: dict[Var, Var] = {}
        self._distinct: dict[Hashable, list[Var]] = defaultdict(list)

    def places_of(self, var: Var) -> list[int]:
        """Where in the state it lies, before the step or after."""
        return self._places.get(var, [])

    def identify(self, value: Value) -> Hashable:
        """A key that is equal only for values that are proved equal."""
        if isinstance(value, Literal):
            return value.aval, np.asarray(value.val).tobytes()
        if value not in self._identities:
            others = self._distinct[value.aval]
            self._identities[value] = next((x for x in others if self._is_same(x, value)), value)
            others += [value] * (self._identities[value] is value)
        return self._identities[value]
