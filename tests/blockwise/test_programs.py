"""Chains in real programs: loops, checkpoints, meshes and transformations, and what is left out."""

import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxgraph as jg
from jaxgraph import partition, passes
from jaxgraph.passes._blocks.random_bits import long_position
from tests import conformance
from tests.backends.checks import normal, notes

from .checks import BLOCK, COLUMNS, ROWS, WIDTH, blocked, check_step, compare, labels, stepped

TOKENS = 24
X, LAYERS = normal(4, TOKENS, WIDTH), normal(3, WIDTH, WIDTH)
WORDS, Y = normal(COLUMNS, WIDTH), labels(4, TOKENS)
SQUARE = {"having": (TOKENS, TOKENS)}
policies = jax.checkpoint_policies


def layer(x, w, mask=None, key=None):
    mask = jnp.tri(TOKENS, dtype=bool) if mask is None else mask
    weights = jax.nn.softmax(jnp.where(mask, (x @ w) @ x.mT / jnp.sqrt(2.0), -1e9))
    if key is not None:
        weights = jnp.where(jax.random.bernoulli(key, 0.8, weights.shape), weights / 0.8, 0)
    return x + jnp.tanh(weights @ jnp.sin(x) @ w)


def scanned(layers, x, wrap=lambda f: f):
    return (lax.scan(wrap(lambda x, w: (layer(x, w), None)), x, layers)[0] ** 2).mean()


def cross_entropy(words, x, y=Y):
    return optax.softmax_cross_entropy_with_integer_labels(x @ words.T, y).mean()


def both(fn):
    """The attention backend, and then the general pass."""
    attention = partition.split("attention", block_size=BLOCK)
    return jg.transform(fn, attention, passes.blockwise(block_size=BLOCK))


@pytest.mark.parametrize(
    "wrap",
    [
        lambda f: f,
        jax.checkpoint,
        partial(jax.checkpoint, policy=policies.dots_saveable),
        partial(jax.checkpoint, policy=policies.everything_saveable, prevent_cse=False),
    ],
    ids=["plain", "checkpoint", "dots", "everything"],
)
def test_scanned_layers_stack_no_scores(wrap):
    step = stepped(partial(scanned, wrap=wrap))
    compare(step, both(step), LAYERS, X, **SQUARE)
    assert notes(both(step).graph(LAYERS, X)).count("skips most") >= 2


def test_a_checkpoint_policy_does_not_save_the_blocks():
    loss = partial(scanned, wrap=partial(jax.checkpoint, policy=policies.dots_saveable))
    compare(stepped(loss), stepped(both(loss)), LAYERS, X, **SQUARE)


def test_scanned_layers_with_dropout_and_a_mask_made_outside():
    def loss(layers, x, segments):
        mask = (segments[:, :, None] == segments[:, None]) & jnp.tri(TOKENS, dtype=bool)
        keys = jax.random.split(jax.random.key(0), len(layers))
        return lax.scan(lambda x, row: (layer(x, row[0], mask, row[1]), None), x, (layers, keys))[
            0
        ].sum()

    compare(stepped(loss), both(stepped(loss)), LAYERS, X, np.sort(Y % 3), **SQUARE)


def test_scans_in_scans_and_accumulation_in_a_loop():
    def step(layers, words, x):
        def loss(params, x, y):
            stack = lambda x, ws: (lax.scan(lambda x, w: (layer(x, w), None), x, ws)[0], None)  # noqa: E731
            return cross_entropy(params[1], lax.scan(stack, x, params[0].reshape(2, 2, 2, 2))[0], y)

        def add(i, total):
            gradients = jax.grad(loss)((layers, words), x[i][None], jnp.asarray(Y)[i][None])
            return jax.tree.map(jnp.add, total, gradients)

        return lax.fori_loop(0, x.shape[0] * jnp.ones((), int), add, (0 * layers, 0 * words))

    program = compare(step, both(step), normal(4, 2, 2), WORDS, X, **SQUARE)
    assert f"{TOKENS}x{COLUMNS}x" not in program.as_text()


