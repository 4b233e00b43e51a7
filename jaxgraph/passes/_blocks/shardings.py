"""Having XLA split a block among devices as it would split the whole array.

It infers shardings in the order that they arrive. In a loop, that of sharded weights arrives before
that of the batch, and XLA would keep the weights split and gather the batch. So the weights and
their gradients are kept from having a say, and the whole matmul, which is never computed, decides.
"""

from collections.abc import Collection, Sequence
from typing import Any

from jaxgraph._jax.interpreter import Values
from jaxgraph._jax.propagation import without_propagation
from jaxgraph._jax.types import variables

from .block import rebind_here
from .sweeps import Step
from .tile import Tile


class ShardingHints:
    """For the `steps` of one sweep. `seeds` is empty on one device."""

    def __init__(self, seeds: Collection[Step], steps: Sequence[Step], whole: Values) -> None:
        guides = (x for x in steps if x in seeds and not any(piece.step for piece in x.inputs))
        self._whole = {x: rebind_here(x.node, whole.read(x.node.inputs))[0] for x in guides}
        matmuls = (step for step in steps if self._whole and step.node.op == "dot_general")
        uncut = (x.value for step in matmuls for x in step.inputs if not (x.step or any(x.cuts)))
        weights = dict.fromkeys(variables(uncut))
        self.values = whole.copy()
        """What the blocks read."""
        self.values.write(weights, map(without_propagation, whole.read(weights)))

    def first_blocks(self, tile: Tile) -> dict[Step, Any]:
        """For each seed, an array that its blocks are to be split like."""
        seeds = (seed for seed in self._whole if tile.holds(seed.outputs[0]))
        return {seed: tile.take(self._whole[seed], seed.outputs[0]) for seed in seeds}

    def released(self, sink: Step, arrays: Sequence[Any]) -> list[Any]:
        is_gradient = self._whole and sink.node.op == "dot_general" and not any(sink.outputs[0])
        return [without_propagation(x) if is_gradient else x for x in arrays]
