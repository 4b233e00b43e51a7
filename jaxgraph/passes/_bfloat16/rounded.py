"""A matmul or convolution in bfloat16, whose derivatives are in bfloat16 too.

Casts around JAX's own operation would not do: its transpose multiplies by the float32 cotangent,
and rounds the gradient to bfloat16.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax.extend.core import ClosedJaxpr
from jax.extend.source_info_util import new_source_info
from jax.interpreters import ad

from jaxgraph._core import Graph, Node
from jaxgraph._core.call import Call, Callee, Flat, Target
from jaxgraph._jax.equations import replay
from jaxgraph._jax.interpreter import Values, evaluate, rebind
from jaxgraph._primitives import CONTRACTIONS, CONVOLUTION

from .cpu import cpu_dot, im2col_convolution

NAME = "bfloat16"
Bilinear: TypeAlias = Callable[[Any, Any], Any]

_JOINS = ("concatenate", "stack")


class Rounded(Callee):
    """A function that is linear in each of two float32 arrays, and its spelling for the CPU.

    Each only rearranges its operands before it multiplies them, so they can be rounded first.
    """

    maker = NAME

    def __init__(self, direct: Bilinear, on_cpu: Bilinear) -> None:
        self._direct, self._on_cpu = direct, on_cpu
        self._jaxprs: dict[object, ClosedJaxpr] = {}

    @classmethod
    def of(cls, node: Node) -> "Rounded":
        """It has no source line, so equal nodes may share it."""
        eqn = node.eqn.replace(source_info=new_source_info())

        def direct(left: Any, right: Any) -> Any:
            return replay(eqn, [left, right])[0]

        on_cpu = functools.partial(im2col_convolution, node.params)
        return cls(direct, on_cpu if node.op == CONVOLUTION else direct)

    def __call__(self, left: Any, right: Any) -> Any:
        """Operands may be float32, or already bfloat16. The result is float32."""
        return Call(self, self._traced(None, left, right))(left, right)[0]

    def implementation(self, call: Call, target: Target) -> Flat:
        platform = next(filter(target.is_only, ("cpu", "gpu")), None)
        return lambda *operands: evaluate(self._traced(platform, *operands), *operands)

    def jvp(self, call: Call, primals: Sequence[Any], tangents: Sequence[Any]) -> Any:
        (left, right), results = primals, call(*primals)
        pairs = ((tangents[0], right), (left, tangents[1]))
        terms = [self(*pair) for pair in pairs if ad.Zero not in map(type, pair)]
        return results, [functools.reduce(operator.add, terms)]

    def transpose(self, call: Call, cotangents: Sequence[Any], operands: Sequence[Any]) -> Any:
        (cotangent,), (left, right) = cotangents, operands
        if type(cotangent) is ad.Zero:
            return [None, None]
        is_left = ad.is_undefined_primal(left)
        unknown, known = (left.aval, right) if is_left else (right.aval, left)

        def transposed(function: Bilinear) -> Bilinear:
            def pull_back(cotangent: Any, known: Any) -> Any:
                def linear(x: Any) -> Any:
                    return function(x, known) if is_left else function(known, x)

                return jax.linear_transpose(linear, _widened(unknown))(cotangent)[0]

            return pull_back

        result = self._derived(transposed)(cotangent, known).astype(unknown.dtype)
        return [result, None] if is_left else [None, result]

    def batch(self, call: Call, axis: Any, operands: Sequence[Any], dims: Sequence[Any]) -> Any:
        return [self._derived(lambda function: jax.vmap(function, tuple(dims)))(*operands)], [0]

    def _derived(self, change: Callable[[Bilinear], Bilinear]) -> "Rounded":
        return Rounded(change(self._direct), change(self._on_cpu))

    def _traced(self, platform: str | None, *operands: Any) -> ClosedJaxpr:
        types = tuple(map(jax.typeof, operands))
        if (key := (platform, types)) not in self._jaxprs:
            spelling = self._on_cpu if platform == "cpu" else self._direct
            exact = Graph.from_jaxpr(jax.make_jaxpr(spelling)(*map(_widened, types)))
            self._jaxprs[key] = jax.make_jaxpr(functools.partial(_rounded, exact, platform))(*types)
        return self._jaxprs[key]


def _widened(aval: Any) -> Any:
    return aval.update(dtype=jnp.dtype(jnp.float32), weak_type=False)


def _rounded(graph: Graph, platform: str | None, *operands: Any) -> list[Any]:
    """Run the graph in bfloat16 up to its matmul or convolution, and in float32 from there."""
    joined = [n.outputs[0] for n in graph.nodes if n.op in _JOINS and len(n.inputs) > 1]

    def run(node: Node, arrays: list[Any]) -> Sequence[Any]:
        if node.op == "dot_general" and platform == "cpu":
            return [_on_mesh(node, node.inputs[0] in joined)(*arrays)]
        if node.op in CONTRACTIONS:
            # cuDNN accumulates in float32 but returns its operands' type. Asked for float32,
            # XLA would widen the operands again.
            is_cudnn = node.op == CONVOLUTION and platform == "gpu"
            dtype = jnp.dtype("bfloat16" if is_cudnn else "float32")
            return [rebind(node, arrays, preferred_element_type=dtype)[0].astype(jnp.float32)]
        if node.op == "pad":
            arrays[1] = jnp.asarray(arrays[1]).astype(arrays[0].dtype)
        return rebind(node, arrays)

    values = Values.of(graph.jaxpr, [x.astype(jnp.bfloat16) for x in operands])
    return values.run(graph.nodes, run).read(graph.outputs)


def _on_mesh(node: Node, left_is_joined: bool) -> Callable[..., Any]:
    """`cpu_dot` for the node. Its rearrangements have no rules for explicit sharding."""
    numbers = node.params["dimension_numbers"]
    dot = functools.partial(cpu_dot, numbers=numbers, left_is_joined=left_is_joined)
    result: Any = node.outputs[0].aval
    if not (axes := result.sharding.mesh.explicit_axes):
        return dot
    return jax.sharding.auto_axes(dot, axes=axes, out_sharding=result.sharding)
