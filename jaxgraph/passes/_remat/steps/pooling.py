"""The gradient of max pooling on a CPU, for which XLA makes an array of indices for each axis."""

from collections.abc import Sequence
from typing import Any

from jax import lax

from jaxgraph._analysis.memory import DeviceModel
from jaxgraph._core import Graph, Node
from jaxgraph._jax.equations import unusual_shapes
from jaxgraph._jax.interpreter import rebind
from jaxgraph._jax.types import shape_of


def with_pooling_by_example(graph: Graph, device: DeviceModel) -> Graph:
    """A loop over the batch must not cross devices."""
    if device.platform != "cpu" or device.shards > 1:
        return graph
    regions = [graph.region([node]) for node in graph.nodes if _pools_each_example(node)]
    return graph.replace({r: lambda *xs, r=r: r._run(xs, _by_example) for r in regions})


def _pools_each_example(node: Node) -> bool:
    if node.op != "select_and_scatter_add" or unusual_shapes(node.eqn):
        return False
    window = (node.params[name][0] for name in ("window_dimensions", "window_strides", "padding"))
    return tuple(window) == (1, 1, (0, 0)) and shape_of(node.outputs[0])[0] > 1


def _by_example(node: Node, operands: list[Any]) -> Sequence[Any]:
    return [lax.map(lambda xs: rebind(node, [x[None] for x in xs])[0][0], operands)]
