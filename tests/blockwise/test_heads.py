"""Loss heads and pairwise losses as people write them, with the large array never whole."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

from tests.backends.checks import normal, notes

from .checks import COLUMNS, ROWS, WIDTH, blocked, check_loss, check_step, labels, matmuls, stepped

H, WORDS, Y = normal(2, ROWS, WIDTH), normal(COLUMNS, WIDTH), labels(2, ROWS)
IS_LABEL = Y % 5 != 0
integer_labels = optax.softmax_cross_entropy_with_integer_labels


def picked(logits):
    flat = jax.nn.log_softmax(logits.reshape(-1, COLUMNS))
    return -flat[jnp.arange(len(flat)), Y.ravel()].mean()


def smoothed(logits):
    targets = optax.smooth_labels(jax.nn.one_hot(Y, COLUMNS), 0.1)
    return (optax.softmax_cross_entropy(logits, targets) * IS_LABEL).sum() / IS_LABEL.sum()


def capped_with_z_loss_and_accuracy(logits):
    logits = 3 * jnp.tanh(logits / 3)
    z = jax.nn.logsumexp(logits, -1)
    accuracy = (logits.argmax(-1) == Y).mean()
    return integer_labels(logits, Y).mean() + 0.1 * (z**2).mean(), accuracy, z.mean()


def shifted(logits):
    logits = jnp.tanh(logits)[:, :-1].reshape(-1, COLUMNS)
    return integer_labels(logits, Y[:, 1:].ravel()).mean()


def focal(logits):
    p = jnp.take_along_axis(jax.nn.softmax(logits), Y[..., None], -1)
    return -((1 - p) ** 2 * jnp.log(p)).mean()


def by_hand(logits):
    e = jnp.exp(logits - logits.max(-1, keepdims=True))
    is_target = jnp.arange(COLUMNS) == Y[..., None]
    return -jnp.log(jnp.where(is_target, e, 0).sum(-1) / e.sum(-1)).mean()


HEADS = {
    "integer labels": lambda logits: integer_labels(logits, Y).mean(),
    "padded vocabulary": lambda logits: integer_labels(logits[..., :30], Y % 30).mean(),
    "sigmoid": lambda x: optax.sigmoid_binary_cross_entropy(x, jax.nn.one_hot(Y, COLUMNS)).mean(),
    "top three": lambda logits: (lax.top_k(logits, 3)[0] ** 2).mean(),
    **{
        fn.__name__: fn
        for fn in (picked, smoothed, capped_with_z_loss_and_accuracy, shifted, focal, by_hand)
    },
}


def head(name):
    return lambda h, words: HEADS[name](h @ words.T + words[:, 0])


@pytest.mark.parametrize("name", HEADS)
def test_a_head_in_a_train_step_computes_no_matmul_twice(name):
    program = check_step(head(name), H, WORDS)
    loops = 2 if name == "shifted" else 1  # The last token is a loop of its own.
    assert matmuls(program) <= 3 * loops


@pytest.mark.parametrize("name", ["integer labels", "smoothed", "capped_with_z_loss_and_accuracy"])
def test_nor_does_one_that_is_differentiated_afterwards(name):
    assert matmuls(check_loss(head(name), H, WORDS)) == 3


def test_distillation():
    def loss(h, words, teacher):
        wanted = jax.nn.softmax(jnp.tanh(h) @ teacher.T / 2)
        return optax.losses.kl_divergence(jax.nn.log_softmax(h @ words.T / 2), wanted).mean()

    assert matmuls(check_step(loss, H, WORDS, WORDS[::-1])) == 5


def test_a_cotangent_that_needs_the_total_takes_two_sweeps():
    def loss(h, words):
        return jnp.sqrt(head("integer labels")(h, words))

    check_step(loss, H, WORDS)
    assert "2 times over" in notes(blocked(stepped(loss)).graph(H, WORDS))


def test_half_precision_gradients_are_summed_in_float32():
    h, words = np.ones((1024, 1), jnp.bfloat16), np.zeros((8, 1), jnp.bfloat16)

    def loss(h, words):
        return jax.nn.logsumexp((h @ words.T).astype("float32"), -1).sum()

    # A sum in bfloat16 would stall at 32.
    assert jax.jit(blocked(jax.grad(loss, 1), 1))(h, words).ravel().tolist() == [128] * 8


def test_a_scaled_float16_loss_keeps_its_small_gradients():
    def loss(h, words):
        return 1e-7 * integer_labels((h @ words.T).astype("float32"), Y).mean()

    def scaled(fn):
        return jax.jit(jax.grad(lambda *xs: 2.0**24 * fn(*xs)))(H.astype("e"), WORDS.astype("e"))

    assert abs(scaled(loss)).max() > 0.01
    np.testing.assert_allclose(scaled(blocked(loss)), scaled(loss), atol=1e-3)


A, B = normal(ROWS, WIDTH), normal(COLUMNS, WIDTH, seed=1)


def contrastive(a, b, temperature):
    logits, pairs = a @ b.T * temperature, jnp.arange(len(a))
    both = integer_labels(logits, pairs) + integer_labels(logits.T, pairs)
    return both.mean(), logits.argmax(0), logits.argmax(1)


def contrastive_on_the_diagonal(a, b, temperature):
    logits = a @ b.T * temperature
    return -sum(jnp.diag(jax.nn.log_softmax(logits, axis)).mean() for axis in range(2))


def contrastive_with_an_identity(a, b, temperature):
    logits, eye = a @ b.T * temperature, jnp.eye(len(a))
    return sum(optax.softmax_cross_entropy(x, eye).mean() for x in (logits, logits.T))


def against_itself(a, b, temperature):
    z, rows = a + b, jnp.arange(len(a))
    logits = (z @ z.T * temperature).at[rows, rows].set(-1e9)
    return integer_labels(logits, rows[::-1] // 2).sum() / 1e9


@pytest.mark.parametrize(
    "loss", [contrastive, contrastive_on_the_diagonal, contrastive_with_an_identity, against_itself]
)
def test_contrastive(loss):
    args = A, B[:ROWS], np.float32(2)
    program = check_step(loss, *args, argnums=(0, 1, 2), having=(ROWS, ROWS))
    assert matmuls(program) <= 4  # The scores are computed twice at most.


def squared_distances(a, b):
    return (a**2).sum(1)[:, None] + (b**2).sum(1) - 2 * a @ b.T


def differences(a, b):
    return ((a[:, None] - b) ** 2).sum(-1)


PAIRWISE = {
    "kernel": lambda d: jnp.exp(-d).mean(),
    "regression": lambda d: ((jnp.exp(-d) @ B[:, 0] - A[:, 0]) ** 2).mean(),
    "chamfer": lambda d: (d.min(0).mean() + d.min(1).mean(), d.argmin(0), d.argmin(1)),
    "neighbours": lambda d: (lambda near, who: (-near.mean(), who))(*lax.top_k(-d, 3)),
}


@pytest.mark.parametrize(
    ("name", "distances"),
    [*((name, squared_distances) for name in PAIRWISE), ("chamfer", differences)],
)
def test_pairwise(name, distances):
    check_step(lambda a, b: PAIRWISE[name](distances(a, b)), A, B)


def test_three_kernels_in_one_loss():
    def discrepancy(a, b):
        pairs = ((a, a), (b, b), (a, b))
        same, other, across = (jnp.exp(-squared_distances(*pair)).mean() for pair in pairs)
        return same + other - 2 * across

    assert len(blocked(discrepancy).graph(A, B).regions) == 3
    check_loss(discrepancy, A, B)


def test_pairwise_with_vmap_and_differentiated_afterwards():
    def loss(a, b):
        kernel = jax.vmap(lambda x: jax.vmap(lambda y: jnp.exp(-abs(x - y).sum()))(b))(a)
        return jnp.log(kernel.sum(0)).mean()

    check_loss(loss, A, B)
