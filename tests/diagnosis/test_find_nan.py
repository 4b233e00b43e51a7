"""Each program marks its faulty line with a comment, which the finding must name."""

import linecache

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxgraph as jg
from jaxgraph import partition
from jaxgraph._find_nan import tracker
from tests.programs import PROGRAMS

X = np.array([4.0, 0.0, -1.0, -9.0], np.float32)


def found_in(fn, *args, op=None, **expected):
    found = jg.find_nan(fn, *args)
    file, _, line = found.source.rpartition(":")
    assert "# fault" in linecache.getline(file, int(line)), found
    assert found.node.op == (op or found.node.op), found
    assert {key: getattr(found, key) for key in expected} == expected, found
    return found


def test_the_first_fault_that_is_not_masked_is_found_with_its_index_and_operands():
    def fn(x):
        unused = jnp.sqrt(x)
        early = jnp.where(x > 0, jnp.log(x), unused[0])
        with jax.named_scope("ratio"):
            middle = (x + 1) / (x * (x + 1))  # fault
        late = jnp.arccos(x)
        return {"late": late, "sum": (early + middle)[2:].sum()}

    found = found_in(jax.jit(fn), X, op="div", index=(2,), module="ratio", output="output['sum']")
    assert found.operands == (0, 0) and np.isnan(found.value) and found.argument is None
    assert "index (2,) of f32[4]" in str(found) and "middle = (x + 1)" in str(found)
    assert jg.find_nan(lambda x: jnp.where(x > 0, jnp.log(x), 0), X) is None


@pytest.mark.parametrize(
    "move",
    [
        lambda y: (y.reshape(2, 2) @ np.ones((2, 2), np.float32))[1],
        lambda y: y[np.array([3, 0])],
        lambda y: jnp.zeros(2).at[np.array([0, 0, 1, 1])].add(y)[1],
        lambda y: jnp.cumsum(y[::-1])[1],
        lambda y: y.at[1].set(0).max(),
        lambda y: lax.reduce_window(y, 0.0, lax.add, (2,), (2,), "VALID")[1],
        lambda y: jax.new_ref(y)[3],
    ],
)
def test_two_faults_in_one_array_are_kept_apart(move):
    def fn(x):
        y = 1 / x * 0 + x
        return move(jnp.sqrt(y + 2))  # fault

    found_in(fn, X, op="sqrt", index=(3,), operands=(-7,))


def test_an_infinity_is_found_before_the_nan_that_it_becomes():
    def fn(x):
        e = jnp.exp(x * 50)  # fault
        return e / e.sum() + jnp.sqrt(x)

    found_in(fn, X, op="exp", index=(0,), value=np.inf, operands=(200,))


@pytest.mark.parametrize(
    "mask", [lambda x: jnp.where(x > 0, 0, -jnp.inf), lambda x: jnp.log(x > 0)]
)
def test_a_mask_of_infinities_is_not_blamed_for_another_fault(mask):
    def fn(x, shift):
        bias = mask(x)
        scores = jnp.sqrt(x + shift)  # fault
        return jax.nn.softmax(scores + bias)

    assert jg.find_nan(fn, X, 10.0) is None
    found_in(fn, X, 5.0, op="sqrt", index=(3,))


def test_a_row_that_is_masked_entirely():
    def fn(x):
        scores = jnp.where(x > 0, x, -jnp.inf).reshape(2, 2)
        return jax.nn.softmax(scores)  # fault

    assert "masked entirely" in str(found_in(fn, X, op="sub", index=(1, 0)))
    assert jg.find_nan(lambda x: jnp.where(x > 0, x, -jnp.inf), X).value == -np.inf


def test_loops_and_branches_give_their_iterations():
    def fn(x):
        def inner(state):
            i, h, row = state
            h = lax.cond(i > 1, lambda: h + jnp.log(row + 5 - i), lambda: h)  # fault
            return i + 1, h, row

        def outer(h, row):
            masked = jnp.where(row > 0, jnp.sqrt(row - 1e3 * (h == 0)) * 0, 0)
            return lax.while_loop(lambda s: s[0] < 5, inner, (0, h, row))[1], masked

        return lax.scan(outer, 0.0, x)[0]

    found = found_in(fn, X, op="log", iterations=(2, 4), operands=(0,), value=-np.inf)
    assert "iteration: 4 of the while" in str(found)


