"""Fine-tune a pretrained distilgpt2 twice, with and without `jg.optimize`, and compare the two."""

import argparse
import time
from collections.abc import Callable
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any, NamedTuple

import jax
import numpy as np
import optax
from tqdm import tqdm

import jaxgraph as jg
from examples.pretrained import gpt2

TX = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(5e-5))
MAX_LENGTH = 1024


def step(state: Any, tokens: jax.Array) -> tuple[Any, jax.Array]:
    def loss(params: Any) -> jax.Array:
        logits = gpt2.gpt2(params, tokens[:, :-1])
        return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()

    params, opt_state = state
    value, gradients = jax.value_and_grad(loss)(params)
    updates, opt_state = TX.update(gradients, opt_state, params)
    return (optax.apply_updates(params, updates), opt_state), value


class Run(NamedTuple):
    losses: list[float]
    mebibytes: int
    seconds: float


def start() -> tuple[Any, Any]:
    params = gpt2.load_params()
    return params, TX.init(params)


def train(name: str, step: Callable[..., Any], batches: np.ndarray) -> Run:
    state = start()
    print(f"Compiling the {name} step ...", flush=True)
    program = step.lower(state, batches[0]).compile()
    losses, times = [], []
    for batch in (progress := tqdm(batches, name, unit="step")):
        began = time.perf_counter()
        state, loss = program(state, batch)
        losses.append(float(loss))
        times.append(time.perf_counter() - began)
        progress.set_postfix(loss=f"{losses[-1]:.3f}")
    return Run(losses, program.memory_analysis().temp_size_in_bytes >> 20, float(np.median(times)))


def plot(runs: dict[str, Run], file: Path) -> None:
    from matplotlib.figure import Figure

    axes = (figure := Figure(figsize=(6, 3.5), layout="constrained")).subplots()
    for (name, run), style in zip(runs.items(), ("-", "o"), strict=True):
        axes.plot(
            range(1, len(run.losses) + 1), run.losses, style, label=f"{name}: {run.mebibytes:,} MiB"
        )
    axes.set(xlabel="Step", ylabel="Loss")
    axes.legend()
    figure.savefig(file)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, help="a UTF-8 file; by default, Python's own manual")
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--batch", type=int, default=2)
    parser.add_argument("--length", type=int, default=MAX_LENGTH)
    parser.add_argument("--plot", type=Path, help="where to save the two loss curves")
    parser.add_argument("--memory", type=float, metavar="MIB", help="a budget for temporaries")
    parser.add_argument("--precision", choices=["bf16"], help="train in mixed precision")
    arguments = parser.parse_args()
    if min(arguments.steps, arguments.batch) < 1 or not 1 < arguments.length <= MAX_LENGTH:
        parser.error(f"give at least one step and one sequence, of 2 to {MAX_LENGTH} tokens")
    try:
        text = (
            arguments.text.read_text("utf-8-sig") if arguments.text else "\n".join(topics.values())
        )
    except (OSError, UnicodeDecodeError) as error:
        parser.error(f"cannot read {arguments.text} as UTF-8 text: {error}")

    print("Loading distilgpt2 (a 350 MB download the first time) ...", flush=True)
    tokens = np.array(gpt2.tokenize(text), np.int32)
    if len(tokens) <= arguments.length:
        parser.error(f"the text has {len(tokens):,} tokens. Give a longer one, or a lower --length")
    starts = np.random.default_rng(0).integers(
        len(tokens) - arguments.length, size=(arguments.steps, arguments.batch, 1)
    )
    batches = tokens[starts + np.arange(arguments.length + 1)]

    plain = jax.jit(step, donate_argnums=0)
    memory = None if arguments.memory is None else arguments.memory * 2**20
    try:
        optimized = jg.optimize(
            plain, memory=memory, precision=arguments.precision
        )  # The one line.
        print("Planning ...", flush=True)
        print(*optimized.graph(jax.eval_shape(start), batches[0]).notes[-3:], sep="\n")
    except jg.GraphError as error:
        parser.exit(1, f"{error}\n")
    runs = {
        name: train(name, fn, batches) for name, fn in (("plain", plain), ("optimized", optimized))
    }

    print(f"\n{'Step':>18}{'plain':>12}{'optimized':>12}")
    for number, losses in enumerate(zip(*(run.losses for run in runs.values()), strict=True), 1):
        print(f"{number:18}{losses[0]:12.5f}{losses[1]:12.5f}")
    print(f"{'Temporary MiB':>18}", *(f"{run.mebibytes:11,}" for run in runs.values()))
    print(f"{'Seconds a step':>18}", *(f"{run.seconds:11.2f}" for run in runs.values()))
    if arguments.plot:
        plot(runs, arguments.plot)


if __name__ == "__main__":
    main()
