"""An estimate of a graph's temporary memory, with no compiler at hand.

XLA fuses cheap nodes into their readers, so their results take no memory, and what they read stays
alive in their place.
"""

import dataclasses
import math
from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Var
from numpy.typing import NDArray

from jaxgraph._core import Graph, Node
from jaxgraph._core.call import Call
from jaxgraph._jax.subjaxprs import CALL, close, nested_equations, primal_of, scan_counts, subjaxprs
from jaxgraph._jax.types import Value, byte_size, dtype_of, shape_of, size_of, variables
from jaxgraph._primitives import (
    CONTRACTIONS,
    ELEMENTWISE,
    IDENTITIES,
    MOVES,
    PLACEMENTS,
    REDUCTIONS,
)

from .index import Index, index

BARRIER = "optimization_barrier"
_ALIASES = {*IDENTITIES, *PLACEMENTS, "reshape", "squeeze", "transpose", BARRIER}
_FUSED = {*ELEMENTWISE, *MOVES, "iota", "bitcast_convert_type"}
_FUSING = {*_FUSED, *REDUCTIONS, "gather", "dynamic_slice", "argmax", "argmin"}
_IN_PLACE = {*ELEMENTWISE, "dynamic_update_slice", "scatter", "scatter-add", "while"}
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
    in_place: int
    """How many bytes of its results may take the place of operands that end there."""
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
    results: set[int]
    """The values that are stored in the graph's results, which are no temporaries."""


class Peak(NamedTuple):
    bytes: int
    values: list[tuple[Node, int]]
    """The nodes whose results or scratch are alive then, with the bytes of each, largest first."""
    node: Node | None = None
    """The one that runs then."""
    arrays: Sequence[tuple[Var, int]] = ()
    """Those results, one by one."""


