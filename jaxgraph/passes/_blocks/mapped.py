"""What a scan and a `shard_map` have in common: each runs a body on parts of its operands."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

import jax
from jax import lax
from jax.sharding import PartitionSpec

from jaxgraph._core import Graph, Node
from jaxgraph._core.call import Flat
from jaxgraph._core.inline import Inliner
from jaxgraph._jax.subjaxprs import Body, close, scan_counts
from jaxgraph._jax.types import Value, varying_axes

T = TypeVar("T")

INVARIANT, CARRY, ROW = "invariant", "carry", "row"


class Mapped:
    """`takes` and `gives` say how each operand and result is divided among the runs of `body`."""

    body: Graph
    takes: Sequence[Hashable]
    gives: Sequence[Hashable]

    def __init__(self, node: Node) -> None:
        self.node = node

    def runs_like(self, other: Node) -> bool:
        """Whether that node has the same runs, one for one."""
        raise NotImplementedError

    def inside(self, work: Callable[[], T]) -> T:
        """Do some tracing as if in the body."""
        return work()

    def run(self, body: Flat, operands: Sequence[Any], takes: Any, gives: Any) -> list[Any]:
        """The node with another body."""
        raise NotImplementedError

    def residual(self, value: Value) -> Hashable:
        """How to give a value of each run, so that the same run of another node can take it."""
        raise NotImplementedError

    def packed(self, residual: Any) -> Any:
        return residual

    def unpacked(self, residual: Any) -> Any:
        return residual


class _MappedScan(Mapped):
    def __init__(self, node: Node) -> None:
        super().__init__(node)
        (self.body,), (invariants, carried) = node.bodies, scan_counts(node.eqn)
        rows = len(node.inputs) - invariants - carried
        self.takes = [INVARIANT] * invariants + [CARRY] * carried + [ROW] * rows
        self.gives = [CARRY] * carried + [ROW] * (len(node.outputs) - carried)

    def runs_like(self, other: Node) -> bool:
        return other.op == "scan" and other.params["length"] == self.node.params["length"]

    def run(self, body: Flat, operands: Sequence[Any], takes: Any, gives: Any) -> list[Any]:
        def of_kind(arrays: Sequence[Any], kinds: Any, kind: str) -> list[Any]:
            return [x for x, its in zip(arrays, kinds, strict=True) if its == kind]

        def in_order(kinds: Any, **arrays: Sequence[Any]) -> list[Any]:
            queues = {kind: iter(group) for kind, group in arrays.items()}
            return [next(queues[kind]) for kind in kinds]

        def step(carry: list[Any], row: list[Any]) -> tuple[list[Any], list[Any]]:
            invariant = of_kind(operands, takes, INVARIANT)
            results = body(*in_order(takes, invariant=invariant, carry=carry, row=row))
            return of_kind(results, gives, CARRY), of_kind(results, gives, ROW)

        settings = {name: self.node.params[name] for name in ("length", "reverse", "unroll")}
        carry, row = (of_kind(operands, takes, kind) for kind in (CARRY, ROW))
        carry, row = lax.scan(step, carry, row, **settings)
        return in_order(gives, carry=carry, row=row)

    def residual(self, value: Value) -> Hashable:
        return ROW


class _MappedShards(Mapped):
    def __init__(self, node: Node) -> None:
        super().__init__(node)
        params = node.params
        body = Body(close(params["jaxpr"]), ())
        self.body = Inliner(Graph, {}, node._enclosing).body(body, node.eqn.source_info)  # type: ignore[assignment]
        self.takes, self.gives = params["in_specs"], params["out_specs"]

    def runs_like(self, other: Node) -> bool:
        names = ("mesh", "newly_manual_axes", "check_vma")
        return other.op == "shard_map" and all(
            other.params[x] == self.node.params[x] for x in names
        )

    def inside(self, work: Callable[[], T]) -> T:
        results: list[T] = []

        def body() -> list[Any]:
            results.append(work())
            return []

        with self.node.eqn.ctx.manager:
            jax.make_jaxpr(lambda: self.run(body, [], [], []))()
        return results[0]

    def run(self, body: Flat, operands: Sequence[Any], takes: Any, gives: Any) -> list[Any]:
        params = self.node.params
        return jax.shard_map(
            lambda *xs: list(body(*xs)),
            mesh=params["mesh"],
            in_specs=tuple(takes),
            out_specs=list(gives),
            axis_names=params["newly_manual_axes"],
            check_vma=params["check_vma"],
        )(*operands)

    def residual(self, value: Value) -> Hashable:
        params = self.node.params
        axes = params["newly_manual_axes"]
        axes = axes & varying_axes(value.aval) if params["check_vma"] else axes
        return PartitionSpec(tuple(x for x in params["mesh"].axis_names if x in axes) or None)

    def packed(self, residual: Any) -> Any:
        return lax.expand_dims(residual, [0])

    def unpacked(self, residual: Any) -> Any:
        return lax.squeeze(residual, [0])


def mapped(node: Node) -> Mapped | None:
    kind = {"scan": _MappedScan, "shard_map": _MappedShards}.get(node.op)
    return kind(node) if kind else None
