"""Every figure that needs a GPU, in one run of under eight minutes. With none, a tiny rehearsal."""

import argparse
import signal
import subprocess
import sys
import time

from .supervisor import Part, supervise

# The shares are of the time that is left, so what one part spares goes to the next.
PARTS = (
    Part("corner", "benchmarks.gpu.pooling", share=2),
    Part("sparse", "benchmarks.gpu.tables", share=2),
    Part("sparse", "benchmarks.gpu.torch_tables", share=1, peer="torch"),
    Part("attention", "benchmarks.gpu.attention", share=1),
    Part("steps", "benchmarks.gpu.steps", share=6),
    Part("steps", "benchmarks.gpu.torch_steps", share=5, peer="torch"),
    Part("billion", "benchmarks.gpu.billion", share=2),
)
PROBE = "import jax; d = jax.devices()[0]; print(d.platform, jax.__version__, d.device_kind)"


def find_device(seconds: float) -> list[str]:
    """Asks another process, since one that has started JAX keeps most of the card's memory."""
    try:
        answer = subprocess.check_output([sys.executable, "-c", PROBE], text=True, timeout=seconds)
    except subprocess.TimeoutExpired:
        sys.exit(f"JAX did not start within {seconds:.3g} s. Give it more --minutes.")
    except subprocess.CalledProcessError:
        sys.exit("JAX does not start here; its error is above.")
    return answer.splitlines()[-1].split(maxsplit=2)


def main() -> None:
    start = time.monotonic()
    names = list(dict.fromkeys(part.name for part in PARTS))
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=names, default=names)
    parser.add_argument("--size", choices=("full", "tiny"), help="by default, full on a GPU")
    parser.add_argument("--minutes", type=float, default=7.75, help="when to stop at the latest")
    parser.add_argument(
        "--compile-only",
        action="store_true",
        help="compile the JAX rows for an absent H100; start it with .ci/gpu python",
    )
    options = parser.parse_args()
    if not 0 < options.minutes < 1e6:
        parser.error(f"--minutes must be a finite number above 0; got {options.minutes}")
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("Stopped."))  # and the worker with it
    parts = [part for part in PARTS if part.name in options.parts]

    platform, version, device = find_device(60 * options.minutes)
    if options.compile_only:
        from ..absent_gpu import has_compiler

        if not has_compiler():
            parser.error("JAX has no CUDA plugin here. Run .ci/gpu python -m benchmarks.gpu ...")
        platform, device = "gpu", "an absent H100, compiled and not run"
        parts = [part for part in parts if not part.peer]
    size = options.size or ("full" if platform == "gpu" else "tiny")
    print(f"JAX {version} on {device}, at the {size} size", flush=True)
    if size == "tiny":
        print("These times only show that the command works.", flush=True)
        parts = [part for part in parts if part.name != "billion" or options.parts != names]

    flags = ["--platform", platform, "--size", size, *["--compile-only"] * options.compile_only]
    failed = supervise(parts, flags, deadline=start + 60 * options.minutes)
    print(f"\nDone in {time.monotonic() - start:.0f} s", flush=True)
    if failed:
        sys.exit("These have no figure:\n  " + "\n  ".join(failed))


if __name__ == "__main__":
    main()
