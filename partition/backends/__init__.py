"""The backends that are known by name. Each is loaded only when it is asked for."""

import importlib

from jaxgraph._errors import GraphError, did_you_mean
from jaxgraph._jax.source import current_line, short

from .._backend import Backend

_NAMES = ("attention", "auto", "bfloat16", "channels_last", "openvino")


def load(name: str) -> Backend:
    if name not in _NAMES:
        raise GraphError(
            f"{short(current_line())} asks for the unknown backend {name!r}."
            f"{did_you_mean(name, _NAMES)} Choose from {', '.join(map(repr, _NAMES))}, "
            "or pass your own partition.Backend."
        )
    backend: Backend = importlib.import_module(f"._{name}", __name__).BACKEND
    return backend
