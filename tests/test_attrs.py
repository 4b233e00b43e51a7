import re
import threading
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxgraph as jg
from jaxgraph import partition

X = jnp.arange(3.0)


def attrs_of(fn, op, *args):
    return [dict(node.attrs) for node in jg.trace(fn, *args).walk() if node.op == op]


def test_the_inner_scope_wins_and_inherits():
    def fn(x):
        with jg.annotate(lr_mult=2, __ctx_group__="a"):
            with jg.annotate(__lr_mult__=5):
                x = jnp.sin(x)
            x = jnp.sin(x)
        return jnp.sin(x)

    inner, outer = ({"lr_mult": n, "ctx_group": "a"} for n in (5, 2))
    assert attrs_of(fn, "sin", X) == [inner, outer, {}]


@given(st.text(min_size=1), st.none() | st.booleans() | st.integers() | st.floats() | st.text())
def test_values_come_back_as_they_were(key, value):
    marked = jg.annotate(**{f"__my{key}__": value})(jax.lax.sin)
    assert repr(attrs_of(marked, "sin", X)) == repr([{f"my{key}": value}])


@pytest.mark.parametrize(
    ("wrap", "op"),
    [
        (lambda f: jax.jit(jax.jit(f)), "sin"),
        (lambda f: lambda x: jax.lax.map(f, x), "sin"),
        (jax.vmap, "sin"),
        (lambda f: jax.grad(lambda x: jax.lax.map(jax.checkpoint(f), x).sum()), "cos"),
    ],
)
@pytest.mark.parametrize("outside", [False, True])
def test_marks_survive_transformations(wrap, op, outside):
    mark = jg.annotate(wd_mult=np.float32(0.5))
    assert attrs_of(mark(wrap(jnp.sin)) if outside else wrap(mark(jnp.sin)), op, X) == [
        {"wd_mult": 0.5}
    ]


def test_a_cached_body_takes_the_marks_of_each_call():
    body = jax.jit(jnp.sin)
    first, second = (jg.annotate(ctx_group=name)(body) for name in "ab")
    assert attrs_of(lambda x: second(first(x)), "sin", X) == [{"ctx_group": g} for g in "ab"]


def test_threads_keep_their_own_marks():
    shared, barrier = jg.annotate(wd_mult=0), threading.Barrier(2, timeout=30)

    def work(n):
        def fn(x):
            with jg.annotate(lr_mult=n), shared:
                barrier.wait()
                x = jnp.sin(x)
                barrier.wait()
            return jnp.sin(x)

        return attrs_of(fn, "sin", X)

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(work, (1, 2))) == [[{"lr_mult": n, "wd_mult": 0}, {}] for n in (1, 2)]


def test_xla_gets_the_same_program():
    def text(fn):
        return re.sub(r"@jit\S+", "", jax.jit(fn).lower(X).as_text())

    assert text(jg.annotate(ctx_group="a@b/c")(lambda x: x * x)) == text(lambda x: x * x)


@pytest.mark.parametrize(
    ("attrs", "message"),
    [
        ({"lr_mul": 1}, r"test_attrs.py:\d+.*Did you mean 'lr_mult'"),
        ({"color": 1}, "__color__"),
        ({"lr_mult": "0.1"}, "finite number"),
        ({"wd_mult": -1}, "0 or more"),
        ({"lr_mult": float("nan")}, "finite number"),
        ({"lr_mult": True}, "finite number"),
        ({"force_mirroring": "False"}, "True or False"),
        ({"ctx_group": 0}, "as a string"),
        ({"__mine__": [1]}, "string, number"),
        ({"lr_mult": 1, "__lr_mult__": 2}, "both spellings"),
    ],
)
def test_bad_attributes(attrs, message):
    with pytest.raises(jg.GraphError, match=message):
        jg.annotate(**attrs)


def test_by_attr():
    def fn(x):
        with jg.annotate(ctx_group="a", force_mirroring=True):
            x = jnp.sin(x)
        with jg.annotate(ctx_group="b", force_mirroring=False):
            return jnp.cos(x)

    def taken(*args, **kwargs):
        backend = partition.Backend("b", partition.by_attr(*args, **kwargs))
        graph = jg.optimize_for(fn, backend).graph(X)
        return [node.op for region in graph.regions for node in region.nodes] or str(graph.notes[0])

    assert taken("ctx_group") == ["sin", "cos"]
    assert taken("__ctx_group__", "b") == taken(ctx_group="b") == ["cos"]
    assert taken("force_mirroring") == ["sin"]
    assert "Did you mean 'ctx_group'" in taken("ctx_grp")


def test_a_class_or_a_generator_cannot_be_decorated():
    def rows(x):
        yield from x

    for target in (dict, rows):
        with pytest.raises(jg.GraphError, match=r"test_attrs.py:\d+, annotate would mark nothing"):
            jg.annotate(lr_mult=2)(target)
