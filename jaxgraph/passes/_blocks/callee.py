"""The call that runs its reference in blocks. Its derivatives are the reference's, in blocks too.

The blocks are chosen when it is lowered, since only then are the platform and the devices known.
"""

import dataclasses
from collections.abc import Callable, Sequence
from functools import partial
from numbers import Integral
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import ClosedJaxpr
from jax.interpreters import ad

from jaxgraph._analysis import Index, index
from jaxgraph._core import Graph, Node
from jaxgraph._core.call import Call, Callee, Flat, Target
from jaxgraph._core.edit import without_dead_nodes
from jaxgraph._errors import GraphError
from jaxgraph._jax.equations import without_tracers
from jaxgraph._jax.meshes import on_automatic_axes
from jaxgraph._jax.source import current_line, short
from jaxgraph._jax.subjaxprs import equations
from jaxgraph._jax.tracing import jvp_keeping_zeros
from jaxgraph._jax.types import aval_of, varying_axes
from jaxgraph._primitives import terms_per_result

from .chains import WideChain, find_chains
from .flatten import flattened
from .loops import run_in_blocks
from .tiling import Tiled, plan_tiling, sizes_for


def checked_block_size(size: object, owner: str, unit: str) -> int | None:
    if size is None:
        return None
    if isinstance(size, bool) or not isinstance(size, Integral) or size < 1:
        raise GraphError(
            f"{owner} at {short(current_line())} cannot use block_size={size!r}. "
            f"Give the number of {unit} in a block, 1 or more, or leave it out."
        )
    return int(size)


class Blocking(NamedTuple):
    """What a pass wants cut."""

    maker: str
    is_seed: Callable[[Index, Node], bool]
    least_chain: int
    """The fewest numbers in a chain that is cut."""
    block_size: int | None = None
    least_growth: int = 0
    """How many times as long as its matmul is deep both long axes of a chain must be."""
    shrink: int = 1
    """How many times smaller than the fastest blocks its own are, to fit a budget."""

    def is_large(self, chain: WideChain) -> bool:
        seed = chain.seeds[0]
        depth = terms_per_result(seed.eqn) if seed.op == "dot_general" else 1
        return chain.size >= self.least_chain and min(chain.lengths) >= self.least_growth * depth

    def chains(self, flat: Graph) -> list[WideChain]:
        """Those that could be cut, the largest first."""
        facts = index(flat)
        chains = find_chains(facts, partial(self.is_seed, facts))
        return sorted((x for x in chains if not x.escapes), key=lambda x: -x.size)

    def plan(self, flat: Graph, platform: str, shards: int = 1) -> Tiled | Node | None:
        """As `plan_tiling`, for the largest chain of a flattened graph."""
        if not (chains := self.chains(flat)) or not self.is_large(chains[0]):
            return None
        return plan_tiling(
            index(flat), chains[0], sizes_for(platform, self.shrink), self.block_size, shards
        )


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Blocked(Callee):
    blocking: Blocking
    loss: int | None = None
    """A scalar result whose gradient is computed together with it, so that nothing is redone."""
    scratch: int | None = None
    """The bytes that it holds while it runs, if the pass has worked that out."""

    is_editable = derives_from_reference = True

    @property
    def maker(self) -> str:  # type: ignore[override]
        return self.blocking.maker

    def implementation(self, call: Call, target: Target) -> Flat:
        flat = flattened(call.reference, target)
        function: Flat = call.run_reference
        platform = "cpu" if target.is_only("cpu") else "gpu"
        # A derivative may have more chains than its function. One that is cut is hidden in loops.
        for done in range(len(self.blocking.chains(flat))):
            if done:
                traced = jax.make_jaxpr(function)(*call.reference.in_avals)
                flat = without_dead_nodes(Graph.from_jaxpr(traced))
            if not isinstance(plan := self.blocking.plan(flat, platform, target.shards), Tiled):
                break
            run = partial(run_in_blocks, flat, plan.tiling, (platform, target.shards) == ("cpu", 1))
            function = on_automatic_axes(run, flat.outputs)
        return function

    def scratch_bytes(self, call: Call, platform: str) -> int | None:
        if self.scratch is not None:
            return self.scratch
        plan = self.blocking.plan(flattened(call.reference), platform)
        return plan.scratch_bytes(platform) if isinstance(plan, Tiled) else None

    def remake(self, function: Flat) -> Flat:
        def blocked(*operands: Any) -> list[Any]:
            traced = jax.make_jaxpr(lambda *xs: list(function(*xs)))(*operands)
            reference, closed_over = without_tracers(traced)
            return Call(Blocked(self.blocking), reference)(*closed_over, *operands)

        return blocked

    def jvp(self, call: Call, primals: Sequence[Any], tangents: Sequence[Any]) -> Any:
        moving = [place for place, t in enumerate(tangents) if type(t) is not ad.Zero]
        slopes: list[Any] = [ad.Zero(aval.to_tangent_aval()) for aval in call.reference.out_avals]
        loss = self.loss if self._has_early_gradient(call.reference, moving) else None
        nonzero: list[int] = []

        def push_forward(*operands: Any) -> list[Any]:
            given = dict(zip(moving, operands[len(primals) :], strict=True))
            inputs = [given.get(place, t) for place, t in enumerate(tangents)]
            _, found = jvp_keeping_zeros(call.run_reference, operands[: len(primals)], inputs)
            nonzero.extend(i for i, t in enumerate(found) if type(t) is not ad.Zero and i != loss)
            return [found[i] for i in nonzero]

        given = [tangents[place] for place in moving]
        if len(slopes) > (loss is not None):
            found = self.remake(push_forward)(*primals, *given)
            for place, slope in zip(nonzero, found, strict=True):
                slopes[place] = slope
        if loss is None:
            return call(*primals), slopes
        results = self.remake(partial(_with_gradient, call, loss, moving))(*primals)
        pairs = zip(results[len(slopes) :], given, strict=True)
        dtype = results[loss].dtype
        wide = jnp.promote_types(dtype, jnp.float32)
        shares = [(g.astype(wide) * t.astype(wide)).sum() for g, t in pairs]
        slopes[loss] = sum(shares[1:], shares[0]).astype(dtype)
        return results[: len(slopes)], slopes

    def _has_early_gradient(self, reference: ClosedJaxpr, moving: Sequence[int]) -> bool:
        """The gradient is scaled by the cotangent afterwards, so that must change nothing."""
        if self.loss is None:
            return False
        eqns = [inner for eqn in reference.eqns for inner in equations(eqn)]
        types = [aval_of(value) for eqn in eqns for value in eqn.outvars]
        # A scaled loss is what keeps a float16 gradient from underflowing.
        has_range = all(
            jnp.finfo(aval.dtype).nexp >= 8 and jnp.issubdtype(aval.dtype, jnp.floating)
            for aval in types
            if jnp.issubdtype(getattr(aval, "dtype", bool), jnp.inexact)
        )
        # A backward rule of the user's, such as clipping, need not be linear.
        is_linear = all(eqn.primitive.name != "custom_vjp_call" for eqn in eqns)
        axes = varying_axes(reference.out_avals[self.loss])
        is_local = all(varying_axes(reference.in_avals[place]) == axes for place in moving)
        return has_range and is_linear and is_local


def _with_gradient(call: Call, loss: int, moving: Sequence[int], *operands: Any) -> list[Any]:
    def value(*inputs: Any) -> tuple[Any, list[Any]]:
        results = call.run_reference(*inputs)
        return results[loss], results

    gradients, results = jax.grad(value, tuple(moving), has_aux=True)(*operands)
    return [*results, *gradients]
