"""A decoder's train step: plain, tuned by hand and through `jg.optimize`, and within a budget."""

import dataclasses
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import jax
import numpy as np
import optax

import jaxgraph as jg

from .. import decoder
from .rows import MIB, Program, Row, Setting, Trial, sample

TINY = decoder.Model(1, 16, 2, 32, 512, 1, 256, "bfloat16")
# Two orders of the same bfloat16 arithmetic give gradients that differ by a percent or two.
TOLERANCE = 0.05


def choose_model(setting: Setting) -> tuple[str, decoder.Model]:
    return ("GPT2 step", decoder.GPT2) if setting.is_full else ("Tiny step", TINY)


def named_leaves(tree: Any) -> dict[str, Any]:
    return {jax.tree_util.keystr(path): leaf for path, leaf in jax.tree.leaves_with_path(tree)}


def start(model: decoder.Model, step: Any) -> Trial:
    """Adam's first moments hold the gradients. New parameters look right whatever those were."""
    state, tokens = decoder.init(model, jax.random.key(0))

    def run() -> Any:
        nonlocal state
        state, loss = step(state, tokens)
        return state, loss

    loss = run()[1]
    moments = named_leaves(optax.tree.get(state[1], "mu"))
    values = {name: np.asarray(sample(leaf)) for name, leaf in moments.items()}
    return Trial({"loss": np.asarray(loss), **values}, run)


def step_rows(
    group: str, model: decoder.Model, steps: Mapping[str, Any], setting: Setting
) -> Iterator[Row]:
    for name, step in steps.items():
        program = partial(Program, step, decoder.shapes(model), donated=(0,))
        needs_cudnn = name != "plain" and setting.platform == "gpu"
        yield Row(group, name, partial(start, model), program, "", TOLERANCE, needs_cudnn)


def rows(setting: Setting) -> Iterator[Row]:
    group, model = choose_model(setting)
    budget = 1000 if setting.is_full else 1
    optimize = partial(jg.optimize, platform=setting.platform)
    in_float32 = decoder.plain(dataclasses.replace(model, dtype="float32"))
    steps = {
        "plain": decoder.plain(model),
        "jg.optimize": optimize(decoder.plain(model)),
        "tuned": decoder.tuned(model, setting.platform),
        f"jg.optimize, memory={budget:,} MiB": optimize(decoder.plain(model), memory=budget * MIB),
        "tuned, each block checkpointed": decoder.tuned(
            model, setting.platform, wrap=jax.checkpoint
        ),
        "jg.optimize of float32, precision=bf16": optimize(in_float32, precision="bf16"),
    }
    return step_rows(group, model, steps, setting)
