"""Runs the benchmarks one after another, each in a process of its own, and draws the chart."""

import argparse
import subprocess
import sys
from pathlib import Path

from . import chart

ROOT = Path(__file__).parents[1]
COMMANDS = (
    "train_step",
    "budget",
    "inference",
    "int8",
    "generation",
    "serving",
    "partitioning",
    "planning",
    "backends",
    "backends memory",
    "attention",
    "attention memory",
    "patterns",
    "sparse",
    "sparse_tables",
    "sparse_sizes",
    "sparse_translation",
    "sharded",
    "recomputation",
    "attributes",
    "corner_pool",
    "diagnosis",
    "drawing",
)


def main() -> None:
    names = list(dict.fromkeys(command.split()[0] for command in COMMANDS))
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--only", nargs="*", choices=names, default=names, help="none: only draw")
    parser.add_argument("--chart", type=Path, default=ROOT / "docs" / "benchmarks.svg")
    arguments = parser.parse_args()
    failed = []
    for command in COMMANDS:
        name, *options = command.split()
        if name in arguments.only:
            print(f"\n$ python -m benchmarks.{command}", flush=True)
            run = subprocess.run([sys.executable, "-m", f"benchmarks.{name}", *options], cwd=ROOT)
            failed += [command] if run.returncode else []
    if not any(chart.RESULTS.glob("*.json")):
        sys.exit("No speed-up is recorded yet, so there is no chart. Run without --only.")
    chart.draw(arguments.chart)
    print(f"\nThe chart is in {arguments.chart}")
    if failed:
        sys.exit(f"These failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
