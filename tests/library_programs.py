"""Programs like those in `programs`, whose arguments are Equinox and Flax modules."""

import jax

from .programs import _x


def equinox_mlp():
    """The activation functions are pytree leaves."""
    import equinox as eqx

    return lambda x, m: m(x), (_x(), eqx.nn.MLP(4, 2, 3, 1, key=jax.random.key(0))), True


def nnx_module_argument():
    from flax import nnx

    return lambda x, m: nnx.gelu(m(x)), (_x(), nnx.Linear(4, 2, rngs=nnx.Rngs(0))), True


def nnx_split_state():
    """Batch statistics and a random stream, threaded explicitly."""
    from flax import nnx

    rngs = nnx.Rngs(0)
    model = nnx.Sequential(nnx.BatchNorm(2, rngs=rngs), nnx.Dropout(0.5, rngs=rngs))
    graph, state = nnx.split(model)

    def fn(x, state):
        m = nnx.merge(graph, state, copy=True)
        return m(x.reshape(2, 2)), nnx.state(m)

    return fn, (_x(), state), True


LIBRARY_PROGRAMS = {f.__name__: f for f in (equinox_mlp, nnx_module_argument, nnx_split_state)}
