"""Small graphs written as data: a list of (op, operand positions), after two inputs."""

import jax
from hypothesis import strategies as st
from jax import lax

OPS = {
    **{"sin": lax.sin, "cos": lax.cos, "tanh": lax.tanh, "exp": lax.exp, "neg": lax.neg},
    **{"add": lax.add, "sub": lax.sub, "mul": lax.mul},
}
UNARY, BINARY = ["sin", "cos", "tanh"], ["add", "sub"]


def as_function(nodes, outputs, log=None):
    def fn(x, y):
        values = [x, y]
        for index, (op, operands) in enumerate(nodes):
            inputs = [values[position] for position in operands]
            if op == "debug_callback":
                jax.debug.callback(lambda _, index=index: log.append(index), *inputs, ordered=True)
                values.append(inputs[0])
            else:
                values.append(OPS[op](*inputs))
        return [values[position] for position in outputs]

    return fn


@st.composite
def random_graphs(draw, effects=False):
    """The nodes, the outputs, and for each node whether to select it."""
    nodes = []
    for size in range(2, draw(st.integers(3, 18))):
        op = draw(st.sampled_from(UNARY + BINARY * 2 + ["debug_callback"] * effects))
        operand = st.integers(0, size - 1) | st.integers(max(size - 3, 0), size - 1)
        nodes.append((op, [draw(operand) for _ in range(2 if op in BINARY else 1)]))
    outputs = draw(st.lists(st.integers(0, len(nodes) + 1), min_size=1, max_size=4))
    selected = draw(
        st.lists(st.sampled_from([True, True, False]), min_size=len(nodes), max_size=len(nodes))
    )
    return nodes, outputs, selected
