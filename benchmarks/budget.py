"""`jg.optimize(memory=, precision=)`: what a budget costs, beside checkpoints placed by hand."""

import argparse
import dataclasses
import functools
import time
from pathlib import Path
from typing import Any

import jax
import numpy as np

import jaxgraph as jg
from jaxgraph._analysis.work import graph_flops

from . import absent_gpu, decoder, recomputation, small_graphs, step_models
from .train_step import OURS, PLAIN, race

MIB = 2**20
BUDGETS = {"GPT2": (3500, 1800, 1000, 984), "BILLION": (3889,)}
POLICIES = {
    "each block": None,
    "all but dense layers": jax.checkpoint_policies.dots_with_no_batch_dims_saveable,
}


def on_h100(step: Any, model: decoder.Model) -> Any:
    args = absent_gpu.on(absent_gpu.mesh(), decoder.shapes(model))
    return absent_gpu.compiled(step, *args, donate_argnums=0)


def extra_flops(step: Any, model: decoder.Model) -> float:
    """Of matmuls, as a share of those of the step with no budget. Attention counts in full."""
    shapes = decoder.shapes(model)
    unbounded = jg.optimize(decoder.plain(model), platform="gpu")
    ours, least = (graph_flops(x.graph(*shapes), matmuls_only=True) for x in (step, unbounded))
    return ours / least - 1


def by_hand(model: decoder.Model, policy: Any) -> tuple[float, float]:
    """The tuned step's MiB with these checkpoints, and the FLOPs that they add."""
    wrap = functools.partial(jax.checkpoint, policy=policy)
    size = absent_gpu.temporary_bytes(on_h100(decoder.tuned(model, "gpu", wrap=wrap), model))
    # cuDNN's own call has no FLOPs to read, so they are counted on the same step with ours.
    return size / MIB, extra_flops(
        jg.optimize(decoder.plain(model, wrap=wrap), platform="gpu"), model
    )


def with_budget(model: decoder.Model, budget: int) -> tuple[float, float]:
    """Planned from shapes alone, so by the estimate, and then compiled."""
    step = jg.optimize(decoder.plain(model), memory=budget * MIB, platform="gpu")
    start = time.process_time()
    graph = step.graph(*decoder.shapes(model))
    seconds, program = time.process_time() - start, on_h100(graph, model)
    size, extra = absent_gpu.temporary_bytes(program) / MIB, extra_flops(step, model)
    attention = absent_gpu.kernels(program)[0] - model.layers
    dense = sum(n.op == "dot_general" for n in graph.nodes) - 12 * model.layers
    print(
        f"{f'budget {budget:,}':22}{size:7,.0f} MiB ({size / budget:4.0%}) {extra:+7.1%} FLOPs, "
        f"{dense} dense layers and {attention} attentions again, planned in {seconds:.1f} s",
        flush=True,
    )
    return size, extra


def h100(arguments: argparse.Namespace) -> None:
    for name in arguments.models:
        model, hand = getattr(decoder, name), {}
        print(name)
        for label in list(POLICIES)[: 2 if name == "GPT2" else 1]:
            size, extra = hand[label] = by_hand(model, POLICIES[label])
            print(f"{label:22}{size:7,.0f} MiB        {extra:+7.1%} FLOPs, by hand", flush=True)
        is_drawn = arguments.plot and name == "GPT2"
        ours = [with_budget(model, x) for x in (*(4000, 2600) * bool(is_drawn), *BUDGETS[name])]
        if is_drawn:
            plot(sorted(ours), hand, arguments.plot)


def plot(ours: list[tuple[float, float]], hand: dict[str, tuple[float, float]], file: Path) -> None:
    from matplotlib.figure import Figure
    from matplotlib.ticker import PercentFormatter

    axes = (figure := Figure(figsize=(6, 3.4), layout="constrained")).subplots()
    axes.plot(*zip(*ours, strict=True), "o-", label="jg.optimize(memory=...)")
    axes.plot(*zip(*hand.values(), strict=True), "D", label="jax.checkpoint by hand")
    for label, point in hand.items():
        axes.annotate(label, point, (7, 3), textcoords="offset points")
    axes.set(
        xlabel="Temporary MiB of GPT2, compiled for an H100", ylabel="Added matmul FLOPs", xlim=0
    )
    axes.yaxis.set_major_formatter(PercentFormatter(1, 0))
    axes.legend()
    figure.savefig(file, metadata={"Date": None})


def precision(_: argparse.Namespace) -> None:
    model = dataclasses.replace(decoder.GPT2, dtype="float32")
    rivals = {
        "float32 with bf16": jg.optimize(decoder.plain(model), precision="bf16", platform="gpu"),
        "tuned bfloat16": decoder.tuned(decoder.GPT2, "gpu"),
    }
    for name, step in rivals.items():
        program = on_h100(step, model)
        size = absent_gpu.temporary_bytes(program) / MIB
        print(f"{name:22}{size:7,.0f} MiB, kernels {absent_gpu.kernels(program)}", flush=True)


def convolutions(arguments: argparse.Namespace) -> None:
    cases = {
        "resnet50": lambda: step_models.of_case(recomputation.resnet50, 32),
        "unet": step_models.unet,
    }
    for name in arguments.networks:
        case = cases[name]()
        step, args = jax.jit(case.step, donate_argnums=0), case.init()
        plain = absent_gpu.temporary_bytes(step.lower(*args).compile())
        for share in arguments.shares:
            try:
                lean = jg.optimize(step, memory=plain * share).graph(*args)
            except jg.GraphError as refusal:
                print(refusal, flush=True)
                continue
            print(*lean.notes[-3:], sep="\n", flush=True)
            race(name, {PLAIN: step, OURS: lean}, args, arguments.rounds, is_step=True)
            break


def small(_: argparse.Namespace) -> None:
    ratios = np.array([x for seed in range(30) for x in small_graphs.ratios(seed)])
    near = (ratios <= 1.05).sum()
    print(f"Within 5% of exhaustive search: {near} of {len(ratios)}; worst {ratios.max():.3f}x")


def main() -> None:
    parts = {part.__name__: part for part in (convolutions, small, h100, precision)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--models", nargs="+", choices=BUDGETS, default=list(BUDGETS))
    parser.add_argument(
        "--networks", nargs="+", choices=(names := ["resnet50", "unet"]), default=names
    )
    parser.add_argument(
        "--shares", nargs="+", type=float, default=[1 / 3, 0.35, 0.4], help="the first that fits"
    )
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--plot", type=Path, help="where to save memory against recomputation")
    arguments = parser.parse_args()
    print(f"JAX {jax.__version__}")
    for name in arguments.parts:
        if name in ("h100", "precision") and not absent_gpu.has_compiler():
            print(f"For the H100, run: .ci/gpu python -m benchmarks.budget --parts {name}")
        else:
            parts[name](arguments)


if __name__ == "__main__":
    main()
