"""An argument that is no pytree never runs on the plan of another, or of its earlier self."""

import array
import collections
import dataclasses
import decimal
import functools
import pathlib
import threading
import types

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxgraph as jg

X = jnp.array([1.0, 2.0])


def labelled(base):
    class Labelled(base):
        label = None

    def make(*args, **kwargs):
        made = Labelled(*args, **kwargs)
        made.label = "train"
        return made

    return make


class AttributeDict(dict):
    __getattr__ = dict.__getitem__


class Lenient(dict):
    __getattr__ = dict.get


class OwnDict(dict):
    def __init__(self, **items):
        super().__init__(**items)
        self.__dict__ = self


class Slots:
    __slots__ = ("__hidden", "n")

    def __init__(self, n):
        self.n = n


class MoreSlots(Slots):
    __slots__ = ("other",)


class AlwaysEqual:
    def __init__(self, n):
        self.n = n

    def __eq__(self, other):
        return True

    def __hash__(self):
        return 0


class Wrapper:
    def __init__(self, n):
        functools.update_wrapper(self, jnp.sin)
        self.n = n


@dataclasses.dataclass(frozen=True)
class Frozen:
    n: object = dataclasses.field(compare=False)


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Static:
    n: object = dataclasses.field(metadata={"static": True})


def closure(n):
    return lambda: n


def space(n):
    return types.SimpleNamespace(n=n)


def first(items):
    return next(iter(items))


# How to hold a number, how to read it, and how to change it in place.
ITEM = lambda s: s[0], lambda s, n: s.__setitem__(0, n)
FIELD = lambda s: s.n, lambda s, n: object.__setattr__(s, "n", n)
KEY = lambda s: s["n"], lambda s, n: s.__setitem__("n", n)
INNER_ITEM = lambda s: s.n[0], lambda s, n: s.n.__setitem__(0, n)
DICT, LIST, TUPLE, SET, INT = map(labelled, (dict, list, tuple, set, int))
ORDERED = labelled(collections.OrderedDict)
HOLDERS = {
    "dict subclass": (lambda n: DICT(n=n), *KEY),
    "OrderedDict subclass": (lambda n: ORDERED(n=n), *KEY),
    "list subclass": (lambda n: LIST([n]), *ITEM),
    "tuple subclass": (lambda n: TUPLE([n]), first, None),
    "set subclass": (lambda n: SET([n]), first, lambda s, n: (s.clear(), s.add(n))),
    "int subclass": (INT, int, None),
    "UserDict": (lambda n: collections.UserDict(n=n), *KEY),
    "ChainMap": (lambda n: collections.ChainMap({"n": n}), *KEY),
    "mapping proxy": (lambda n: types.MappingProxyType({"n": n}), KEY[0], None),
    "dict view": (lambda n: space({"n": n}.values()), lambda s: first(s.n), None),
    "deque": (lambda n: collections.deque([n]), *ITEM),
    "bytearray": (lambda n: bytearray([n]), *ITEM),
    "array": (lambda n: array.array("i", [n]), *ITEM),
    "Decimal": (decimal.Decimal, int, None),
    "path": (lambda n: pathlib.Path(str(n)), lambda s: int(str(s)), None),
    "attribute dict": (lambda n: AttributeDict(n=n), FIELD[0], KEY[1]),
    "lenient dict": (lambda n: Lenient(n=n), FIELD[0], KEY[1]),
    "its own dict": (lambda n: OwnDict(n=n), *FIELD),
    "inherited slots": (MoreSlots, *FIELD),
    "always equal": (AlwaysEqual, *FIELD),
    "named like a function": (Wrapper, *FIELD),
    "uncompared field": (Frozen, *FIELD),
    "static field": (
        lambda n: Static(AlwaysEqual(n)),
        lambda s: s.n.n,
        lambda s, n: setattr(s.n, "n", n),
    ),
    "NumPy array inside": (lambda n: space(np.array([n])), *INNER_ITEM),
    "object array": (
        lambda n: np.array([space(n)]),
        lambda s: s[0].n,
        lambda s, n: setattr(s[0], "n", n),
    ),
    "JAX array inside": (
        lambda n: DICT(n=jnp.array(n)),
        KEY[0],
        lambda s, n: s.update(n=jnp.array(n)),
    ),
    "mixed keys inside": (lambda n: space({0: n, "a": 1}), *INNER_ITEM),
    "class": (lambda n: type("Settings", (), {"n": n}), FIELD[0], lambda s, n: setattr(s, "n", n)),
    "closure": (closure, lambda s: s(), lambda s, n: setattr(s.__closure__[0], "cell_contents", n)),
    "partial": (
        lambda n: functools.partial(first, LIST([n])),
        lambda s: s(),
        lambda s, n: s.args[0].__setitem__(0, n),
    ),
    "built-in method": (
        lambda n: {"n": n}.get,
        lambda s: s("n"),
        lambda s, n: s.__self__.update(n=n),
    ),
}


def counted(fn):
    plans = []
    return jg.transform(fn, lambda graph: plans.append(graph) or graph), plans


@pytest.mark.parametrize("name", HOLDERS)
def test_each_state_has_its_own_plan(name):
    hold, read, edit = HOLDERS[name]
    fast, plans = counted(lambda x, s: x * read(s))
    held = hold(2)
    assert [fast(X, s)[0] for s in (held, held, hold(3))] == [2, 2, 3]
    assert len(plans) == 2
    if edit:
        edit(held, 5)
        assert fast(X, held)[0] == 5