@dataclasses.dataclass(frozen=True)
class DeviceModel:
    """What memory is counted for."""

    platform: str
    shards: int = 1
    """Among how many devices the activations are taken to be split, unless their types say."""
    whole: frozenset[int] = frozenset()
    """The sizes of the arguments that every device has in full. So it has their gradients."""
    is_cautious: bool = False
    """Beside each matmul and convolution, XLA may hold one more array than seems needed."""
    _known: WeakKeyDictionary[Graph | ClosedJaxpr | Jaxpr, int] = dataclasses.field(
        default_factory=WeakKeyDictionary, init=False
    )
    """The peak of each graph, and the scratch of each call. Edits keep their calls' jaxprs."""
    _kernels: dict[Node, Kernel] = dataclasses.field(default_factory=dict, init=False)

    def size(self, value: Var) -> int:
        """Its bytes on one device."""
        sharding = getattr(value.aval, "sharding", None)
        if sharding is not None and any(sharding.spec):
            return math.prod(sharding.shard_shape(shape_of(value))) * dtype_of(value).itemsize
        is_whole = self.shards == 1 or size_of(value) in self.whole
        return byte_size(value) if is_whole else -(-byte_size(value) // self.shards)

    def estimate(self, graph: Graph) -> int:
        if graph not in self._known:
            self._known[graph] = int(Buffers(index(graph), self).lifetimes().usage.max(initial=0))
        return self._known[graph]

    def within_shards(self) -> "DeviceModel":
        """Inside a `shard_map`, the types are those of one device already."""
        return dataclasses.replace(self, shards=1)


class Buffers:
    """The live nodes of a graph as instructions, which a pass may rearrange and count again."""

    def __init__(self, facts: Index, device: DeviceModel, inputs: Sequence[Var] = ()) -> None:
        """`inputs` get numbers too, but take no memory."""
        self.values = [*inputs, *(value for node in facts.live for value in node.eqn.outvars)]
        self.numbers = {value: number for number, value in enumerate(self.values)}
        self.sizes = list(map(device.size, self.values))
        self.returned = [self.numbers[x] for x in facts.returned if x in self.numbers]
        self.instructions: list[Instruction] = []
        self.owners: list[Node] = []
        """The node of each instruction. A barrier has one for each operand."""
        for node in facts.live:
            if (kernel := device._kernels.get(node)) is None:
                kernel = device._kernels[node] = _kernel(
                    facts, node, device, _scratch(node, device)
                )
            ends: list[tuple[Sequence[Value], Sequence[Var]]] = [(node.inputs, node.outputs)]
            if node.op == BARRIER:
                ends = [((x,), (y,)) for x, y in zip(node.inputs, node.outputs, strict=True)]
            for reads, outputs in ends:
                operands = [self.numbers[x] for x in variables(reads) if x in self.numbers]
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
    written = set()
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
                else:
                    written.add(value)
                    # An optimizer's results for one array are written by one kernel.
                    soonest = end if kernel.is_fused else soonest
            changes[position] += made
            extra[position] = kernel.scratch
            if kernel.in_place:
                ending = sum(sizes[x] for x in operands if last[x] < 0)
                extra[position] -= min(made, ending, kernel.in_place)
        for value in operands:
            if soonest < first[value]:
                first[value] = soonest
            if latest > last[value]:
                last[value] = latest
            needed[value] |= is_needed
    usage = np.cumsum(changes[:end], dtype=np.int64) + np.array(extra, np.int64)
    return Lifetimes(usage, spans, written)


def temporary_bytes(graph: Graph, platform: str) -> int:
    """The most that is alive at once, without the arguments and the results."""
    return DeviceModel(platform).estimate(graph)


def peak(graph: Graph, device: DeviceModel | str) -> Peak:
    buffers = Buffers(index(graph), DeviceModel(device) if isinstance(device, str) else device)
    usage, spans, _ = buffers.lifetimes()
    if not usage.size:
        return Peak(0, [])
    moment, held = int(usage.argmax()), defaultdict[Node, int](int)
    arrays = []
    for value, (start, stop) in spans.items():
        held[buffers.owners[start]] += buffers.sizes[value] * (start <= moment <= stop)
        arrays += [(buffers.values[value], buffers.sizes[value])] * (start <= moment <= stop)
    held[buffers.owners[moment]] += buffers.instructions[moment].kernel.scratch
    ranked = sorted(held.items(), key=lambda pair: -pair[1])
    values = [pair for pair in ranked if pair[1]]
    return Peak(int(usage[moment]), values, buffers.owners[moment], arrays)


_stored: WeakKeyDictionary[Index, frozenset[Node]] = WeakKeyDictionary()


def is_stored(facts: Index, node: Node) -> bool:
    """Whether it ends a kernel, which writes its results to memory."""
    if facts not in _stored:
        buffers = Buffers(facts, DeviceModel("gpu"))
        ends = {buffers.owners[start] for start, _ in buffers.lifetimes().spans.values()}
        _stored[facts] = frozenset(ends)
    return node in _stored[facts] or not facts.returned.isdisjoint(node.outputs)


def _kernel(facts: Index, node: Node, device: DeviceModel, scratch: int) -> Kernel:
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
    reusing = node.outputs if names <= _IN_PLACE else ()
    if node.op == "scan":
        reusing = node.outputs[: scan_counts(node.eqn)[1]]
    in_place = sum(map(device.size, reusing))
    return Kernel(is_alias, is_fused, names <= _FUSING, is_duplicated, in_place, scratch)


def _bytes_read(facts: Index, value: Var) -> int:
    maker = facts.producer(value)
    is_made_up = maker and maker.op in ("broadcast_in_dim", "iota")
    return 0 if is_made_up else byte_size(value)


def _scratch(node: Node, device: DeviceModel) -> int:
    """What the node holds while it runs. Identical layers share their calls."""
    if node.op == "scan":  # A step may have its own copy of its rows.
        (body,) = node.bodies
        rows = body.inputs[sum(scan_counts(node.eqn)) :]
        return device.estimate(body) + sum(map(device.size, rows))
    if node.bodies:
        return max(map(device.estimate, node.bodies))
    if node.op in CONTRACTIONS and device.is_cautious:
        return max(map(device.size, variables((*node.inputs, *node.outputs))))
    if node.op == "select_and_scatter_add" and device.platform == "cpu":
        return 7 * device.size(node.outputs[0])  # indices for each axis, and padded copies
    if (inner := _inner(node.eqn)) is None:
        return 0
    if inner not in (known := device._known):
        held = None
        if node.op == CALL:
            call = Call(**node.params)
            held = call.callee.scratch_bytes(call, device.platform)
        if held is None:
            device = device.within_shards() if node.op == "shard_map" else device
            held = device.estimate(Graph.from_jaxpr(close(inner)))
        known[inner] = held
    return known[inner]


def _inner(eqn: JaxprEqn) -> ClosedJaxpr | Jaxpr | None:
    if eqn.primitive.name in ("jit", "shard_map"):
        return eqn.params["jaxpr"]
    return eqn.params["reference"] if eqn.primitive.name == CALL else primal_of(eqn)
