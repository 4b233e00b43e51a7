"""An estimate of what the backward pass keeps from the forward pass."""

from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn, Literal, Var

from jaxgraph._core import Graph, Node
from jaxgraph._core.call import Call
from jaxgraph._jax.equations import replay
from jaxgraph._jax.subjaxprs import CALL, close, is_checkpoint, primal_of, scan_counts
from jaxgraph._jax.tracing import default_platform
from jaxgraph._jax.types import Value, aval_of, byte_size, variables
from jaxgraph._primitives import CONTRACTIONS, IDENTITIES, LINEAR

from .checkpoint import NAME
from .obstacles import obstacle

_NEED_OUTPUT = frozenset({"exp", "exp2", "expm1", "logistic", "sqrt", "tan", "tanh"})
_BILINEAR = CONTRACTIONS | {"mul"}
_NEED_INPUTS = _BILINEAR | {"div", "integer_pow", "square", "log", "log1p", "sin", "cos", "abs"}
_NEED_INPUTS |= {"erf", "erfc", "reduce_window_max", "reduce_window_min"}
# XLA keeps the operand of these, not the result.
_ALIASES = IDENTITIES | {"broadcast_in_dim", "reshape", "squeeze"}

RECOMPUTED = NAME
"""The backend label of the regions that are recomputed."""
CHUNKED = "rematerialize in chunks"
"""The backend label of the regions that hold a scan."""


class Saved:
    """For each node of a graph or body: the `values` that it saves, the bytes of the `residuals`
    inside it, and the `passing` bytes that it needs only during its own backward pass."""

    def __init__(self, subjaxpr: Graph) -> None:
        self.subjaxpr = subjaxpr
        self._base: dict[Var, Var] = {}
        # A closed-over value that is not fixed is a tracer, and may be differentiated.
        self._varies = set(filter(_is_float, (*subjaxpr.inputs, *subjaxpr._closed_over)))
        self._varies -= set(subjaxpr._fixed)
        self.values: list[list[Var]] = []
        self.residuals: list[int] = []
        self.passing: list[int] = []
        for node in subjaxpr.nodes:
            operands = variables(node.inputs)
            if node.op in _ALIASES and len(operands) == 1:
                self._base[node.outputs[0]] = self._base.get(operands[0], operands[0])
            active = node.op != "stop_gradient" and not self._varies.isdisjoint(operands)
            if active := active and any(map(_is_float, node.outputs)):
                self._varies.update(filter(_is_float, node.outputs))
            self.values.append(self.stored(self._needs(node)) if active else [])
            residuals, passing = _inner_bytes(node) if active else (0, 0)
            self.residuals.append(residuals)
            self.passing.append(passing)

    @cached_property
    def run_once(self) -> set[int]:
        """The positions of the nodes that cannot be recomputed."""
        return {position for position, node in enumerate(self.subjaxpr.nodes) if obstacle(node)}

    def stored(self, values: Iterable[Value]) -> list[Var]:
        """The arrays that hold these values."""
        return [self._base.get(v, v) for v in values if not isinstance(v, Literal)]

    def total(self) -> int:
        """The bytes saved in all, without its inputs and constants."""
        made = {value for node in self.subjaxpr.nodes for value in node.outputs}
        kept = made.intersection(value for values in self.values for value in values)
        return sum(map(byte_size, kept)) + sum(self.residuals)

    def _needs(self, node: Node) -> Iterator[Value]:
        if node.op in LINEAR or (node.op == "div" and isinstance(node.inputs[1], Literal)):
            yield from (value for value in node.inputs if not _is_float(value))
        elif node.op in _NEED_OUTPUT:
            yield from node.outputs
        elif node.op in _BILINEAR:
            for value, other in (node.inputs, node.inputs[::-1]):
                if not isinstance(other, Literal) and other in self._varies:
                    yield value
        else:
            yield from node.inputs
            if not (node.op in _NEED_INPUTS or node.bodies or node.region or primal_of(node.eqn)):
                yield from node.outputs


def step_bytes(scan: Node) -> tuple[int, int, int]:
    """For one step of a scan: the size of its carry, all that it saves, and its passing bytes."""
    (body,), (invariants, carried) = scan.bodies, scan_counts(scan.eqn)
    carry = body.inputs[invariants : invariants + carried]
    saved = Saved(body)
    needed = {value for values in saved.values for value in values}
    step = saved.total() + sum(byte_size(value) for value in carry if value in needed)
    return sum(map(byte_size, carry)), step, max(saved.passing, default=0)


def _inner_bytes(node: Node) -> tuple[int, int]:
    """The node's residuals and passing bytes, which are no values of the graph around it."""
    if node.op == "scan":
        _, step, passing = step_bytes(node)
        return int(node.params["length"]) * step, passing
    if node.op == "custom_vjp_call":
        return _residual_bytes(node.eqn), 0
    if node.bodies and node.op != "while":
        bodies = list(node.bodies)
    elif node.region and node.region.backend != CHUNKED:
        is_blocked = node._maker in ("attention", "blockwise")
        bodies = [Graph.from_jaxpr(node.params["jaxpr"] if is_blocked else node.region.jaxpr)]
    elif node.op == CALL and node.params["callee"].derives_from_reference:
        # In blocks it saves only its operands. Its backward pass holds more arrays of a block.
        call = Call(**node.params)
        held = call.callee.scratch_bytes(call, default_platform())
        if held is not None:
            return 0, 2 * held
        bodies = [Graph.from_jaxpr(call.reference)]
    elif node.op in ("jit", "shard_map"):
        bodies = [Graph.from_jaxpr(close(node.params["jaxpr"]))]
    else:
        return 0, 0
    inner = list(map(Saved, bodies))
    total = sum(saved.total() for saved in inner)
    passing = max((size for saved in inner for size in saved.passing), default=0)
    is_recomputed = is_checkpoint(node.eqn) or (node.region and node.region.backend == RECOMPUTED)
    return (0, total + passing) if is_recomputed else (total, passing)


def _residual_bytes(eqn: JaxprEqn) -> int:
    """What the equation's own derivative rule saves, besides its operands and results."""

    def residuals(*operands: Any) -> Any:
        return jax.vjp(lambda *xs: replay(eqn, list(xs)), *operands)

    try:
        jaxpr = jax.make_jaxpr(residuals)(*(value.aval for value in eqn.invars)).jaxpr
    except Exception:  # The rule is the user's code, and this is only an estimate.
        return 0
    results = jaxpr.outvars[: len(eqn.outvars)]
    known = set(map(id, (*results, *jaxpr.invars, *jaxpr.constvars)))
    return sum({id(v): byte_size(v) for v in jaxpr.outvars if id(v) not in known}.values())


def _is_float(value: Value) -> bool:
    dtype = getattr(aval_of(value), "dtype", None)
    return dtype is not None and bool(jnp.issubdtype(dtype, jnp.inexact))