@pytest.mark.thorough
def test_the_earliest_iteration_wins_over_the_earliest_line_and_vmap_adds_an_axis():
    def fn(x):
        def step(h, t):
            first = jnp.sqrt(700 - t)
            return h + first + jnp.sqrt(x - t), None  # fault

        return lax.scan(step, 0.0, jnp.arange(1000.0))[0]

    found_in(jax.vmap(fn), jnp.array([900.0, 500.0]), iterations=(501,), index=(1,))


def test_a_batched_while_ignores_the_rows_that_are_done():
    def fn(n, top):
        def step(state):
            return state[0] + 1, jnp.sqrt(top - state[0])  # fault

        return lax.while_loop(lambda state: state[0] < n, step, (0, 0.0))[1]

    found_in(jax.vmap(fn), np.array([1, 9]), np.array([1.0, 5.0]), iterations=(8,), index=(1,))


@pytest.mark.parametrize("wrap", [lambda f: f, jax.checkpoint, lambda f: lambda x: lax.map(f, x)])
@pytest.mark.parametrize("unsafe", [jnp.sqrt, jnp.log])
def test_the_where_trap(wrap, unsafe):
    def fn(x):
        y = unsafe(x)  # fault
        return jnp.where(x > 0, y, 0)

    text = str(found_in(jax.value_and_grad(lambda x: wrap(fn)(x).sum()), X, output="output[1]"))
    assert f"The where at test_find_nan.py:{fn.__code__.co_firstlineno + 2}" in text
    assert "jnp.where(ok, f(jnp.where(ok, x, 1.0)), other)" in text


def test_the_where_trap_in_a_quotient():
    def sinc(x):
        y = jnp.sin(x) / x  # fault
        return jnp.where(x != 0, y, 1).sum()

    assert "where trap" in str(found_in(jax.grad(sinc), X, index=(1,)))


def test_the_norm_of_zeros_has_its_cure():
    def norms(x):
        return jnp.linalg.norm(x[:, None], axis=1).sum()  # fault

    assert "under the root" in str(found_in(jax.grad(norms), X, index=(1,)))


@pytest.fixture
def ran(monkeypatch):
    """The operations that searches run."""
    ops, run_plain = [], tracker.run_plain
    monkeypatch.setattr(tracker, "run_plain", lambda *x: ops.append(x[0].node.op) or run_plain(*x))
    return ops


def test_what_comes_before_the_fault_runs_once(ran):
    def fn(x, w):
        masked = jnp.where(x > 0, jnp.log(x), 0)
        kept = jnp.tanh(w @ masked)
        return kept, kept[:4] + jnp.sqrt(x + 2)  # fault

    found_in(fn, X, np.ones((16, 4), np.float32), index=(3,), output="output[1]")
    assert (ran.count("log"), ran.count("tanh"), ran.count("sqrt")) == (1, 1, 2)


def test_arrays_that_are_all_nan_are_not_computed_and_can_still_be_masked(ran):
    def fn(x):
        flood = jnp.tanh(x * jnp.log(x).sum()).reshape(2, 2) @ np.eye(2, dtype=np.float32)
        masked = jnp.where(flood > 0, flood, 1).ravel() + flood.ravel() ** 0
        later = jnp.sqrt(x + 2)  # fault
        return masked + jnp.concatenate([flood[0], later])[2:]

    found_in(fn, X[[0, 0, 2, 3]], op="sqrt", index=(3,))
    assert "log" in ran and not {"tanh", "dot_general"} & set(ran)


def test_an_earlier_fault_is_not_lost_in_a_later_flood():
    def fn(x):
        early = jnp.sqrt(x + 2)  # fault
        return (early + jnp.arccos(x).sum()) * 2

    found_in(fn, X, op="sqrt", index=(3,))


def test_a_backward_fault_names_the_forward_line_and_its_row():
    def loss(x):
        def layer(h, row):
            return h + jnp.log(1e-30 * row + 1e-37) * 1e3, None  # fault

        return jnp.where(x[0] > 0, lax.scan(layer, 0.0, abs(x))[0], 0)

    found = found_in(jax.grad(loss), X, phase="backward", iterations=(1,))
    assert "backward pass" in str(found) and "trap" not in str(found)


