"""The one loop that runs nodes, with a hook for each."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Self, TypeAlias

from jax.core import Tracer, eval_jaxpr
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal, Var

from .equations import replay
from .subjaxprs import primal_of
from .tracing import is_debugging_numbers, is_staging
from .types import Value, as_array


def rebind(node: Any, operands: Sequence[Any], **changes: Any) -> Sequence[Any]:
    """The node's results for other operands and parameters, with its source line and scopes."""
    return replay(node.eqn, operands, **changes)


# From a node and its operands to its results. None leaves them uncomputed.
Hook: TypeAlias = Callable[[Any, list[Any]], Sequence[Any] | None]


class Values:
    """What each variable holds in one run: an array, or whatever a hook makes in its place.

    One that was not computed reads as None.
    """

    def __init__(self, given: Mapping[Var, Any] | Iterable[tuple[Var, Any]] = ()) -> None:
        self._known = dict(given)

    @classmethod
    def of(cls, jaxpr: ClosedJaxpr, inputs: Sequence[Any]) -> Self:
        """The constants and the inputs, as at the start of a run."""
        variables = (*jaxpr.jaxpr.constvars, *jaxpr.jaxpr.invars)
        return cls(zip(variables, (*jaxpr.consts, *inputs), strict=True))

    def __getitem__(self, value: Value) -> Any:
        return value.val if isinstance(value, Literal) else self._known.get(value)

    def read(self, values: Iterable[Value]) -> list[Any]:
        return [self[value] for value in values]

    def arrays(self, values: Iterable[Value]) -> list[Any]:
        """Like `read`, with literals and constants as arrays of their exact type."""
        return [None if (x := self[v]) is None else as_array(x, v.aval) for v in values]

    def copy(self) -> Self:
        return type(self)(self._known)

    def write(self, variables: Iterable[Var], results: Iterable[Any]) -> None:
        self._known.update(zip(variables, results, strict=True))

    def run(self, nodes: Iterable[Any], hook: Hook = rebind) -> Self:
        """Give each node to the hook in turn. Bare equations will do for nodes."""
        for node in nodes:
            eqn = node if isinstance(node, JaxprEqn) else node.eqn
            if (results := hook(node, self.read(eqn.invars))) is not None:
                self.write(eqn.outvars, results)
        return self


def evaluate(closed: ClosedJaxpr, *args: Any) -> list[Any]:
    """Run a jaxpr as it is. Literal and constant outputs come back as arrays too."""
    if is_debugging_numbers() and not is_staging():
        return Values.of(closed, args).run(closed.eqns, _unfused).arrays(closed.jaxpr.outvars)
    outputs = eval_jaxpr(closed.jaxpr, closed.consts, *args)
    return [as_array(x, aval) for x, aval in zip(outputs, closed.out_avals, strict=True)]


def _unfused(eqn: JaxprEqn, operands: list[Any]) -> Sequence[Any]:
    """JAX cannot look for a NaN inside a bare `jit` equation, and raises an internal error."""
    body = eqn.params["jaxpr"] if eqn.primitive.name == "jit" else None
    if not any(isinstance(x, Tracer) for x in operands):
        body = body or primal_of(eqn)
    return evaluate(body, *operands) if body else replay(eqn, operands)
