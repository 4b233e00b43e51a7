"""Which nodes bfloat16 would not just blur but break.

An angle, a bucket or an index can be far off when its operand has three digits.
"""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence

import jax.numpy as jnp
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var

from jaxgraph._core import Graph, Node
from jaxgraph._jax.subjaxprs import carried_inputs, nested_equations, operand_flows
from jaxgraph._jax.types import Value, aval_of, is_ref, variables

_STEPS_AND_WAVES = ("floor", "ceil", "round", "rem", "sin", "cos", "tan")
_WAVES_IF_COMPLEX = ("exp", "exp2", "expm1", "pow", "sinh", "cosh", "tanh", "logistic")


def is_exempt(node: Node) -> bool:
    """Whether the user has asked for float32 there, with `annotate`."""
    return node.attrs.get("precision") in ("f32", "highest")


class Feeders:
    """Some equations, at any depth, and all that feeds them through floating-point values.

    `nodes` and `values` give each with the node that it feeds.
    """

    def __init__(self, is_seed: Callable[[JaxprEqn], bool], exact: Collection[Var] = ()) -> None:
        """A result in `exact` is computed in float32 anyway, so it asks nothing of its operands."""
        self.nodes: dict[Node, Node] = {}
        self.values: dict[Var, Node] = {}
        self._is_seed, self._exact = is_seed, exact

    def add(self, graph: Graph, fed: Mapping[int, Node] | None = None) -> None:
        """`fed` has, by position, the outputs that feed something outside."""
        self._ask(graph.outputs, fed or {})
        refs = -1
        # A loop may write to a Ref after the read that sees it on the next turn.
        while refs != (refs := sum(map(is_ref, self.values))):
            self._trace_back(graph.nodes)

    def among(self, values: Iterable[Value]) -> dict[int, Node]:
        """By position, those of the values that feed a seed."""
        variables = ((i, v) for i, v in enumerate(values) if not isinstance(v, Literal))
        return {i: self.values[v] for i, v in variables if v in self.values}

    def _ask(self, values: Sequence[Value], causes: Mapping[int, Node]) -> None:
        for position, cause in causes.items():
            # Integers and booleans are exact, so the need ends at them.
            if not isinstance(value := values[position], Literal) and _is_inexact(value):
                self.values.setdefault(value, cause)

    def _trace_back(self, nodes: Sequence[Node]) -> None:
        for node in reversed(nodes):
            asked = self.among(node.outputs)
            is_exact = any(value in self._exact for value in node.outputs)
            inside = () if is_exact else (node.eqn, *nested_equations(node.eqn))
            written = [
                self.values[v] for v in variables(node.inputs) if is_ref(v) and v in self.values
            ]
            if not (asked or written or any(map(self._is_seed, inside))):
                continue
            cause = self.nodes[node] = next(iter([*asked.values(), *written]), node)
            flows = operand_flows(node.eqn)
            if not flows or not _results_line_up(node.eqn, [body for body, _ in flows]):
                self._ask(node.inputs, dict.fromkeys(range(len(node.inputs)), cause))
                continue
            for position, (body, operands) in enumerate(flows):
                self._ask(operands, self._through(node, position, body, operands, asked))

    def _through(
        self, node: Node, position: int, body: Jaxpr, operands: list[Value], asked: dict[int, Node]
    ) -> dict[int, Node]:
        """The body's inputs that feed a seed. What a loop carries is followed round again."""
        # JAX shares the body of a call among its callers, so each caller gets a record of its own.
        record = self if node.bodies else Feeders(self._is_seed)
        nodes = node.bodies[position].nodes if node.bodies else list(map(Node, body.eqns))
        record._ask(
            body.invars, {i: x for i, x in self.among(operands).items() if is_ref(operands[i])}
        )
        while True:
            if len(body.outvars) == len(node.outputs):
                record._ask(body.outvars, asked)
            record._trace_back(nodes)
            carried = record.among(carried_inputs(node.eqn, body))
            if carried.keys() <= asked.keys():
                return record.among(body.invars)
            asked.update(carried)


class Float32Needs(Feeders):
    """The angles, roundings and indices of a graph, and all that feeds them."""

    def __init__(self, exact: Collection[Var] = ()) -> None:
        super().__init__(_is_sensitive, exact)

    @classmethod
    def of(cls, graph: Graph, exact: Collection[Var] = ()) -> "Float32Needs":
        (needs := cls(exact)).add(graph)
        return needs

    def reason(self, node: Node) -> str:
        cause = self.nodes[node]
        feeds = "it is" if cause is node else f"it feeds {cause},"
        return f"{feeds} an angle, a rounding or an index, which needs float32"


def _results_line_up(eqn: JaxprEqn, bodies: Sequence[Jaxpr]) -> bool:
    return eqn.primitive.name == "while" or all(len(b.outvars) == len(eqn.outvars) for b in bodies)


def _is_sensitive(eqn: JaxprEqn) -> bool:
    name = eqn.primitive.name
    # A bitcast is no index: JAX reads signs that way, and splits numbers to differentiate erfc.
    if name == "convert_element_type":
        return _is_inexact(eqn.invars[0]) and _is_of_kind(eqn.outvars[0], jnp.integer)
    if name in _WAVES_IF_COMPLEX:
        return _is_of_kind(eqn.outvars[0], jnp.complexfloating)
    return name in _STEPS_AND_WAVES and _is_inexact(eqn.invars[0])


def _is_inexact(value: Value) -> bool:
    return _is_of_kind(value, jnp.inexact)


def _is_of_kind(value: Value, kind: type) -> bool:
    return hasattr(value.aval, "dtype") and bool(jnp.issubdtype(aval_of(value).dtype, kind))
