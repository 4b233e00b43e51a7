"""Tracing a Python function into a graph."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
from jax.extend.core import ClosedJaxpr

from jaxgraph._errors import GraphError
from jaxgraph._jax.source import current_line, short

from .graph import Graph
from .signature import Template, argument_name, is_array, is_array_or_float, is_array_or_number
from .snapshot import Snapshot


def trace(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Graph:
    """The graph of `fn` for these arguments, with nested `jit` calls inlined.

    Arrays and Python floats become inputs; `jax.ShapeDtypeStruct` may stand for an array. Ints,
    bools and other leaves are fixed, and so are the floats if `fn` needs their values.

    >>> graph = trace(lambda x: jnp.sin(x) + x, 1.0)
    >>> [node.op for node in graph.nodes]
    ['sin', 'add']
    >>> print(graph(0.0))
    0.0
    """
    check_callable(fn)
    return record(fn, (args, kwargs)).graph()


class Recording(NamedTuple):
    """A function as JAX traced it, before any inlining."""

    jaxpr: ClosedJaxpr
    templates: tuple[Template, Template]
    """Of (args, kwargs), and of the result."""

    def graph(self) -> Graph:
        return dataclasses.replace(Graph.from_jaxpr(self.jaxpr), _templates=self.templates)


def record(fn: Callable[..., Any], arguments: Any) -> Recording:
    """Trace `fn` for the pair (args, kwargs), with its floats as inputs if it allows that."""
    try:
        return record_with(fn, *Template.split(arguments, is_array_or_float))
    except GraphError:
        raise
    except Exception:
        # Code that needs a real float fails in many ways: a branch, a shape, an assertion.
        if all(is_array(x) == is_array_or_float(x) for x in jax.tree.leaves(arguments)):
            raise
    return record_with(fn, *Template.split(arguments, is_array))


def check_callable(fn: object) -> None:
    if not callable(fn):
        raise GraphError(
            f"{short(current_line())} passes a {type(fn).__name__} where a function belongs. "
            "Pass the function itself, not the result of calling it."
        )


def record_with(fn: Callable[..., Any], template: Template, arrays: Sequence[Any]) -> Recording:
    template = template.accepting_present_state()
    result_templates = []

    def flat(*tracers: Any) -> list[Any]:
        args, kwargs = template.fill(tracers)
        check_unchanged = watch_modules((args, kwargs))
        result = fn(*args, **kwargs)
        check_unchanged()
        result_template, outputs = Template.split(result, is_array_or_number)
        _check_no_hidden_arrays(result_template)
        result_templates.append(result_template)
        return outputs

    flat.__name__ = flat.__qualname__ = getattr(fn, "__name__", "function")
    jaxpr = jax.make_jaxpr(flat)(*arrays)
    template = template.accepting_present_state()  # Tracing may have filled a cache in an argument.
    return Recording(jaxpr, (template, result_templates[-1]))


def watch_modules(arguments: Any) -> Callable[[], None]:
    """Returns a check that no module among the arguments has been changed in place.

    Dicts and lists are not watched: as under `jax.jit`, the function edits a copy of them.
    """
    found, _ = jax.tree.flatten_with_path(
        arguments, is_leaf=lambda x: not isinstance(x, dict | list | tuple)
    )
    modules = [(path, x, jax.tree.flatten(x)) for path, x in found if not is_array(x)]

    def check() -> None:
        for path, module, (leaves, structure) in modules:
            leaves_now, structure_now = jax.tree.flatten(module)
            if structure_now != structure or any(  # type: ignore[operator]
                is_array(old) and new is not old
                for new, old in zip(leaves_now, leaves, strict=True)
            ):
                raise GraphError(
                    f"The function called at {short(current_line())} changes {argument_name(path)} "
                    f"(a {type(module).__name__}) in place, and a graph would lose that update. "
                    "Pass the state in and return the new state; for Flax nnx, use nnx.split "
                    "outside the function, and nnx.merge(graphdef, state, copy=True) inside."
                )

    return check


def _check_no_hidden_arrays(result: Template) -> None:
    for leaf in result.leaves:
        if Snapshot([leaf], closures=False).tracers:
            raise GraphError(
                f"The function called at {short(current_line())} returns arrays inside a "
                f"{type(leaf).__name__}, which is not a pytree. Return a dict or tuple, or "
                "register the class with jax.tree_util.register_dataclass."
            )
