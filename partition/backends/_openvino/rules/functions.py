"""Transcendental functions, and the kernels for softmax and activations."""

import functools
import math
from collections.abc import Sequence

import numpy as np

from ..library import Tensor, op
from .arithmetic import divide, reciprocal
from .rule import EngineRule, Site, direct
from .tensors import dtype_of, inline, scalar_like

# Below this size, a short series is more exact than the engine's kernel or a formula that cancels.
_SMALL = 0.125


def _exp(site: Site, x: Tensor) -> Tensor:
    site.allow_mask(x)
    result = op.exp(x)
    site.watch(result)  # the kernel overflows a little before float32 does
    return result


def _exp2(site: Site, x: Tensor) -> Tensor:
    return _exp(site, op.multiply(x, scalar_like(x, math.log(2))))


def _expm1(site: Site, x: Tensor) -> Tensor:
    series = [1 / math.factorial(n + 1) for n in range(6)]
    direct_form = op.subtract(_exp(site, x), scalar_like(x, 1))
    return _near_zero(x, op.multiply(x, _polynomial(x, series)), direct_form)


def _log1p(x: Tensor) -> Tensor:
    series = [(-1) ** n / (n + 1) for n in range(8)]
    direct_form = op.log(op.add(x, scalar_like(x, 1)))
    return _near_zero(x, op.multiply(x, _polynomial(x, series)), direct_form)


def _erf(x: Tensor) -> Tensor:
    series = [
        2 / math.sqrt(math.pi) * (-1) ** n / math.factorial(n) / (2 * n + 1) for n in range(4)
    ]
    return _near_zero(x, op.multiply(x, _polynomial(op.multiply(x, x), series)), op.erf(x))


def _erfc(x: Tensor) -> Tensor:
    """1 - erf(x) would lose the whole tail, so this is exp(-x²) times a slowly varying factor."""
    size, two = op.abs(x), scalar_like(x, 2)
    t = divide(two, op.add(size, two))
    factor = op.multiply(t, _polynomial(t, _erfc_factor()))
    tail = op.multiply(op.exp(op.negative(op.multiply(size, size))), factor)
    return op.select(op.less(x, scalar_like(x, 0)), op.subtract(two, tail), tail)


@functools.cache
def _erfc_factor() -> list[float]:
    """Coefficients in t = 2 / (2 + x) of erfc(x) exp(x²) / t, as far as float32 can hold erfc."""

    def factor(t: float) -> float:
        x = 2 / t - 2
        return math.erfc(x) * math.exp(x * x) / t

    fit = np.polynomial.Chebyshev.interpolate(np.vectorize(factor), 9, domain=[2 / 12, 1])
    return list(fit.convert(kind=np.polynomial.Polynomial).coef)


def _pow(site: Site, x: Tensor, y: Tensor) -> Tensor:
    if (exponent := site.constants[1]) is not None and exponent.size == 1:
        return op.power(x, inline(exponent))  # which has fast kernels for squares and roots
    return op.power(x, y if dtype_of(y).kind == "f" else op.convert(y, np.float32))


def _logistic(x: Tensor) -> Tensor:
    """The engine's own kernel gives zero for the smallest results."""
    return reciprocal(op.add(op.exp(op.negative(x)), scalar_like(x, 1)))


def _polynomial(x: Tensor, coefficients: Sequence[float]) -> Tensor:
    total = scalar_like(x, coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = op.add(op.multiply(x, total), inline(coefficient))
    return total


def _near_zero(x: Tensor, near: Tensor, elsewhere: Tensor) -> Tensor:
    return op.select(op.less(op.abs(x), scalar_like(x, _SMALL)), near, elsewhere)


RULES = {
    "exp": EngineRule(_exp, elementwise=True, exact=True),
    "exp2": EngineRule(_exp2, elementwise=True),
    "expm1": EngineRule(_expm1, elementwise=True),
    "log": direct(op.log, singular=True),
    "log1p": direct(_log1p, singular=True),
    "logistic": direct(_logistic),
    "tanh": direct(op.tanh),
    "erf": direct(_erf),
    "erfc": direct(_erfc),
    "sqrt": direct(op.sqrt, singular=True),
    "rsqrt": direct(lambda x: reciprocal(op.sqrt(x)), singular=True),
    "pow": EngineRule(_pow, elementwise=True, singular=True),
    "sin": direct(op.sin),
    "cos": direct(op.cos),
    "tan": direct(op.tan),
    "atan": direct(op.atan),
    "sinh": direct(op.sinh, singular=True),
    "cosh": direct(op.cosh, singular=True),
}


def _softmax(site: Site, x: Tensor) -> Tensor:
    site.allow_mask(x, [site.params["axis"]])
    return op.softmax(x, site.params["axis"])


# For the runs of nodes that `fusions` has recognised.
SOFTMAX = EngineRule(_softmax, exact=True)
GELU = direct(lambda x: op.gelu(x, "erf"))
GELU_TANH = direct(lambda x: op.gelu(x, "tanh"))
HARD_SWISH = direct(op.hswish)
SWISH = direct(op.swish)
