"""The step of `decoder` in torch, with its fused attention and AdamW, eager and compiled."""

from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any

import jax
import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from .. import decoder
from .rows import Row, Setting, Trial, sample
from .steps import TOLERANCE, choose_model, named_leaves
from .torch_device import device_for, temporary_bytes, wait


def norm(x: Tensor, gain: Any = 1.0) -> Tensor:
    wide = x.float()
    return (wide * torch.rsqrt((wide**2).mean(-1, keepdim=True) + 1e-5) * gain).to(x.dtype)


def loss(model: decoder.Model, params: Any, tokens: Tensor) -> Tensor:
    """`decoder.loss`, with the same casts."""
    dtype = getattr(torch, model.dtype)
    h = (functional.embedding(tokens[:, :-1], params["words"]) + params["positions"]).to(dtype)
    for weights in params["blocks"]:
        gains, w = weights["gains"], {name: x.to(dtype) for name, x in weights.items()}
        q, k, v = (
            x.unflatten(-1, (model.heads, -1)).transpose(1, 2)
            for x in (norm(h, gains[0]) @ w["qkv"]).chunk(3, -1)
        )
        attended = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        h = h + attended.transpose(1, 2).flatten(2) @ w["out"]
        h = h + functional.gelu(norm(h, gains[1]) @ w["up"], approximate="tanh") @ w["down"]
    logits = (norm(h) @ params["words"].to(dtype).T).float()
    return functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())


@cache
def inputs(model: decoder.Model) -> tuple[Any, np.ndarray]:
    (params, _), tokens = decoder.init(model, jax.random.key(0))
    return jax.device_get((params, tokens))


def start(model: decoder.Model, device: str, wrap: Callable[[Any], Any], _: None) -> Trial:
    params, tokens = inputs(model)
    params = jax.tree.map(lambda x: torch.tensor(x, device=device, requires_grad=True), params)
    tokens, leaves = torch.tensor(tokens, device=device).long(), named_leaves(params)
    optimizer = torch.optim.AdamW(leaves.values(), 3e-4, weight_decay=1e-4, fused=True)
    loss_fn = wrap(loss)

    def run() -> Tensor:
        value = loss_fn(model, params, tokens)
        value.backward()
        torch.nn.utils.clip_grad_norm_(leaves.values(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        wait(device)
        return value.detach()

    values = {"loss": run()}
    values |= {name: sample(optimizer.state[x]["exp_avg"]) for name, x in leaves.items()}
    copies = {name: x.cpu().numpy().copy() for name, x in values.items()}
    return Trial(copies, run, temporary_bytes=partial(temporary_bytes, device, run))


def rows(setting: Setting) -> Iterator[Row]:
    (group, model), device = choose_model(setting), device_for(setting)
    # On a CPU, Inductor needs a C++ compiler and half a minute, so a rehearsal only traces.
    backend = "inductor" if device == "cuda" else "aot_eager"
    wraps = {
        "torch, eager": lambda fn: fn,
        f"torch.compile, {backend}": partial(torch.compile, backend=backend, fullgraph=True),
    }
    for name, wrap in wraps.items():
        yield Row(group, name, partial(start, model, device, wrap), tolerance=TOLERANCE)
