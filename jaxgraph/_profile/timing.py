"""Timing each node within the program that XLA makes of the whole function."""

import statistics
import tempfile
import time
import zlib
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, JaxprEqn
from jax.extend.source_info_util import NameStack

from jaxgraph._analysis.tree import NestedNode, NodeTree
from jaxgraph._attrs import is_attr_scope
from jaxgraph._core import Graph
from jaxgraph._errors import GraphError
from jaxgraph._jax.equations import assemble
from jaxgraph._jax.jitted import JitOptions
from jaxgraph._jax.names import is_scope
from jaxgraph._jax.source import current_line, short
from jaxgraph._jax.subjaxprs import CALL, with_bodies
from jaxgraph._transform.examined import Examined
from jaxgraph._transform.plans import _compiled

from .hlo import HloModule, mark
from .timeline import RUN, median_run

_SECONDS_OF_RUNS = 0.5
_MOST_RUNS = 15
_LONG_RUN = 5.0
# Recording a kernel takes about a microsecond, which shows beside kernels shorter than this.
_SHORT_KERNEL = 50e-6


class Times(NamedTuple):
    """In seconds, for one call."""

    nodes: Mapping[NestedNode, float]
    unplaced: float
    """In kernels that belong to no node."""
    idle: float
    slowdown: float
    """By how much the profiler slowed the call, if that was measured and has been divided out."""
    temporary_bytes: int | None


def measure(
    examined: Examined, tree: NodeTree, work: Mapping[NestedNode, int], platform: str
) -> Times:
    """`work` shares out the time of a call that runs a kernel of its own."""
    program, bound = _compile(examined, tree, platform)

    def run() -> float:
        spare = examined.spare_arrays()
        arrays = [jax.device_put(x) if isinstance(x, np.ndarray) else x for x in spare]
        jax.block_until_ready(arrays)
        start = time.perf_counter()
        with jax.profiler.TraceAnnotation(RUN):
            results = jax.block_until_ready(program(*bound, *arrays))
        seconds = time.perf_counter() - start
        del results  # Freeing them is no part of the call.
        return seconds

    first = run()
    rounds = min(max(int(_SECONDS_OF_RUNS / first), 3 if first < _LONG_RUN else 1), _MOST_RUNS)
    module = HloModule(program.as_text())
    timeline = median_run(_recorded(run, rounds), module)
    slowdown = 1.0
    if timeline.seconds < _SHORT_KERNEL * timeline.events:
        slowdown = max(timeline.seconds / statistics.median(run() for _ in range(rounds)), 1.0)

    seconds: dict[NestedNode, float] = defaultdict(float)
    unplaced = 0.0
    for kernel, taken in timeline.kernels.items():
        shares = module.shares(kernel, alone=kernel in timeline.holders) if kernel else {}
        unplaced += 0 if shares else taken / slowdown
        for number, share in shares.items():
            seconds[tree.nodes[number]] += share * taken / slowdown
    for call in [nested for nested in seconds if nested.node.op == CALL]:
        if total := sum(work[inner] for inner in call.walk()):
            taken = seconds.pop(call)
            for inner in call.walk():
                seconds[inner] += taken * work[inner] / total
    analysis = program.memory_analysis()
    temporary = analysis.temp_size_in_bytes if analysis else None
    return Times(dict(seconds), unplaced, timeline.idle / slowdown, slowdown, temporary)


def _compile(examined: Examined, tree: NodeTree, platform: str) -> tuple[Any, Sequence[Any]]:
    """The program, and the operands that it takes ahead of the arguments."""
    graph = Graph.from_jaxpr(_marked(tree.graph, tree.top))
    inputs, outputs = len(graph.inputs), len(graph.outputs)
    options = examined.options or JitOptions(
        "", [False] * inputs, [None] * inputs, [None] * outputs
    )
    # JAX's cache on disk ignores scopes, and would return a program that has other marks or none.
    digest = zlib.crc32(" ".join(nested.node.op for nested in tree.nodes).encode())
    options = options._replace(name=f"profiled_{digest}")
    if platform == "gpu":
        # Within a CUDA graph, the profiler does not say which instruction a kernel is.
        flags = {**options.compiler_options, "xla_gpu_enable_command_buffer": ""}
        options = options._replace(compiler_options=flags)
    jitted: Any = _compiled(graph, options)
    return jitted.func.lower(*jitted.args, *examined.arrays).compile(), jitted.args


def _marked(graph: Graph, body: Sequence[NestedNode]) -> ClosedJaxpr:
    """The same jaxpr, in which each node's number has the place of its scopes."""
    eqns = [_marked_equation(nested) for nested in body]
    return assemble(graph._closed_over, graph.inputs, eqns, graph.outputs, is_high=graph._is_high)


def _marked_equation(nested: NestedNode) -> JaxprEqn:
    eqn = nested.node.eqn
    bodies = [_marked(*pair) for pair in zip(nested.bodies, nested.children, strict=True)]
    if "call_jaxpr" in eqn.params and bodies:
        eqn = eqn.replace(params={**eqn.params, "call_jaxpr": bodies[0]})
    elif bodies:
        eqn = with_bodies(eqn, bodies)
    kept = (x for x in eqn.source_info.name_stack.stack if not is_scope(x) or is_attr_scope(x.name))
    names = NameStack(tuple(kept)).extend(mark(nested.number))
    return eqn.replace(source_info=eqn.source_info.replace(name_stack=names))


def _recorded(run: Callable[[], object], rounds: int) -> Any:
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0
    options.enable_hlo_proto = False
    with tempfile.TemporaryDirectory() as folder:
        try:
            jax.profiler.start_trace(folder, profiler_options=options)
        except RuntimeError as error:
            raise GraphError(
                f"jg.profile at {short(current_line())} cannot start JAX's profiler: {error} Call "
                "it outside jax.profiler.trace, or give it ShapeDtypeStructs to leave time out."
            ) from None
        try:
            for _ in range(rounds):
                run()
        finally:
            jax.profiler.stop_trace()
        return jax.profiler.ProfileData.from_file(str(next(Path(folder).rglob("*.xplane.pb"))))
