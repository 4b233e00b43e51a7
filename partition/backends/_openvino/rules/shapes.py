"""Rules that only move values."""

from collections.abc import Callable

import numpy as np

from ..library import Tensor, op
from .rule import Rule, Site
from .tensors import along, constant, cut, pad, reshape, reverse, shape_of, transpose

IDENTITIES = frozenset(
    {"copy", "device_put", "name", "optimization_barrier", "pvary", "stop_gradient"}
)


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
    return op.tile(x, constant(site.params["reps"]))


_MOVES: dict[str, Callable[..., Tensor]] = {
    "reshape": _reshape,
    "rev": lambda site, x: reverse(x, site.params["dimensions"]),
    "slice": _slice,
    "split": _split,
    "squeeze": lambda site, x: reshape(x, site.shape),
    "stack": _stack,
    "tile": _tile,
    "transpose": lambda site, x: transpose(x, site.params["permutation"]),
    "unstack": _unstack,
}

RULES = {
    **{name: Rule(build, None, exact=True) for name, build in _MOVES.items()},
    **dict.fromkeys(IDENTITIES, Rule(lambda site, *xs: list(xs), None, True, exact=True)),
    "broadcast_in_dim": Rule(_broadcast_in_dim, None, elementwise=True, exact=True),
    "concatenate": Rule(
        lambda site, *xs: op.concat(list(xs), site.params["dimension"]),
        None,
        exact=True,
        reorder=lambda params, order: {"dimension": order[params["dimension"]]},
    ),
    "pad": Rule(
        _pad,
        None,
        exact=True,
        reorder=lambda params, order: {
            "padding_config": [params["padding_config"][axis] for axis in np.argsort(order)]
        },
    ),
    # With no operands it is always folded into a constant, and never built.
    "iota": Rule(NotImplemented, None),
}