def test_a_head_in_each_step_of_a_scan():
    def loss(words, x):
        return lax.scan(lambda total, xy: (total + cross_entropy(words, *xy), None), 0.0, (x, Y))[0]

    check_step(loss, WORDS, X, having=(TOKENS, COLUMNS))


def test_other_generators_keep_their_bits():
    def loss(w, x):
        return layer(x, w, key=jax.random.key(0, impl="rbg")).sum()

    step = stepped(loss)
    compare(step, both(step), LAYERS[0], X, **SQUARE, may_hold=X.size * TOKENS)
    assert len(both(step).graph(LAYERS[0], X).regions) == 2


@pytest.mark.parametrize("dtype", ["uint8", "uint16", "uint64"])
def test_random_bits_of_every_width_and_for_each_example(dtype):
    def largest(x, keys):
        bits = jax.vmap(lambda key: jax.random.bits(key, (TOKENS, COLUMNS), dtype))(keys)
        return (x @ WORDS.T + bits % 251).max(-1)

    with jax.enable_x64():
        keys = jax.random.split(jax.random.key(3), len(X))
        compare(largest, blocked(largest), X, keys, having=(TOKENS, COLUMNS))


def test_positions_past_32_bits():
    rows, columns = np.random.default_rng(0).integers(2**32, size=(2, 99), dtype=np.uint32)
    length = 2**32 - 12345
    high, low = long_position(rows, length, columns % length)
    exact = [int(row) * length + int(x) for row, x in zip(rows, columns % length, strict=True)]
    assert [int(a) << 32 | int(b) for a, b in zip(high, low, strict=True)] == exact


def model(params, x, y):
    return cross_entropy(
        params["words"], lax.scan(lambda x, w: (layer(x, w), None), x, params["layers"])[0], y
    )


PARAMS = {"words": WORDS, "layers": LAYERS}


def collectives(program):
    return re.findall(r" (all-gather|all-to-all|collective-permute)\(", program.as_text())


@pytest.mark.parametrize(
    ("kind", "batch", "words"),
    [
        (AxisType.Auto, P("data"), P()),
        (AxisType.Auto, P("data"), P(None, "data")),
        (AxisType.Auto, P(None, "data"), P()),
        (AxisType.Explicit, P("data"), P()),
    ],
    ids=["data parallel", "sharded weights", "sharded tokens", "explicit"],
)
def test_shardings_survive(kind, batch, words):
    mesh = jax.make_mesh((2,), ("data",), (kind,), devices=jax.devices()[:2])
    specs = {"words": words, "layers": P()}, batch, batch
    args = jax.device_put((PARAMS, X, Y), jax.tree.map(partial(NamedSharding, mesh), specs))
    step = jax.value_and_grad(model)
    with jax.set_mesh(mesh):
        plain, lowered = jax.jit(step).lower(*args).compile(), jax.jit(both(step)).lower(*args)
        fast = lowered.compile()
        jg.verify(plain, fast, *args)
    assert not re.search(rf"[\[,]{TOKENS},({TOKENS}|{COLUMNS})\]", fast.as_text())
    # With sharded tokens, the backward pass gathers the keys again in place of keeping them.
    assert len(collectives(fast)) <= len(collectives(plain)) + (batch == P(None, "data"))


@pytest.mark.parametrize(
    ("batch", "words"),
    [(P("data"), P("model")), (P(), P("model")), (P(("data", "model")), P(("data", "model")))],
    ids=["both", "vocabulary", "fully sharded"],
)
def test_a_head_gathers_only_what_it_did(batch, words):
    mesh = jax.make_mesh((2, 2), ("data", "model"), (AxisType.Auto,) * 2)
    on = partial(NamedSharding, mesh)
    args = jax.device_put((normal(40, WIDTH), X, Y), (on(words), on(batch), on(batch)))
    step = jax.value_and_grad(lambda w, x, y: cross_entropy(jnp.tanh(w), jnp.sin(x), y), (0, 1))
    plain, fast = (jax.jit(fn).lower(*args).compile() for fn in (step, blocked(step)))
    jg.verify(plain, fast, *args)
    assert len(collectives(fast)) <= len(collectives(plain)) and " while(" in fast.as_text()


