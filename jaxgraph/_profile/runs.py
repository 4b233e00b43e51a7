"""How many times each node runs in one call."""

import dataclasses
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Literal

from jaxgraph._analysis import index
from jaxgraph._analysis.tree import NestedNode, NodeTree
from jaxgraph._analysis.work import graph_flops
from jaxgraph._core import Graph
from jaxgraph._jax.control_flow import while_operands, with_bodies_run_by
from jaxgraph._jax.interpreter import Values, rebind
from jaxgraph._jax.subjaxprs import is_plain_cond
from jaxgraph._jax.types import Value


@dataclasses.dataclass
class Runs:
    of: dict[NestedNode, int] = dataclasses.field(default_factory=dict)
    guessed: list[NestedNode] = dataclasses.field(default_factory=list)
    """The loops that are counted once, and the branches of which the costliest is counted."""


def count_runs(tree: NodeTree, platform: str, arrays: Callable[[], Sequence[Any]] | None) -> Runs:
    """With `arrays`, the function is run if its loops or branches depend on them."""
    unknown = [x for x in tree.nodes if _known_runs(x, platform) is None and not _is_per_device(x)]
    observed = _observe(tree, unknown, arrays()) if unknown and arrays is not None else {}
    runs = Runs()

    def add(body: Iterable[NestedNode], times: int) -> None:
        for nested in body:
            runs.of[nested] = times
            if (totals := observed.get(nested)) is None:
                if (each := _known_runs(nested, platform)) is None:
                    each = _guess(nested)
                    runs.guessed += [nested] * bool(times)
                totals = [times * n for n in each]
            for children, total in zip(nested.children, totals, strict=True):
                add(children, total)

    add(tree.top, 1)
    return runs


def _known_runs(nested: NestedNode, platform: str) -> list[int] | None:
    """How often each body runs when the node runs once, unless that depends on values."""
    node = nested.node
    match node.op:
        case "scan":
            return [node.params["length"]]
        case "shard_map":
            mesh = node.params["mesh"]
            manual = node.params.get("newly_manual_axes", node.params.get("manual_axes"))
            return [math.prod(mesh.shape[axis] for axis in manual)]
        case "while":
            return None if (trips := _counted_trips(nested)) is None else [trips + 1, trips]
        case "cond" if not is_plain_cond(node.eqn):
            names = {None, platform, *(("cuda", "rocm") if platform == "gpu" else ())}
            fits = [not names.isdisjoint(x or [None]) for x in node.params["branches_platforms"]]
            return [int(fit and not any(fits[:i])) for i, fit in enumerate(fits)]
    return None if node.op == "cond" else [1] * len(nested.children)


def _counted_trips(loop: NestedNode) -> int | None:
    """The iterations of `while i < n: i += k`, where all three are whole numbers in the code."""
    condition, body = loop.bodies
    tested, _, carried = while_operands(loop.node.eqn, loop.node.inputs)
    given = dict(zip(condition.inputs, (*tested, *carried), strict=True))
    test = index(condition).producer(condition.outputs[0])
    if not (test and test.op in ("lt", "le") and test.inputs[0] in condition.inputs[len(tested) :]):
        return None

    def change_of(value: Value) -> int | None:
        """What each iteration adds to an input of the condition."""
        if isinstance(value, Literal) or value in condition.inputs[: len(tested)]:
            return 0
        if value not in given:
            return None
        place = condition.inputs.index(value) - len(condition.inputs)
        old, new = body.inputs[place], body.outputs[place]
        step = index(body).producer(new)
        if step and step.op == "add" and step.inputs[0] is old:
            return _whole_number(step.inputs[1])
        return 0 if new is old else None

    start, end = (_whole_number(x if isinstance(x, Literal) else given.get(x)) for x in test.inputs)
    step, drift = map(change_of, test.inputs)
    if start is None or end is None or step is None or step <= 0 or drift != 0:
        return None
    return len(range(start, end + (test.op == "le"), step))


def _whole_number(value: Value | None) -> int | None:
    if isinstance(value, Literal) and jnp.issubdtype(jnp.result_type(value.val), jnp.integer):
        return int(value.val) if jnp.ndim(value.val) == 0 else None
    return None


def _guess(nested: NestedNode) -> list[int]:
    if nested.node.op == "while":
        return [1, 1]
    work = [graph_flops(body) for body in nested.bodies]
    return [int(position == work.index(max(work))) for position in range(len(work))]


def _is_per_device(nested: NestedNode) -> bool:
    return any(outer.node.op == "shard_map" for outer in nested.enclosing())


def _observe(
    tree: NodeTree, watched: Sequence[NestedNode], arrays: Sequence[Any]
) -> dict[NestedNode, list[int]]:
    """Runs the graph with a counter in each body of these nodes. XLA drops all other work."""
    slots = {body: slot for slot, body in enumerate(_bodies(watched))}
    opened = {outer.node: outer for x in watched for outer in (*x.enclosing(), x)}

    def counted(*arrays: Any) -> Any:
        counters = jax.new_ref(jnp.zeros(len(slots), jnp.uint32))

        def run(graph: Graph, inputs: Sequence[Any]) -> list[Any]:
            values = Values.of(graph.jaxpr, inputs).run(index(graph).live, hook)
            return values.arrays(graph.outputs)

        def hook(node: Any, operands: list[Any]) -> Sequence[Any]:
            if (nested := opened.get(node)) is None:
                return rebind(node, operands)

            def run_body(position: int, inputs: list[Any], _: Any) -> list[Any]:
                if (slot := slots.get((nested, position))) is not None:
                    counters[slot] += 1
                return run(nested.bodies[position], inputs)

            return with_bodies_run_by(node.eqn, operands, run_body)

        run(tree.graph, arrays)
        return jax.freeze(counters)

    totals: Mapping[Any, int] = dict(zip(slots, jax.jit(counted)(*arrays).tolist(), strict=True))
    # A loop's condition is taken to run as often as its body.
    return {
        x: [totals[x, 1 if x.node.op == "while" else i] for i in range(len(x.bodies))]
        for x in watched
    }


def _bodies(nodes: Iterable[NestedNode]) -> Iterator[tuple[NestedNode, int]]:
    for nested in nodes:
        yield from ((nested, i) for i in range(nested.node.op == "while", len(nested.bodies)))
