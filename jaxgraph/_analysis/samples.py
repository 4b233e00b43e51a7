"""Made-up inputs on which a model's results are finite and depend on all of its work."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var

from jaxgraph._core import Graph
from jaxgraph._jax.subjaxprs import subjaxprs
from jaxgraph._jax.types import aval_of
from jaxgraph._primitives import CONTRACTIONS, MOVES, terms_per_result

_KEEP_SCALE = MOVES | {"dynamic_slice"}
_ROOTS_AND_LOGS = ("sqrt", "rsqrt", "log")


class Recipe(NamedTuple):
    # The range of floats that are not operands of a matmul or convolution.
    floats: tuple[float, float]
    # Whether those operands take both signs. They are scaled so that a deep network neither
    # overflows nor fades.
    signed: bool
    # The share of masks that is set. Other integers that are not ids count up to `most` there.
    ones: float
    most: int = 1


# Each is tamer than the one before. Variances and rates must be positive, all ones masks no row
# out, and all zeros fits any table.
TAME = (
    Recipe((0.25, 1), True, 0.75),
    Recipe((0.25, 1), True, 1.0),
    Recipe((0.25, 1), False, 1.0),
    Recipe((0.25, 1), False, 0.0),
)
WIDE = Recipe((-3, 3), True, 0.75, most=7)
LARGE = Recipe((100, 1000), False, 1.0)


def samples(graph: Graph, inputs: Sequence[Var], recipes: Sequence[Recipe]) -> Iterator[list[Any]]:
    """For each recipe, seeded NumPy arrays for these inputs. The others count as constants."""
    jaxpr = graph.jaxpr.jaxpr
    roles = _Roles()
    origins: dict[Var, Var | None] = dict.fromkeys((*jaxpr.constvars, *jaxpr.invars))
    roles.find(jaxpr, origins | {v: v for v in inputs}, {v: {v} for v in inputs})
    for recipe in recipes:
        rng = np.random.default_rng(0)
        yield [roles.sample(rng, value, recipe) for value in inputs]


def cotangents(types: Sequence[Any]) -> list[Any]:
    rng = np.random.default_rng(1)
    return [_signed(rng.random(t.shape, np.float32), 1.0).astype(t.dtype) for t in types]


def is_telling(results: Sequence[Any]) -> bool:
    """False if a result is NaN or wholly infinite, which anything wrong could match."""
    arrays = [np.asarray(x) for x in results if is_inexact(x) and x.size]
    return all(np.isfinite(x).any() and not np.isnan(x).any() for x in arrays)


def is_inexact(array: Any) -> bool:
    return bool(jnp.issubdtype(array.dtype, jnp.inexact))


def _signed(uniform: Any, scale: float) -> Any:
    return np.asarray((uniform - 0.5) * (math.sqrt(12) * scale))


class _Roles:
    """What the graph does with each input."""

    def __init__(self) -> None:
        self._scales: dict[Var, float] = {}
        self._rows: dict[Var, int] = {}
        self._positive: set[Var] = set()

    def sample(self, rng: np.random.Generator, value: Var, recipe: Recipe) -> Any:
        aval = aval_of(value)
        if jnp.issubdtype(aval.dtype, jax.dtypes.extended):
            return jnp.zeros(aval.shape, aval.dtype)
        uniform = rng.random(aval.shape, np.float32)
        if value in self._rows and recipe.ones:
            rows = min(self._rows[value], jnp.iinfo(aval.dtype).max)
            values = rng.integers(0, max(rows, 1), aval.shape)
        elif not is_inexact(aval):
            values = (uniform < recipe.ones) * rng.integers(1, recipe.most + 1, aval.shape)
        elif (scale := self._scales.get(value)) is None:
            low, high = recipe.floats
            low = max(low, 0.25) if value in self._positive else low
            values = low + (high - low) * uniform
        else:
            values = _signed(uniform, scale) if recipe.signed else (uniform + 0.5) * scale**2
        return np.asarray(values, aval.dtype)

    def find(
        self, jaxpr: Jaxpr, origins: dict[Var, Var | None], sources: dict[Var, set[Var]]
    ) -> None:
        """`origins` gives the input that a value is a view of, or None for a constant. `sources`
        gives the inputs that it comes from through steps that keep its dtype and mix nothing."""
        for eqn in jaxpr.eqns:
            name = eqn.primitive.name
            operands = {i: v for i, v in enumerate(eqn.invars) if not isinstance(v, Literal)}
            known = {i: origins[v] for i, v in operands.items() if v in origins}
            behind = {i: sources[v] for i, v in operands.items() if v in sources}
            if name in _KEEP_SCALE and 0 in known:
                origins.update(dict.fromkeys(eqn.outvars, known[0]))
            elif name in CONTRACTIONS and known:
                # Real weights have their scale already. Two inputs share the work of having one.
                scale = (
                    1.0
                    if None in known.values()
                    else max(terms_per_result(eqn), 1) ** (-0.5 / len(known))
                )
                for value in filter(None, known.values()):
                    self._scales[value] = min(scale, self._scales.get(value, 1.0))
            self._follow(eqn, behind, sources)
            for body in subjaxprs(eqn):
                inner = list(enumerate(body.invars, len(eqn.invars) - len(body.invars)))
                self.find(
                    body,
                    {v: known[i] for i, v in inner if i in known},
                    {v: behind[i] for i, v in inner if i in behind},
                )

    def _follow(
        self, eqn: JaxprEqn, behind: dict[int, set[Var]], sources: dict[Var, set[Var]]
    ) -> None:
        name = eqn.primitive.name
        if name == "gather":
            shape = aval_of(eqn.invars[0]).shape
            axes = eqn.params["dimension_numbers"].start_index_map
            rows = min((shape[axis] for axis in axes), default=1)
            for value in behind.get(1, ()):
                if jnp.issubdtype(aval_of(value).dtype, jnp.integer):
                    self._rows[value] = min(rows, self._rows.get(value, rows))
        elif name in _ROOTS_AND_LOGS:
            self._positive.update(behind.get(0, ()))
        elif behind and name in (*_KEEP_SCALE, "add", "select_n", "jit"):
            sources.update(dict.fromkeys(eqn.outvars, set().union(*behind.values())))
