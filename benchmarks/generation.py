"""Tokens a second from a pretrained GPT-2 with a key-value cache, on OpenVINO beside jax.jit."""

import argparse
import functools

import jax
import numpy as np

import jaxgraph as jg
from examples.pretrained import gpt2, samples
from jaxgraph._timing import median_seconds

PROMPT = "The history of computing began when"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--precisions", nargs="+", choices=["f32", "int8"], default=["f32", "int8"])
    arguments = parser.parse_args()
    params = gpt2.load_params(gpt2.ORIGINAL)
    prompt = np.array([gpt2.tokenize(PROMPT, gpt2.ORIGINAL)], np.int32)
    generate = functools.partial(gpt2.generate, count=arguments.tokens)
    contenders = {"jax.jit": functools.partial(jax.jit(generate), params, prompt)}
    for precision in arguments.precisions:
        calibration = samples.prompts(gpt2.ORIGINAL)[:2] if precision == "int8" else None
        fast = jg.optimize_for(
            functools.partial(generate, params),
            "openvino",
            precision=precision,
            calibration=calibration,
        )
        contenders[f"openvino {precision}"] = functools.partial(jax.jit(fast), prompt)
    tokens = {label: np.asarray(run())[0] for label, run in contenders.items()}
    seconds = median_seconds(contenders, rounds=arguments.rounds, warmup=0)
    print(f"JAX {jax.__version__}; GPT-2, batch 1, {arguments.tokens} tokens after the prompt")
    for label, time in seconds.items():
        same = np.cumprod(tokens[label] == tokens["jax.jit"]).sum()
        speed = f"{arguments.tokens / time:6.1f} tokens/s {seconds['jax.jit'] / time:6.2f}x"
        print(f"  {label:16}{speed}  the first {same} tokens are the same")


if __name__ == "__main__":
    main()