@pytest.mark.parametrize("name", HOLDERS)
def test_a_graph_refuses_another_state(name):
    hold, read, edit = HOLDERS[name]
    held = hold(2)
    graph = jg.trace(lambda x, s: x * read(s), X, held)
    assert graph(X, held)[0] == 2
    with pytest.raises(jg.GraphError, match=r"test_stale_plans.*Trace again"):
        graph(X, hold(3))
    if edit:
        edit(held, 5)
        with pytest.raises(jg.GraphError, match="Trace again"):
            graph(X, held)


@pytest.mark.parametrize(
    ("hold", "read"),
    [(Static, FIELD[0]), (Frozen, FIELD[0]), (lambda n: {n: None}, first), (lambda n: {n}, first)],
)
def test_equal_numbers_of_different_types(hold, read):
    def fn(s):
        return jnp.asarray(read(s))

    fast = jg.transform(fn)
    for value in (1, 1.0, True, 0.0, -0.0):
        assert repr(fast(hold(value))) == repr(fn(hold(value)))


def test_a_plan_does_not_follow_the_buffer_that_it_was_made_for():
    fast, buffer = jg.transform(lambda x, s: x * s.n), np.ones(2, np.float32)
    fast(X, space(buffer)).block_until_ready()
    buffer[:] = 7
    np.testing.assert_array_equal(fast(X, space(np.ones(2, np.float32))), X)


def test_a_plan_does_not_follow_the_object_that_it_was_made_for():
    def fn(x, s):
        scaled = jax.custom_jvp(lambda x: x)
        scaled.defjvps(lambda tangent, *_: tangent * s.n)
        return scaled(x)

    fast, settings = jg.transform(fn), space(2)
    fast(1.0, settings)
    settings.n = 5
    assert jax.grad(fast)(1.0, space(2)) == 2


def test_a_source_of_numbers_is_read_on_every_call():
    fast = jg.transform(lambda source: next(source.n))
    for source in (space(iter([1, 2, 3])), space(n for n in (1, 2, 3))):
        assert [fast(source) for _ in range(3)] == [1, 2, 3]
    fast, rng = jg.transform(lambda rng: rng.normal()), np.random.default_rng(0)
    np.testing.assert_allclose(
        [fast(rng), fast(rng)], np.random.default_rng(0).normal(size=2), 1e-6
    )


def test_tracers_inside():
    fast = jg.transform(lambda x, s: (x * s["n"]).sum() ** 2)
    gradient = jax.grad(lambda n: fast(X, DICT(n=n)))
    assert [gradient(1.0), gradient(2.0), jax.jit(gradient)(3.0)] == [18, 36, 54]


@pytest.mark.parametrize("name", ["dict subclass", "deque", "inherited slots"])
def test_arrays_hidden_in_a_result_are_refused(name):
    with pytest.raises(jg.GraphError, match="not a pytree"):
        jg.trace(HOLDERS[name][0], X)


def test_cycles_long_chains_and_handles_share_a_plan():
    chain = end = space(threading.Lock())
    for _ in range(3000):
        chain = space(chain)
    end.start, end.file = chain, open(__file__)  # noqa: SIM115
    fast, plans = counted(lambda x, s: x * 2)
    with end.file:
        fast(X, chain), fast(X, chain)
    assert len(plans) == 1


def test_a_cache_that_tracing_fills_is_no_edit():
    class Settings:
        @functools.cached_property
        def n(self):
            return 2

    settings = Settings()
    assert jg.trace(lambda x, s: x * s.n, X, settings)(X, settings)[0] == 2


def test_equal_modules_share_a_plan():
    fast, plans = counted(lambda layer, x: layer(x))
    for seed in range(2):
        fast(eqx.nn.MLP(2, 2, 2, 1, key=jax.random.key(seed)), X)
    assert len(plans) == 1


def test_equal_flax_modules_share_a_plan():
    from flax import linen, nnx

    params = {"params": {"kernel": jnp.eye(2), "bias": X}}
    fast, plans = counted(lambda apply, x: apply(params, x))
    fast(linen.Dense(2).apply, X), fast(linen.Dense(2).apply, X)
    assert len(plans) == 1
    fast, plans = counted(lambda layer, x: layer(x))
    for seed in range(2):
        layer = nnx.Linear(2, 2, rngs=nnx.Rngs(seed))
        fast(layer, X), jax.jit(fast)(layer, X)
    assert len(plans) == 1


def test_a_large_graphdef_is_still_watched():
    from flax import nnx

    class Scale(nnx.Module):
        def __init__(self, settings, shift):
            self.settings, self.shift = nnx.static(settings), shift

    def graphdef(settings, shift=1):
        return nnx.graphdef(nnx.List([Scale(settings, shift) for _ in range(40)]))

    def apply(graphdef):
        last = nnx.merge(graphdef, {})[-1]
        return jnp.asarray(last.settings.n + last.shift)

    plans, settings = [], AlwaysEqual(1)
    fast, first = jg.transform(apply, lambda g: plans.append(g) or g), graphdef(settings)
    assert [fast(first), fast(first), fast(graphdef(settings)), len(plans)] == [2, 2, 2, 1]
    assert fast(graphdef(settings, 1.0)).dtype == "float32"
    settings.n = 2
    assert fast(first) == 3