def test_custom_derivatives():
    @jax.custom_jvp
    def root(x):
        return jnp.sqrt(x)  # fault

    root.defjvp(lambda x, t: (root(*x), t[0]))
    found_in(jax.value_and_grad(lambda x: root(x).sum()), X, op="sqrt", index=(2,))

    double = jax.custom_vjp(lambda x: 2 * x)
    double.defvjp(lambda x: (2 * x, x), lambda x, g: (g / x,))
    found = jg.find_nan(jax.grad(loss := lambda x: double(x).sum()), X)
    assert (found.node.op, found.phase, found.index) == ("div", "backward", (1,))
    assert f"test_find_nan.py:{loss.__code__.co_firstlineno}" in str(found)


def test_engine_regions():
    def fn(x):
        return jnp.tanh(jnp.sqrt(x * 2)) + 1  # fault

    right = partition.Backend("right", lambda _: True, lower=lambda region: region)
    found_in(jg.optimize_for(fn, right), X, op="sqrt", index=(2,), operands=(-2,))
    wrong = partition.Backend("wrong", partition.by_op("tanh"), lower=lambda _: lambda x: x / 0)
    assert "that 'wrong' stands for" in str(found_in(jg.optimize_for(fn, wrong), abs(X)))


@pytest.mark.filterwarnings("ignore:overflow encountered in cast")
def test_what_came_in_is_named_by_its_path():
    params = {"masked": X * np.nan, "w": np.array([[1, 2], [np.nan, 4]], np.float32)}
    found = jg.find_nan(lambda p, *, x: jnp.nansum(p["masked"]) + x @ p["w"], params, x=X[:2])
    assert (found.argument, found.index, found.node.op) == ("args[0]['w']", (1, 0), "dot_general")
    assert jg.find_nan(lambda x: x[:2] @ params["w"], X).argument == "params['w']"
    assert jg.find_nan(lambda x: x, np.inf).node is None
    assert "1e+300 at index (0,)" in str(jg.find_nan(lambda x: x + 1, np.array([1e300])))
    assert "is a constant" in str(jg.find_nan(lambda: np.nan))
    assert "out of range" in str(jg.find_nan(lambda x: jnp.take(x, jnp.array([1, 7])), X))


@pytest.mark.parametrize("outer", [lambda f: f, lambda f: lambda x: f(x) + 1])
@pytest.mark.parametrize("shift", [0, 10])
def test_nothing_is_donated(outer, shift):
    x = jnp.array(X)
    with jax.debug_nans(True):
        found = jg.find_nan(outer(jax.jit(lambda x: jnp.sqrt(x + shift), donate_argnums=0)), x)
    assert (found is None) == bool(shift)
    np.testing.assert_array_equal(x, X)


def test_what_is_written_to_a_ref_is_a_result():
    def fn(ref):
        ref[...] = jnp.sqrt(ref[...])  # fault

    ref = jax.new_ref(jnp.array(X))
    found_in(fn, ref, index=(2,), output="args[0]")
    assert jg.profile(fn, ref).rows and (ref[...] == X).all()


@pytest.mark.thorough
def test_explicitly_sharded_arrays():
    with jax.set_mesh(jax.make_mesh((4,), ("i",))):
        x = jax.device_put(X, jax.P("i"))
        found_in(lambda x: jnp.sqrt(x).sum(), x, index=(2,), operands=(-1,))  # fault


def test_a_fault_of_the_compiled_program_alone_is_not_passed_over():
    def fn(x):
        return jnp.sqrt(x * x - lax.optimization_barrier(x * x))

    x = np.linspace(1, 2, 64, dtype=np.float32)
    if np.isfinite(jax.jit(fn)(x)).all():
        pytest.skip("XLA does not fuse the multiplication and the subtraction here")
    assert "only when compiled as a whole" in str(jg.find_nan(jax.jit(fn), x))


@pytest.mark.thorough
@pytest.mark.parametrize("name", PROGRAMS)
def test_awkward_programs(name):
    fn, (x, *rest), _ = PROGRAMS[name]()

    def faulty(x):
        return fn(jnp.sqrt(x - 1), *rest)  # fault

    leaves = [
        y for y in jax.tree.leaves(faulty(x)) if jnp.issubdtype(jnp.result_type(y), jnp.floating)
    ]
    if all(np.isfinite(y).all() for y in leaves):
        assert jg.find_nan(faulty, x) is None
    elif name != "shard_map_psum":
        found_in(faulty, x, op="sqrt")


def test_bad_input():
    with pytest.raises(jg.GraphError, match=r"test_find_nan.py:\d+ needs the arguments' values"):
        jg.find_nan(jnp.sin, jax.ShapeDtypeStruct((), np.float32))
    with pytest.raises(jg.GraphError, match="where a function belongs"):
        jg.find_nan(X)
