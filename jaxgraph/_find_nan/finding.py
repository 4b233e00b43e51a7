"""What `find_nan` tells its user."""

import dataclasses
import linecache
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxgraph._analysis import index
from jaxgraph._analysis.module_paths import ModulePath, module_paths
from jaxgraph._analysis.tree import NestedNode, NodeTree
from jaxgraph._analysis.weights import weight_paths
from jaxgraph._core import Node
from jaxgraph._core.listing import title_of, type_of
from jaxgraph._display import clip, html_text, printable
from jaxgraph._jax.source import short
from jaxgraph._jax.types import dtype_of, is_inexact, is_ref, shape_of, variables
from jaxgraph._primitives import Fate, axis_map
from jaxgraph._transform.examined import Examined

from .advice import advice, trap_advice
from .ranking import Culprit
from .stepping import LOOPS, operands_at, row_of, run_plain
from .tags import can_be_nan

_PHASES = {"forward": "the forward pass", "backward": "the backward pass", "update": "the update"}


class Located(NamedTuple):
    culprit: Culprit
    iterations: tuple[int, ...]
    place: int
    """In the flattened array."""
    output: int
    operands: list[Any] | None
    """Those of the node, if the search has seen them."""


@dataclasses.dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Finding:
    """Where a NaN or an infinity begins. Print it, or show it in a notebook."""

    node: Node | None
    """The node that makes it. For one that came in, the first that reads it, if any does."""
    argument: str | None = None
    """The path of the array in which it came in, such as `args[0]['w']`."""
    module: str = ""
    phase: str = ""
    iterations: tuple[int, ...] = ()
    """Of the loops around the node, outermost first, from 0. For a scan, the row that it is at."""
    index: tuple[int, ...]
    value: Any
    operands: tuple[Any, ...] = ()
    """The part of each operand that this number is computed from."""
    output: str
    """The path of a result that it reaches."""
    _lines: tuple[str, ...] = ()

    @property
    def source(self) -> str:
        """`file:line` of the node. In a backward pass, that is the forward line."""
        return self.node.source if self.node else ""

    def __repr__(self) -> str:
        return "\n".join(map(printable, self._lines))

    def _repr_html_(self) -> str:
        return html_text(repr(self))


def describe(examined: Examined, tree: NodeTree, located: Located) -> Finding:
    graph, output = tree.graph, examined.output_names()[located.output]
    sources = [*graph.inputs, *graph._closed_over]
    if (origin := located.culprit.origin) < len(sources):
        return _came_in(examined, tree, located, sources[origin], output)
    nested = tree.nodes[origin - len(sources)]
    node, loops = nested.node, [x for x in nested.enclosing() if x.node.op in LOOPS]
    operands = located.operands or operands_at(tree, examined.arrays, nested, located.iterations)
    bad = _bad_result(nested, operands, located)
    result, kind = np.asarray(bad), jax.typeof(bad).str_short(short_dtypes=True)
    place = _unravel(located.place, result.shape)
    path = module_paths(tree, examined.closed_over)[nested]
    found = Finding(
        node=node,
        module=str(path),
        phase=nested.phase,
        iterations=tuple(map(row_of, loops, located.iterations)),
        index=place,
        value=result[place],
        operands=tuple(_parts(node, operands, place)),
        output=output,
    )
    where = f" at index {place} of {kind}" if place else ""
    phase = f", in {_PHASES[nested.phase]}" * tree.has_backward
    lines = [
        f"{title_of(node)} at {short(node.source)} gives {_name(found.value)}{where}, "
        f"which reaches {output}.",
        *_code(node),
        f"  module:    {found.module}{phase}",
        *_surroundings(examined, tree, nested, path),
        *(
            f"  iteration: {n} of the {x.node}"
            for x, n in zip(loops, found.iterations, strict=True)
        ),
        f"  operands:  {'; '.join(map(_summary, found.operands))}",
    ]
    reached = _maker(tree, located.output)
    is_gradient = reached is not None and reached.phase != "forward"
    if trap := located.culprit.trap:
        lines += trap_advice(trap)
    elif cure := advice(tree, nested, found.value, found.operands, is_gradient):
        lines.append(cure)
    return dataclasses.replace(found, _lines=tuple(lines))


def describe_unreproduced(
    examined: Examined, tree: NodeTree, position: int, result: Any
) -> Finding:
    """For a result that is finite when its nodes run one at a time."""
    output, maker = examined.output_names()[position], _maker(tree, position)
    node = maker.node if maker else None
    array = np.asarray(result)
    place = _unravel(int(np.argmin(np.isfinite(array))), array.shape)
    lines: tuple[str, ...] = (f"{output} is a constant, and holds {_name(array[place])}.",)
    if node:
        lines = (
            f"{output}, from {node}, holds {_name(array[place])} only when compiled as a whole.",
            "Operation by operation it is finite. XLA rounds differently where it fuses, so look "
            "for a number at the edge of its range, such as the root of a difference near zero.",
        )
    return Finding(node=node, index=place, value=array[place], output=output, _lines=lines)


