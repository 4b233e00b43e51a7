"""An estimate of a graph's temporary memory, with no compiler at hand.

XLA fuses cheap nodes into their readers, so their results take no memory, and what they read stays
alive in their place.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Var
from numpy.typing import NDArray

from jaxgraph._core import Graph, Node
from jaxgraph._core.call import Call
from jaxgraph._jax.subjaxprs import CALL, close, nested_equations, primal_of, subjaxprs
from jaxgraph._jax.types import Value, byte_size, variables
from jaxgraph._primitives import ELEMENTWISE, IDENTITIES, MOVES, PLACEMENTS, REDUCTIONS

from .index import Index, index

BARRIER = "optimization_barrier"
_ALIASES = {*IDENTITIES, *PLACEMENTS, "reshape", "squeeze", "transpose", BARRIER}
_FUSED = {*ELEMENTWISE, *MOVES, "iota", "bitcast_convert_type"}
_FUSING = {*_FUSED, *REDUCTIONS, "gather", "dynamic_slice", "argmax", "argmin"}
_IN_PLACE = {*ELEMENTWISE, "dynamic_update_slice", "scatter", "scatter-add", "scan", "while"}
# XLA stores these if they have several readers. It computes the others again for each.
_COSTLY = {"div", "erf", "erfc", "exp", "log", "log1p", "logistic", "pow", "rsqrt", "sqrt", "tanh"}


class Kernel(NamedTuple):
    """How XLA treats a node."""

    is_alias: bool
    is_fused: bool
    """It runs inside its readers, if they all fuse."""
    fuses: bool
    is_duplicated: bool
    """It does so even if that means running several times."""
    is_in_place: bool
    scratch: int


class Instruction(NamedTuple):
    """A node, with its values as numbers."""

    kernel: Kernel
    operands: Sequence[int]
    results: Sequence[int]


class Lifetimes(NamedTuple):
    usage: NDArray[np.int64]
    """The bytes in use while each instruction runs."""
    spans: dict[int, tuple[int, int]]
    """For each stored value, the first and the last instruction that it is there for."""


class Peak(NamedTuple):
    bytes: int
    values: list[tuple[Node, int]]
    """The nodes whose results or scratch are alive then, with the bytes of each, largest first."""


class Buffers:
    """The live nodes of a graph as instructions, which a pass may rearrange and count again."""

    def __init__(self, facts: Index, platform: str, size: Callable[[Var], int] = byte_size) -> None:
        self.values = [value for node in facts.live for value in node.eqn.outvars]
        self.numbers = {value: number for number, value in enumerate(self.values)}
        self.sizes = list(map(size, self.values))
        self.returned = [self.numbers[x] for x in facts.returned if x in self.numbers]
        self.instructions: list[Instruction] = []
        self.owners: list[Node] = []
        """The node of each instruction. A barrier has one for each operand."""
        held: dict[int, int] = {}
        for node in facts.live:
            kernel = _kernel(facts, node, _scratch(node, platform, size, held))
            ends: list[tuple[Sequence[Value], Sequence[Var]]] = [(node.inputs, node.outputs)]
            if node.op == BARRIER:
                ends = [((x,), (y,)) for x, y in zip(node.inputs, node.outputs, strict=True)]
            for inputs, outputs in ends:
                operands = [self.numbers[x] for x in variables(inputs) if x in self.numbers]
                results = [self.numbers[x] for x in outputs]
                self.instructions.append(Instruction(kernel, operands, results))
                self.owners.append(node)

    def lifetimes(self) -> Lifetimes:
        return lifetimes(self.instructions, self.sizes, self.returned)


def lifetimes(
    instructions: Sequence[Instruction],
    sizes: Sequence[int],
    returned: Collection[int],
    pinned: Collection[int] = (),
) -> Lifetimes:
    """`pinned` values are stored whatever reads them. Those that are `returned` are not counted."""
    count, end = len(sizes), len(instructions)
    # The first and the last kernel that read each value, and whether any needs it in memory.
    first, last, needed, is_result = [end] * count, [-1] * count, [False] * count, [False] * count
    for value in pinned:
        needed[value] = True
    for value in returned:
        needed[value] = is_result[value] = True
        last[value] = end - 1
    changes, extra, spans = [0] * (end + 1), [0] * end, {}
    for position in reversed(range(end)):
        kernel, operands, results = instructions[position]
        soonest, latest, is_needed = end, -1, False
        for value in results:
            soonest, latest = min(soonest, first[value]), max(latest, last[value])
            is_needed |= needed[value]
        if kernel.is_alias:
            is_needed |= not kernel.fuses
            for value in operands:
                is_result[value] |= is_result[results[0]]
        elif kernel.is_fused and not is_needed and (kernel.is_duplicated or soonest >= latest):
            pass
        else:
            soonest = latest = position
            is_needed, made = not kernel.fuses, 0
            for value in results:
                if not is_result[value]:
                    stop = max(last[value], position)
                    spans[value] = position, stop
                    made += sizes[value]
                    changes[stop + 1] -= sizes[value]
            changes[position] += made
            extra[position] = kernel.scratch
            if kernel.is_in_place:
                extra[position] -= min(made, sum(sizes[x] for x in operands if last[x] < 0))
        for value in operands:
            if soonest < first[value]:
                first[value] = soonest
            if latest > last[value]:
                last[value] = latest
            needed[value] |= is_needed
    return Lifetimes(np.cumsum(changes[:end], dtype=np.int64) + np.array(extra, np.int64), spans)


def temporary_bytes(graph: Graph, platform: str, size: Callable[[Var], int] = byte_size) -> int:
    """The most that is alive at once, without the arguments and the results."""
    return int(Buffers(index(graph), platform, size).lifetimes().usage.max(initial=0))


def peak(graph: Graph, platform: str, size: Callable[[Var], int] = byte_size) -> Peak:
    buffers = Buffers(index(graph), platform, size)
    usage, spans = buffers.lifetimes()
    if not usage.size:
        return Peak(0, [])
    moment, held = int(usage.argmax()), defaultdict[Node, int](int)
    for value, (start, stop) in spans.items():
        held[buffers.owners[start]] += buffers.sizes[value] * (start <= moment <= stop)
    held[buffers.owners[moment]] += buffers.instructions[moment].kernel.scratch
    ranked = sorted(held.items(), key=lambda pair: -pair[1])
    return Peak(int(usage[moment]), [pair for pair in ranked if pair[1]])


_stored: WeakKeyDictionary[Index, frozenset[Node]] = WeakKeyDictionary()


def is_stored(facts: Index, node: Node) -> bool:
    """Whether it ends a kernel, which writes its results to memory."""
    if facts not in _stored:
        buffers = Buffers(facts, "gpu")
        ends = {buffers.owners[start] for start, _ in buffers.lifetimes().spans.values()}
        _stored[facts] = frozenset(ends)
    return node in _stored[facts] or not facts.returned.isdisjoint(node.outputs)


def _kernel(facts: Index, node: Node, scratch: int) -> Kernel:
    names = {node.op}
    if primal_of(node.eqn):
        names = {eqn.primitive.name for eqn in nested_equations(node.eqn) if not subjaxprs(eqn)}
    is_fused = names <= _FUSED
    # Running it once for each reader must not mean reading more.
    is_duplicated = (
        is_fused
        and names.isdisjoint(_COSTLY)
        and sum(_bytes_read(facts, x) for x in set(variables(node.inputs)))
        < 1.5 * sum(map(byte_size, node.outputs))
    )
    is_alias = (node.op in _ALIASES and len(node.outputs) == 1) or node.op == BARRIER
    return Kernel(is_alias, is_fused, names <= _FUSING, is_duplicated, names <= _IN_PLACE, scratch)


def _bytes_read(facts: Index, value: Var) -> int:
    maker = facts.producer(value)
    is_made_up = maker and maker.op in ("broadcast_in_dim", "iota")
    return 0 if is_made_up else byte_size(value)


def _scratch(node: Node, platform: str, size: Callable[[Var], int], known: dict[int, int]) -> int:
    """What the node holds while it runs. Identical layers share their calls."""
    if node.bodies:
        return max(temporary_bytes(body, platform, size) for body in node.bodies)
    if (inner := _inner(node.eqn)) is None:
        return 0
    if (key := id(inner)) not in known:
        held = None
        if node.op == CALL:
            call = Call(**node.params)
            held = call.callee.scratch_bytes(call, platform)
        if held is None:
            # The types inside a shard_map are those of one device already.
            size = byte_size if node.op == "shard_map" else size
            held = temporary_bytes(Graph.from_jaxpr(close(inner)), platform, size)
        known[key] = held
    return known[key]


def _inner(eqn: JaxprEqn) -> ClosedJaxpr | Jaxpr | None:
    if eqn.primitive.name in ("jit", "shard_map"):
        return eqn.params["jaxpr"]
    return eqn.params["reference"] if eqn.primitive.name == CALL else primal_of(eqn)
