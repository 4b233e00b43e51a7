"""Recomputing a scan in chunks of steps."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxgraph._core import Node, Region
from jaxgraph._jax.subjaxprs import scan_counts

from .saved import step_bytes

ScanBody = Callable[[Any, Any], tuple[Any, Any]]


class Chunking(NamedTuple):
    """Chunks of each size in turn, one inside the next, are recomputed."""

    sizes: tuple[int, ...]
    need: int


def best_chunking(scan: Node, depth: int) -> Chunking:
    """The least memory if no step is recomputed more than `depth` times."""
    length = int(scan.params["length"])
    carry, step, _ = step_bytes(scan)

    def chunking(sizes: tuple[int, ...]) -> Chunking:
        counts = [-(-outer // inner) for outer, inner in zip((length, *sizes), sizes, strict=False)]
        return Chunking(sizes, sum(counts) * carry + (length, *sizes)[-1] * step)

    best = chunking(())
    for levels in range(1, depth + 1):
        # Each level costs the same at the optimum, counting the innermost steps as one level.
        fan_out = (length * max(step, 1) / max(carry, 1)) ** (1 / (levels + 1))
        fan_out = min(max(fan_out, 2), length ** (1 / levels))
        sizes: list[int] = []
        size = length
        while len(sizes) < levels and size > 1:
            sizes.append(size := _near_divisor(size, size / fan_out))
        candidate = chunking(tuple(sizes))
        if candidate.need < 0.9 * best.need:
            best = candidate
    return best


def _near_divisor(length: int, ideal: float) -> int:
    """A chunk size. Steps that are left over cost a copy of the inputs, so a divisor is better."""
    ideal = min(max(ideal, 1), length // 2)
    near = range(math.ceil(ideal / 1.5), min(math.floor(ideal * 1.5), length // 2) + 1)
    divisors = [size for size in near if length % size == 0]
    return min(divisors, key=lambda size: abs(size - ideal), default=round(ideal))


def in_chunks(region: Region, sizes: Sequence[int]) -> Callable[..., list[Any]]:
    """A replacement for a region that holds just one scan."""
    (scan,) = region.nodes
    (body,), (invariant_count, carry_count) = scan.bodies, scan_counts(scan.eqn)

    def chunked(_: Node, operands: list[Any]) -> list[Any]:
        invariants, rest = operands[:invariant_count], operands[invariant_count:]

        def step(carry: list[Any], row: list[Any]) -> tuple[list[Any], list[Any]]:
            results = body(*invariants, *carry, *row)
            return results[:carry_count], results[carry_count:]

        carry, ys = _scan(
            step, rest[:carry_count], rest[carry_count:], scan.params["length"], sizes, scan
        )
        return [*carry, *ys]

    return lambda *inputs: region._run(inputs, chunked)


def _scan(
    step: ScanBody, carry: Any, xs: Any, length: int, sizes: Sequence[int], scan: Node
) -> Any:
    reverse = scan.params["reverse"]
    if not sizes or length == 1:
        return lax.scan(step, carry, xs, length, reverse, scan.params["unroll"])
    size, inner = min(sizes[0], length), sizes[1:]
    count, extra = divmod(length, size)
    chunked = slice(extra, None) if reverse else slice(length - extra)
    left_over = slice(extra) if reverse else slice(length - extra, None)

    def chunk(carry: Any, rows: Any) -> Any:
        return _scan(step, carry, rows, size, inner, scan)

    # XLA merges nothing across a loop, so the checkpoint needs no barrier.
    recomputed = jax.checkpoint(chunk, prevent_cse=False)
    rows = [x[chunked].reshape(count, size, *x.shape[1:]) for x in xs]
    carry, ys = lax.scan(recomputed, carry, rows, count, reverse)
    ys = [y.reshape(count * size, *y.shape[2:]) for y in ys]
    if extra:
        carry, last = _scan(step, carry, [x[left_over] for x in xs], extra, inner, scan)
        ys = [jnp.concatenate([b, a] if reverse else [a, b]) for a, b in zip(ys, last, strict=True)]
    return carry, ys
