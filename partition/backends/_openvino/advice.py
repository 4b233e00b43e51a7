"""Notes on how to get more out of the engine."""

from collections.abc import Sequence

from jax.extend.core import Var

from jaxgraph._core import Graph, Node, Note, Region
from jaxgraph._jax.types import variables
from jaxgraph._primitives import CONTRACTIONS, VIEWS

NO_BFLOAT16 = Note(
    "This CPU has no bfloat16 instructions, and emulating them is slow, so precision='bf16' "
    "computes in float32 here."
)


def kept_in_float32(kept: Sequence[tuple[Node, str]], products: int) -> Note:
    """`kept` has the matmuls and convolutions that are not rounded, each with the reason."""
    if not kept:
        return Note(
            "With precision='bf16', angles, roundings and indices stay in XLA or in a float32 "
            "region, with all that feeds them."
        )
    node, reason = kept[-1]
    return Note(
        f"With precision='bf16', {len(kept)} of {products} matmuls and convolutions stay in "
        f"float32. The last is {node}: {reason}."
    )


def unchecked(region: Region) -> Note:
    return Note(
        f"OpenVINO was not compared with XLA on {region}: all made-up inputs gave a NaN or an "
        "infinity on the way. Compare them on your own inputs, with jg.verify."
    )


def advise(graph: Graph, frozen: set[Var]) -> Graph:
    """`frozen` has the constant values of the graph from before it had regions."""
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
        if (count := _unfrozen_weights(region, frozen))
    ]
    if len(regions) > 1:
        notes.append(
            Note(
                f"OpenVINO has {len(regions)} regions, and each switch to it costs time. Time this "
                "beside jax.jit; the option min_size=N leaves regions under N nodes to XLA."
            )
        )
    return graph.with_notes(*notes)


def _unfrozen_weights(region: Region, frozen: set[Var]) -> int:
    """How many inputs go, as they are, into a product with nothing frozen on its other side."""
    origin = {value: value for value in region.inputs}
    weights = set()
    for node in region.nodes:
        operands = variables(node.inputs)
        if not frozen.isdisjoint(operands) or not operands:
            continue
        if node.op in (*VIEWS, "broadcast_in_dim") and operands[0] in origin:
            origin[node.outputs[0]] = origin[operands[0]]
        elif node.op in CONTRACTIONS:
            weights.update([origin[value] for value in operands if value in origin][-1:])
    return len(weights)
