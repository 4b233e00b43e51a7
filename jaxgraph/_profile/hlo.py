"""Which nodes each kernel of a compiled program holds, read from its text."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import NamedTuple

_MARK = "jaxgraph_node_"
_INSTRUCTION = re.compile(r"\s+(?:ROOT )?%(\S+) = (.*?) ([\w-]+)\((.*?)\)(?:, (.*))?$")
_CALLED = re.compile(r"\b(?:calls|to_apply|body|condition|\w+_computations?)=(\{.*?\}|\S+)")
_NAME = re.compile(r"%([\w.-]+)")
_CONTROL_FLOW = ("while", "conditional", "call")
_NO_WORK = ("parameter", "constant", "bitcast", "broadcast", "tuple", "get-tuple-element")


def mark(number: int) -> str:
    """The scope by which a node is known again once it is compiled."""
    return f"{_MARK}{number}"


class HloInstruction(NamedTuple):
    shapes: list[list[int]]
    op: str
    operands: list[str]
    attributes: str

    @property
    def node(self) -> int | None:
        numbers = re.findall(rf"{_MARK}(\d+)", self.attributes)
        return int(numbers[-1]) if numbers else None

    @property
    def size(self) -> int:
        return sum(map(math.prod, self.shapes))


class HloModule:
    def __init__(self, text: str) -> None:
        self.instructions: dict[str, HloInstruction] = {}
        self._computations: dict[str, list[str]] = {}
        self._readers: dict[str, list[str]] = defaultdict(list)
        members: list[str] = []
        for line in text.splitlines():
            if line.startswith(("%", "ENTRY")):
                members = self._computations[_NAME.findall(line)[0]] = []
            elif found := _INSTRUCTION.match(line):
                name, types, op, operands, attributes = found.groups("")
                shapes = [re.findall(r"\d+", x) for x in re.findall(r"\[(.*?)\]", types)]
                sizes = [list(map(int, shape)) for shape in shapes]
                self.instructions[name] = HloInstruction(
                    sizes, op, _NAME.findall(operands), attributes
                )
                members.append(name)
                for operand in self.instructions[name].operands:
                    self._readers[operand].append(name)

    def inside(self, name: str) -> Iterator[str]:
        """The instructions that a fusion, a loop or a branch holds, at any depth."""
        instruction = self.instructions[name]
        if instruction.op in ("fusion", "async-start", *_CONTROL_FLOW):
            for called in _NAME.findall(" ".join(_CALLED.findall(instruction.attributes))):
                for member in self._computations.get(called, ()):
                    yield member
                    yield from self.inside(member)

    def shares(self, kernel: str, *, alone: bool) -> dict[int, float]:
        """The part of a kernel's time that is due to each node. Empty if none is known.

        `alone` leaves out what it holds, for a loop whose kernels were timed one by one.
        """
        work: Counter[int] = Counter()
        for name in () if alone else self.inside(kernel):
            if (node := self.instructions[name].node) is not None:
                work[node] += self._work(self.instructions[name])
        # What XLA has added, such as a copy into another layout, is there for its reader.
        if not work.total():
            if (node := self.instructions[kernel].node) is not None:
                return {node: 1.0}
            found = (self.shares(name, alone=False) for name in self._readers[kernel])
            return next(filter(None, found), {})
        return {node: amount / work.total() for node, amount in work.items() if amount}

    def work(self, kernel: str) -> int:
        return sum(self._work(self.instructions[name]) for name in (kernel, *self.inside(kernel)))

    def _work(self, instruction: HloInstruction) -> int:
        """Its FLOPs, where a number that is only copied counts as one."""
        op, size = instruction.op, instruction.size
        if op in ("fusion", *_NO_WORK, *_CONTROL_FLOW):
            return 0
        operands = [self.instructions[name] for name in instruction.operands]
        if op == "dot":
            found = re.search(r"lhs_contracting_dims=\{(.*?)\}", instruction.attributes)
            axes = re.findall(r"\d+", found[1]) if found else []
            return 2 * size * math.prod(operands[0].shapes[0][int(axis)] for axis in axes)
        if op == "convolution" and (
            found := re.search(r"dim_labels=\w+_(\w+)->", instruction.attributes)
        ):
            return 2 * size * operands[1].size // max(operands[1].shapes[0][found[1].index("o")], 1)
        if op in ("dynamic-update-slice", "scatter"):
            return operands[1 if op == "dynamic-update-slice" else -1].size
        return max(size, operands[0].size) if op.startswith("reduce") else size
