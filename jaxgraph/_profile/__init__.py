"""Where a function's work, memory and time go.

`runs`, `counts` and `peak` read the graph. `timing` compiles and runs it, `timeline` reads JAX's
profiler, and `hlo` says which nodes each kernel holds. `rows` and `show` make the tables.
"""

from .profile import Profile, profile

__all__ = ["Profile", "profile"]
