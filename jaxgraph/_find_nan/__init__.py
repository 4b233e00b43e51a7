"""Finding the first NaN or infinity that reaches a result.

Each number that is not finite carries a tag, which is the rank of its origin. `spread` takes tags
through one operation, where the lowest wins, and `tracker` through a graph. A masked number takes
its tag with it, so the lowest tag on a result names the culprit. `search` repeats that with finer
ranks from `ranking`: the node, then the iteration of each loop, then the index. `start` and
`flood` spare the work before the fault and after it. `finding` and `advice` word the result.
"""

from .finding import Finding
from .search import find_nan

__all__ = ["Finding", "find_nan"]
