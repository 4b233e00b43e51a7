"""Taking the `jit` off a function, and putting one like it on another.

JAX does not publish a jitted function's options. Its static arguments show in how it treats a
probe, and the rest in the equation that it leaves in a jaxpr.
"""

import contextlib
import functools
import types
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from typing import Any, NamedTuple, Self, TypeAlias

import jax
from jax.experimental.layout import Format
from jax.extend.core import ClosedJaxpr, JaxprEqn
from jax.tree_util import PyTreeDef

from .calls import CallMaker, is_unspecified
from .equations import assemble
from .tracing import trace_context

# The position or the keyword of an argument.
Place: TypeAlias = int | str
_JITTED = type(jax.jit(lambda: None))


def is_jitted(fn: object) -> bool:
    """Whether it comes from `jax.jit`, perhaps with some arguments bound."""
    while isinstance(fn, functools.partial | types.MethodType):
        fn = fn.func if isinstance(fn, functools.partial) else fn.__func__
    return isinstance(fn, _JITTED)


def jit_context() -> Hashable:
    """All the settings that a `jit` equation depends on. Unlike a trace, it names devices."""
    if jax.sharding.get_abstract_mesh().empty:
        return trace_context()
    try:
        return trace_context(), jax.sharding.get_mesh()
    except ValueError:  # JAX will not tell while it is tracing.
        return trace_context(), CallMaker().mesh


def static_places(jitted: Callable[..., Any], count: int, names: Collection[str]) -> set[Place]:
    """Which arguments are static in a call with `count` positional ones and these keywords."""

    def is_static(place: Place) -> bool:
        probe = _Probe()
        with contextlib.suppress(TypeError, ValueError), jax.disable_jit(False):
            jitted(
                *(probe if position == place else None for position in range(count)),
                **{name: probe if name == place else None for name in names},
            )
        return not probe.is_flattened

    places: list[Place] = [*range(count), *names]
    return set(filter(is_static, places))


@jax.tree_util.register_pytree_node_class
class _Probe:
    """`jit` refuses it before any tracing: as static it has no hash, and as dynamic no array."""

    __hash__ = None  # type: ignore[assignment]
    is_flattened = False

    def tree_flatten(self) -> tuple[list[object], None]:
        self.is_flattened = True
        return [object()], None

    @classmethod
    def tree_unflatten(cls, *_: object) -> Self:
        return cls()


class JitOptions(NamedTuple):
    """What a `jit` says of each flat input and output. A sharding of None leaves it open."""

    name: str
    donated: Sequence[bool]
    in_shardings: Sequence[Any]
    out_shardings: Sequence[Any]
    operands: Mapping[int, Any] = {}
    """By `id`, the sharding of each array that was bound to the function from outside the jit."""
    keep_unused: bool = False
    compiler_options: Mapping[str, Any] = {}

    @property
    def is_plain(self) -> bool:
        shardings = (*self.in_shardings, *self.out_shardings, *self.operands.values())
        return not any(self.donated) and all(sharding is None for sharding in shardings)

    def with_operands(self, arrays: Sequence[Any]) -> Self:
        """The options for a function that takes these bound arrays ahead of its inputs."""
        return self._replace(
            donated=[*[False] * len(arrays), *self.donated],
            in_shardings=[*(self.operands[id(x)] for x in arrays), *self.in_shardings],
        )

    def apply(self, function: Callable[..., Any], takes: PyTreeDef, gives: PyTreeDef) -> Any:
        """`jax.jit` of a function with this structure of (args, kwargs), and that of results."""
        args, kwargs = takes.unflatten(self.donated)
        options: dict[str, Any] = {}
        if any(sharding is not None for sharding in self.in_shardings):
            options["in_shardings"] = takes.unflatten(self.in_shardings)[0]
        if any(sharding is not None for sharding in self.out_shardings):
            options["out_shardings"] = gives.unflatten(self.out_shardings)

        def named(*args: Any, **kwargs: Any) -> Any:
            return function(*args, **kwargs)

        named.__name__ = named.__qualname__ = self.name
        return jax.jit(
            named,
            donate_argnums=[place for place, x in enumerate(args) if any(jax.tree.leaves(x))],
            donate_argnames=[name for name, x in kwargs.items() if any(jax.tree.leaves(x))],
            keep_unused=self.keep_unused,
            compiler_options=dict(self.compiler_options) or None,
            **options,
        )


class CallSite(NamedTuple):
    """What the compiler knows of a call, beyond the types of its arguments."""

    shardings: Sequence[Any]
    """For each flat input. None stands for the default device, or for a tracer's unknown one."""
    is_known: bool
    options: JitOptions | None


def shardings_of(arrays: Sequence[Any]) -> tuple[Any, ...] | None:
    """As `CallSite.shardings`. None if any is hidden in a tracer."""
    if any(isinstance(x, jax.core.Tracer) for x in arrays):
        return None
    default = {jax.local_devices()[0]}
    found = (getattr(x, "sharding", None) for x in arrays)
    return tuple(
        x if x and (hasattr(x, "mesh") or x.device_set != default) else None for x in found
    )


def without_jit(closed: ClosedJaxpr, is_jitted: bool) -> tuple[ClosedJaxpr, JitOptions | None]:
    """If the jaxpr is one `jit`, it with that jit made plain, and the options that it had.

    Unless the function itself `is_jitted`, nothing may go round that jit or into it twice.
    """
    jaxpr = closed.jaxpr
    if len(jaxpr.eqns) != 1 or (eqn := jaxpr.eqns[0]).primitive.name != "jit":
        return closed, None
    goes_round = not set(map(id, jaxpr.outvars)) <= set(map(id, eqn.outvars))
    if not is_jitted and (goes_round or len(set(map(id, eqn.invars))) < len(eqn.invars)):
        return closed, None
    params, constants = eqn.params, dict(zip(jaxpr.constvars, closed.consts, strict=True))
    # Literals have no hash.
    taken = dict(zip(map(id, eqn.invars), _shardings(eqn, "in"), strict=True))
    given = dict(zip(map(id, eqn.outvars), _shardings(eqn, "out"), strict=True))
    donated = {id(v) for v, flag in zip(eqn.invars, params["donated_invars"], strict=True) if flag}
    options = JitOptions(
        params["name"],
        [id(value) in donated for value in jaxpr.invars],
        [taken.get(id(value)) for value in jaxpr.invars],
        [given.get(id(value)) for value in jaxpr.outvars],
        {id(x): taken.get(id(value)) for value, x in constants.items()},
        params["keep_unused"],
        dict(params["compiler_options_kvs"]),
    )
    plain = CallMaker().call(params["name"], params["jaxpr"], eqn.invars, eqn.outvars)
    eqns = [plain.replace(source_info=eqn.source_info)]
    return assemble(constants, jaxpr.invars, eqns, jaxpr.outvars, is_high=jaxpr.is_high), options


def _shardings(eqn: JaxprEqn, side: str) -> list[Any]:
    shardings = (None if is_unspecified(x) else x for x in eqn.params[f"{side}_shardings"])
    pairs = zip(eqn.params[f"{side}_layouts"], shardings, strict=True)
    return [sharding if layout is None else Format(layout, sharding) for layout, sharding in pairs]
