"""Rules for runs of nodes that `fusions` has recognised."""

from ..library import Tensor, op
from .rule import Rule, Site, direct


def _softmax(site: Site, x: Tensor) -> Tensor:
    site.allow_mask(x, [site.params["axis"]])
    return op.softmax(x, site.params["axis"])


SOFTMAX = Rule(_softmax, exact=True)
GELU = direct(lambda x: op.gelu(x, "erf"))
GELU_TANH = direct(lambda x: op.gelu(x, "tanh"))
HARD_SWISH = direct(op.hswish)
SWISH = direct(op.swish)
