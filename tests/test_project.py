"""The package list, the docstring examples and the manual's snippets."""

import doctest
import importlib
import pkgutil
import re
import tomllib
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxgraph
from jaxgraph import partition

ROOT = Path(__file__).parents[1]
MODULES = [module.name for module in pkgutil.walk_packages(jaxgraph.__path__, "jaxgraph.")]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def test_every_folder_is_a_listed_package():
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))
    found = {
        ".".join(file.parent.relative_to(ROOT).parts).removeprefix("jaxgraph").lstrip(".")
        for top in ("jaxgraph", "ops", "partition")
        for file in (ROOT / top).rglob("*.py")
    }
    expected = sorted(f"jaxgraph.{name}".rstrip(".") for name in found)
    assert sorted(settings["tool"]["setuptools"]["packages"]) == expected


def test_docstring_examples():
    names = {"jax": jax, "jnp": jnp, "np": np}
    names |= {name: getattr(m, name) for m in (jaxgraph, partition) for name in m.__all__}
    results = [doctest.testmod(importlib.import_module(m), extraglobs=names) for m in MODULES]
    assert sum(result.failed for result in results) == 0
    assert sum(result.attempted for result in results) > 10


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_snippets_run_and_links_resolve(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = page.read_text(encoding="utf-8")
    exec("\n".join(re.findall(r"^```python\n(.*?)^```", text, re.S | re.M)), {"__name__": "page"})
    prose = re.sub(r"```.*?```|`.*?`", "", text, flags=re.S)
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)", prose):
        linked = page.parent / target if target else page
        assert linked.exists() and (not anchor or anchor in anchors_of(linked)), (target, anchor)


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), re.M)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
