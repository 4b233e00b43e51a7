"""Functions that update Flax nnx objects in place. A graph takes and gives their state instead."""

import functools
import sys
from collections.abc import Callable
from typing import Any

import jax

from jaxgraph._errors import GraphError
from jaxgraph._jax.jitted import is_jitted
from jaxgraph._jax.source import current_line, short


def with_nnx_updates(fn: Callable[..., Any], transform: Callable[[Any], Any]) -> Any:
    """`transform(fn)`, which also updates the nnx objects among its arguments, like `nnx.jit`."""
    plain = transform(fn)
    if is_jitted(fn):  # `jax.jit` works on copies of them.
        return plain
    functional = transform(functools.partial(_on_state, fn))

    @functools.wraps(fn, updated=())
    def call(*args: Any, **kwargs: Any) -> Any:
        objects, arguments = _split(args, kwargs)
        if not objects:
            return plain(*args, **kwargs)
        result, changed = functional(*arguments)
        leaves, structure = jax.tree.flatten(arguments[1])
        if changed:
            state = jax.tree.unflatten(structure, [changed.get(i, x) for i, x in enumerate(leaves)])
            _nnx().update(objects, state)
        return result

    def graph(*args: Any, **kwargs: Any) -> Any:
        objects, arguments = _split(args, kwargs)
        return functional.graph(*arguments) if objects else plain.graph(*args, **kwargs)

    vars(call).update(vars(plain), graph=graph)
    return call


def _nnx() -> Any:
    """None unless the user has imported it."""
    return sys.modules.get("flax.nnx")


@jax.tree_util.register_static
class _Slot:
    """Stands among the arguments where an nnx object was."""


_SLOT = _Slot()


def _split(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[list[Any], tuple[Any, ...]]:
    """The nnx objects, and the arguments for `_on_state`. What the objects share stays shared."""
    if (kind := getattr(_nnx(), "Pytree", None)) is None:
        return [], ()
    leaves, structure = jax.tree.flatten((args, kwargs), lambda x: isinstance(x, kind))
    if not (objects := [x for x in leaves if isinstance(x, kind)]):
        return [], ()
    others = jax.tree.unflatten(structure, [_SLOT if isinstance(x, kind) else x for x in leaves])
    return objects, (*_nnx().split(objects), others)


def _on_state(
    fn: Callable[..., Any], graphdef: Any, state: Any, others: Any
) -> tuple[Any, dict[int, Any]]:
    """The result, and by position the leaves of the state that the function has changed."""
    nnx = _nnx()
    objects = nnx.merge(graphdef, state, copy=True)
    supply, before = iter(objects), nnx.graphdef(objects)
    args, kwargs = jax.tree.map(
        lambda x: next(supply) if isinstance(x, _Slot) else x,
        others,
        is_leaf=lambda x: isinstance(x, _Slot),
    )
    result = fn(*args, **kwargs)
    after, new_state = nnx.split(objects)
    if after != before:
        raise GraphError(
            f"The function called at {short(current_line())} adds, removes or sets an attribute of "
            "a Flax nnx object, and only updates of its variables can be kept. Call train() or "
            "eval() outside the function, and take what is sown with nnx.pop inside it."
        )
    pairs = zip(jax.tree.leaves(state), jax.tree.leaves(new_state), strict=True)
    return result, {i: new for i, (old, new) in enumerate(pairs) if new is not old}
