"""`profile`, and the profile that it returns."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cache, partial
from typing import Any

import jax

from jaxgraph._analysis.module_paths import ModulePath, module_paths
from jaxgraph._analysis.tree import NestedNode, NodeTree
from jaxgraph._core.listing import title_of
from jaxgraph._display import abridge, in_bytes, in_flops, in_seconds
from jaxgraph._draw.heat import Heat
from jaxgraph._errors import GraphError
from jaxgraph._jax.source import current_line, short
from jaxgraph._jax.subjaxprs import CALL
from jaxgraph._jax.types import is_inexact, is_ref, shape_of
from jaxgraph._primitives import TABLE, flops
from jaxgraph._transform.examined import Examined, examine

from .counts import moved_bytes, saved_bytes
from .peak import Alive, HeldAtPeak, alive_at_peak, describe_memory, held_at_peak
from .rows import Costs, ProfileRow, outline, rows_of
from .runs import Runs, count_runs
from .show import ProfileView
from .timing import Times, measure

_WITHOUT_ARITHMETIC = (
    "optimization_barrier",
    "empty",
    "all_gather",
    "all_to_all",
    "ppermute",
    "freeze",
)


class Profile:
    """What `profile` found. Print it, show it in a notebook, or pass it to `draw`."""

    rows: list[ProfileRow]
    """One for each module or line in each phase. They do not overlap, so columns add up."""
    peak: list[HeldAtPeak]
    """The values that are alive at the peak of temporary memory, the largest first."""

    def __init__(self, name: str, examined: Examined) -> None:
        platform = examined.platform
        self._tree = tree = NodeTree(examined.graph)
        _check_shapes(tree)
        self._paths: Mapping[NestedNode, ModulePath] = module_paths(tree, examined.closed_over)
        runs = count_runs(tree, platform, examined.spare_arrays if examined.is_concrete else None)
        work = {x: runs.of[x] * int(flops(x.node.eqn)) for x in tree.nodes}
        moved = {x: runs.of[x] * size for x, size in moved_bytes(tree).items()}
        times = measure(examined, tree, work, platform) if examined.is_concrete else None
        rows = rows_of(
            self._paths, Costs(work, moved, saved_bytes(tree), times.nodes if times else None)
        )
        if times:
            unplaced = {"(kernels not placed)": times.unplaced, "(between kernels)": times.idle}
            rows += [((x,), ProfileRow(x, "", 0, 0, 0, t, "")) for x, t in unplaced.items() if t]
        self.rows = [row for _, row in rows]
        alive = alive_at_peak(tree, platform)
        self.peak = held_at_peak(alive, self._paths)
        self._heats: Mapping[str, Heat] = dict(_heats(times, alive, work))
        in_tree = (((*["update"] * (row.phase == "update"), *steps), row) for steps, row in rows)
        how = (
            f"measured on the {platform.upper()}"
            if times
            else "counted from its shapes, without running it"
        )
        arrays = examined.arrays if times else []
        is_sharded = any(isinstance(x, jax.Array) and len(x.devices()) > 1 for x in arrays)
        compiled = times.temporary_bytes if times else None
        donated = examined.options.donated if examined.options else ()
        self._view = ProfileView(
            f"Profile of {name}, {how}",
            outline("", in_tree),
            times is not None,
            cache(partial(describe_memory, tree.graph, donated, platform, compiled, is_sharded)),
            self.peak,
            list(_notes(tree, runs, times)),
        )

    def __repr__(self) -> str:
        return self._view.text()

    def _repr_html_(self) -> str:
        return self._view.html()


def profile(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Profile:
    """The FLOPs, memory and time of each module or line of `fn`, for these arguments.

    `fn` is a model, a loss or a whole train step, jitted or not. It is compiled as a whole and run
    a few times, and nothing is donated. If an argument is a `jax.ShapeDtypeStruct`, nothing is run,
    and there are no times.

    >>> x = jax.ShapeDtypeStruct((8, 8), jnp.float32)
    >>> [row.flops for row in profile(jax.named_scope("square")(lambda x: x @ x), x).rows]
    [1024]
    """
    return Profile(getattr(fn, "__name__", type(fn).__name__), examine(fn, args, kwargs))


def _check_shapes(tree: NodeTree) -> None:
    if not all(isinstance(size, int) for value in tree.graph.inputs for size in shape_of(value)):
        raise GraphError(
            f"jg.profile at {short(current_line())} cannot count the work on an argument of "
            "symbolic shape. Give a ShapeDtypeStruct with the sizes that you mean to run."
        )


def _heats(
    times: Times | None, alive: Iterable[Alive], work: Mapping[NestedNode, int]
) -> Iterator[tuple[str, Heat]]:
    if times:
        whole = sum(times.nodes.values()) + times.unplaced + times.idle
        yield "time", Heat(times.nodes, whole, in_seconds, "time")
    held: Counter[NestedNode] = Counter()
    for value in alive:
        held[value.maker] += value.bytes
    yield "memory", Heat(held, held.total(), in_bytes, "memory at the peak")
    yield "flops", Heat(work, sum(work.values()), in_flops, "FLOPs")


def _notes(tree: NodeTree, runs: Runs, times: Times | None) -> Iterator[str]:
    cure = "" if times else " Give arrays, and they are counted as they run."
    if loops := [x for x in runs.guessed if x.node.op == "while"]:
        yield f"One iteration is counted of: {_listed(loops)}.{cure}"
    if branches := [x for x in runs.guessed if x.node.op != "while"]:
        yield f"The costliest branch is counted of: {_listed(branches)}.{cure}"
    if opaque := [x for x in tree.nodes if runs.of[x] and _has_unknown_flops(x)]:
        yield f"FLOPs are not counted for: {_listed(opaque)}."
    calls = [x.node for x in tree.nodes if x.node.op == CALL]
    if makers := dict.fromkeys(title_of(x) for x in calls if not x.params["callee"].is_wrapper):
        yield (
            f"For the calls that {' and '.join(map(repr, makers))} made, FLOPs are those of the "
            "plain computation, and bytes moved are those of the operands and results."
        )
    if times and times.slowdown > 1.05:
        yield (
            f"The kernels are so short that recording them took {times.slowdown:.1f} times as long "
            "as a plain call. Times are scaled down to a plain call, and are rough."
        )


def _has_unknown_flops(nested: NestedNode) -> bool:
    node = nested.node
    if nested.children or node.op in (*TABLE, *_WITHOUT_ARITHMETIC):
        return False
    return any(map(is_inexact, node.outputs)) and not any(
        map(is_ref, (*node.inputs, *node.outputs))
    )


def _listed(nodes: Iterable[NestedNode]) -> str:
    return ", ".join(abridge(list(dict.fromkeys(str(x.node) for x in nodes)), 4, "{} more".format))
