"""The compiled models that are alive. Regions share them, and their number is bounded."""

import ctypes
import sys
import threading
import time
from collections.abc import Collection, Hashable, Sequence
from typing import Any
from weakref import WeakSet, WeakValueDictionary

from .outline import SizePattern
from .request import Request

MAX_ENGINES = 256


class Compiled:
    """A compiled model and its idle requests. One serves one call at a time, and XLA may make
    several at once."""

    def __init__(self, model: Any, pattern: SizePattern, source: object = None) -> None:
        """`source` is what it was imported from, which it goes on reading."""
        self.model, self.pattern, self._source = model, pattern, source
        self._idle = [Request(model, pattern)]

    def take_request(self) -> Request:
        try:
            return self._idle.pop()
        except IndexError:
            return Request(self.model, self.pattern)

    def return_request(self, request: Request) -> None:
        self._idle.append(request)


class Family:
    """Regions that differ only in their sizes, and the one compiled model that serves them all.

    It lives as long as one of them does, but may lose its model in the meantime.
    """

    def __init__(self, holds: Collection[Hashable], compiled: Compiled) -> None:
        self.holds = frozenset(holds)
        """Names for what its model has a copy of."""
        self.pattern = compiled.pattern
        self.compiled: Compiled | None = compiled
        self.plan: object = None
        self.last_used = 0.0

    def use(self, plan: object) -> Compiled | None:
        self.plan, self.last_used = plan, time.monotonic()
        return self.compiled


_lock = threading.RLock()
_by_key: WeakValueDictionary[str, Family] = WeakValueDictionary()
_families: WeakSet[Family] = WeakSet()


def find(key: str) -> Family | None:
    return _by_key.get(key)


def join(key: str, candidate: Family, plan: object, max_copies: int) -> Family:
    """The family that now runs the candidate's model: that of the key, if it can."""
    with _lock:
        family = _by_key.setdefault(key, candidate)
        if not candidate.pattern.covers(family.pattern):
            family = candidate
        assert candidate.compiled
        install(family, candidate.compiled, plan, max_copies)
        return family


def install(family: Family, compiled: Compiled, plan: object, max_copies: int) -> None:
    with _lock:
        if compiled.pattern.covers(family.pattern):
            family.pattern, family.compiled = compiled.pattern, compiled
        family.use(plan)
        _families.add(family)
        alive = [other for other in _families if other.compiled]
        rivals = [other for other in alive if not other.holds.isdisjoint(family.holds)]
        for name in family.holds if len(rivals) > max_copies else ():
            _trim([other for other in rivals if name in other.holds], max_copies, plan)
        _trim(alive, MAX_ENGINES, plan)


def return_free_memory() -> None:
    """glibc keeps what a compile and a check have freed, which can be more than the weights."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


def _trim(families: Sequence[Family], most: int, plan: object) -> None:
    """The regions of one plan take turns, so one that made room for another would never last."""
    alive = [family for family in families if family.compiled]
    if (excess := len(alive) - most) > 0:
        others = [family for family in alive if family.plan is not plan]
        for family in sorted(others, key=lambda family: family.last_used)[:excess]:
            family.compiled = None
