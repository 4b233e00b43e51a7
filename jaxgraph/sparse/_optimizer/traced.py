"""The graph of one optimizer step at full size, traced without computing anything."""

import re
from collections.abc import Collection, Sequence
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import optax
from jax import lax
from jax.extend.core import Var

from jaxgraph._analysis import index
from jaxgraph._core import Graph, Node
from jaxgraph._errors import GraphError
from jaxgraph._jax.meshes import SHARDINGS, is_about_shardings, replay_as_typed
from jaxgraph._jax.source import current_line, short
from jaxgraph._jax.subjaxprs import is_plain_cond, primal_of
from jaxgraph._jax.types import shape_of

from .._mesh import automatic_values
from .._parameters import Skeleton

_REJECTED = re.compile(r"(?:unexpected|multiple values for)(?: keyword)? argument '(\w+)'")


class TracedUpdate:
    """`tx.update` and `optax.apply_updates`, as a graph from (gradients, held, loss) to held.

    The held arrays are the trained parameters and then the leaves of the optimizer's state.
    """

    def __init__(
        self,
        tx: optax.GradientTransformation,
        skeleton: Skeleton,
        trained: Sequence[Any],
        opt_state: Any,
        loss: jax.ShapeDtypeStruct,
        tables: Collection[int],
    ) -> None:
        structure: Any
        leaves, structure = jax.tree.flatten(opt_state)

        def step(grads: list[Any], params: list[Any], leaves: list[Any], value: Any) -> list[Any]:
            arguments = skeleton.trainable(grads), structure.unflatten(leaves)
            params = skeleton.trainable(params)
            updates, new_state = call_update(tx, *arguments, params, value)
            new_leaves, self.new_structure = jax.tree.flatten(new_state)
            return jax.tree.leaves(optax.apply_updates(params, updates)) + new_leaves

        params = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in trained]
        leaves = [jax.ShapeDtypeStruct(x.shape, x.dtype, weak_type=x.weak_type) for x in leaves]
        arguments = (params, params, leaves, loss)
        graph = Graph.from_jaxpr(jax.make_jaxpr(step)(*arguments))
        row_counts = {trained[table].shape[:1] for table in tables}
        if any(node.op in ("cond", *SHARDINGS) or primal_of(node.eqn) for node in graph.nodes):
            flat = jax.make_jaxpr(lambda *xs: _straighten(graph, xs, row_counts))
            graph = Graph.from_jaxpr(flat(*jax.tree.leaves(arguments)))
        self.graph, self.index = graph, index(graph)
        self.grads = graph.inputs[: len(trained)]
        self.held = graph.inputs[len(trained) : -1]
        self.keeps_structure = structure == self.new_structure

    def is_parameter(self, var: Var) -> bool:
        return var in self.graph.inputs[: 2 * len(self.grads)]


def initial_state(tx: optax.GradientTransformation, params: Any) -> Any:
    try:
        return tx.init(params)
    except (TypeError, ValueError) as error:
        _refuse_explicit_axes(error)
        raise


def _refuse_explicit_axes(error: Exception) -> None:
    """The optimizer runs under Auto axes, so any Explicit one comes from an array that it holds."""
    if is_about_shardings(error) and "Explicit" in str(error):
        raise GraphError(
            f"The optimizer used at {short(current_line())} closes over a JAX array on a mesh with "
            "Explicit axes, as all are that are made under jax.set_mesh. Give it Python numbers or "
            "NumPy arrays, or make the axes Auto with jax.make_mesh(..., axis_types=)."
        ) from error


def call_update(tx: Any, grads: Any, opt_state: Any, params: Any, value: Any) -> Any:
    """`tx.update` with each of optax's usual extra arguments that it accepts.

    A chain hides the signatures of its parts, so all are offered, and the rejected are withdrawn.
    """
    extra = {"value": value, "grad": grads, "value_fn": jax.tree_util.Partial(_no_value_fn)}
    try:
        while True:
            try:
                return tx.update(grads, opt_state, params, **extra)
            except TypeError as error:
                rejected = _REJECTED.search(str(error))
                if rejected is None or rejected[1] not in extra:
                    raise
                del extra[rejected[1]]
    except GraphError:
        raise
    except (TypeError, ValueError, AttributeError) as error:
        _refuse_explicit_axes(error)
        raise GraphError(
            f"The optimizer used at {short(current_line())} cannot take a step: {error}\n"
            "Trainer calls tx.update(grads, opt_state, params, value=loss, grad=grads). An "
            "optimizer that needs more, such as a line search, needs its own loop."
        ) from error


def _no_value_fn(*_: Any, **__: Any) -> NoReturn:
    # Leaving it out would let an optimizer that has a default for it take other steps, silently.
    raise ValueError("it calls value_fn, and Trainer computes the loss once a step.")


def _straighten(
    graph: Graph, inputs: Sequence[Any], row_counts: Collection[tuple[int, ...]]
) -> list[Any]:
    """Run `graph` so that what it does to tables shows as plain array operations."""
    values = automatic_values(graph, inputs)

    def run(node: Node, operands: list[Any]) -> Sequence[Any]:
        if not any(shape_of(value)[:1] in row_counts for value in node.inputs):
            return replay_as_typed(node.eqn, operands)
        if is_plain_cond(node.eqn) and not node.eqn.effects:
            which, *operands = values.arrays(node.inputs)
            branches = [_straighten(body, operands, row_counts) for body in node.bodies]
            return [_choose(which, cases) for cases in zip(*branches, strict=True)]
        if node.op in SHARDINGS:  # The trainer places a table's arrays itself.
            return values.arrays(node.inputs)
        if primal := primal_of(node.eqn):
            return _straighten(Graph.from_jaxpr(primal), values.arrays(node.inputs), row_counts)
        return replay_as_typed(node.eqn, operands)

    return values.run(index(graph).live, run).arrays(graph.outputs)


def _choose(which: Any, cases: Sequence[Any]) -> Any:
    if all(case is cases[0] for case in cases):
        return cases[0]
    return lax.select_n(jnp.asarray(which), *cases)