@pytest.mark.parametrize(("is_inside", "check_vma"), [(True, True), (False, True), (False, False)])
def test_shard_map_around_the_gradient_or_within_it(is_inside, check_vma):
    mesh = jax.make_mesh((2,), ("data",), (AxisType.Auto,), devices=jax.devices()[:2])
    specs = {"in_specs": (P(), P("data"), P("data")), "out_specs": P(), "check_vma": check_vma}
    mapped = partial(jax.shard_map, mesh=mesh, **specs)

    def loss(*args):
        return lax.pmean(model(*args), "data")

    step = mapped(jax.value_and_grad(loss)) if is_inside else jax.value_and_grad(mapped(loss))
    program = compare(step, both(step), PARAMS, X, Y, **SQUARE)
    assert f"{TOKENS}x{COLUMNS}x" not in program.as_text()


def test_forward_mode_second_order_and_vmap():
    def all_modes(loss):
        def run(words, x):
            slope = jax.grad(loss)
            return (
                jax.jvp(loss, (words, x), (words, x)),
                jax.jvp(slope, (words, x), (words, x)),
                jax.vmap(slope, (None, 0))(words, jnp.stack([x, -x])),
            )

        return run

    loss = partial(cross_entropy, y=Y[0])
    compare(all_modes(loss), all_modes(blocked(loss)), WORDS, X[0], having=(TOKENS, COLUMNS))


def test_a_backward_rule_of_the_users_is_kept():
    clipped = jax.custom_vjp(lambda x: x)
    clipped.defvjp(lambda x: (x, None), lambda _, g: (jnp.clip(g, -0.01, 0.01),))

    def loss(words, x):
        return jax.nn.logsumexp(clipped(x @ words.T), -1).sum()

    def scaled(fn):
        return jax.grad(lambda *args: 0.1 * fn(*args))

    compare(scaled(loss), scaled(blocked(loss)), WORDS, X, having=(TOKENS, COLUMNS))


A = normal(ROWS, WIDTH)


@pytest.mark.parametrize(
    ("fn", "reason"),
    [
        (lambda s: (s, s.max(1)), "also needed as an output"),
        (lambda s: jnp.fft.fft(s).real.max() + s.max(), "also needed by fft at test_programs.py"),
        (lambda s: s.cumsum(0).cumsum(1).max(), "cumsum at test_programs.py"),
        (lambda s: lax.cond(s.max() > 0, jnp.sum, jnp.max, s), "is passed into cond"),
    ],
)
def test_what_cannot_be_cut_is_left_with_a_note(fn, reason):
    graph = jg.trace(lambda a, b: fn(a @ b.T), A, WORDS)
    result = passes.blockwise(block_size=BLOCK)(graph)
    assert result.nodes == graph.nodes
    assert reason in notes(result) and result.notes[0].source.startswith(__file__)


def test_the_gradient_of_a_branch_gets_its_own_cure():
    def loss(words, x, wrap=lambda f: f):
        return lax.cond(x.sum() > 0, wrap(cross_entropy), lambda *_: 0.0, words, x)

    assert "put jax.checkpoint around" in notes(blocked(stepped(loss)).graph(WORDS, X))
    check_step(partial(loss, wrap=jax.checkpoint), WORDS, abs(X), having=(TOKENS, COLUMNS))


def test_a_hidden_layer_is_not_computed_twice():
    def loss(up, down, x):
        return jax.nn.gelu(x @ up, approximate=False).dot(down).sum()

    args = (jax.ShapeDtypeStruct(s, "float32") for s in ((512, 2048), (2048, 512), (2**16, 512)))
    assert "found no chain" in notes(blocked(stepped(loss), None).graph(*args))


@pytest.mark.parametrize("size", [0, 2.5, True, "8"])
def test_a_bad_block_size(size):
    with pytest.raises(jg.GraphError, match=r"test_programs.py:\d+ cannot use block_size"):
        passes.blockwise(block_size=size)


@pytest.mark.parametrize("name", conformance.NAMES)
def test_awkward_programs_hold_no_chain(name):
    fn, args, _ = conformance.BUILDERS[name]()
    graph = jg.trace(fn, *args)
    assert passes.blockwise()(graph).nodes == graph.nodes
    assert passes.blockwise(block_size=1)(graph).notes
