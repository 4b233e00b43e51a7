"""Spelling a matmul so that XLA's CPU backend transposes nothing inside a loop over blocks.

Its kernels take [batch, rows, summed] times [batch, summed, columns], and copy any other layout.
Copying a block of scores costs several times what multiplying by it does.
"""

from collections.abc import Sequence
from typing import Any

from jax import lax
from jax.extend.core import JaxprEqn

from jaxgraph._jax.equations import replay, unusual_shapes
from jaxgraph._jax.types import size_of


def in_kernel_layout(eqn: JaxprEqn, operands: Sequence[Any]) -> Sequence[Any]:
    """The largest array keeps its layout. The others are transposed, which can be done once."""
    sizes, precision = [*map(size_of, (*eqn.invars, *eqn.outvars))], eqn.params["precision"]
    # Only such an algorithm has settings that belong to one side.
    if unusual_shapes(eqn) or isinstance(precision, lax.DotAlgorithm):
        return replay(eqn, operands)
    summed, batch = (list(map(list, pair)) for pair in eqn.params["dimension_numbers"])
    free = [
        [d for d in range(x.ndim) if d not in s + b]
        for x, s, b in zip(operands, summed, batch, strict=True)
    ]
    largest = max(range(3), key=lambda place: (sizes[place], place))
    left = 0
    if largest < 2 and summed[largest] and free[largest]:
        left = largest if max(summed[largest]) > max(free[largest]) else 1 - largest
    right, arrays = 1 - left, list(operands)
    orders = {
        left: batch[left] + free[left] + summed[left],
        right: batch[right] + summed[right] + free[right],
    }
    for side in {0, 1} - {largest}:
        arrays[side] = lax.transpose(arrays[side], orders[side])
        summed[side], batch[side] = ([*map(orders[side].index, x[side])] for x in (summed, batch))
    numbers = tuple((tuple(dims[left]), tuple(dims[right])) for dims in (summed, batch))
    precision = precision[::-1] if left and type(precision) is tuple else precision
    (result,) = replay(
        eqn, [arrays[left], arrays[right]], dimension_numbers=numbers, precision=precision
    )
    if not left:
        return [result]
    lead, middle = len(batch[0]), len(batch[0]) + len(free[1])
    return [
        lax.transpose(result, [*range(lead), *range(middle, result.ndim), *range(lead, middle)])
    ]
