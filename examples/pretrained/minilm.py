"""The all-MiniLM-L6-v2 sentence encoder of Sentence Transformers."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from huggingface_hub import hf_hub_download
from jax import lax
from safetensors.numpy import load_file
from tokenizers import Padding, Tokenizer, Truncation

REPO = "sentence-transformers/all-MiniLM-L6-v2"
HEADS = 12
SENTENCES = [
    "A cat is sleeping on the sofa.",
    "The kitten naps on the couch.",
    "The stock market fell sharply today.",
    "Shares dropped a lot on Wall Street.",
    "How do I bake sourdough bread?",
    "A recipe for a homemade loaf.",
    "The compiler partitions a computation graph.",
    "It rained all week in London.",
]


def minilm(params: Any, ids: jax.Array, mask: jax.Array) -> jax.Array:
    """Sentence embeddings of unit length, with shape (batch, 384)."""
    batch, length = ids.shape
    x = jnp.take(params["word"], ids, axis=0) + params["position"][:length] + params["type"][0]
    x = _layer_norm(params["norm"], x)
    for p in params["layers"]:
        q, k, v = (_dense(p[name], x).reshape(batch, length, HEADS, -1) for name in "qkv")
        mixed = _attention(q, k, v, mask).reshape(batch, length, -1)
        x = _layer_norm(p["norm1"], x + _dense(p["out"], mixed))
        hidden = jax.nn.gelu(_dense(p["up"], x), approximate=False)
        x = _layer_norm(p["norm2"], x + _dense(p["down"], hidden))
    weights = mask[..., None].astype(x.dtype)
    mean = (x * weights).sum(1) / weights.sum(1)
    return mean / jnp.linalg.norm(mean, axis=-1, keepdims=True)


def _dense(p: Any, x: jax.Array) -> jax.Array:
    return x @ p["w"] + p["b"]


def _layer_norm(p: Any, x: jax.Array) -> jax.Array:
    mean = x.mean(-1, keepdims=True)
    variance = ((x - mean) ** 2).mean(-1, keepdims=True)
    return (x - mean) * lax.rsqrt(variance + 1e-12) * p["scale"] + p["bias"]


def _attention(q: jax.Array, k: jax.Array, v: jax.Array, mask: jax.Array) -> jax.Array:
    scores = jnp.einsum("bqhd,bkhd->bhqk", q, k) / q.shape[-1] ** 0.5
    scores = jnp.where(mask[:, None, None, :] > 0, scores, -1e9)
    return jnp.einsum("bhqk,bkhd->bqhd", jax.nn.softmax(scores, -1), v)


def load_params() -> Any:
    saved = load_file(hf_hub_download(REPO, "model.safetensors"))

    def dense(name: str) -> dict[str, Any]:
        return {"w": saved[f"{name}.weight"].T.copy(), "b": saved[f"{name}.bias"]}

    def norm(name: str) -> dict[str, Any]:
        return {"scale": saved[f"{name}.LayerNorm.weight"], "bias": saved[f"{name}.LayerNorm.bias"]}

    def layer(name: str) -> dict[str, Any]:
        return {
            **{key[0]: dense(f"{name}.attention.self.{key}") for key in ("query", "key", "value")},
            "out": dense(f"{name}.attention.output.dense"),
            "norm1": norm(f"{name}.attention.output"),
            "up": dense(f"{name}.intermediate.dense"),
            "down": dense(f"{name}.output.dense"),
            "norm2": norm(f"{name}.output"),
        }

    tables = {"word": "word", "position": "position", "type": "token_type"}
    params = {key: saved[f"embeddings.{name}_embeddings.weight"] for key, name in tables.items()}
    layers = [layer(f"encoder.layer.{i}") for i in range(6)]
    return jax.device_put({**params, "norm": norm("embeddings"), "layers": layers})


def tokenize(sentences: Sequence[str], length: int = 128) -> tuple[jax.Array, jax.Array]:
    """Token ids and a mask of the real ones, cut or padded to `length`."""
    tokenizer = Tokenizer.from_file(hf_hub_download(REPO, "tokenizer.json")).compile()
    encoded = tokenizer.encode_batch(
        list(sentences), padding=Padding(length=length), truncation=Truncation(length)
    )
    return jnp.array([e.ids for e in encoded]), jnp.array([e.attention_mask for e in encoded])
