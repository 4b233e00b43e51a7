"""Notes on how to get more out of the engine."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from jax.extend.core import JaxprEqn, Var

from jaxgraph._core import Graph, Node, Note, Region
from jaxgraph._core.report import count
from jaxgraph._jax.subjaxprs import equations
from jaxgraph._jax.types import variables
from jaxgraph._primitives import CONTRACTIONS, VIEWS, flops

from . import processor
from .calibration import Outcome

NO_INSTRUCTIONS = {
    "bf16": [
        Note(
            "This CPU has no bfloat16 instructions, and emulating them is slow, so "
            "precision='bf16' computes in float32 here."
        )
    ],
    "int8": [
        Note(
            "This CPU gains nothing from int8, since OpenVINO has no such kernels for it, so "
            "precision='int8' computes in float32 here."
        )
    ],
}
NO_VNNI = Note(
    "This CPU has no VNNI instructions, so int8 is at most twice as fast as float32 unless memory "
    "is the limit, and its weights keep 7 bits. A small model may gain nothing."
)
TRACED_WEIGHTS = Note(
    "precision='int8' computes in float32 here, since the function closes over a traced value and "
    "cannot be run on the calibration data. Call jg.optimize_for outside jax.jit and jax.grad."
)


def kept_in_float32(kept: Sequence[tuple[Node, str]], products: int, precision: str) -> Note:
    """`kept` has the matmuls and convolutions that are not rounded, each with the reason."""
    if not kept:
        return Note(
            f"With precision={precision!r}, angles, roundings, indices and marked nodes stay in "
            "XLA or in a float32 region."
        )
    node, reason = kept[-1]
    return Note(
        f"With precision={precision!r}, {len(kept)} of {products} matmuls and convolutions stay in "
        f"float32. The last is {node}: {reason}."
    )


def on_int8(
    before: Graph, after: Graph, by_region: Mapping[Region, tuple[int, int]], outcome: Outcome
) -> list[Note]:
    """`by_region` has the FLOPs that run in int8, and those with only their weights in it."""
    total = _over_all_turns(before, lambda node: sum(map(flops, _own_equations(node)))) or 1
    whole, half = (
        _over_all_turns(after, lambda node, i=i: by_region.get(node.region, (0, 0))[i]) / total
        for i in (0, 1)
    )
    text = f"{whole:.1%} of the FLOPs run in int8."
    if half:
        text += (
            f" Another {half:.1%} have only their weights in int8, since rounding their inputs "
            "would lose too much."
        )
    if outcome.unusable:
        layers = count(outcome.unusable, "layer")
        text += f" The calibration data gave only zeros, or a NaN or an infinity, to {layers}."
    if not (whole or half):
        return [Note(f"{text} Only a region's layers with frozen weights can, once calibrated.")]
    error, cosine, changed = outcome.errors
    parts = [] if error is None else [f"a relative error of {error:.2g} (cosine {cosine:.4f})"]
    parts += [] if changed is None else [f"{changed:.1%} of an integer or boolean output changed"]
    if parts:
        text += (
            f" Beside float32, the worst call of the calibration data has {' and '.join(parts)}."
        )
    return [Note(text), *[NO_VNNI] * processor.lacks_vnni()]


def _own_equations(node: Node) -> Iterable[JaxprEqn]:
    return () if node.bodies else equations(node.eqn)


def _over_all_turns(graph: Graph, amount: Callable[..., Any]) -> float:
    """The sum over all nodes. The body of a scan counts for each turn, and any other once."""
    total = 0.0
    for node in graph.nodes:
        own = amount(node)
        inner = sum(_over_all_turns(body, amount) for body in node.bodies)
        turns = node.params["length"] if node.op == "scan" else 1
        total += sum(x for x in (own, inner * turns) if isinstance(x, int | float))
    return total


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
            f"the engine cannot pack {count(number, 'input')} of its matmuls and convolutions "
            "ahead of time, as it does with constants. If those are weights, freeze them by "
            "closing over them: jg.optimize_for(functools.partial(model, params), 'openvino').",
            calls[region],
        )
        for region in regions
        if (number := _unfrozen_weights(region, frozen))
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
        elif node.op in CONTRACTIONS and not _is_batched(node):
            weights.update([origin[value] for value in operands if value in origin][-1:])
    return len(weights)


def _is_batched(node: Node) -> bool:
    """The engine packs no operand of such a matmul, which is as a rule attention."""
    return node.op == "dot_general" and bool(node.params["dimension_numbers"][1][0])
