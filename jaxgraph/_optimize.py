"""The one call for a whole train step: it chooses among the passes that are exact."""

from collections.abc import Callable
from functools import partial
from typing import ParamSpec, TypeVar

from ._analysis.memory import temporary_bytes
from ._core import Graph, Note
from ._errors import GraphError, did_you_mean
from ._jax.source import current_line, short
from ._jax.tracing import default_platform
from ._transform import Transformed, transform
from .partition.backends._cudnn import is_installed
from .passes._attention import attention_where_it_pays
from .passes._blockwise import run_blockwise

P = ParamSpec("P")
R = TypeVar("R")

_PLATFORMS = ("cpu", "gpu", "tpu")


def optimize(fn: Callable[P, R], *, platform: str | None = None) -> Transformed[P, R]:
    """`fn`, with flash attention, and with no large intermediate that blocks can do without.

    `fn` is a model, a loss or a whole train step, jitted or not. Nothing is run to decide, and a
    small program is left as it is. `platform` is what to plan for: "cpu", "gpu" or "tpu", and by
    default JAX's. `.graph(*args).report()` says what was done, and estimates the memory.

    >>> def loss(h, words):
    ...     return jax.nn.logsumexp(h @ words.T, axis=-1).mean()
    >>> fast = optimize(jax.jit(jax.grad(loss)))
    >>> len(fast.graph(jnp.ones((4096, 64)), jnp.ones((32000, 64))).regions)
    1
    """
    if platform is not None and not (isinstance(platform, str) and platform in _PLATFORMS):
        raise GraphError(
            f"jg.optimize at {short(current_line())} cannot use platform={platform!r}."
            f"{did_you_mean(str(platform), _PLATFORMS)} Choose from 'cpu', 'gpu' and 'tpu', or "
            "leave it out for JAX's default device."
        )
    return transform(fn, partial(_optimized, wanted=platform))


def _optimized(graph: Graph, wanted: str | None) -> Graph:
    platform = wanted or default_platform()
    # Unless the user has named another platform, the plan may yet be compiled for a GPU.
    cudnn = platform == "gpu" or (wanted is None and is_installed())
    result = attention_where_it_pays(graph, platform, cudnn)
    result = run_blockwise(result, platform=platform)
    before = _mebibytes(temporary_bytes(graph, platform))
    if result.nodes == graph.nodes:
        verdict = f"leaves the program as it is. Its temporary memory is an estimated {before}"
    else:
        after = _mebibytes(temporary_bytes(result, platform))
        verdict = f"takes the temporary memory from an estimated {before} to {after}"
    return result.with_notes(Note(f"On a {platform.upper()}, jg.optimize {verdict}."))


def _mebibytes(size: int) -> str:
    return f"{size / 2**20:,.{0 if size >= 10 * 2**20 else 1}f} MiB"
