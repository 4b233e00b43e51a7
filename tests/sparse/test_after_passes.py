"""A loss that has been through a pass, or is jitted, keeps its tables sparse and its gradient."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jaxgraph as jg
from jaxgraph import partition, passes, sparse
from jaxgraph._jax.subjaxprs import CALL, equations, is_checkpoint

from .meshes import AUTO, EXPLICIT, make_mesh, place
from .runs import assert_same, cases, check_gradient

TABLE = ("params['embed']",)
ROWS, WIDTH = 300, 8
RNG = np.random.default_rng(0)
PARAMS = {
    "embed": RNG.normal(size=(ROWS, WIDTH)).astype("float32"),
    "head": (RNG.normal(size=(WIDTH, WIDTH)) / 3).astype("float32"),
}
IDS = RNG.integers(-20, 20, 64).astype("int32")
# Its state is the sum of the squared gradients, so comparing that compares those.
ADAGRAD = optax.adagrad(0.01, initial_accumulator_value=1e-6)


def plain(params, ids):
    return jnp.tanh(params["embed"][ids] @ params["head"]).mean()


def deep(params, ids):
    h = 0.0
    for turn in range(6):
        h += 0 if turn % 3 else params["embed"][ids + turn]
        h = jnp.tanh(jnp.tanh(h) @ params["head"])
    return h.mean()


def attending(params, ids):
    x = params["embed"][ids].reshape(1, -1, 1, WIDTH)
    q = x @ params["head"]
    weights = jax.nn.softmax(jnp.einsum("bqhd,bkhd->bhqk", q, x) / 3)
    return jnp.square(jnp.einsum("bhqk,bkhd->bqhd", weights, x)).mean()


def convolving(params, ids):
    x = params["embed"][ids].reshape(1, WIDTH, 8, 8)
    for _ in range(2):
        x = jax.nn.relu(jax.lax.conv(x, params["head"][..., None, None], (1, 1), "SAME"))
    return x.mean()


def classifying(params, ids):
    rows = params["embed"][ids.ravel()][:, :2]
    return jax.nn.logsumexp(rows @ jnp.linspace(-1, 1, 64).reshape(2, 32), 1).mean()


def tied(params, ids):
    return jnp.tanh(params["embed"][ids] @ params["embed"].T).mean()


def equations_of(function, *args):
    return [inner for eqn in jax.make_jaxpr(function)(*args).eqns for inner in equations(eqn)]


def made_by(maker):
    return lambda eqn: eqn.primitive.name == CALL and eqn.params["callee"].maker == maker


def named(op):
    return lambda eqn: eqn.primitive.name == op


def is_channels_last(eqn):
    numbers = eqn.params.get("dimension_numbers")
    return getattr(numbers, "lhs_spec", None) == (0, 3, 1, 2)


def check_trainer(loss, params=PARAMS, ids=IDS, tolerance=1e-5):
    """Two steps against plain optax. Returns the trainer and its state."""

    @jax.jit
    def dense_step(params, opt_state, ids):
        value, grads = jax.value_and_grad(loss)(params, ids)
        updates, opt_state = ADAGRAD.update(grads, opt_state)
        return optax.apply_updates(params, updates), opt_state, value

    trainer, opt_state = sparse.Trainer(loss, ADAGRAD), ADAGRAD.init(params)
    state = trainer.init(params, ids)
    for batch in (ids, ids // 2):
        state, value = trainer.step(state, batch)
        params, opt_state, expected = dense_step(params, opt_state, batch)
        assert_same(value, expected, tolerance)
    assert_same((trainer.params(state), trainer.opt_state(state)), (params, opt_state), tolerance)
    return trainer, state


def everything(**options):
    return partition.Backend("mine", lambda node: True, lower=lambda region: region, **options)


TANH = jg.Rule("tanh", lambda x: jnp.tanh(x), lambda x: 2 * jax.lax.logistic(2 * x) - 1)
# The loss, the pass, and an equation that only the pass puts into the program.
PASSES = {
    "rewrite": (plain, jg.rewrite(TANH), named("logistic")),
    "rematerialize": (deep, passes.rematerialize(), is_checkpoint),
    "attention": (attending, partition.split("attention", block_size=16), made_by("attention")),
    "blockwise": (classifying, passes.blockwise(block_size=2), made_by("blockwise")),
    "channels_last": (convolving, partition.split("channels_last"), is_channels_last),
    "bfloat16": (plain, partition.split("bfloat16"), made_by("bfloat16")),
    "openvino": (plain, partition.split("openvino"), made_by("openvino")),
    "auto": (plain, partition.split("auto"), made_by("auto")),
    "mine": (plain, partition.split(everything()), made_by("mine")),
}


@pytest.mark.parametrize("name", PASSES)
def test_a_table_stays_sparse_and_the_pass_still_acts(name):
    if name in ("openvino", "auto"):
        pytest.importorskip("openvino")
    original, the_pass, is_its_work = PASSES[name]
    loss = jg.transform(original, the_pass)
    check_gradient(loss, PARAMS, IDS, tolerance=1e-5)
    trainer, state = check_trainer(loss)
    assert trainer.report(state).sparse == TABLE

    def on_rows(loss):
        return equations_of(lambda state: trainer.evaluate(state, loss, IDS), state)

    assert sum(map(is_its_work, on_rows(loss))) > sum(map(is_its_work, on_rows(original)))
    expected = jax.jit(loss)(trainer.params(state), IDS)
    assert_same(trainer.evaluate(state, loss, IDS), expected, 1e-5)


def test_a_placed_loss_is_refused_with_the_reason():
    marked = jg.annotate(ctx_group="all")(plain)
    loss = jg.transform(marked, passes.place({"all": jax.devices()[1]}))
    for run in (sparse.Trainer(loss, ADAGRAD).init, sparse.value_and_grad(loss)):
        with pytest.raises(jg.GraphError, match=r"placed on devices with passes\.place"):
            run(PARAMS, IDS)


def test_a_region_may_end_between_a_cast_and_the_lookup():
    def scaled(params, ids):
        return plain(params | {"embed": (params["embed"] * 2.0).astype("float16")}, ids % 7 * 9)

    select = partition.by_op("mul", "convert_element_type")
    loss = jg.optimize_for(scaled, partition.Backend("mine", select, lower=lambda region: region))
    assert loss.graph(PARAMS, IDS).regions
    check_gradient(loss, PARAMS, IDS, tolerance=1e-2)


def test_a_backend_inside_a_scan_and_ids_from_its_rows():
    def walk(params, ids):
        def turn(ids, _):
            scores = params["embed"][ids] @ params["head"]
            return ids + scores.argmax(1), jnp.sin(scores).sum()

        return jax.lax.scan(turn, ids, length=3)[1].sum()

    in_body = partition.Backend("mine", lambda node: not node.bodies, lower=lambda region: region)
    for backend in (in_body, everything()):
        loss = jg.optimize_for(walk, backend)
        assert any(map(made_by("mine"), equations_of(loss, PARAMS, IDS)))
        check_gradient(loss, PARAMS, IDS, tolerance=1e-5)


def test_a_kernel_that_needs_its_lookup_is_given_up_with_a_warning():
    def lower(region):
        return lambda table, ids: [jnp.tanh(table[ids[:, 0]])]

    backend = partition.Backend("fused", partition.by_op("gather", "tanh"), lower=lower)
    loss = jg.optimize_for(lambda params, ids: jnp.tanh(params["embed"][ids]).sum(), backend)
    trainer, state = check_trainer(loss)
    with pytest.warns(UserWarning, match="'fused' cannot take its region at test_after_passes"):
        value = trainer.evaluate(state, loss, IDS)
    assert_same(value, jax.jit(loss)(trainer.params(state), IDS), 1e-5)


def with_a_penalty(region, varying):
    """Its gradient reaches every row, which the region's own does not."""

    def run(*inputs):
        (table,) = (x for x in inputs if x.shape == (ROWS, WIDTH))
        return [y + (table.sum() - jax.lax.stop_gradient(table.sum())) for y in region(*inputs)]

    return run


