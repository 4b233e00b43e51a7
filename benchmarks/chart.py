"""The headline speed-ups: each benchmark records its own, and the chart shows the latest."""

import json
from pathlib import Path

import jax

RESULTS = Path(__file__).parents[1] / "build" / "benchmarks"


def record(label: str, speedup: float) -> None:
    file = RESULTS / f"{jax.__version__}.json"
    known = json.loads(file.read_text(encoding="utf-8")) if file.exists() else {}
    RESULTS.mkdir(parents=True, exist_ok=True)
    file.write_text(json.dumps(known | {label: speedup}, indent=1), encoding="utf-8")


def draw(picture: Path) -> None:
    """One bar for each label and each version of JAX that has been run from this checkout."""
    import matplotlib
    from matplotlib.figure import Figure

    runs = {
        f"JAX {file.stem}": json.loads(file.read_text(encoding="utf-8"))
        for file in sorted(RESULTS.glob("*.json"))
    }
    labels = sorted({label for run in runs.values() for label in run})
    figure = Figure(figsize=(8, 1 + 0.4 * len(labels)), layout="constrained")
    axes, height = figure.subplots(), 0.8 / max(len(runs), 1)
    for index, (version, run) in enumerate(runs.items()):
        rows = [labels.index(label) - 0.4 + (index + 0.5) * height for label in run]
        bars = axes.barh(rows, [x - 1 for x in run.values()], height, left=1, label=version)
        axes.bar_label(bars, [f"{x:.3g}x" for x in run.values()], padding=3, fontsize=8)
    axes.set(xscale="log", xlabel="times as fast as plain JAX", ylim=(len(labels) - 0.5, -0.5))
    axes.set_yticks(range(len(labels)), labels)
    axes.xaxis.set_major_formatter("{x:g}")
    axes.margins(x=0.1)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="upper right")
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "jaxgraph"}):
        figure.savefig(picture, metadata={"Date": None})
