"""Generated chains. All axes may have one length, so that only the values show a wrong axis."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxgraph as jg
from jaxgraph import partition, passes
from tests.backends.checks import normal


def along(random):
    return int(random.integers(3))


def spread(vector, axis, like):
    """A small array that changes along one axis of `like`."""
    return jnp.expand_dims(jnp.resize(vector, like.shape[axis]), {0, 1, 2} - {axis})


def counted(s, axis):
    return lax.broadcasted_iota("int32", s.shape, axis)


def regrouped(s, random):
    axis = int(random.integers(2))
    merged = s.reshape(*s.shape[:axis], -1, *s.shape[axis + 2 :])
    return jax.nn.softmax(merged, int(random.integers(2))).reshape(s.shape) * 4


def looked_up(s, random):
    """With indices that repeat, and some that are out of range."""
    indices = [random.integers(-1, n + 1, 5) for n in s.shape]
    indices[along(random)] = slice(None)
    return s.at[*indices], {"mode": str(random.choice(["clip", "drop"]))}


def scattered(s, small, random):
    place, options = looked_up(s, random)
    return place.add(small[0], **options)


def gathered(s, small, random):
    place, options = looked_up(s, random)
    return (
        place.get(**options, fill_value=0.5) if options["mode"] == "drop" else place.get(**options)
    )


def shifted(s, small, random):
    ends = [(0, 0, 0)] * 3
    ends[along(random)] = (*map(int, random.integers(-1, 3, 2)), 0)
    return lax.pad(s, small[0], ends)


STEPS = [
    lambda s, small, r: jnp.tanh(s),
    lambda s, small, r: jax.nn.softplus(s) * small[1],
    lambda s, small, r: s * spread(small, along(r), s),
    lambda s, small, r: s + jnp.sin(counted(s, along(r)) * small[2]),
    lambda s, small, r: jnp.where(counted(s, along(r)) >= counted(s, along(r)), s, small[3]),
    lambda s, small, r: jnp.where(jax.random.bernoulli(jax.random.key(1), 0.7, s.shape), s, 0),
    lambda s, small, r: s.transpose(r.permutation(3)),
    lambda s, small, r: jax.nn.softmax(s, along(r)) * 4,
    lambda s, small, r: jax.nn.log_softmax(s, along(r)) / 4,
    lambda s, small, r: s - s.mean(along(r), keepdims=True),
    lambda s, small, r: s - spread(s.mean((0, 1)), along(r), s),
    lambda s, small, r: s / (1 + (s**2).mean()),
    lambda s, small, r: s.cumsum(along(r)) / 4,
    lambda s, small, r: jnp.flip(s, along(r)),
    lambda s, small, r: s + s.mT if s.shape[1] == s.shape[2] else s,
    lambda s, small, r: lax.slice_in_dim(s, 1, None, axis=along(r)) if min(s.shape) > 2 else s,
    lambda s, small, r: jnp.concatenate([s, jnp.cos(s)], along(r)),
    lambda s, small, r: jnp.concatenate([s, jnp.full((*s.shape[:2], 1), small[4])], 2),
    lambda s, small, r: regrouped(s, r),
    scattered,
    shifted,
]
ENDS = [
    lambda s, small, r: s.sum(along(r)),
    lambda s, small, r: (s**2).mean(),
    lambda s, small, r: jax.nn.logsumexp(s, along(r)),
    lambda s, small, r: (s + small[5] * counted(s, 1) * counted(s, 2)).max(along(r)),
    lambda s, small, r: jnp.tensordot(s, jnp.resize(small, s.shape[a := along(r)]), (a, 0)),
    lambda s, small, r: jax.nn.softmax(s) @ jnp.resize(small, (len(s), s.shape[2], 2)),
    lambda s, small, r: jnp.take_along_axis(s, r.integers(0, 2, s.shape[:2])[..., None], 2),
    gathered,
]


def generated(seed):
    sizes = np.random.default_rng(seed)
    batch, rows, columns = [(9, 9, 9), (2, 17, 17), (3, 16, 19)][sizes.integers(3)]

    def loss(a, b, small):
        random = np.random.default_rng([seed, 1])
        s = jnp.einsum("bnd,bmd->bnm", a, b)
        results = []
        for _ in range(2):
            for step in random.choice(STEPS, random.integers(1, 3)):
                s = step(s, small, random)
            results.append(random.choice(ENDS)(s, small, random))
        if random.random() < 0.3:  # Other work comes between the forward and the backward pass.
            results = [jnp.sin(x.reshape(-1, 1) @ small[None, :2]) for x in results]
        return sum(jnp.sin(x).mean() for x in results)

    args = normal(batch, rows, 1, seed=seed), normal(batch, columns, 1, seed=seed + 1), normal(7)
    return loss, args, int(sizes.integers(2, 6))


def check(seed):
    """Returns whether anything was cut."""
    loss, args, size = generated(seed)
    steps = partition.split("attention", block_size=size), passes.blockwise(block_size=size)
    gradient = jax.value_and_grad(loss, (0, 1, 2))
    planned = jg.transform(loss if seed % 2 else gradient, *steps)
    graph = planned.graph(*args)
    assert graph.notes
    if graph.regions:
        fast = jax.value_and_grad(planned, (0, 1, 2)) if seed % 2 else planned
        jg.verify(jax.jit(gradient), jax.jit(fast), *args, rtol=1e-4, atol=1e-6)
    return bool(graph.regions)


def test_generated_chains():
    assert sum(map(check, range(8))) >= 5


@pytest.mark.thorough
@pytest.mark.parametrize("first", range(8, 408, 20))
def test_more_generated_chains(first):
    assert sum(map(check, range(first, first + 20))) >= 10


def test_a_maximum_after_random_bits():
    """Its steps form a deep graph, which JAX 0.10 asks for a repr."""
    assert check(58)
