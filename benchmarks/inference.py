"""Pretrained models on OpenVINO, beside jax.jit."""

import argparse
import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

import jaxgraph as jg
from examples.pretrained import minilm, resnet
from jaxgraph._timing import median_seconds
from jaxgraph.partition.backends._openvino.engine import has_bfloat16

from .chart import record


def resnet_case(batch: int) -> tuple[Callable[..., Any], Any, tuple[Any, ...]]:
    noise = np.random.default_rng(0).integers(0, 256, (batch, 224, 224, 3))
    return resnet.resnet50, resnet.load_params(), (jax.device_put(resnet.normalise(noise)),)


def minilm_case(batch: int) -> tuple[Callable[..., Any], Any, tuple[Any, ...]]:
    return minilm.minilm, minilm.load_params(), minilm.tokenize(minilm.SENTENCES[:batch])


CASES = {"resnet50": resnet_case, "minilm": minilm_case}


def measure(name: str, batch: int) -> None:
    model, params, inputs = CASES[name](batch)
    frozen = functools.partial(model, params)
    contenders = {
        "jax.jit": functools.partial(jax.jit(model), params, *inputs),
        "jax.jit, frozen": functools.partial(jax.jit(frozen), *inputs),
        **{
            f"openvino {precision}": functools.partial(
                jax.jit(jg.optimize_for(frozen, "openvino", precision=precision)), *inputs
            )
            for precision in ("f32", "bf16")
        },
        "openvino f32, weights as arguments": functools.partial(
            jax.jit(jg.optimize_for(model, "openvino")), params, *inputs
        ),
    }
    expected = contenders["jax.jit"]()
    seconds = median_seconds(contenders, rounds=31 if batch == 1 else 9)
    baseline = min(seconds["jax.jit"], seconds["jax.jit, frozen"])
    print(f"{name}, batch {batch}")
    for label, run in contenders.items():
        error = abs(run() - expected).max() / abs(expected).max()
        speedup = baseline / seconds[label]
        print(f"  {label:36}{seconds[label] * 1e3:8.1f} ms {speedup:6.2f}x  error {error:.1e}")
        if batch == 1 and label in ("openvino f32", *["openvino bf16"] * has_bfloat16()):
            record(f"{label}: {name}", speedup)


def first_call(name: str, batch: int) -> None:
    """Tracing, planning, compiling and one run, with the self-check and without."""
    model, params, inputs = CASES[name](batch)

    def afresh(check: bool) -> Any:
        jax.clear_caches()
        fast = jg.optimize_for(functools.partial(model, params), "openvino", check=check)
        return jax.jit(fast)(*inputs)

    contenders = {f"check={on}": functools.partial(afresh, on) for on in (True, False)}
    for label, seconds in median_seconds(contenders, rounds=3, warmup=1).items():
        print(f"  first call, {label:24}{seconds:8.2f} s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--batches", nargs="+", type=int, choices=range(1, 9), default=[1, 8])
    arguments = parser.parse_args()
    print(f"JAX {jax.__version__}; speed is relative to the faster form of jax.jit")
    for name in arguments.models:
        for batch in arguments.batches:
            measure(name, batch)
            first_call(name, batch)


if __name__ == "__main__":
    main()
