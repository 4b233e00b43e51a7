"""Rules for runs of nodes that `fusions` has recognised."""

import numpy as np

from ..library import Tensor, op
from .rule import Rule, Site, direct
from .tensors import constant, scalar_like


def _softmax(site: Site, x: Tensor) -> Tensor:
    axis = site.params["axis"]
    if not site.finite:
        # A mask of minus infinity is fine, as long as it leaves something in each row.
        masked = op.equal(x, scalar_like(x, -np.inf))
        site.watch(op.select(masked, scalar_like(x, 0), x))
        site.require(op.logical_not(op.reduce_logical_and(masked, constant([axis]))))
        site.finite = True
    return op.softmax(x, axis)


SOFTMAX = Rule(_softmax, exact=True)
GELU = direct(lambda x: op.gelu(x, "erf"))
