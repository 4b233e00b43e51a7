"""Rules that only move values."""

from collections.abc import Callable
from typing import Any

from jaxgraph._analysis.folding import UNCHANGING

from ..library import Tensor, op
from .rule import EngineRule, Site
from .tensors import along, constant, cut, pad, reshape, reverse, shape_of, transpose


def _broadcast_in_dim(site: Site, x: Tensor) -> Tensor:
    return along(x, site.params["broadcast_dimensions"], len(site.shape))


def _reshape(site: Site, x: Tensor) -> Tensor:
    return reshape(transpose(x, site.params.get("dimensions") or ()), site.shape)


def _slice(site: Site, x: Tensor) -> Tensor:
    starts, stops = site.params["start_indices"], site.params["limit_indices"]
    steps = site.params["strides"] or [1] * len(starts)
    return cut(x, dict(enumerate(map(slice, starts, stops, steps))))


def _split(site: Site, x: Tensor) -> list[Tensor]:
    axis, sizes = constant(site.params["axis"]), constant(site.params["sizes"])
    return list(op.variadic_split(x, axis, sizes).outputs())


def _stack(site: Site, *xs: Tensor) -> Tensor:
    axis = site.params["axis"]
    return op.concat([op.unsqueeze(x, constant(axis)) for x in xs], axis)


def _unstack(site: Site, x: Tensor) -> list[Tensor]:
    axis = site.params["axis"]
    pieces = op.split(x, constant(axis), shape_of(x)[axis]).outputs()
    return [reshape(piece, site.shape) for piece in pieces]


def _pad(site: Site, x: Tensor, value: Tensor) -> Tensor:
    config = site.params["padding_config"]
    for axis, (_, _, gap) in enumerate(config):
        if gap:
            shape = shape_of(x)
            widths = [(0, gap * (a == axis + 1)) for a in range(len(shape) + 1)]
            x = pad(op.unsqueeze(x, constant(axis + 1)), widths, value)
            x = reshape(x, (*shape[:axis], shape[axis] * (gap + 1), *shape[axis + 1 :]))
            x = cut(x, {axis: slice(shape[axis] * (gap + 1) - gap)})
    return pad(x, [(before, after) for before, after, _ in config], value) if config else x


def _tile(site: Site, x: Tensor) -> Tensor:
    # The engine's kernel writes nothing for a scalar.
    return x if shape_of(x) == site.shape else op.tile(x, constant(site.params["reps"]))


def _iota(site: Site) -> Tensor:
    raise AssertionError("a node with no operands is folded into a constant")


def _move(build: Callable[..., Tensor], **traits: Any) -> EngineRule:
    return EngineRule(build, kinds=None, exact=True, **traits)


RULES = {
    **dict.fromkeys(UNCHANGING, _move(lambda site, *xs: list(xs), elementwise=True)),
    "broadcast_in_dim": _move(_broadcast_in_dim, elementwise=True),
    "concatenate": _move(
        lambda site, *xs: op.concat(list(xs), site.params["dimension"]), takes_any_order=True
    ),
    "iota": _move(_iota),
    "pad": _move(_pad, takes_any_order=True),
    "reshape": _move(_reshape),
    "rev": _move(lambda site, x: reverse(x, site.params["dimensions"])),
    "slice": _move(_slice),
    "split": _move(_split),
    "squeeze": _move(lambda site, x: reshape(x, site.shape)),
    "stack": _move(_stack),
    "tile": _move(_tile),
    "transpose": _move(lambda site, x: transpose(x, site.params["permutation"])),
    "unstack": _move(_unstack),
}
