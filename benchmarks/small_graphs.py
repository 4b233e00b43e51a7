"""Random small networks, and the least recomputation for each budget by exhaustive search."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxgraph as jg
from jaxgraph._analysis.memory import DeviceModel
from jaxgraph.passes._remat.steps.schedules import Residuals
from jaxgraph.passes._remat.steps.search import KeptSearch


def network(seed: int, layers: int = 5) -> tuple[Callable[..., Any], list[Any], Any]:
    """The gradient of layers of unequal widths, some of which also read an earlier one."""
    random = np.random.default_rng(seed)
    widths = random.choice([8, 16, 24, 48, 96], layers + 1).tolist()
    skips = [
        int(random.integers(i)) if i and random.random() < 0.4 else None for i in range(layers)
    ]
    rows = [widths[i] + (0 if skip is None else widths[skip]) for i, skip in enumerate(skips)]

    def loss(weights: list[Any], x: Any) -> Any:
        states = [x]
        for w, skip in zip(weights, skips, strict=True):
            h = states[-1] if skip is None else jnp.concatenate([states[-1], states[skip]], 1)
            states.append(jnp.exp(h @ w))
        return states[-1].sum()

    shapes = [*zip(rows, widths[1:], strict=True), (512, widths[0])]
    *weights, x = (np.float32(random.normal(size=shape) / shape[0]) for shape in shapes)
    return jax.grad(loss), weights, x


def ratios(seed: int, layers: int = 5) -> Iterator[float]:
    """For each memory that some plan is the cheapest for: our repeated FLOPs over its own."""
    step, *args = network(seed, layers)
    residuals = Residuals(jg.trace(step, *args), DeviceModel("gpu"))
    values = [x for x in residuals.early if x not in residuals.fixed | residuals.unkept]
    subsets = itertools.product([False, True], repeat=len(values))
    plans = (residuals.schedule(itertools.compress(values, flags)) for flags in subsets)
    search, least = KeptSearch(residuals), np.inf
    for peak, cost in sorted({(plan.peak, plan.heavy) for plan in plans}):
        if cost < least:
            least, ours = cost, search.best(peak)
            yield (ours.heavy + 1) / (least + 1) if ours.peak <= peak else np.inf
