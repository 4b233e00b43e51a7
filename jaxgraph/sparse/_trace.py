"""Tracing a function of the parameters, with types that suit it on any kind of mesh."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

import jax
from jax.sharding import NamedSharding, PartitionSpec

from jaxgraph._errors import GraphError
from jaxgraph._jax.meshes import as_automatic, is_about_shardings
from jaxgraph._jax.source import current_line, short

from ._batch import Batch
from ._loss import TracedLoss
from ._mesh import MeshPlacement
from ._parameters import Skeleton, abstract
from ._state import TrainerState


def trace_on_state(
    loss_fn: Callable[..., Any], has_aux: bool, state: TrainerState, batch: Batch
) -> tuple[TracedLoss, MeshPlacement]:
    plan, placement = state._plan, state._plan.placement.beside(state, batch)
    arrays = state._stale[: len(plan.skeleton.names)], state._carried, batch
    return trace_loss(loss_fn, has_aux, plan.skeleton, placement, *arrays, plan.tables), placement


def trace_loss(
    loss_fn: Callable[..., Any],
    has_aux: bool,
    skeleton: Skeleton,
    placement: MeshPlacement,
    trained: Sequence[Any],
    carried: Sequence[Any],
    batch: Batch,
    tables: Collection[int] | None = None,
) -> TracedLoss:
    """Trace so that `table[ids]` needs no annotation. `tables` are the sparse ones, once known."""

    def trace(trained: Sequence[Any], carried: Sequence[Any], batch: Batch) -> TracedLoss:
        return TracedLoss(batch.bind(loss_fn), has_aux, skeleton, trained, carried)

    try:
        with placement.automatic():
            return trace(*jax.tree.map(as_automatic, (trained, carried, batch)))
    except Exception as error:
        if not (placement.mesh.explicit_axes and is_about_shardings(error)):
            raise
    # The loss names Explicit axes, or closes over an array that has them in its type.
    with jax.sharding.use_abstract_mesh(placement.mesh):
        try:
            return trace(trained, carried, batch)
        except Exception as error:
            if not is_about_shardings(error):
                raise
            cause = error
        # Rows will stand in for each lookup, so a sparse table may pose as replicated. An array
        # that is really read must not: it would be gathered on every device.
        everywhere = NamedSharding(placement.mesh, PartitionSpec())
        posing = [
            abstract(x).update(sharding=everywhere) if tables is None or n in tables else x
            for n, x in enumerate(trained)
        ]
        try:
            loss = trace(posing, carried, batch)
            if loss.other_uses.keys().isdisjoint(tables or ()):
                return loss
        except Exception as error:
            if not is_about_shardings(error):
                raise
            cause = error
    raise GraphError(
        f"The function used at {short(current_line())} names an Explicit mesh axis, or closes over "
        f"an array on such a mesh, so it must follow JAX's rules for those: {cause}\n"
        "Annotate that operation, pass the closed-over arrays in the batch, close over NumPy "
        "arrays, or make the axes Auto with jax.make_mesh(..., axis_types=)."
    ) from cause
