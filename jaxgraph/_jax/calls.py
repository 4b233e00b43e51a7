"""The `jit` equation: when it may be inlined, and how to make one."""

from collections.abc import Sequence

import jax
from jax.extend import source_info_util
from jax.extend.core import ClosedJaxpr, JaxprEqn, Var, new_jaxpr_eqn

from .types import Value


def is_plain_jit(eqn: JaxprEqn) -> bool:
    """Whether it is a `jit` that would lose no sharding, layout or donation by inlining."""
    if eqn.primitive.name != "jit":
        return False
    params = eqn.params
    shardings = (*params["in_shardings"], *params["out_shardings"])
    return not (
        not all(map(is_unspecified, shardings))
        or any(layout is not None for layout in (*params["in_layouts"], *params["out_layouts"]))
        or any(params["donated_invars"])
    )


def is_unspecified(sharding: object) -> bool:
    return type(sharding).__name__ == "UnspecifiedValue"


def donated_inputs(eqn: JaxprEqn) -> list[Value]:
    if eqn.primitive.name != "jit":
        return []
    pairs = zip(eqn.invars, eqn.params["donated_invars"], strict=True)
    return [value for value, donated in pairs if donated]


def without_donation(eqn: JaxprEqn) -> JaxprEqn:
    return eqn.replace(params={**eqn.params, "donated_invars": (False,) * len(eqn.invars)})


def with_params(eqn: JaxprEqn, params: dict[str, object]) -> JaxprEqn:
    """The equation with other bodies in its parameters, and with their effects."""
    _, effects = eqn.primitive.abstract_eval(*(value.aval for value in eqn.invars), **params)
    return new_jaxpr_eqn(
        eqn.invars, eqn.outvars, eqn.primitive, params, effects, eqn.source_info, eqn.ctx
    )


class CallMaker:
    """Makes named `jit` equations without tracing their bodies again.

    The parameters differ between versions and some are private, so they are copied from one
    call that is traced under the current mesh and settings.
    """

    def __init__(self) -> None:
        with jax.disable_jit(False):
            self._sample = jax.make_jaxpr(jax.jit(lambda x: -x).__call__)(0.0).eqns[0]
        self.mesh = self._sample.params["ctx_mesh"]

    def call(
        self,
        name: str,
        body: ClosedJaxpr,
        inputs: Sequence[Value],
        outputs: Sequence[Var],
        beside: JaxprEqn | None = None,
    ) -> JaxprEqn:
        """A call of `body`, which takes its source line from the equation `beside`."""
        sample = self._sample
        params = {**sample.params, "name": name, "jaxpr": body}
        for key in ("in_shardings", "in_layouts", "donated_invars"):
            params[key] *= len(inputs)
        for key in ("out_shardings", "out_layouts"):
            params[key] *= len(outputs)
        traceback = beside.source_info.traceback if beside else None
        source = source_info_util.SourceInfo(traceback, source_info_util.NameStack())
        eqn = sample.replace(list(inputs), list(outputs), params=params, source_info=source)
        return with_params(eqn, params) if body.effects else eqn
