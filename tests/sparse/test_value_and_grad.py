"""Row-sparse gradients against those of plain JAX."""

import equinox as eqx
import flax.linen as nn
import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import lax
from jax.experimental import io_callback

from jaxgraph import GraphError, passes, sparse, transform

from .runs import assert_same, check_gradient, is_row_sparse

TABLE = jnp.asarray(np.random.default_rng(0).normal(size=(9, 3)), jnp.float32)
IDS = jnp.array([[1, -1, 1], [9, -12, 4]])
KEY = jax.random.key(0)


def score(rows):
    weights = jnp.arange(1, rows.size + 1).reshape(rows.shape)
    return jnp.sum(jnp.sin(jnp.where(jnp.isnan(rows), 7.0, rows)) * weights)


def in_scan(table, ids):
    def turn(state, row):
        state = jnp.tanh(state + table[row].sum(0))
        return state, lax.scan(lambda _, i: (None, table[i] * state), None, row)[1]

    return lax.scan(turn, jnp.zeros(3), ids, reverse=True)[1]


def greedy(table, ids):
    def turn(row, _):
        return jnp.argmax(table[row]) + row, table[row]

    return lax.scan(turn, ids[0, 0], length=4)[1]


def in_cond(table, ids):
    def one(row):
        return lax.cond(row[0] > 3, lambda: table[row], lambda: 2 * table[row[::-1] // 2])

    return lax.map(one, ids)


LOOKUPS = {
    "index": lambda table, ids: table[ids],
    "take": lambda table, ids: jnp.take(table, ids, axis=0),
    "clip": lambda table, ids: jnp.take(table, ids, axis=0, mode="clip"),
    "wrap": lambda table, ids: jnp.take(table, ids, axis=0, mode="wrap"),
    "fill": lambda table, ids: table.at[ids].get(mode="fill", fill_value=2),
    "bytes": lambda table, ids: table[ids.astype(jnp.uint8)],
    "scalar": lambda table, ids: table[ids[1, 0]],
    "columns": lambda table, ids: table[ids, 1:],
    "elements": lambda table, ids: table[ids, ids[::-1] % 4],
    "filled elements": lambda table, ids: table.at[ids, ids[::-1] % 4].get(mode="fill"),
    "window": lambda table, ids: lax.dynamic_slice_in_dim(table, ids[0, 0], 4),
    "rows last": lambda table, ids: jax.vmap(lambda i: table[i], out_axes=1)(ids[0]),
    "scaled": lambda table, ids: (table * 3.0)[ids],
    "cast": lambda table, ids: table.astype(jnp.float16)[ids[1]].astype(jnp.float32),
    "several": lambda table, ids: table[ids] * table[ids[0]] + table[2] + table[1:7:2],
    "frozen part": lambda table, ids: table[ids] * lax.stop_gradient(table)[ids + 1],
    "bag": lambda table, ids: jax.ops.segment_sum(table[ids.ravel()], jnp.arange(6) // 4, 2),
    "empty": lambda table, ids: table[ids] + table[ids[:0]].sum(),
    "unused product": lambda table, ids: (table @ table.T, table[ids])[1],
    "checkpoint": jax.checkpoint(lambda table, ids: jnp.exp(table[ids])),
    "scan": in_scan,
    "ids from rows": greedy,
    "cond": in_cond,
    "ids from a callback": lambda table, ids: table[io_callback(abs, jax.typeof(IDS), IDS)],
    "scaled by a root": lambda table, ids: (table * jnp.sqrt(16))[ids],
    "sliced": lambda table, ids: table[:, :2][ids] * table[1:, 1:][ids],
    "mined": lambda table, ids: table[jnp.argmax(table[ids] @ lax.stop_gradient(table).T, -1)],
}


@pytest.mark.parametrize("name", LOOKUPS)
def test_ways_to_look_up(name):
    check_gradient(lambda table, ids: score(LOOKUPS[name](table, ids)), TABLE, IDS)


@pytest.mark.thorough
def test_lookups_inside_recomputation():
    def loss(table, ids):
        h = 0.0
        for turn in range(9):
            h = jnp.tanh(jnp.tanh(h + table[(ids + turn) % 9]))
        return score(h)

    ids = np.arange(100)
    lean = transform(loss, passes.rematerialize())
    assert lean.graph(TABLE, ids).regions
    check_gradient(lean, TABLE, ids, tolerance=1e-5)


def three_modes(table, ids):
    return sum(score(LOOKUPS[name](table, ids)) for name in ("index", "take", "clip"))


COMPILED = [jax.jit(f(three_modes)) for f in (sparse.value_and_grad, jax.value_and_grad)]


@settings(max_examples=50)
@given(st.lists(st.integers(-12, 12), min_size=5, max_size=5))
def test_any_ids(ids):
    (value, grad), expected = (f(TABLE, jnp.array(ids)) for f in COMPILED)
    assert_same((value, grad.todense()), expected, 1e-5)


def like(shapes):
    """Random parameters, with no initializer to compile."""
    rng = np.random.default_rng(0)
    return jax.tree.map(lambda x: rng.normal(size=x.shape).astype(x.dtype), shapes)


def linen():
    model = nn.Sequential([nn.Embed(9, 3), nn.Dense(2)])
    return like(jax.eval_shape(model.init, KEY, IDS)), model.apply


def flax_nnx():
    from flax import nnx

    rngs = nnx.Rngs(0)
    graph, state = nnx.split(
        nnx.Sequential(nnx.Embed(9, 3, rngs=rngs), nnx.Linear(3, 2, rngs=rngs))
    )
    return state, lambda state, ids: nnx.merge(graph, state)(ids)


def equinox():
    return eqx.nn.Embedding(weight=TABLE), lambda model, ids: jax.vmap(jax.vmap(model))(ids)


def haiku():
    model = hk.without_apply_rng(hk.transform(lambda ids: hk.Linear(2)(hk.Embed(9, 3)(ids))))
    return like(jax.eval_shape(model.init, KEY, IDS)), model.apply


def keras():
    import keras

    model = keras.Sequential([keras.layers.Embedding(9, 3, "zeros")])
    model.build(IDS.shape)
    return [TABLE], lambda params, ids: model.stateless_call(params, [], ids)[0]


@pytest.mark.parametrize("library", [linen, flax_nnx, equinox, haiku, keras])
def test_libraries(library):
    params, apply = library()
    check_gradient(lambda params, ids: score(apply(params, ids)), params, IDS % 9)


def test_several_tables_with_rows_of_any_rank():
    def loss(p, ids):
        return score(p["cube"][ids] * p["bias"][ids[::-1]][..., None, None] @ p["w"])

    params = {"cube": TABLE[:, None] * TABLE[:, :, None], "bias": TABLE[:, 0], "w": TABLE[0]}
    check_gradient(loss, params, IDS, sparse_tables=2)


@jax.custom_jvp
def custom_lookup(table, ids):
    return table[ids]


custom_lookup.defjvp(lambda xs, dxs: (xs[0][xs[1]], dxs[0][xs[1]] + dxs[0].sum()))
OTHER_USES = {
    "tied output layer": lambda table, ids: jnp.sum(table[ids] @ table.T),
    "penalty": lambda table, ids: table[ids].sum() + jnp.sum(table**2),
    "first axis": lambda table, ids: table[:, ids].sum(),
    "normalization": lambda table, ids: (table / jnp.linalg.norm(table))[ids].sum(),
    "custom derivative": lambda table, ids: custom_lookup(table, ids).sum(),
}


@pytest.mark.parametrize("reason", OTHER_USES)
def test_a_table_with_another_use_is_dense_with_a_note(reason):
    loss = OTHER_USES[reason]
    (note,) = sparse.value_and_grad(loss).report(TABLE, IDS).notes
    assert reason in note.message
    assert note.source.startswith(__file__)
    check_gradient(loss, TABLE, IDS, sparse_tables=0)


def test_a_table_may_be_returned_as_aux():
    fn = sparse.value_and_grad(lambda table: (table[IDS].sum(), table), has_aux=True)
    (_, table), grad = fn(TABLE)
    assert is_row_sparse(grad)
    assert_same(table, TABLE, 0)


def test_effects_run_once():
    calls = []

    def loss(table, ids):
        jax.debug.callback(calls.append, ids)
        return table[ids].sum()

    assert is_row_sparse(sparse.value_and_grad(loss)(TABLE, IDS)[1])
    jax.effects_barrier()
    assert len(calls) == 1


def test_argnums_aux_keywords_and_vmap():
    def loss(ids, table, gain, *, name):
        return gain * table[ids].sum(), {name: ids + 1, "note": "kept"}

    fn = sparse.value_and_grad(loss, argnums=(1, 2), has_aux=True)
    (value, aux), (grad, gain_grad) = fn(IDS[0], TABLE, 2.0, name="next")
    assert (aux["note"], aux["next"].tolist()) == ("kept", [2, 0, 2])
    assert (value, grad[1].tolist()) == (pytest.approx(2 * gain_grad), [4, 4, 4])
    assert fn.report(IDS[0], TABLE, 2.0, name="").sparse == ("args[1]",)
    stack = jax.jit(jax.vmap(lambda ids: fn(ids, TABLE, 1.0, name="")[1][0]))(IDS)
    assert stack.indices.tolist() == [[1, 8, 9], [4, 9, 9]]


def test_padding_gets_no_gradient():
    fn = sparse.value_and_grad(lambda table, ids: (table[ids] * (ids != 0)[:, None]).sum())
    _, grad = jax.jit(fn)(TABLE, np.array([0, 1]))
    assert grad.values.tolist() == [[0, 0, 0], [1, 1, 1]]


def test_bfloat16_gradients_are_summed_in_float32():
    fn = sparse.value_and_grad(lambda table, ids: table[ids].sum())
    _, grad = jax.jit(fn)(np.ones((4, 1), jnp.bfloat16), np.zeros(1000, int))
    assert (grad.dtype, np.asarray(grad.values)[0].item()) == (jnp.bfloat16, 1000)


def test_nothing_table_sized_is_allocated():
    fn = jax.jit(sparse.value_and_grad(lambda table, ids: score(in_scan(table, ids))))
    memory = fn.lower(jax.ShapeDtypeStruct((10**6, 3), "float32"), IDS).compile().memory_analysis()
    assert memory.temp_size_in_bytes + memory.output_size_in_bytes < 10**5


@pytest.mark.parametrize(
    ("loss", "options", "params", "message"),
    [
        (lambda table: table[0], {}, TABLE, "mean or sum"),
        (lambda table: (table.sum(), 1), {}, TABLE, "has_aux=True"),
        (jnp.sum, {"has_aux": True}, TABLE, "must return a pair"),
        (jnp.sum, {"argnums": 1}, TABLE, "argnums"),
        (jnp.sum, {}, IDS, "floating-point arrays"),
    ],
)
def test_bad_input(loss, options, params, message):
    with pytest.raises(GraphError, match=rf"test_value_and_grad.py:\d+ .*{message}"):
        sparse.value_and_grad(loss, **options)(params)
