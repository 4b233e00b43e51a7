"""What the backends that rewrite nodes in plain JAX have in common."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import jax
from jax.extend import source_info_util
from jax.extend.core import JaxprEqn, Literal, Var, jaxprs_in_params

from jaxgraph._core import Graph, Node, Region

from .. import Decline

CONVOLUTION = "conv_general_dilated"
PRODUCTS = ("dot_general", CONVOLUTION)
CUSTOM_DERIVATIVES = ("custom_jvp_call", "custom_vjp_call")
# These only rearrange their operand, so a weight is still a weight after them.
VIEWS = ("transpose", "reshape", "squeeze", "rev", "convert_element_type")
_ELEMENTWISE = """
    abs acos acosh add add_any and asin asinh atan atan2 atanh bessel_i0e bessel_i1e cbrt ceil clamp
    complex conj convert_element_type copy cos cosh digamma div eq erf erf_inv erfc exp exp2 expm1
    floor ge gt imag integer_pow is_finite le lgamma log log1p log2 logistic lt max min mul name ne
    neg nextafter not one_minus_square or pow pvary real reduce_precision rem round rsqrt select_n
    shift_left shift_right_arithmetic shift_right_logical sign sin sinh sqrt square stop_gradient
    sub tan tanh xor
"""
ELEMENTWISE = frozenset(_ELEMENTWISE.split())


def shape_of(value: Any) -> tuple[int, ...]:
    return tuple(getattr(value.aval, "shape", ()))


def rebind(node: Node, operands: Sequence[Any], **changes: Any) -> Sequence[Any]:
    """The node's results for other operands and parameters, with its source line and scopes."""
    eqn, primitive = node.eqn, node.eqn.primitive
    scopes = source_info_util.current_name_stack() + eqn.source_info.name_stack
    with source_info_util.user_context(eqn.source_info.traceback, name_stack=scopes):  # noqa: SIM117
        with eqn.ctx.manager:
            result = primitive.bind(*operands, **primitive.get_bind_params(eqn.params | changes))
    return result if primitive.multiple_results else [result]


def equations(eqn: JaxprEqn) -> Iterator[JaxprEqn]:
    """The equation and all that it holds, also where `Graph.walk` does not look."""
    pending = [eqn]
    while pending:
        yield (current := pending.pop())
        pending += [inner for body in jaxprs_in_params(current.params) for inner in body.eqns]


def unusual_shapes(node: Node) -> Decline | None:
    """Why the node's arrays cannot be cut up and rearranged, if they cannot."""
    values: list[Any] = [*node.inputs, *node.outputs]
    sizes = [size for value in values for size in shape_of(value)]
    if not all(isinstance(size, int) for size in sizes):
        return Decline("it has a symbolic shape")
    if 0 in sizes:
        return Decline("it has an empty array")
    shardings = [getattr(value.aval, "sharding", None) for value in values]
    if any(axis is not None for s in shardings if s is not None for axis in s.spec):
        return Decline("it has an explicitly sharded array")
    return None


def frozen_views(graph: Graph, users: Iterable[Node]) -> set[Node]:
    """The nodes that only rearrange a closed-over array on its way to one of `users`."""
    views = {n.outputs[0]: n for n in graph.walk() if n.op in VIEWS and len(n.inputs) == 1}
    found: set[Node] = set()
    for value in (value for user in users for value in user.inputs):
        chain = []
        while not isinstance(value, Literal) and value in views:
            chain.append(views[value])
            value = chain[-1].inputs[0]
        if chain and graph.region(chain[-1:]).constants:
            found.update(chain)
    return found


def frozen_values(region: Region) -> dict[Var, Any]:
    """The region's closed-over arrays, and its views of them, computed now."""
    values = dict(region.constants)
    for node in region.nodes:
        source = node.inputs[0] if node.op in VIEWS and len(node.inputs) == 1 else None
        if isinstance(source, Var) and source in values:
            with jax.ensure_compile_time_eval():
                (values[node.outputs[0]],) = rebind(node, [values[source]])
    return values


def closed_graph(region: Region, function: Callable[..., Any]) -> Graph:
    """The graph of a function of the region's inputs, with the frozen ones closed over."""
    frozen = region.constants

    def closed(*arrays: Any) -> Any:
        supply = iter(arrays)
        return function(*(frozen[v] if v in frozen else next(supply) for v in region.inputs))

    types = [value.aval for value in region.inputs if value not in frozen]
    return Graph.from_jaxpr(jax.make_jaxpr(closed)(*types))


def stand_in(region: Region, graph: Graph) -> Callable[..., Any]:
    """A replacement for the region that runs a graph from `closed_graph`."""

    def run(*inputs: Any) -> Any:
        pairs = zip(region.inputs, inputs, strict=True)
        return graph(*(array for value, array in pairs if value not in region.constants))

    return run
