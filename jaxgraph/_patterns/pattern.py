"""A pattern: a plain function, traced once for its outline and again for each set of types."""

import inspect
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn

from jaxgraph._compose import Reach
from jaxgraph._core import Graph, Node
from jaxgraph._errors import GraphError
from jaxgraph._jax.source import current_line, short
from jaxgraph._jax.subjaxprs import primal_of
from jaxgraph._primitives import TABLE

from .terms import Term, Terms, ancestors, core, is_step, spelling
from .typings import Typing

# Has many divisors, for a pattern that splits an axis.
_GUESSED_SIZE = 96
_GUESSED_RANKS = (2, 1, 3, 4, 0)
_MAX_GUESSES = 200


class Pattern:
    def __init__(
        self,
        label: str,
        function: Callable[..., Any],
        example_args: Sequence[Any] | None,
        condition: Callable[..., object] | None,
        replacement: Callable[..., Any] | None = None,
    ) -> None:
        self.label, self.condition, self.replacement = label, condition, replacement
        self.has_examples = example_args is not None
        self._function, self._examples = function, example_args
        self._where = f"{label} at {short(current_line())}"
        self.check_callable("pattern", function)
        if condition is not None:
            self.check_callable("condition", condition)
        first = self._guess() if example_args is None else self._from_examples(example_args)
        graph, self.results = first
        if graph.jaxpr.effects:
            raise self._error("its pattern has a side effect. Match the pure part alone.")
        # Seen through, a pattern that only moves, casts or wraps a value would be nothing.
        self.literal = any(map(_is_passed_on, Terms(graph, literal=False).outputs))
        self.outline = Terms(graph, self.literal)
        self._check_outline()
        steps = (x for x in ancestors(self.outline.outputs) if is_step(x, self.literal))
        self.operations = {spelling(term.eqn) for term in steps if term.eqn and term.varies}
        if condition is not None:
            self.check_callable("condition", condition, takes_arguments=True)

    def __reduce__(self) -> tuple[Any, ...]:
        """A jaxpr cannot be pickled, so a copy is traced again."""
        settings = self._examples, self.condition, self.replacement
        return Pattern, (self.label, self._function, *settings)

    def flat(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """`function`, which takes the pattern's arguments, as a function of their leaves."""
        return lambda *leaves: function(*jax.tree.unflatten(self._tree, leaves))

    def traced(self, typing: Typing, function: Callable[..., Any] | None = None) -> Terms | None:
        """The pattern, or a function of its arguments. None if it does not accept these types."""
        flat = self.flat(self._function if function is None else function)
        try:
            graph, _ = _trace(typing.lift(flat), typing.types())
        except Exception:
            return None
        return None if graph.jaxpr.effects else Terms(graph, self.literal)

    def check_callable(self, role: str, function: Any, takes_arguments: bool = False) -> None:
        if not callable(function):
            raise self._error(f"its {role} is {function!r}. Give a plain JAX function.")
        if takes_arguments:
            count = len(jax.tree.unflatten(self._tree, self.outline.inputs))
            try:
                inspect.signature(function).bind(*range(count))
            except ValueError:  # It has no signature.
                return
            except TypeError:
                fault = f"its {role} cannot take the pattern's arguments, which number {count}."
                raise self._error(f"{fault} Give both the same parameters.") from None

    def _from_examples(self, examples: Sequence[Any]) -> tuple[Graph, Any]:
        if not isinstance(examples, tuple | list):
            raise self._error("example_args must be a tuple, with one entry for each argument.")
        leaves, self._tree = jax.tree.flatten(tuple(examples))
        try:
            return _trace(self.flat(self._function), leaves)
        except Exception as error:
            cure = "Give arrays or numbers that it accepts, and fix other settings inside it."
            raise self._error(
                f"its pattern fails on example_args: {_gist(error)} {cure}"
            ) from error

    def _guess(self) -> tuple[Graph, Any]:
        count = _required_arguments(self._function)
        cure = "Give example_args=(...), with an array or a number for each argument."
        if not count:
            raise self._error(f"its pattern names no positional arguments. {cure}")
        self._tree = jax.tree.structure((0,) * count)
        errors, idle = [], None
        for types in itertools.islice(_guesses(count), _MAX_GUESSES):
            try:
                graph, results = _trace(self._function, types)
            except Exception as error:
                errors.append(error)
                continue
            if graph.nodes:
                return graph, results
            idle = graph, results
        if idle is not None:
            return idle
        fault = f"its pattern could not be traced with guessed arrays: {_gist(errors[0])}"
        raise self._error(f"{fault} {cure}") from errors[0]

    def _check_outline(self) -> None:
        outputs = self.outline.outputs
        if not outputs or any(term.op == "input" or not term.varies for term in outputs):
            raise self._error(
                "its pattern must return arrays that it computes from its arguments. "
                "Return no constant, and no argument as it came."
            )
        used = set(ancestors(outputs))
        for position, term in enumerate(self.outline.inputs):
            if term not in used:
                raise self._error(
                    f"the result of its pattern does not depend on argument {position}, so "
                    "nothing could be bound to it. Remove that argument."
                )
        if any(term.op == "input" for term in used.difference(self.outline.inputs)):
            raise self._error(
                "its pattern closes over a traced value or a key. Make that an argument."
            )

    def _error(self, fault: str) -> GraphError:
        return GraphError(f"{self._where}: {fault}")


def reach(name: str, label: str, patterns: Sequence[Pattern], **more: Any) -> Reach:
    """A match may lie only partly out of reach, so any one of its operations counts."""
    operations = frozenset().union(*(pattern.operations for pattern in patterns))

    def is_in(node: Node, equations: Sequence[JaxprEqn]) -> bool:
        # The sub-jaxpr of a known primitive only says how it combines two numbers.
        if node.op in TABLE or operations.isdisjoint(map(spelling, equations)):
            return False
        if (primal := primal_of(node.eqn)) is None or node.eqn.effects:
            return True
        return any(result.finds(x) for x in Graph.from_jaxpr(primal).walk() if not x.bodies)

    result = Reach(name, label, seeks="an operation of a pattern", is_in=is_in, **more)
    return result


def _is_passed_on(term: Term) -> bool:
    term = core(term)
    return _is_passed_on(term.inside) if term.inside else term.op == "input"


def _trace(function: Callable[..., Any], args: Sequence[Any]) -> tuple[Graph, Any]:
    """The graph, and the pytree of its results' types."""
    # A new function each time, as JAX would give a cached trace for old closed-over values.
    jaxpr, results = jax.make_jaxpr(lambda *xs: function(*xs), return_shape=True)(*args)
    return Graph.from_jaxpr(jaxpr), results


def _required_arguments(function: Callable[..., Any]) -> int:
    if isinstance(function, jnp.ufunc):
        return int(function.nin)
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:
        return 0
    return sum(p.kind <= p.POSITIONAL_OR_KEYWORD and p.default is p.empty for p in parameters)


def _guesses(count: int) -> Iterator[list[jax.ShapeDtypeStruct]]:
    def array(rank: int, dtype: str = "float32") -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((_GUESSED_SIZE,) * rank, dtype)

    for dtype in ("float32", "int32"):
        yield from ([array(rank, dtype)] * count for rank in _GUESSED_RANKS)
    for dtype, rank, odd in itertools.product(("int32", "bool"), (2, 1), range(count)):
        yield [array(rank, dtype) if i == odd else array(2) for i in range(count)]
    yield from (list(map(array, ranks)) for ranks in itertools.product((2, 1, 3, 4), repeat=count))


def _gist(error: Exception) -> str:
    return f"{type(error).__name__}: {str(error).partition(chr(10))[0].rstrip('.')}."
