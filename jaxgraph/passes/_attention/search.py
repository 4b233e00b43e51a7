"""Telling attention from other chains."""

from itertools import islice

from jaxgraph._analysis import Index
from jaxgraph._core import Node
from jaxgraph._jax.subjaxprs import equations
from jaxgraph._jax.types import size_of
from jaxgraph._primitives import CONTRACTIONS, REDUCTIONS
from jaxgraph.passes._blocks.chains import WideChain, holds_exponential
from jaxgraph.passes._blocks.marks import has_fixed_shapes

# How many nodes are searched for the exponential that follows a matmul.
_NEAR = 48


def makes_scores(facts: Index, node: Node) -> bool:
    """Whether it is a matmul whose result goes into an exponential."""
    if node.op != "dot_general" or not has_fixed_shapes(node):
        return False

    def keeps_scores(user: Node) -> bool:
        ends = user.op in REDUCTIONS or user.op in CONTRACTIONS or user.bodies
        return not ends or _mixes_heads(node, user)

    return any(map(holds_exponential, islice(facts.descendants([node], keeps_scores), _NEAR)))


def _mixes_heads(scores: Node, node: Node) -> bool:
    """Whether it multiplies the scores by a small square matrix, as talking heads do."""
    if node.op != "dot_general" or not has_fixed_shapes(node):
        return False
    sizes = sorted(map(size_of, node.inputs))
    is_as_large = size_of(node.outputs[0]) == size_of(scores.outputs[0]) == sizes[-1]
    return is_as_large and sizes[0] < min(map(size_of, scores.inputs))


def is_attention(facts: Index, chain: WideChain) -> bool:
    """Whether it normalises its scores and multiplies values by them, or is the gradient of that.

    A loss head has no matmul after its softmax, and its gradient starts from none.
    """
    weights: set[Node] = set()
    for node in sorted(chain.nodes, key=facts.positions.__getitem__):
        sources = (facts.producer(value) for value in node.eqn.invars)
        if holds_exponential(node) or not weights.isdisjoint(sources):
            weights.add(node)
    is_weighted = any(
        node.op == "dot_general" and node in weights and not node._is_backward
        for node in chain.sinks
    )
    has_cotangent = any(seed._is_backward and not makes_scores(facts, seed) for seed in chain.seeds)
    is_normalised = any(e.primitive.name == "reduce_sum" for n in weights for e in equations(n.eqn))
    return is_normalised and (is_weighted or has_cotangent)
