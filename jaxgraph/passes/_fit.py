"""Choosing block sizes and recomputation together, for a budget of memory."""

from collections.abc import Callable, Iterator
from functools import cache
from itertools import pairwise

from jaxgraph._analysis import index
from jaxgraph._analysis.memory import Buffers, DeviceModel
from jaxgraph._core import Graph, Note

from ._remat.budget import check_fixed_shapes, note_on_repeats, notes_on_budget, within_budget
from ._remat.obstacles import is_forced, notes_on_step
from ._remat.steps import Fitter, is_differentiated, with_marks

# How many times smaller than the fastest a block may be.
_SHRINKS = (1, 2, 4, 16, 64)
# Blocks shrink further than this only after all else, as they are slow by then.
_FAIR_SHRINK = 4
# Blocks that hold more of the budget than this shrink before any matmul runs again.
_BLOCKS_SHARE = 0.3


def fit_into(budget: float, in_blocks: Callable[[int], Graph], device: DeviceModel) -> Graph:
    """Cheap nodes run again first. Then blocks shrink, and last matmuls and attention run again."""
    check_fixed_shapes(in_blocks(1))
    fitter = Fitter(device)
    origins: dict[Graph, int] = {}

    @cache
    def start(shrink: int) -> Graph:
        graph = in_blocks(shrink)
        has_marks = any(map(is_forced, graph.walk())) and is_differentiated(graph)
        return with_marks(graph, device) if has_marks else graph

    def attempts(goal: float) -> Iterator[Graph]:
        def attempt(shrink: int, **limits: int) -> Graph:
            origins[result := fitter.fitted(start(shrink), goal, **limits)] = shrink
            return result

        yield (cheap := attempt(1, repeats=0))
        blocks = _block_bytes(start(1), device)
        # Halving the blocks frees half of this, and attention's results may make up the rest.
        if blocks >= device.estimate(cheap) - goal:
            yield attempt(2, repeats=0)
        shrinks = [x for x in _SHRINKS if blocks / x <= _BLOCKS_SHARE * goal] or _SHRINKS[-1:]
        yield from (attempt(shrink, repeats=1) for shrink in shrinks if shrink <= _FAIR_SHRINK)
        yield attempt(_FAIR_SHRINK)
        for before, shrink in pairwise(x for x in _SHRINKS if x >= _FAIR_SHRINK):
            old, new = start(before), start(shrink)
            is_leaner = _block_bytes(new, device) < _block_bytes(old, device)
            if len(new.regions) == len(old.regions) > 0 and not is_leaner:
                return
            yield attempt(shrink)

    def plan(goal: float) -> Graph:
        tried = []
        for graph in attempts(goal):
            if device.estimate(graph) <= goal:
                return graph
            tried.append(graph)
        return min(tried, key=device.estimate)

    result, found = within_budget(plan, budget, device, "memory")
    shrink = origins[result]
    notes = [Note(f"Blocks are up to {shrink} times smaller than the fastest.")] * (
        shrink > 1 and bool(result.regions)
    )
    if is_differentiated(result):
        notes += [note_on_repeats(in_blocks(shrink), result), *notes_on_step(result)]
    else:
        notes.append(Note(_NO_BACKWARD_PASS))
    return result.with_notes(*notes, *notes_on_budget(result, found, budget, device))


_NO_BACKWARD_PASS = (
    "The function takes no gradient, so the budget is for it alone. To hold a gradient to it too, "
    "optimize the function that calls jax.grad."
)


def _block_bytes(graph: Graph, device: DeviceModel) -> int:
    """The most that a region in blocks holds while it runs."""
    buffers = Buffers(index(graph), device)
    pairs = zip(buffers.owners, buffers.instructions, strict=True)
    own = [step.kernel.scratch for node, step in pairs if node.region]
    inner = [_block_bytes(body, device) for node in graph.nodes for body in node.bodies]
    return max([0, *own, *inner])
