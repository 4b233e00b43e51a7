"""Replacing a standard attention, and its gradient, by calls that cuDNN or a band can speed up."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import ClosedJaxpr, Var

from jaxgraph._core.call import Call
from jaxgraph._jax.interpreter import Values
from jaxgraph._jax.meshes import on_automatic_axes
from jaxgraph._jax.tracing import of_some
from jaxgraph._jax.types import conform, dtype_of
from jaxgraph.partition.backends._cudnn import FlashAttention, FlashKernel, MaskedKernel, limits
from jaxgraph.passes._blocks.callee import Blocked, Blocking
from jaxgraph.passes._blocks.flatten import flattened
from jaxgraph.passes._blocks.tiling import Tiled

from .arrays import KernelArrays
from .reference import PlainAttention, Streamed
from .standard import Output, Role, StandardAttention


class FusedAttention:
    """What identical layers share. Its functions take the inputs of `attention.flat`, by number."""

    def __init__(self, attention: StandardAttention, blocking: Blocking) -> None:
        self.attention, self._blocking = attention, blocking
        self._arrays = KernelArrays(attention)
        self.result = next((x for x in attention.outputs if x.role is Role.RESULT), None)
        self.gradients = [x for x in attention.outputs if x is not self.result]
        typed = self.result or attention.cotangent
        assert typed
        fills = [term.fill for term in attention.logits.terms]
        band = None
        if attention.band and attention.is_only_band:
            band = attention.band, max(-jnp.inf if fill is None else fill for fill in fills)
        self._plain = PlainAttention(
            attention.logits.scale,
            tuple(term.fill for term in self._arrays.terms),
            band,
            attention.precisions,
            dtype_of(typed.value),
        )
        self._flash: FlashAttention | None = None
        self._traced: dict[Any, ClosedJaxpr] = {}

    def cudnn_obstacle(self) -> str | None:
        *terms, q, k, v = self._arrays.shapes()
        dtypes = dtype_of(self.attention.query.value), self._plain.dtype
        has_bias_gradient = any(x.role is Role.BIAS_GRADIENT for x in self.gradients)
        return (
            limits.precision_obstacle(dtypes, self._plain.precisions)
            or limits.mesh_obstacle()
            or limits.shape_obstacle(q, k, v)
            or (limits.bias_gradient_obstacle(terms) if has_bias_gradient else None)
        )

    def use_cudnn(self) -> None:
        a, plain = self.attention, self._plain
        window = a.band if a.band and a.band < a.lengths[a.key_axis] else None
        kernel = MaskedKernel(FlashKernel(plain.scale, bool(a.band), window), plain.fills)
        self._flash = FlashAttention(self._in_blocks, kernel)

    @property
    def has_small_terms(self) -> bool:
        """Whether no mask or bias runs along both the queries and the keys."""
        return all(1 in shape[-2:] for shape in self._arrays.shapes()[:-3])

    @property
    def is_streamed(self) -> bool:
        is_float32 = dtype_of(self.attention.query.value) == jnp.float32
        return is_float32 and self._plain.is_streamed and self._blocking.block_size is None

    def plan(self, platform: str) -> Tiled | None:
        """How it runs without cuDNN."""
        a = self.attention
        dtypes = [bool if x.fill is not None else jnp.float32 for x in self._arrays.terms]
        dtypes += [dtype_of(a.query.value)] * 3
        types = map(jax.ShapeDtypeStruct, self._arrays.shapes(), dtypes)
        traced = jax.make_jaxpr(lambda *xs: self._plain(xs[:-3], *xs[-3:]))(*types)
        plan = self._blocking.plan(flattened(traced), platform)
        return plan if isinstance(plan, Tiled) else None

    def forward(self, slots: tuple[int, ...]) -> ClosedJaxpr:
        """The result from these inputs, and the log-sum-exp if the backward kernel will want it."""

        def run(whole: Values) -> list[Any]:
            assert self.result
            operands = self._arrays.operands(whole)
            if self._flash and self.gradients:
                result, rows = self._flash.saving(*operands)
                return [self._arrays.as_written(result, self.result), rows]
            return [self._arrays.as_written(self._attend(*operands), self.result)]

        return self._trace("forward", run, slots, (), [self.result])

    def backward(self, slots: tuple[int, ...], saved: Sequence[Var]) -> ClosedJaxpr:
        """The gradients, from these inputs and then the results of `forward`, if it has two."""

        def run(whole: Values, *kept: Any) -> list[Any]:
            arrays = self._arrays
            operands, cotangent = arrays.operands(whole), arrays.cotangent(whole)
            cotangent = cotangent.astype(self._plain.dtype)
            varying = sorted(set(map(arrays.operand_of, self.gradients)))
            if self._flash and self.result and kept:
                result = arrays.result_for_kernel(kept[0], self.result)
                found = self._flash.backward(varying, *operands, result, kept[1], cotangent)
            else:
                function = of_some(self._attend, operands, varying)
                found = jax.vjp(function, *(operands[place] for place in varying))[1](cotangent)
            by_operand = dict(zip(varying, found, strict=True))
            return [arrays.as_written(by_operand[arrays.operand_of(x)], x) for x in self.gradients]

        return self._trace("backward", run, slots, saved, self.gradients)

    def _attend(self, *operands: Any) -> Any:
        return (
            self._flash(*operands)[0]
            if self._flash
            else self._in_blocks(operands[:-3], *operands[-3:])
        )

    def _in_blocks(self, terms: Sequence[Any], *qkv: Any) -> Any:
        reference = jax.make_jaxpr(lambda *xs: self._plain(xs[:-3], *xs[-3:]))(*terms, *qkv)
        callee = (
            Streamed(self._blocking, scale=self._plain.scale)
            if self.is_streamed
            else Blocked(self._blocking)
        )
        return Call(callee, reference)(*terms, *qkv)[0]

    def _trace(
        self,
        name: str,
        run: Callable[..., list[Any]],
        slots: tuple[int, ...],
        saved: Sequence[Var],
        outputs: Sequence[Output | None],
    ) -> ClosedJaxpr:
        flat = self.attention.flat
        inputs, results = [flat.inputs[slot] for slot in slots], [x.value for x in outputs if x]

        def of_arrays(*arrays: Any) -> list[Any]:
            given = [*flat._closed_over.items(), *zip(inputs, arrays, strict=False)]
            return run(Values(given), *arrays[len(inputs) :])

        def typed(*arrays: Any) -> list[Any]:
            found = on_automatic_axes(of_arrays, results)(*arrays)
            return [*map(conform, found, (x.aval for x in results)), *found[len(results) :]]

        if (name, slots) not in self._traced:
            self._traced[name, slots] = jax.make_jaxpr(typed)(*(x.aval for x in (*inputs, *saved)))
        return self._traced[name, slots]
