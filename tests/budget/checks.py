"""Helpers for the tests of steps that are held to a budget."""

import re

import jax
import pytest
from jax.extend.core import check_jaxpr

import jaxgraph as jg
from jaxgraph import passes
from jaxgraph._analysis.work import graph_flops


def remat(fn, budget=None):
    return jg.transform(fn, passes.rematerialize(budget))


def compiled(fn, *args):
    return jax.jit(fn).lower(*args).compile()


def memory(program):
    return program.memory_analysis().temp_size_in_bytes


def check(plain, lean, *args, within, **tolerances):
    """`lean` fits and gives what `plain`, which is compiled, does. Returns its matmuls' FLOPs."""
    graph = lean.graph(*args)
    check_jaxpr(graph.jaxpr.jaxpr)
    program = compiled(lean, *args)
    assert memory(program) <= within < memory(plain)
    jg.verify(plain, program, *args, **tolerances)
    return graph_flops(graph, matmuls_only=True)


def least(make, *args):
    """What the error gives as the least budget, and its text."""
    with pytest.raises(jg.GraphError, match="least that it can reach") as refusal:
        make(1).graph(*args)
    text = str(refusal.value)
    return int(re.search(r"about ([\d,]+)", text)[1].replace(",", "")), text
