"""optim.lazy with optimizers that keep a gradient for a later step."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from jaxgraph import GraphError, optim, sparse
from jaxgraph.sparse import RowSparse

SGD, ADAM, TABLE = optax.sgd(1.0), optax.adam(0.1), jnp.arange(1.0, 7)
GRADS = [RowSparse([1.0 + step], [row], (6,)) for step, row in enumerate([0, 1, 2, 1, 4, 0])]


def by_hand(rule, first=jnp.zeros_like):
    """`rule(count, held, grad, table)` returns the next count, the next held and the update."""

    def update(grad, state, table):
        *state, step = rule(*state, grad, table)
        return step, tuple(state)

    return optax.GradientTransformation(lambda table: (jnp.int32(0), first(table)), update)


def restarting(count, held, grad, _):
    is_due = count + 1 >= 3
    return jax.lax.cond(
        is_due,
        lambda: (0, jnp.zeros_like(held), -held - grad),
        lambda: (count + 1, held + grad, 0 * grad),
    )


def masking(count, held, grad, _):
    keep = jnp.where((count + 1) % 3 == 0, 0.0, 1.0)
    return count + 1, keep * (held + grad), -(1 - keep) / 3 * (held + grad)


def dividing(count, held, grad, _):
    is_due = (count + 1) // 3 > count // 3
    return count + 1, ~is_due * (held + grad), is_due * -(held + grad)


def alternating(count, held, grad, _):
    return count + 1, (1 - count % 2) * (held + grad), count % 2 * -(held + grad)


def looking_ahead(count, slow, grad, table):
    is_due, mean = count % 3 == 2, (slow + table - grad) / 2
    return count + 1, jnp.where(is_due, mean, slow), jnp.where(is_due, mean - table, -grad)


def run(tx, grads):
    @jax.jit
    def step(table, state, grad):
        updates, state = tx.update(grad, state, table)
        return optax.apply_updates(table, updates), state

    table, state = TABLE, tx.init(TABLE)
    for grad in grads:
        table, state = step(table, state, grad)
    return table


APPLIED = {
    "MultiSteps": optax.MultiSteps(SGD, 3),
    "a growing period": optax.MultiSteps(SGD, lambda step: step + 1),
    "skipping": optax.MultiSteps(SGD, 2, should_skip_update_fn=optax.skip_not_finite),
    "apply_every": optax.chain(optax.clip_by_global_norm(2.0), SGD, optax.apply_every(3)),
    "injected": optax.inject_hyperparams(lambda k: optax.chain(optax.apply_every(k), SGD))(2),
    "guarded": optax.apply_if_finite(optax.MultiSteps(SGD, 3).gradient_transformation(), 2),
    "a counter that restarts": by_hand(restarting),
    "a mask": by_hand(masking),
    "a quotient": by_hand(dividing),
    "parity": by_hand(alternating),
}
REFUSED = {
    "around adam": optax.MultiSteps(ADAM, 100_000),
    "after adam": optax.chain(ADAM, optax.apply_every(3)),
    "around a decay": optax.MultiSteps(optax.chain(optax.add_decayed_weights(0.1), SGD), 2),
    "partitioned": optax.partition({"all": optax.MultiSteps(optax.sgd(1.0, 0.5), 2)}, "all"),
    "lookahead": by_hand(looking_ahead, first=jnp.copy),
    "one step late": by_hand(lambda count, held, grad, _: (count, grad, -held)),
}
STILL_LAZY = {
    "a period of one": optax.MultiSteps(ADAM, 1),
    "radam": optax.chain(optax.radam(0.1), optax.ema(0.5)),
    "schedule-free": optax.contrib.schedule_free_sgd(0.1),
    "a cyclic rate": optax.adam(lambda step: jnp.where(step % 9 < 3, step % 9 / 3, 0.5)),
    "frozen at first": optax.adam(lambda step: jnp.where(step // 100 < 1, 0.0, 0.1)),
    "frozen": optax.chain(ADAM, optim.scale_by_lr_mult(0)),
    "every other step": optax.conditionally_mask(ADAM, lambda step: step % 2 == 0),
    "a special first step": by_hand(
        lambda count, held, grad, _: (count + 1, new := jnp.where(count == 0, 0, held) + grad, -new)
    ),
}


@pytest.mark.parametrize("name", APPLIED)
def test_an_accumulator_applies_every_gradient(name, caplog):
    found = run(optim.lazy(APPLIED[name]), GRADS)
    np.testing.assert_allclose(found, run(APPLIED[name], [x.todense() for x in GRADS]), rtol=1e-6)
    assert (found != TABLE).tolist() == [True, True, True, False, True, False]
    assert caplog.text.count("visits every row") == 1


@pytest.mark.parametrize("name", REFUSED)
def test_other_holding_back_is_refused(name):
    with pytest.raises(GraphError, match=r"test_lazy_held_back.py:\d+.*later step.*Trainer"):
        run(optim.lazy(REFUSED[name]), GRADS)


@pytest.mark.parametrize("name", STILL_LAZY)
def test_what_holds_nothing_back_stays_lazy(name):
    tx = optim.lazy(STILL_LAZY[name])
    updates, _ = jax.eval_shape(tx.update, GRADS[0], tx.init(TABLE), TABLE)
    assert updates.capacity == 1


def test_a_flag_from_the_caller_is_a_switch():
    def update(grad, held, _, *, emit):
        return jnp.where(emit, -held - grad, 0), jnp.where(emit, 0, held + grad)

    tx = optim.lazy(optax.GradientTransformationExtraArgs(jnp.zeros_like, update))
    _, state = tx.update(GRADS[0], tx.init(TABLE), TABLE, emit=np.False_)
    assert tx.update(GRADS[1], state, TABLE, emit=np.True_)[0][:2].tolist() == [-1, -2]


def test_only_the_accumulating_table_turns_dense():
    parts = {"held": optax.MultiSteps(SGD, 2), "plain": ADAM}
    tx = optim.lazy(optax.partition(parts, {name: name for name in parts}))
    params, grads = dict.fromkeys(parts, TABLE), dict.fromkeys(parts, GRADS[0])
    updates, _ = jax.eval_shape(tx.update, grads, tx.init(params), params)
    assert [isinstance(updates[name], RowSparse) for name in parts] == [False, True]


def test_wrappers_that_take_the_gradient_apart_are_errors():
    with pytest.raises(TypeError, match=r"RowSparse reached optax.*Trainer"):
        run(optax.MultiSteps(optim.lazy(SGD), 2), GRADS)
    tx, params = optim.lazy(optax.lookahead(SGD, 2, 0.5)), optax.LookaheadParams(TABLE, TABLE)
    with pytest.raises(GraphError, match="todense"):
        tx.update(GRADS[0], tx.init(params), params)
    assert tx.update(GRADS[0].todense(), tx.init(params), params)[0].fast[0] == -1


def test_both_cures_apply_every_gradient():
    tx, grads = optax.MultiSteps(ADAM, 3), GRADS[:3]
    expected = run(tx, [x.todense() for x in grads])
    mean = (grads[0] + grads[1] + grads[2]) / 3
    np.testing.assert_allclose(run(optim.lazy(ADAM), [mean]), expected, rtol=1e-6)

    trainer = sparse.Trainer(lambda table, row, scale: scale * table[row], optim.lazy(tx))
    state = trainer.init(TABLE, 0, 1.0)
    for row in range(3):
        state, _ = trainer.step(state, row, 1.0 + row)
    np.testing.assert_allclose(trainer.params(state), expected, rtol=1e-6)
