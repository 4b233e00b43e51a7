"""The pass that turns a float32 model or train step into mixed precision."""

from jaxgraph._compose import ENGINES, Reach
from jaxgraph._core import Graph, Note
from jaxgraph._core.edit import retraced
from jaxgraph._core.report import count
from jaxgraph._transform import Pass

from .retype import Retyper
from .zones import Zones

_LABEL = "passes.mixed_precision"


def mixed_precision() -> Pass:
    """A pass that runs a float32 model, loss or train step in bfloat16, where that is safe.

    Matmuls, convolutions and the activations between them become bfloat16. Arguments, results,
    sums, statistics, softmax, the loss and the optimizer stay float32, and so does whatever is
    under `annotate(precision="f32")` or asks for `precision="highest"`.

    >>> mixed = transform(lambda x, w: jnp.tanh(x @ w) @ w, passes.mixed_precision())
    >>> print(*mixed.graph(jnp.ones((8, 4)), jnp.ones((4, 4))).notes)
    passes.mixed_precision runs 2 matmuls or convolutions in bfloat16.
    """

    def mixed_precision_pass(graph: Graph) -> Graph:
        return run_mixed_precision(graph)

    return mixed_precision_pass


@Reach(
    "mixed_precision",
    _LABEL,
    precedes=("attention", "blockwise", "channels_last", "place", "rematerialize", *ENGINES),
)
def run_mixed_precision(graph: Graph) -> Graph:
    retyper = Retyper(zones := Zones(graph))
    result = retraced(graph, retyper.hook(graph)) if zones.rounded else graph
    left = [Note(f"left in float32 by {_LABEL}: {why}.", node) for node, why in zones.refusals()]
    if not retyper.rounded:
        return graph.with_notes(*left, Note(f"{_LABEL} found no float32 matmul to round."))
    total = (
        count(len(retyper.rounded), "matmul") + " or convolution" + "s" * (len(retyper.rounded) > 1)
    )
    return result.with_notes(*left, Note(f"{_LABEL} runs {total} in bfloat16."))
