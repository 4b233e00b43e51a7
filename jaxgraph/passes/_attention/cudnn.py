"""Handing a standard attention to cuDNN, with its arrays arranged as the kernel takes them."""

from collections.abc import Callable, Sequence
from typing import Any

from jaxgraph._core import Region
from jaxgraph._jax.types import shape_of
from jaxgraph.partition.backends._cudnn import FlashKernel, flash_attention, limits

from .axes import Axis, Dims, Role, flat, having, volume
from .search import Attention
from .standard import StandardAttention
from .terms import ScoreTerm
from .tiles import Tile


def obstacle_in_region(attention: Attention, region: Region) -> str | None:
    """Why cuDNN cannot run it, even if it is standard."""
    result = attention.result.value
    matmuls = [node for node in attention.nodes if node.op == "dot_general"]
    if obstacle := limits.precision_obstacle(matmuls, result):
        return obstacle
    if set(region.outputs) != {result}:
        return "a statistic of its rows is needed too"
    return limits.mesh_obstacle()


def obstacle_in_shapes(attention: Attention, standard: StandardAttention) -> str | None:
    q, k, v, _ = map(_shape, _kernel_dims(standard, attention.result))
    return limits.shape_obstacle(q, k, v)


def through_cudnn(
    attention: Attention,
    standard: StandardAttention,
    region: Region,
    elsewhere: Callable[..., Sequence[Any]],
) -> Callable[..., list[Any]]:
    """A replacement for the region, which runs `elsewhere` wherever the kernel cannot run."""
    terms, result = (standard.query, standard.key, standard.value), attention.result
    *qkv_dims, result_dims = _kernel_dims(standard, result)
    kernel = FlashKernel(standard.scale, standard.is_causal)
    # These make the scale and the mask, which are known to be constant.
    others = [v for v in dict.fromkeys(region.inputs) if all(v is not t.value for t in terms)]

    def plain(constants: Sequence[Any], *qkv: Any) -> Any:
        values = dict(zip(others, constants, strict=True))
        for term, dims, array in zip(terms, qkv_dims, qkv, strict=True):
            values[term.value] = _from_kernel(array, term, dims)
        output, *_ = elsewhere(*(values[value] for value in region.inputs))
        return _for_kernel(output, result, result_dims)

    def fused(*inputs: Any) -> list[Any]:
        values = dict(zip(region.inputs, inputs, strict=True))
        qkv = [_for_kernel(values[t.value], t, x) for t, x in zip(terms, qkv_dims, strict=True)]
        output = flash_attention(plain, kernel, [values[value] for value in others], qkv)
        return [_from_kernel(output, result, result_dims)] * len(region.outputs)

    return fused


def _kernel_dims(standard: StandardAttention, result: ScoreTerm) -> list[Dims]:
    """Of the kernel's queries, keys, values and result."""
    written = flat(standard.query.dims)
    *group, tokens = sorted(having(Role.QUERY, written))
    # The last axis of the batch is taken for the heads, unless it is the array's first.
    batch = having(Role.BATCH, written)
    heads = batch[-1:]
    if heads == written[:1] or volume([*heads, *group]) > limits.GRID_LIMIT:
        heads = ()
    examples = tuple((axis,) for axis in batch if axis not in heads)

    def axes(role: Role, term: ScoreTerm) -> tuple[Axis, ...]:
        return tuple(sorted(having(role, flat(term.dims))))

    q, output = (
        (*examples, (tokens,), heads, tuple(group), axes(Role.FEATURE, term))
        for term in (standard.query, result)
    )
    k, v = (
        (*examples, axes(Role.KEY, term), heads, axes(Role.FEATURE, term))
        for term in (standard.key, standard.value)
    )
    return [q, k, v, output]


def _shape(dims: Dims) -> tuple[int, ...]:
    return tuple(map(volume, dims))


def _for_kernel(array: Any, term: ScoreTerm, dims: Dims) -> Any:
    return Tile.of(array, term.dims).arranged(dims, _shape(dims))


def _from_kernel(array: Any, term: ScoreTerm, dims: Dims) -> Any:
    return Tile.of(array, dims).arranged(term.dims, shape_of(term.value))
