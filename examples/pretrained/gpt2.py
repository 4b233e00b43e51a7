"""OpenAI's GPT-2 and its distilled version, written the plain way."""

from typing import Any

import jax
import jax.numpy as jnp
from huggingface_hub import hf_hub_download
from jax import lax
from safetensors.numpy import load_file
from tokenizers import Tokenizer

DISTILLED = "distilbert/distilgpt2"
HEAD_WIDTH = 64


def gpt2(params: Any, ids: jax.Array) -> jax.Array:
    """The logits of each next token, with shape (batch, length, 50257)."""
    x = params["words"][ids] + params["positions"][: ids.shape[1]]
    for p in params["layers"]:
        qkv = jnp.split(_dense(p["qkv"], _layer_norm(p["norm1"], x)), 3, axis=-1)
        mixed = _attention(*(part.reshape(*ids.shape, -1, HEAD_WIDTH) for part in qkv))
        x += _dense(p["out"], mixed.reshape(x.shape))
        x += _dense(p["down"], jax.nn.gelu(_dense(p["up"], _layer_norm(p["norm2"], x))))
    return _layer_norm(params["norm"], x) @ params["words"].T


def _dense(p: Any, x: jax.Array) -> jax.Array:
    return x @ p["weight"] + p["bias"]


def _layer_norm(p: Any, x: jax.Array) -> jax.Array:
    x -= x.mean(-1, keepdims=True)
    return x * lax.rsqrt((x**2).mean(-1, keepdims=True) + 1e-5) * p["weight"] + p["bias"]


def _attention(q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
    scores = jnp.einsum("bqhd,bkhd->bhqk", q, k) / HEAD_WIDTH**0.5
    scores = jnp.where(jnp.tri(q.shape[1], dtype=bool), scores, -1e9)
    return jnp.einsum("bhqk,bkhd->bqhd", jax.nn.softmax(scores), v)


def load_params(repo: str = DISTILLED) -> Any:
    saved = load_file(hf_hub_download(repo, "model.safetensors"))
    saved = {name.removeprefix("transformer."): array for name, array in saved.items()}
    names = {
        "norm1": "ln_1",
        "qkv": "attn.c_attn",
        "out": "attn.c_proj",
        "norm2": "ln_2",
        "up": "mlp.c_fc",
        "down": "mlp.c_proj",
    }

    def pair(name: str) -> dict[str, Any]:
        return {part: saved[f"{name}.{part}"] for part in ("weight", "bias")}

    depth = sum(name.endswith("ln_1.weight") for name in saved)
    layers = [{key: pair(f"h.{i}.{name}") for key, name in names.items()} for i in range(depth)]
    tables = {"words": saved["wte.weight"], "positions": saved["wpe.weight"]}
    return jax.device_put({**tables, "layers": layers, "norm": pair("ln_f")})


def tokenize(text: str, repo: str = DISTILLED) -> list[int]:
    tokenizer = Tokenizer.from_file(hf_hub_download(repo, "tokenizer.json")).compile()
    return list(tokenizer.encode(text).ids)