def _came_in(
    examined: Examined, tree: NodeTree, located: Located, value: Any, output: str
) -> Finding:
    graph = tree.graph
    if value in graph._closed_over:
        array = graph._closed_over[value]
        variable, path = examined.closed_over.get(value, ("a constant", ()))
        name = variable + jax.tree_util.keystr(path)
        subject = f"{name}, which the function closes over,"
    else:
        position = graph.inputs.index(value)
        array, name = examined.arrays[position], examined.input_names()[position]
        subject = f"The argument {name}"
    place = _unravel(located.place, shape_of(value))
    given = np.asarray(array[...] if is_ref(value) else array)[place]
    with np.errstate(over="ignore"):
        number = given.astype(dtype_of(value))
    where = f" at index {place} of {type_of(value)}" if place else ""
    held = f"already holds {_name(number)}{where}"
    if np.isfinite(given):
        held = f"holds {given!s}{where}, and JAX rounds that to {_name(number)}"
    lines = [f"{subject} {held}, which reaches {output}."]
    reader = next(iter(index(graph).live_users(value)), None)
    lines += [f"  first read by {reader}", *_code(reader)] if reader else []
    lines += trap_advice(located.culprit.trap) if located.culprit.trap else []
    return Finding(
        node=reader, argument=name, index=place, value=number, output=output, _lines=tuple(lines)
    )


def _maker(tree: NodeTree, output: int) -> NestedNode | None:
    producer = index(tree.graph).producer(value := tree.graph.outputs[output])
    return next((x.maker_of(value) for x in tree.top if x.node is producer), None)


def _surroundings(
    examined: Examined, tree: NodeTree, nested: NestedNode, path: ModulePath
) -> Iterator[str]:
    """The lines that led here; and for plain code, which layer of a Python loop it is."""
    lines = dict.fromkeys(frame.source for frame in reversed(path.frames))
    if callers := [short(line) for line in lines if line not in ("", nested.node.source)]:
        yield f"  called at: {', from '.join(callers[:3])}"
    if not (path.modules or nested.parent):
        weights, facts = weight_paths(tree, examined.closed_over), index(tree.graph)
        nearby = [nested.node, *reversed(facts.ancestors(nested.node.inputs, limit=20))]
        read = (
            weights.get(x, ()) for node in nearby for x in variables(node.inputs) if is_inexact(x)
        )
        if weight := next((steps for steps in read if len(steps) > 1), None):
            yield f"  near:      {'/'.join(weight)}"


def _bad_result(nested: NestedNode, operands: list[Any], located: Located) -> Any:
    """The result that has such a number at the place."""
    is_wanted = np.isinf if located.culprit.is_infinity else np.isnan
    # A loop is the origin of a constant that it is given.
    arrays = [*run_plain(nested, operands), *operands]
    fitting = [x for x in arrays if can_be_nan(x) and x.size > located.place]
    return next((x for x in fitting if is_wanted(np.asarray(x).flat[located.place])), fitting[0])


def _unravel(place: int, shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(map(int, np.unravel_index(place, shape)))


def _parts(node: Node, operands: Sequence[Any], place: tuple[int, ...]) -> Iterator[Any]:
    axes = axis_map(node.eqn)
    for position, x in enumerate(operands):
        if not hasattr(x, "dtype") or jnp.issubdtype(x.dtype, jax.dtypes.extended):
            continue
        uses = axes[position] if axes else ()
        picks = tuple(
            place[use.result]
            if use.fate is Fate.KEPT and use.result is not None
            else 0
            if use.fate is Fate.STRETCHED
            else slice(None)
            for use in uses
        )
        yield np.array(np.asarray(x[...] if isinstance(x, jax.Ref) else x)[picks])[()]


def _summary(part: Any) -> str:
    if part.size <= 4:
        numbers = ", ".join(map(str, part.ravel()))
        return f"[{numbers}]" if part.ndim else numbers
    if np.iscomplexobj(part):
        return f"{part.size:,} numbers of size up to {abs(part).max()!s}"
    return f"{part.size:,} numbers from {part.min()!s} to {part.max()!s}"


def _code(node: Node) -> list[str]:
    file, _, line = node.source.rpartition(":")
    text = linecache.getline(file, int(line)).strip() if line.isdecimal() else ""
    return [f"    {clip(text, 160)}"] if text else []


def _name(number: Any) -> str:
    return "NaN" if np.isnan(number) else str(number)
