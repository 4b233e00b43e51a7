"""One run of a graph with tags. Loops are compiled with theirs, and all else runs node by node."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import Literal
from jax.extend.core.primitives import get_p, swap_p

from jaxgraph._analysis.tree import NestedNode
from jaxgraph._jax.control_flow import with_bodies_run_by
from jaxgraph._jax.interpreter import Values, rebind
from jaxgraph._jax.subjaxprs import CALL, carried_inputs
from jaxgraph._jax.types import Value, as_array, is_ref

from .flood import Flood, drained, filled, flooded
from .ranking import MASK, OTHER, Ranking
from .spread import COPIES, FINITE
from .start import SearchStart
from .stepping import LOOPS, fresh, is_opened, needed_for, run_plain, steps
from .tags import Tagged, TagRule, can_be_nan, healed, is_finite, settled, stamped, tagged_result

Iterations = tuple[Any, ...]
"""Of the loops around a node. If there are any, its arrays are being traced."""


class Hit(NamedTuple):
    tag: int
    output: int


class Tracker:
    def __init__(self, start: SearchStart, ranking: Ranking) -> None:
        self._start, self._ranking = start, ranking
        self._tree, self._sources = start.tree, start.sources
        self.operands: list[Any] | None = None
        """Those of the node whose index is asked for, unless it is in a loop."""

    def first_hit(self, *wanted: int, moves_start: bool = False) -> Hit | None:
        """The lowest tag on the outputs at these places. After a run that `moves_start`, others
        may ask only for some of its outputs."""
        graph = self._tree.graph
        outputs = {place: graph.outputs[place] for place in wanted}
        places = {v: place for place, v in reversed(outputs.items()) if not isinstance(v, Literal)}
        values = Values(self._start.values)
        for origin, (v, x) in enumerate(self._sources.items()):
            is_mask = origin >= len(graph.inputs)
            values.write([v], [self._entering(_typed(fresh(x), v), origin, (), is_mask=is_mask)])
        hits = [Hit(values[v].lowest(), places[v]) for v in self._sources if v in places]
        best = min(hits, default=Hit(int(FINITE), 0))
        rest = [x for x in self._tree.top if x.number >= self._start.number]
        body = needed_for(rest, list(places))
        tagged = [v for v in self._sources if values[v].tags is not None]
        for nested in steps(body, values, partial(self._run_node, ())):
            results = nested.node.outputs
            if faulty := [v for v in results if values[v].tags is not None]:
                tagged = [v for v in tagged if values[v] is not None]
                if moves_start and not tagged and best.tag == FINITE:
                    self._start.move_to(nested, values)
                tagged += faulty
            if hits := [Hit(values[v].lowest(), places[v]) for v in results if v in places]:
                best = min(best, *hits, key=lambda hit: hit.tag)
                tagged = [v for v in tagged if values[v] is not None]
                # Later nodes rank lower, so nothing better can come.
                if best.tag < OTHER and all(values[v].lowest() >= best.tag for v in tagged):
                    break
        return best if best.tag % MASK < OTHER else None

    def _run_body(
        self, nested: NestedNode, iterations: Iterations, position: int, inputs: list[Any]
    ) -> list[Tagged]:
        graph = nested.bodies[position]
        values = Values.of(graph.jaxpr, inputs)
        hook = partial(self._run_node, iterations)
        for _ in steps(nested.children[position], values, hook, graph.outputs):
            pass
        return self._all_tagged(nested, iterations, graph.outputs, values.read(graph.outputs))

    def _run_node(
        self, iterations: Iterations, nested: NestedNode, given: list[Any]
    ) -> Sequence[Tagged | Flood]:
        node = nested.node
        if not (is_opened(nested) or node.op in (*LOOPS, CALL)):
            trap = self._ranking.traps.get(self._origin(nested))
            if floods := flooded(node, given, trap and trap.cotangent):
                return floods
            results = self._operation(nested, iterations, list(map(filled, given)))
            return results if iterations else list(map(drained, results, node.outputs))
        operands = self._all_tagged(nested, iterations, node.inputs, given)
        if node.op == CALL:
            return self._call(nested, iterations, operands)
        if node.op in LOOPS or (node.op == "cond" and iterations):
            return self._compiled(nested, iterations, operands)
        position = int(operands.pop(0).value) if node.op == "cond" else 0
        return self._run_body(nested, iterations, position, operands)

    def _operation(
        self, nested: NestedNode, iterations: Iterations, given: list[Any]
    ) -> list[Tagged]:
        node, origin = nested.node, self._origin(nested)
        operands = [
            x if isinstance(x, Tagged) else Tagged(as_array(x, value.aval))
            for value, x in zip(node.inputs, given, strict=True)
        ]
        written = [x for x in given if not isinstance(x, Tagged) and not _is_finite_constant(x)]
        stamp = self._ranking.stamp(origin, iterations, is_mask=bool(written))
        results = run_plain(nested, arrays := [x.value for x in operands])
        if self._ranking.by == "index" and origin in self._ranking.origins and not iterations:
            self.operands = arrays
        if any(map(is_ref, (*node.inputs, *node.outputs))):
            received = _through_ref(nested, operands, results)
            return [
                self._given(x, tags, stamp, iterations)
                for x, tags in zip(results, received, strict=True)
            ]
        is_clean = not written and all(x.tags is None for x in operands)
        if is_clean and node.op in COPIES and node.op != "gather":  # which may fill with NaN
            return list(map(Tagged, results))
        trap = self._ranking.traps.get(origin)
        rule = TagRule.of(node.eqn, trap and trap.cotangent, bool(written))
        found = []
        for position, x in enumerate(results):
            if not can_be_nan(x):
                found.append(Tagged(x))
            elif iterations:
                found.append(Tagged(x, rule(operands, x, position, stamp)))
            else:
                found.append(tagged_result(rule, operands, x, position, stamp))
        return list(map(self._healed, found))

    def _compiled(
        self, nested: NestedNode, iterations: Iterations, operands: list[Tagged]
    ) -> list[Tagged]:
        """A loop, or a branch within one."""
        node = nested.node
        if not (iterations or node.eqn.effects) and all(x.tags is None for x in operands):
            results = run_plain(nested, [x.value for x in operands])
            if all(map(is_finite, results)):
                return list(map(Tagged, results))
            del results

        def run(position: int, inputs: list[Any], iteration: Any) -> list[Any]:
            within = iterations if iteration is None else (*iterations, iteration)
            return list(map(_with_all_tags, self._run_body(nested, within, position, inputs)))

        body = nested.bodies[-1].jaxpr.jaxpr
        carried = {body.invars.index(x) - len(body.invars) for x in carried_inputs(node.eqn, body)}
        operands = [
            _with_all_tags(x) if x.tags is not None or place in carried else x
            for place, x in enumerate(operands, -len(operands))
        ]
        found = with_bodies_run_by(node.eqn, operands, run, lambda x: x.value)
        return found if iterations else list(map(settled, found))

    def _call(
        self, nested: NestedNode, iterations: Iterations, operands: list[Tagged]
    ) -> list[Tagged]:
        """It runs its own kernel. Its reference tells where that went wrong, if it does so too."""
        params = nested.node.params
        if params["callee"].is_wrapper or params["reference"].effects:
            return self._run_body(nested, iterations, 0, operands)
        results = run_plain(nested, [x.value for x in operands])
        if not iterations and all(map(is_finite, results)):
            return list(map(Tagged, results))
        stamp = self._ranking.stamp(self._origin(nested), iterations, is_mask=False)
        plain = self._run_body(nested, iterations, 0, operands)
        return [
            self._given(x, y.dense() if can_be_nan(x) else None, stamp, iterations)
            for x, y in zip(results, plain, strict=True)
        ]

    def _all_tagged(
        self, nested: NestedNode, iterations: Iterations, values: Sequence[Value], given: list[Any]
    ) -> list[Tagged]:
        """Literals and a body's constants count as written by the node."""
        return [
            filled(x)
            if isinstance(x, Tagged | Flood)
            else self._entering(_typed(x, v), self._origin(nested), iterations, is_mask=True)
            for v, x in zip(values, given, strict=True)
        ]

    def _entering(self, x: Any, origin: int, iterations: Iterations, *, is_mask: bool) -> Tagged:
        """An argument or a constant."""
        if isinstance(x, jax.Ref):
            held = self._entering(x[...], origin, iterations, is_mask=False)
            return Tagged(x, jax.new_ref(held.dense()) if can_be_nan(held.value) else None)
        if _is_finite_constant(x):
            return Tagged(x)
        stamp = self._ranking.stamp(origin, iterations, is_mask)
        return self._given(jnp.asarray(x), FINITE, stamp, iterations)

    def _given(self, x: Any, received: Any, stamp: Any, iterations: Iterations) -> Tagged:
        """A result with the tags that it has received. A Ref's are in a Ref."""
        if not can_be_nan(x):
            return Tagged(x, received)
        found = Tagged(x, stamped(x, received, stamp))
        return self._healed(found if iterations else settled(found))

    def _healed(self, x: Tagged) -> Tagged:
        return healed(x) if self._ranking.heals else x

    def _origin(self, nested: NestedNode) -> int:
        return len(self._sources) + nested.number


