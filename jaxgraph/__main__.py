"""The command line: optimize a function, check it against plain JAX, and time both.

Or print where its time and memory go.
"""

import argparse
import ast
import contextlib
import inspect
import runpy
import sys
import threading
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import jax

from . import GraphError, MismatchError, optimize, optimize_for, partition, profile, verify
from ._core.signature import Template, is_array
from ._demo import small_resnet, small_train_step
from ._errors import did_you_mean
from ._timing import median_seconds
from ._transform import Transformed

_BF16_RTOL = 2e-2


def main(argv: list[str] | None = None) -> int:
    """Returns 0 if the results agree, 1 if they do not, and 2 for bad input."""
    arguments = _parser().parse_args(argv)
    try:
        if arguments == _parser().parse_args([]):
            print("A train step, through jg.optimize\n", flush=True)
            _compare(*small_train_step(), optimize, rtol=None, shows_memory=True)
            print('\nA network, through jg.optimize_for(network, "openvino")\n', flush=True)
        _run(arguments)
    except MismatchError as error:
        print(f"MISMATCH: {error}", file=sys.stderr)
        return 1
    except (GraphError, ModuleNotFoundError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m jaxgraph", description=__doc__)
    parser.add_argument(
        "target",
        nargs="?",
        metavar="FILE.py:NAME",
        help="a function that returns (fn, args); by default, a small train step and a network",
    )
    parser.add_argument(
        "--profile",
        action="store_true",
        help="print its profile instead; with --backend, that of the optimized function",
    )
    parser.add_argument(
        "--backend",
        metavar="NAME",
        help="a backend's name, or FILE.py:NAME for your own (default: openvino)",
    )
    parser.add_argument(
        "--option",
        action="append",
        default=[],
        type=_option,
        metavar="KEY=VALUE",
        help="an option for the backend, such as precision=bf16; may be repeated",
    )
    parser.add_argument(
        "--rtol",
        type=float,
        help="the relative error to allow (default: 1e-4 in float32, 2e-2 with precision=bf16)",
    )
    return parser


def _option(text: str) -> tuple[str, Any]:
    key, equals, value = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"write {text!r} as KEY=VALUE")
    try:
        return key, ast.literal_eval(value)
    except (ValueError, SyntaxError):
        return key, value


def _run(arguments: argparse.Namespace) -> None:
    if arguments.rtol is not None and not arguments.rtol >= 0:
        raise GraphError(
            f"--rtol is {arguments.rtol}. Give a number that is 0 or more, such as 1e-3."
        )
    options = dict(arguments.option)
    if taken := sorted(options.keys() & {"fn", "backend"}):
        raise GraphError(f"--option cannot set {taken[0]}. Give FILE.py:NAME and --backend NAME.")
    name = "openvino" if arguments.backend is None else arguments.backend
    backend = _load(name) if ":" in name else name
    is_plain_profile = arguments.profile and arguments.backend is None and not options
    if not is_plain_profile:
        partition.split(backend, **options)  # refuses a bad name or option before any long work
    with _progress("Loading the function"):
        fn, args = _build(arguments.target) if arguments.target else small_resnet()
    if arguments.profile:
        with _progress("Profiling"):
            found = profile(fn if is_plain_profile else optimize_for(fn, backend, **options), *args)
        print(found)
        return
    rtol = arguments.rtol
    if rtol is None and options.get("precision") == "bf16":
        rtol = _BF16_RTOL
    _compare(fn, args, partial(optimize_for, backend=backend, **options), rtol)


def _compare(
    fn: Callable[..., Any],
    args: Any,
    improve: Callable[[Callable[..., Any]], Transformed[..., Any]],
    rtol: float | None,
    shows_memory: bool = False,
) -> None:
    template, arrays = Template.split(args, is_array)
    arrays = jax.device_put(arrays)

    def of_arrays(*arrays: Any) -> Any:
        return fn(*template.fill(arrays))

    optimized = improve(of_arrays)
    with _progress("Planning"):
        graph = optimized.graph(*arrays)
    print(graph.report(), end="\n\n", flush=True)

    plain, fast = jax.jit(of_arrays), jax.jit(optimized)
    with _progress("Compiling and checking"):
        error = verify(plain, fast, *arrays, rtol=rtol)
    print(f"The result matches plain JAX, with a relative error of {error:.1e}.", flush=True)

    with _progress("Timing"):
        contenders = {"plain": partial(plain, *arrays), "fast": partial(fast, *arrays)}
        once = sum(median_seconds(contenders, rounds=1, warmup=0).values())
        seconds = median_seconds(contenders, rounds=min(max(int(2 / once), 5), 200))
    speedup = seconds["plain"] / seconds["fast"]
    print(f"jax.jit   {seconds['plain'] * 1e3:9.3f} ms")
    print(f"jaxgraph  {seconds['fast'] * 1e3:9.3f} ms  ({speedup:.2f}x the speed)")
    if shows_memory:  # The compiler does not count what an engine holds.
        counts: list[Any] = [x.lower(*arrays).compile().memory_analysis() for x in (plain, fast)]
        before, after = (x.temp_size_in_bytes / 2**20 for x in counts)
        print(f"Temporary memory falls from {before:,.0f} to {after:,.0f} MiB, as XLA counts it.")


def _build(target: str) -> tuple[Callable[..., Any], Any]:
    build = _load(target)
    cure = "It must be a function with no arguments that returns (fn, args), with args a tuple."
    try:
        inspect.signature(build).bind()
    except TypeError as error:
        raise GraphError(f"{target} cannot be called: {error}. {cure}") from None
    match built := build():
        case (fn, tuple() | list() as args) if callable(fn):
            return fn, args
    kinds = [type(x).__name__ for x in (built if isinstance(built, tuple) else [built])]
    raise GraphError(f"{target} returned ({', '.join(kinds)}). {cure}")


def _load(target: str) -> Any:
    file, _, name = target.rpartition(":")
    if not file or not name.isidentifier():
        raise GraphError(f"{target!r} names no function. Write it as FILE.py:NAME.")
    if not Path(file).is_file():
        raise GraphError(f"There is no file {file}. Give its path from the current folder.")
    sys.path.insert(0, str(Path(file).resolve().parent))  # as when Python runs the file
    defined = runpy.run_path(file)
    if name not in defined:
        raise GraphError(f"{file} defines no {name!r}.{did_you_mean(name, defined)}")
    return defined[name]


@contextlib.contextmanager
def _progress(task: str) -> Iterator[None]:
    """Name the task on stderr, and add a dot for each second that it takes."""
    show = partial(print, end="", file=sys.stderr, flush=True)
    finished = threading.Event()

    def tick() -> None:
        while not finished.wait(1):
            show(".")

    show(f"{task} ...")
    start = time.perf_counter()
    threading.Thread(target=tick, daemon=True).start()
    try:
        yield
    finally:
        finished.set()
        show(f" {time.perf_counter() - start:.1f} s\n")


if __name__ == "__main__":
    sys.exit(main())