@jax.custom_jvp
def leaky_lookup(table, ids):
    return table[ids]


leaky_lookup.defjvp(lambda xs, dxs: (xs[0][xs[1]], dxs[0][xs[1]] + dxs[0].mean()))
TAKE = jg.Rule(
    "take",
    lambda table, ids: table[ids],
    lambda table, ids: jnp.take(table, ids, axis=0),
    example_args=(PARAMS["embed"], IDS),
)


@pytest.mark.parametrize(
    ("original", "the_pass", "reason"),
    [
        (plain, partition.split(everything(lower_for_grad=with_a_penalty)), "custom derivative"),
        (lambda p, ids: jnp.sin(leaky_lookup(p["embed"], ids)).sum(), jg.rewrite(TAKE), "lookup"),
        (tied, partition.split("bfloat16"), "dot_general, as in a tied output layer"),
        (tied, partition.split(everything()), "dot_general, as in a tied output layer"),
    ],
    ids=["lower_for_grad", "rule", "rounded", "offloaded"],
)
def test_a_gradient_that_may_reach_every_row_is_dense_with_a_note(original, the_pass, reason):
    loss = jg.transform(original, the_pass)
    assert str(loss.graph(PARAMS, IDS)) != str(jg.trace(original, PARAMS, IDS))
    (note,) = sparse.value_and_grad(loss).report(PARAMS, IDS).notes
    assert reason in note.message
    assert note.source.startswith(__file__)
    check_gradient(loss, PARAMS, IDS, sparse_tables=0)


@pytest.mark.filterwarnings("ignore:Some donated buffers")
def test_a_jit_that_donates():
    loss = jax.jit(plain, donate_argnums=0)
    check_gradient(loss, PARAMS, IDS, tolerance=1e-5)
    trainer, state = check_trainer(loss)
    assert trainer.report(state).sparse == TABLE
    params = jax.device_put(PARAMS)
    sparse.value_and_grad(loss)(params, IDS)
    assert not any(x.is_deleted() for x in params.values())


@pytest.mark.parametrize("kind", cases([AUTO, EXPLICIT], EXPLICIT))
def test_a_jit_with_shardings(kind):
    mesh = make_mesh(kind)
    by_rows, whole = NamedSharding(mesh, P("x")), NamedSharding(mesh, P())
    shardings = {"embed": by_rows if kind == AUTO else whole, "head": whole}
    loss = jax.jit(plain, in_shardings=(shardings, whole), out_shardings=whole)
    params, ids = jax.device_put(PARAMS, shardings), place(IDS, mesh, P())
    check_gradient(loss, params, ids, tolerance=1e-5)
    trainer, state = check_trainer(loss, params, ids)
    assert trainer.report(state).sparse == TABLE
