"""Every public name and signature is kept for good. `public_api.txt` may only gain."""

import inspect
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import optax

import jaxgraph as jg
from jaxgraph import sparse

ROOT = Path(__file__).parents[1]


def signature(fn):
    """Without annotations, whose spelling depends on the versions of Python and JAX."""
    parameters = inspect.signature(fn).parameters.values()
    bare = [p.replace(annotation=p.empty) for p in parameters if not p.name.startswith("_")]
    return re.sub(r"^\((self|cls)(, /)?(, )?", "(", str(inspect.Signature(bare)))


def members(name, cls):
    fields = {field for base in cls.__mro__ for field in inspect.get_annotations(base)}
    inherited = {
        name for base in cls.__mro__ if base.__module__ == "builtins" for name in dir(base)
    }
    for member in sorted({*dir(cls), *fields} - inherited):
        if not member.startswith("_"):
            value = getattr(cls, member, None)
            is_method = member not in fields and inspect.isroutine(value) and callable(value)
            yield f"{name}.{member}{signature(value) if is_method else ''}"


def exports(module, prefix):
    for name in module.__all__:
        value = getattr(module, name)
        if inspect.ismodule(value):
            yield from exports(value, f"{name}.")
        elif not inspect.isclass(value):
            yield f"{prefix}{name}{signature(value)}"
        else:
            is_opaque = issubclass(value, Exception) or value in (jg.Graph, jg.Node, jg.Region)
            yield f"{prefix}{name}{'' if is_opaque else signature(value)}"
            yield from members(prefix + name, value)


def public_api():
    yield from exports(jg, "jg.")
    trainer = sparse.Trainer(lambda table: table[jnp.array([0])].sum(), optax.sgd(1.0))
    yield from members("Trainer.report()", type(trainer.report(trainer.init(jnp.ones((4, 2))))))
    yield from members("draw()", type(jg.draw(jg.trace(jnp.sin, 1.0))))
    profile = jg.profile(lambda x: (x @ x).sum(), jax.ShapeDtypeStruct((2, 2), jnp.float32))
    yield from members("profile()", type(profile))
    yield from members("profile().rows[]", type(profile.rows[0]))
    yield from members("profile().peak[]", type(profile.peak[0]))
    yield from members("find_nan()", type(jg.find_nan(jnp.log, -1.0)))


def pinned():
    return (ROOT / "tests" / "public_api.txt").read_text(encoding="utf-8").splitlines()


def test_names_and_signatures_are_as_pinned():
    assert list(public_api()) == pinned()


def test_the_reference_names_everything():
    page = (ROOT / "docs" / "api.md").read_text(encoding="utf-8")
    for line in pinned():
        name = re.sub(r"\(.*", "", line.replace("().", ".")).rpartition(".")[2]
        assert re.search(rf"[`.]{name}\b", page), line
