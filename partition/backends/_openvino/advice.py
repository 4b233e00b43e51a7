"""Notes on how to get more out of the engine."""

from typing import Any

from jax.extend.core import Literal

from jaxgraph._core import Graph, Note, Region

from .engine import has_bfloat16
from .sensitive import constant_values, is_sensitive

_VIEWS = ("transpose", "reshape", "broadcast_in_dim", "squeeze", "convert_element_type", "rev")


def advise(graph: Graph, *, precision: str = "f32") -> Graph:
    regions = [region for region in graph.regions if region.backend == "openvino"]
    calls = {node.region: node for node in graph.walk()}
    notes = [
        Note(
            f"{count} inputs of its products and convolutions are not constants, so the engine "
            "cannot pack them ahead of time. If they are weights, freeze them by closing over "
            "them: jg.optimize_for(functools.partial(model, params), 'openvino').",
            calls[region],
        )
        for region in regions
        if (count := _unfrozen_weights(region))
    ]
    if precision == "bf16" and any(map(is_sensitive, graph.walk())):
        notes.append(
            Note(
                "With precision='bf16', rounding, conversion to integers, sin, cos, tan and "
                "products with precision='highest' stay in XLA, to keep their float32 operands."
            )
        )
    if precision == "bf16" and regions and not has_bfloat16():
        notes.append(
            Note("This CPU has no bfloat16 instructions, so precision='bf16' makes nothing faster.")
        )
    if len(regions) > 1:
        notes.append(
            Note(
                f"OpenVINO has {len(regions)} regions, and each switch to it costs time. Time this "
                "beside jax.jit; the option min_size=N leaves regions under N nodes to XLA."
            )
        )
    return graph.with_notes(*notes)


def _unfrozen_weights(region: Region) -> int:
    """How many inputs go, as they are, into a product with nothing frozen on its other side."""
    origin: dict[Any, Any] = {value: value for value in region.inputs}
    frozen = constant_values(region)
    weights = set()
    for node in region.nodes:
        operands = [value for value in node.inputs if not isinstance(value, Literal)]
        if frozen.issuperset(operands):
            continue
        if node.op in _VIEWS and operands[0] in origin:
            origin[node.outputs[0]] = origin[operands[0]]
        elif node.op in ("dot_general", "conv_general_dilated") and frozen.isdisjoint(operands):
            weights.update([origin[value] for value in operands if value in origin][-1:])
    return len(weights)