def _typed(constant: Any, value: Value) -> Any:
    with jax.ensure_compile_time_eval():
        return as_array(constant, value.aval)


def _with_all_tags(x: Tagged) -> Tagged:
    return Tagged(x.value, x.dense()) if can_be_nan(x.value) else x


def _is_finite_constant(x: Any) -> bool:
    with jax.ensure_compile_time_eval():
        return is_finite(x)


def _through_ref(nested: NestedNode, operands: list[Tagged], results: Sequence[Any]) -> list[Any]:
    """Does to the Ref of tags what the node has done to the Ref, and gives the results' tags."""
    node, (first, *rest) = nested.node, operands
    nothing = [FINITE if can_be_nan(x) else None for x in results]
    if node.op == "new_ref":
        return [jax.new_ref(first.dense()) if can_be_nan(first.value) else None]
    if first.tags is None:
        return nothing
    indices = [x.value for x in rest[node.op != "get" :]]
    match node.op:
        case "get":
            return list(rebind(node, [first.tags, *indices]))
        case "swap":
            return list(rebind(node, [first.tags, rest[0].dense(), *indices]))
        case "addupdate":
            old = get_p.bind(first.tags, *indices, **node.params)
            swap_p.bind(first.tags, jnp.minimum(old, rest[0].dense()), *indices, **node.params)
        case "freeze":
            return [first.tags[...]]
    return nothing
