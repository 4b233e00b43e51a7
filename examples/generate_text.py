"""Continue a text with a pretrained GPT-2 and a key-value cache, on OpenVINO."""

import argparse
import functools
import time

import jax
import numpy as np

import jaxgraph as jg
from examples.pretrained import gpt2, samples

MAX_POSITIONS = 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompt", nargs="?", default="The history of computing began when")
    parser.add_argument("--tokens", type=int, default=40, help="how many to add")
    parser.add_argument("--precision", choices=["f32", "bf16", "int8"], default="f32")
    parser.add_argument("--model", choices=[gpt2.ORIGINAL, gpt2.DISTILLED], default=gpt2.ORIGINAL)
    parser.add_argument("--cache", help="a folder for the engines, to start sooner next time")
    arguments = parser.parse_args()
    prompt = np.array([gpt2.tokenize(arguments.prompt, arguments.model)], np.int32)
    if not (prompt.size and 1 <= arguments.tokens <= MAX_POSITIONS - prompt.size):
        parser.error(f"give a prompt and at least one token to add, {MAX_POSITIONS} at most in all")
    if arguments.cache:
        jax.config.update("jax_compilation_cache_dir", arguments.cache)

    print("Loading and compiling GPT-2 (a 550 MB download the first time) ...", flush=True)
    params = gpt2.load_params(arguments.model)
    generate = functools.partial(gpt2.generate, params, count=arguments.tokens)
    data = samples.prompts(arguments.model)[:4] if arguments.precision == "int8" else None
    fast = jg.optimize_for(generate, "openvino", precision=arguments.precision, calibration=data)
    compiled = jax.jit(fast).lower(prompt).compile()

    start = time.perf_counter()
    tokens = compiled(prompt)[0].tolist()
    seconds = time.perf_counter() - start
    print(arguments.prompt + gpt2.detokenize(tokens, arguments.model))
    print(f"{len(tokens) / seconds:.0f} tokens a second")


if __name__ == "__main__":
    main()
