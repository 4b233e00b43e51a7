"""A primitive for a product in bfloat16, whose derivatives are such products too.

Casts around JAX's own product would not do: its transpose multiplies by the float32 cotangent,
and rounds the gradient to bfloat16.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax.extend.core import ClosedJaxpr, Literal, Primitive, jaxpr_as_fun
from jax.interpreters import ad, batching, mlir

from jaxgraph._core import Graph, Node

from .._nodes import CONVOLUTION, PRODUCTS, rebind
from .cpu_dot import cpu_dot

Bilinear: TypeAlias = Callable[[Any, Any], Any]

_JOINS = ("concatenate", "stack")


class Product:
    """A function that is linear in each of two float32 arrays, and its spelling for the CPU.

    Each only rearranges its operands before it multiplies them, so they can be rounded first.
    """

    def __init__(self, direct: Bilinear, on_cpu: Bilinear) -> None:
        self._direct, self._on_cpu = direct, on_cpu
        self._bodies: dict[object, ClosedJaxpr] = {}

    def __repr__(self) -> str:
        return "<product>"

    def __call__(self, left: Any, right: Any) -> Any:
        """Operands may be float32, or already bfloat16. The result is float32."""
        body = self.body(None, jax.typeof(left), jax.typeof(right))
        return product_p.bind(left, right, jaxpr=body, product=self)

    def derived(self, change: Callable[[Bilinear], Bilinear]) -> "Product":
        return Product(change(self._direct), change(self._on_cpu))

    def body(self, platform: str | None, *types: Any) -> ClosedJaxpr:
        if (key := (platform, types)) not in self._bodies:
            spelling = self._on_cpu if platform == "cpu" else self._direct
            exact = Graph.from_jaxpr(jax.make_jaxpr(spelling)(*map(_widened, types)))
            self._bodies[key] = jax.make_jaxpr(functools.partial(_rounded, exact, platform))(*types)
        return self._bodies[key]


def _widened(aval: Any) -> Any:
    return aval.update(dtype=jnp.dtype(jnp.float32), weak_type=False)


def _rounded(graph: Graph, platform: str | None, *operands: Any) -> Any:
    """Run the graph in bfloat16 up to its product, and in float32 from there."""
    values = {v: x.astype(jnp.bfloat16) for v, x in zip(graph.inputs, operands, strict=True)}
    joined = [n.outputs[0] for n in graph.nodes if n.op in _JOINS and len(n.inputs) > 1]
    for node in graph.nodes:
        arrays = [v.val if isinstance(v, Literal) else values[v] for v in node.inputs]
        if node.op == "dot_general" and platform == "cpu":
            values[node.outputs[0]] = _on_mesh(node, node.inputs[0] in joined)(*arrays)
            continue
        changes = {}
        if node.op in PRODUCTS:
            # cuDNN accumulates in float32 but returns its operands' type. Asked for float32,
            # XLA would widen the operands again.
            is_cudnn = node.op == CONVOLUTION and platform == "gpu"
            changes["preferred_element_type"] = jnp.dtype("bfloat16" if is_cudnn else "float32")
        elif node.op == "pad":
            arrays[1] = jnp.asarray(arrays[1]).astype(arrays[0].dtype)
        results = rebind(node, arrays, **changes)
        if changes:
            results = [results[0].astype(jnp.float32)]
        values.update(zip(node.outputs, results, strict=True))
    (output,) = graph.outputs
    assert not isinstance(output, Literal)
    return values[output]


def _on_mesh(node: Node, left_is_joined: bool) -> Callable[..., Any]:
    """`cpu_dot` for the node. Its rearrangements have no rules for explicit sharding."""
    numbers = node.params["dimension_numbers"]
    dot = functools.partial(cpu_dot, numbers=numbers, left_is_joined=left_is_joined)
    result: Any = node.outputs[0].aval
    if not (axes := result.sharding.mesh.explicit_axes):
        return dot
    return jax.sharding.auto_axes(dot, axes=axes, out_sharding=result.sharding)


def _eager(*operands: Any, **params: Any) -> Any:
    with jax.disable_jit(False):  # Only lowering knows the platform.
        return _jitted(*operands, **params)


@functools.partial(jax.jit, static_argnames=("jaxpr", "product"))
def _jitted(left: Any, right: Any, *, jaxpr: ClosedJaxpr, product: Product) -> Any:
    return product_p.bind(left, right, jaxpr=jaxpr, product=product)


def _lower(platform: str | None, ctx: Any, *args: Any, jaxpr: ClosedJaxpr, product: Product) -> Any:
    def run(*operands: Any) -> Any:
        return jaxpr_as_fun(product.body(platform, *map(jax.typeof, operands)))(*operands)

    return mlir.lower_fun(run, multiple_results=True)(ctx, *args)


def _transpose(cotangent: Any, left: Any, right: Any, *, product: Product, **_: Any) -> list[Any]:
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

    result = product.derived(transposed)(cotangent, known).astype(unknown.dtype)
    return [result, None] if is_left else [None, result]


def _batch(
    operands: Sequence[Any], axes: Sequence[int | None], *, product: Product, **_: Any
) -> tuple[Any, int]:
    return product.derived(lambda function: jax.vmap(function, tuple(axes)))(*operands), 0


product_p = Primitive("bfloat16_product")
product_p.def_impl(_eager)
product_p.def_abstract_eval(lambda *_, jaxpr, product: jaxpr.out_avals[0])
mlir.register_lowering(product_p, functools.partial(_lower, None))
mlir.register_lowering(product_p, functools.partial(_lower, "cpu"), platform="cpu")
mlir.register_lowering(product_p, functools.partial(_lower, "gpu"), platform="gpu")
ad.defjvp(
    product_p,
    lambda tangent, left, right, *, jaxpr, product: product(tangent, right),
    lambda tangent, left, right, *, jaxpr, product: product(left, tangent),
)
ad.primitive_transposes[product_p] = _transpose
batching.primitive_batchers[product_p] = _batch
