"""Calling an optax transform, kept away from a model's buffers, though its checkpoints cover them.

`tx.init(params)` makes state for every floating array, and a checkpoint has that form. The run
itself holds state for the trained arrays alone, so a large buffer costs nothing in a step.
"""

import itertools
import re
from collections.abc import Sequence
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import optax

from jaxgraph._errors import GraphError
from jaxgraph._jax.meshes import is_about_shardings
from jaxgraph._jax.source import current_line, short

from ._parameters import Skeleton, abstract

_REJECTED = re.compile(r"(?:unexpected|multiple values for)(?: keyword)? argument '(\w+)'")


class Optimizer:
    """`tx` for these parameters. The spare leaves of a checkpoint are those of the buffers.

    `.tx` takes `skeleton.trainable(...)`. `.fresh` has the types of its state, and `.checkpoint`
    those of the state that the user sees.
    """

    def __init__(self, tx: Any, skeleton: Skeleton, trained: Sequence[Any]) -> None:
        self._skeleton, self.tx = skeleton, tx
        trained = list(map(abstract, trained))
        params = skeleton.trainable(trained)
        if not skeleton.buffers:
            self.fresh = self.checkpoint = jax.eval_shape(tx.init, params)
            return
        # An optimizer may be built on a tree with the buffers or on one without, and fail in any
        # way on the other.
        try:
            whole = skeleton.trainable(trained, list(skeleton.buffers.values()))
            self.checkpoint = jax.eval_shape(tx.init, whole)
        except Exception:
            self.fresh = self.checkpoint = jax.eval_shape(tx.init, params)
            return
        try:
            self.fresh = jax.eval_shape(tx.init, params)
            jax.eval_shape(lambda *xs: call_update(tx, *xs), params, self.fresh, params, 0.0)
        except Exception:
            self.fresh = None
        if self.fresh is None or not _is_part_of(self.fresh, self.checkpoint):
            self.tx, self.fresh = _with_zeros_for_buffers(tx, skeleton), self.checkpoint

    @property
    def has_spare(self) -> bool:
        return self.fresh is not self.checkpoint

    def lacks_spare(self, opt_state: Any) -> bool:
        return jax.tree.structure(opt_state) == jax.tree.structure(self.fresh)  # type: ignore[operator]

    def resume(self, opt_state: Any) -> tuple[list[Any], list[Any]]:
        """`split` for a state that the user gives, with or without the spare leaves."""
        if not self.has_spare or self.lacks_spare(opt_state):
            return _matching(opt_state, self.fresh), []
        _matching(opt_state, self.checkpoint)
        return self.split(opt_state)

    def split(self, checkpoint: Any) -> tuple[list[Any], list[Any]]:
        """The leaves that the run uses, and the spare ones."""
        pairs = list(zip(_slots(self.fresh)[0], _slots(checkpoint)[0], strict=True))
        used = [leaf for own, leaf in pairs if not _is_empty(own)]
        return used, [leaf for own, leaf in pairs if _is_empty(own) and not _is_empty(leaf)]

    def merge(self, used: Sequence[Any], spare: Sequence[Any]) -> Any:
        slots, structure = _slots(self.checkpoint)
        supplies = {False: iter(used), True: iter(spare)}
        return structure.unflatten(
            slot if _is_empty(slot) else next(supplies[_is_empty(own)])
            for own, slot in zip(_slots(self.fresh)[0], slots, strict=True)
        )

    def checkpoint_of(self, opt_state: Any, trained: Sequence[Any], carried: Sequence[Any]) -> Any:
        """The optimizer's state as plain optax holds it, with entries for the buffers too."""
        if not self.has_spare or not self.lacks_spare(opt_state):
            return opt_state

        def initial(trained: Sequence[Any], buffers: Sequence[Any]) -> list[Any]:
            return self.split(self.tx.init(self._skeleton.trainable(trained, buffers)))[1]

        # Zeros read no argument, and without arguments the program would not know its devices.
        spare = carried[len(self._skeleton.is_buffer) :] or jax.jit(initial, keep_unused=True)(
            trained, self._skeleton.buffers_among(carried)
        )
        return self.merge(jax.tree.leaves(opt_state), spare)


def _matching(opt_state: Any, fresh: Any) -> list[Any]:
    """The leaves of `opt_state`, if it is a state of this optimizer for these parameters."""
    found, structure = jax.tree.flatten_with_path(opt_state)
    faults = [f"is {structure}, where the optimizer has {jax.tree.structure(fresh)}"]
    if structure == jax.tree.structure(fresh):  # type: ignore[operator]
        faults = [
            f"has {jax.typeof(leaf).str_short()} at {jax.tree_util.keystr(path)}, where the "
            f"optimizer has {wanted.dtype}{list(wanted.shape)}"
            for (path, leaf), wanted in zip(found, jax.tree.leaves(fresh), strict=True)
            if (jnp.shape(leaf), jax.typeof(leaf).dtype) != (wanted.shape, wanted.dtype)
        ]
    if faults:
        raise GraphError(
            f"The opt_state passed at {short(current_line())} {faults[0]}. Pass one from the same "
            "optimizer and parameters. With Orbax, restore it into tx.init(params) as the target."
        )
    return [leaf for _, leaf in found]


def _is_empty(slot: Any) -> bool:
    return slot is None or isinstance(slot, optax.MaskedNode)


def _slots(state: Any) -> tuple[list[Any], Any]:
    return jax.tree.flatten(state, is_leaf=_is_empty)


def _is_part_of(state: Any, whole: Any) -> bool:
    (slots, structure), (all_slots, whole_structure) = _slots(state), _slots(whole)
    return structure == whole_structure and all(
        _is_empty(own) or own == other for own, other in zip(slots, all_slots, strict=True)
    )


def _with_zeros_for_buffers(tx: Any, skeleton: Skeleton) -> optax.GradientTransformationExtraArgs:
    """For an optimizer that cannot do without the buffers. Zeros add nothing to any norm."""

    def padded(tree: Any) -> Any:
        zeros = [jnp.zeros(x.shape, x.dtype) for x in skeleton.buffers.values()]
        return skeleton.trainable(jax.tree.leaves(tree), zeros)

    def update(grads: Any, state: Any, params: Any, **extra: Any) -> tuple[Any, Any]:
        updates, state = call_update(tx, padded(grads), state, padded(params), extra["value"])
        marks = skeleton.trainable([True] * len(skeleton.names), [False] * len(skeleton.buffers))
        kept = itertools.compress(jax.tree.leaves(updates), jax.tree.leaves(marks))
        return skeleton.trainable(list(kept)), state

    return optax.GradientTransformationExtraArgs(lambda params: tx.init(padded(params)), update)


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
