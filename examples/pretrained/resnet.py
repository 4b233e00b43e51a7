"""ResNet-50 with Microsoft's ImageNet weights, channels last."""

import json
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from huggingface_hub import hf_hub_download
from jax import lax
from numpy.typing import NDArray
from safetensors.numpy import load_file

REPO = "microsoft/resnet-50"


def resnet50(params: Any, images: jax.Array) -> jax.Array:
    """Class scores for normalised images of shape (batch, height, width, 3)."""
    x = jax.nn.relu(_conv_norm(params["stem"], images, 2))
    padding = ((0, 0), (1, 1), (1, 1), (0, 0))
    x = lax.reduce_window(x, -jnp.inf, lax.max, (1, 3, 3, 1), (1, 2, 2, 1), padding)
    for stage, blocks in enumerate(params["stages"]):
        for position, block in enumerate(blocks):
            stride = 2 if stage > 0 and position == 0 else 1
            narrow, mix, widen = block["convs"]
            y = jax.nn.relu(_conv_norm(narrow, x))
            y = _conv_norm(widen, jax.nn.relu(_conv_norm(mix, y, stride)))
            if "shortcut" in block:
                x = _conv_norm(block["shortcut"], x, stride)
            x = jax.nn.relu(x + y)
    return x.mean((1, 2)) @ params["head"]["w"] + params["head"]["b"]


def _conv_norm(p: Any, x: jax.Array, stride: int = 1) -> jax.Array:
    padding = [(p["w"].shape[0] // 2,) * 2] * 2
    layout = ("NHWC", "HWIO", "NHWC")
    y = lax.conv_general_dilated(x, p["w"], (stride, stride), padding, dimension_numbers=layout)
    return (y - p["mean"]) * lax.rsqrt(p["var"] + 1e-5) * p["scale"] + p["bias"]


def load_params() -> Any:
    saved = load_file(hf_hub_download(REPO, "model.safetensors"))

    def conv_norm(name: str) -> dict[str, Any]:
        parts = {"scale": "weight", "bias": "bias", "mean": "running_mean", "var": "running_var"}
        norm = {key: saved[f"{name}.normalization.{part}"] for key, part in parts.items()}
        return {"w": saved[f"{name}.convolution.weight"].transpose(2, 3, 1, 0).copy(), **norm}

    def block(name: str) -> dict[str, Any]:
        layers: dict[str, Any] = {"convs": [conv_norm(f"{name}.layer.{i}") for i in range(3)]}
        if f"{name}.shortcut.convolution.weight" in saved:
            layers["shortcut"] = conv_norm(f"{name}.shortcut")
        return layers

    stages = [
        [block(f"resnet.encoder.stages.{stage}.layers.{i}") for i in range(depth)]
        for stage, depth in enumerate((3, 4, 6, 3))
    ]
    head = {"w": saved["classifier.1.weight"].T.copy(), "b": saved["classifier.1.bias"]}
    stem = conv_norm("resnet.embedder.embedder")
    return jax.device_put({"stem": stem, "stages": stages, "head": head})


def load_labels() -> list[str]:
    labels = json.loads(Path(hf_hub_download(REPO, "config.json")).read_bytes())["id2label"]
    return [labels[str(index)] for index in range(len(labels))]


def normalise(pixels: NDArray[Any]) -> NDArray[np.float32]:
    """RGB values from 0 to 255, scaled as the training images were."""
    return ((pixels / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]).astype(np.float32)
