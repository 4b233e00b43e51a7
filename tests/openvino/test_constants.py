"""The inputs that stand in for constants."""

import numpy as np
import pytest

from jaxgraph.partition.backends._openvino.constants import hide_constants
from jaxgraph.partition.backends._openvino.library import op, ov


@pytest.mark.parametrize("layers", [1, 5])
def test_layers_share_the_inputs_for_equal_scalars(layers):
    x = h = op.parameter((4, 4), np.float32)
    for _ in range(layers):
        h = op.matmul(h, x, False, False)
        for scale in (2.0, 3.0, 2.0):
            h = op.sin(op.multiply(h, op.constant(np.full((1, 1), scale, np.float32))))
    hidden = hide_constants(ov.Model([h], [x]), keep_order=True)
    assert [value.item() for value in hidden] == [2.0, 3.0, 2.0]
