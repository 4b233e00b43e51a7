"""A batch as an argument of jit, and the tracing of a function of the parameters for it."""

import dataclasses
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax

from jaxgraph._core.signature import Layout, is_array_or_number
from jaxgraph._jax.meshes import as_automatic, is_about_shardings

from ._dot import as_jit_argument, is_scipy
from ._loss import TracedLoss
from ._mesh import Placement
from ._parameters import Skeleton


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Batch:
    """A batch as an argument of jit. Numbers are traced; bools, strings and the like are fixed."""

    arrays: list[Any]
    form: "_Form" = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(cls, args: Sequence[Any], kwargs: dict[str, Any]) -> "Batch":
        batch = jax.tree.map(lambda x: as_jit_argument(x) if is_scipy(x) else x, (args, kwargs))
        layout, arrays = Layout.split(batch, is_array_or_number)
        return cls(arrays, _Form(layout.key(), layout))

    def bind(self, loss_fn: Callable[..., Any]) -> Callable[[Any], Any]:
        def loss(params: Any) -> Any:
            args, kwargs = self.form.layout.fill(self.arrays)
            return loss_fn(params, *args, **kwargs)

        return loss


@dataclasses.dataclass(frozen=True)
class _Form:
    key: Hashable
    layout: Layout = dataclasses.field(compare=False)


def trace_loss(
    loss_fn: Callable[..., Any],
    has_aux: bool,
    skeleton: Skeleton,
    placement: Placement,
    trained: Sequence[Any],
    carried: Sequence[Any],
    batch: Batch,
) -> TracedLoss:
    """Trace under Auto axes, where `table[ids]` needs no annotation, if the loss allows that."""

    def trace(trained: Sequence[Any], carried: Sequence[Any], batch: Batch) -> TracedLoss:
        return TracedLoss(batch.bind(loss_fn), has_aux, skeleton, trained, carried)

    try:
        with placement.automatic():
            return trace(*jax.tree.map(as_automatic, (trained, carried, batch)))
    except Exception as error:
        if not (placement.mesh.explicit_axes and is_about_shardings(error)):
            raise
    # The loss was written for Explicit axes, and names them.
    with jax.sharding.use_abstract_mesh(placement.mesh):
        return trace(trained, carried, batch)
