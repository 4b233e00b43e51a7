"""Which attention cuDNN can run, and how its arrays are laid out for the kernel.

Nothing is run to decide that, since the card may be absent while planning.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import lax

from jaxgraph._core import Graph, Region
from jaxgraph._jax.types import shape_of
from jaxgraph.partition import Decline

from .axes import Axis, Layout, Role, flat, having, volume
from .kernel import GRID_LIMIT, Kernel
from .search import Attention
from .shortcut import shortcut
from .standard import Standard, as_standard
from .terms import Term
from .tiles import Tile

_HALVES = ("bfloat16", "float16")
_PRESETS = (lax.DotAlgorithmPreset.BF16_BF16_F32, lax.DotAlgorithmPreset.F16_F16_F32)
# What cuDNN can differentiate on every card that it serves.
_MAX_WIDTH, _WIDTH_STEP = 128, 8


def through_cudnn(
    attention: Attention, level: Graph, region: Region, elsewhere: Callable[..., Sequence[Any]]
) -> Callable[..., list[Any]] | Decline:
    """A replacement for the region, which runs `elsewhere` wherever the kernel cannot run."""
    if obstacle := _obstacle(attention, region):
        return Decline(obstacle)
    if isinstance(standard := as_standard(attention, level), Decline):
        return standard
    terms, result = (standard.query, standard.key, standard.value), attention.result
    *layouts, result_layout = _layouts(standard, result)
    if obstacle := _past_limits(*map(_shape, layouts)):
        return Decline(obstacle)
    kernel = Kernel(standard.scale, standard.is_causal)
    # These make the scale and the mask, which are known to be constant.
    others = [v for v in dict.fromkeys(region.inputs) if all(v is not t.value for t in terms)]

    def plain(constants: Sequence[Any], *qkv: Any) -> Any:
        values = dict(zip(others, constants, strict=True))
        for term, layout, array in zip(terms, layouts, qkv, strict=True):
            values[term.value] = _from_kernel(array, term, layout)
        output, *_ = elsewhere(*(values[value] for value in region.inputs))
        return _for_kernel(output, result, result_layout)

    def fused(*inputs: Any) -> list[Any]:
        values = dict(zip(region.inputs, inputs, strict=True))
        qkv = [_for_kernel(values[t.value], t, x) for t, x in zip(terms, layouts, strict=True)]
        output = shortcut(plain, kernel, [values[value] for value in others], qkv)
        return [_from_kernel(output, result, result_layout)] * len(region.outputs)

    return fused


def _obstacle(attention: Attention, region: Region) -> str | None:
    result = attention.result.value
    products = [term for term in attention.terms if term.kind == "product"]
    dtypes = {x.value.aval.dtype.name for term in products for x in term.operands}
    if len(dtypes) > 1 or dtypes.isdisjoint(_HALVES) or result.aval.dtype.name not in dtypes:
        return "its products are not all in bfloat16 or all in float16"
    if not all(map(_has_usual_precision, products)):
        return "it asks for a precision of its own"
    if set(region.outputs) != {result}:
        return "a statistic of its rows is needed too"
    mesh = jax.sharding.get_abstract_mesh()
    if 0 < len(mesh.manual_axes) < len(mesh.axis_names):
        return "it is in a shard_map over only some axes of its mesh"
    return None


def _has_usual_precision(product: Term) -> bool:
    precision = product.node and product.node.params["precision"]
    return precision is None or precision in _PRESETS or type(precision) is tuple


def _past_limits(q: Sequence[int], k: Sequence[int], v: Sequence[int]) -> str | None:
    *_, queries, _, group, width = q
    if k != v:
        return "its keys and values differ in width"
    if width > _MAX_WIDTH or width % _WIDTH_STEP:
        return f"its heads are {width} wide, not a multiple of {_WIDTH_STEP} up to {_MAX_WIDTH}"
    if queries % 2 or k[-3] % 2:
        return f"it has {queries:,} queries and {k[-3]:,} keys, and JAX needs both to be even"
    if group > GRID_LIMIT:
        return f"more than {GRID_LIMIT:,} heads share their keys"
    return None


def _layouts(standard: Standard, result: Term) -> list[Layout]:
    """Of the kernel's queries, keys, values and result."""
    written = flat(standard.query.layout)
    *group, tokens = sorted(having(Role.QUERY, written))
    # The last axis of the batch is taken for the heads, unless it is the array's first.
    batch = having(Role.BATCH, written)
    heads = batch[-1:]
    if heads == written[:1] or volume([*heads, *group]) > GRID_LIMIT:
        heads = ()
    examples = tuple((axis,) for axis in batch if axis not in heads)

    def axes(role: Role, term: Term) -> tuple[Axis, ...]:
        return tuple(sorted(having(role, flat(term.layout))))

    q, output = (
        (*examples, (tokens,), heads, tuple(group), axes(Role.FEATURE, term))
        for term in (standard.query, result)
    )
    k, v = (
        (*examples, axes(Role.KEY, term), heads, axes(Role.FEATURE, term))
        for term in (standard.key, standard.value)
    )
    return [q, k, v, output]


def _shape(layout: Layout) -> tuple[int, ...]:
    return tuple(map(volume, layout))


def _for_kernel(array: Any, term: Term, layout: Layout) -> Any:
    return Tile.of(array, term.layout).arranged(layout, _shape(layout))


def _from_kernel(array: Any, term: Term, layout: Layout) -> Any:
    return Tile.of(array, layout).arranged(term.layout, shape_of(term.value))
