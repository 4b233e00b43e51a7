"""The one call for a whole train step: it chooses among the passes that are exact."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import ParamSpec, TypeVar

from ._core import Graph, Note
from ._errors import GraphError, did_you_mean
from ._jax.source import current_line, short
from ._transform import Transformed, reads_call_site, transform
from ._transform.nnx import with_nnx_updates
from .partition.backends._cudnn import is_installed
from .passes._attention import attention_where_it_pays
from .passes._blockwise import run_blockwise
from .passes._fit import fit_into
from .passes._mixed_precision import run_mixed_precision
from .passes._remat.budget import check_budget, mebibytes
from .passes._remat.target import device_model, platform_of

P = ParamSpec("P")
R = TypeVar("R")

_PLATFORMS = ("cpu", "gpu", "tpu")
_ON_A_CPU = (
    "XLA computes most of bfloat16 as float32 on a CPU, so expect little gain there. The backend "
    "'bfloat16' is made for CPUs."
)


def optimize(
    fn: Callable[P, R],
    *,
    memory: float | None = None,
    precision: str | None = None,
    platform: str | None = None,
) -> Transformed[P, R]:
    """`fn`, with flash attention, and with no large intermediate that blocks can do without.

    `fn` is a model, a loss or a whole train step, jitted or not. Nothing is run to decide, and a
    small program is left as it is. `.graph(*args).report()` says what was done. Flax nnx objects
    among the arguments are updated in place, as under `nnx.jit`.

    `memory` is the most bytes of temporaries on each device: blocks shrink and values are computed
    again until the step fits. `precision="bf16"` runs a float32 function in mixed precision.
    `platform` is what to plan for: "cpu", "gpu" or "tpu", and by default that of the arguments.

    >>> def loss(h, words):
    ...     return jax.nn.logsumexp(h @ words.T, axis=-1).mean()
    >>> fast = optimize(jax.jit(jax.grad(loss)))
    >>> len(fast.graph(jnp.ones((4096, 64)), jnp.ones((32000, 64))).regions)
    1
    """
    _check_choice("platform", platform, _PLATFORMS, "for JAX's default device")
    _check_choice("precision", precision, ("bf16",), "to keep the function's own")
    check_budget(memory, "jg.optimize", "memory")
    choose = partial(_optimized, wanted=platform, memory=memory, precision=precision)
    only_pass = choose if memory is None else reads_call_site(choose)
    return with_nnx_updates(fn, lambda function: transform(function, only_pass))


def _check_choice(option: str, given: object, choices: Sequence[str], default: str) -> None:
    if given is not None and not (isinstance(given, str) and given in choices):
        raise GraphError(
            f"jg.optimize at {short(current_line())} cannot use {option}={given!r}."
            f"{did_you_mean(str(given), choices)} Give {', '.join(map(repr, choices))}, or "
            f"leave it out {default}."
        )


def _optimized(
    graph: Graph, wanted: str | None, memory: float | None, precision: str | None
) -> Graph:
    platform = wanted or platform_of(graph)
    # Unless the user has named another platform, the plan may yet be compiled for a GPU.
    cudnn = platform == "gpu" or (wanted is None and is_installed())
    device, cautious = (device_model(graph, platform, is_cautious) for is_cautious in (False, True))
    typed = run_mixed_precision(graph) if precision else graph
    if typed.nodes != graph.nodes and platform == "cpu":
        typed = typed.with_notes(Note(_ON_A_CPU))

    @cache
    def in_blocks(shrink: int) -> Graph:
        result = attention_where_it_pays(typed, platform, cudnn, shrink)
        return run_blockwise(result, platform=platform, shrink=shrink)

    result = in_blocks(1) if memory is None else fit_into(memory, in_blocks, cautious)
    before = mebibytes(device.estimate(graph))
    if result.nodes == graph.nodes:
        verdict = f"leaves the program as it is. Its temporary memory is an estimated {before}"
    elif memory is not None:  # The note on the budget has the better figure for the result.
        verdict = f"starts from an estimated {before} of temporary memory"
    else:
        after = mebibytes(device.estimate(result))
        verdict = f"takes the temporary memory from an estimated {before} to {after}"
    return result.with_notes(Note(f"On a {platform.upper()}, jg.optimize {verdict}."))
