"""OpenAI's GPT-2 and its distilled version, written the plain way."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from huggingface_hub import hf_hub_download
from jax import lax
from safetensors.numpy import load_file
from tokenizers import Tokenizer

DISTILLED = "distilbert/distilgpt2"
ORIGINAL = "openai-community/gpt2"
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


def empty_cache(params: Any, batch: int, length: int) -> Any:
    """Room for each layer's keys and values."""
    shape = (batch, params["words"].shape[1] // HEAD_WIDTH, length, HEAD_WIDTH)
    return [(jnp.zeros(shape), jnp.zeros(shape)) for _ in params["layers"]]


def extend(params: Any, cache: Any, ids: jax.Array, start: Any) -> tuple[Any, jax.Array]:
    """Read `ids`, from position `start`. Returns the cache and the next token's logits."""
    batch, length = ids.shape
    positions = start + jnp.arange(length)
    x = params["words"][ids] + params["positions"][positions]
    updated = []
    for p, (keys, values) in zip(params["layers"], cache, strict=True):
        qkv = jnp.split(_dense(p["qkv"], _layer_norm(p["norm1"], x)), 3, axis=-1)
        q, k, v = (part.reshape(batch, length, -1, HEAD_WIDTH).swapaxes(1, 2) for part in qkv)
        keys = lax.dynamic_update_slice_in_dim(keys, k, start, axis=2)
        values = lax.dynamic_update_slice_in_dim(values, v, start, axis=2)
        updated.append((keys, values))
        scores = jnp.einsum("bhqd,bhkd->bhqk", q, keys) / HEAD_WIDTH**0.5
        scores = jnp.where(jnp.arange(keys.shape[2]) <= positions[:, None], scores, -1e9)
        mixed = jnp.einsum("bhqk,bhkd->bqhd", jax.nn.softmax(scores), values)
        x += _dense(p["out"], mixed.reshape(x.shape))
        x += _dense(p["down"], jax.nn.gelu(_dense(p["up"], _layer_norm(p["norm2"], x))))
    return updated, _layer_norm(params["norm"], x[:, -1]) @ params["words"].T


def generate(params: Any, prompt: jax.Array, count: int) -> jax.Array:
    """The `count` tokens after the prompt, each the likeliest, with shape (batch, count)."""
    batch, length = prompt.shape

    def step(state: Any, position: jax.Array) -> Any:
        cache, token = state
        cache, logits = extend(params, cache, token[:, None], position)
        return (cache, logits.argmax(-1)), token

    cache, logits = extend(params, empty_cache(params, batch, length + count), prompt, 0)
    positions = length + jnp.arange(count - 1)
    (_, last), earlier = lax.scan(step, (cache, logits.argmax(-1)), positions)
    return jnp.concatenate([earlier, last[None]]).T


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
    return list(_tokenizer(repo).encode(text).ids)


def detokenize(ids: Sequence[int], repo: str = DISTILLED) -> str:
    return _tokenizer(repo).decode(list(ids))


def _tokenizer(repo: str) -> Any:
    return Tokenizer.from_file(hf_hub_download(repo, "tokenizer.json")).compile()
