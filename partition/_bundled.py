"""The backends that are known by name. Each is loaded only when it is asked for."""

import importlib

from jaxgraph._errors import GraphError, did_you_mean
from jaxgraph._jax.source import current_line, short

from ._backend import Backend

# Each module defines BACKEND. Those in `passes` stay in plain JAX, and have a name here because
# they are used like engines.
_MODULES = {
    "attention": "jaxgraph.passes._attention",
    "auto": "jaxgraph.passes._auto",
    "bfloat16": "jaxgraph.passes._bfloat16",
    "channels_last": "jaxgraph.passes._channels_last",
    "openvino": "jaxgraph.partition.backends._openvino",
}


def load(name: str) -> Backend:
    if name not in _MODULES:
        raise GraphError(
            f"{short(current_line())} asks for the unknown backend {name!r}."
            f"{did_you_mean(name, _MODULES)} Choose from {', '.join(map(repr, _MODULES))}, "
            "or pass your own partition.Backend."
        )
    backend: Backend = importlib.import_module(_MODULES[name]).BACKEND
    return backend
