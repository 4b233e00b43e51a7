"""Choosing the values to keep: the least recomputation whose peak is within a budget.

From a lean start it keeps what spares the most work for each byte, as for a knapsack. A local
search then drops a few values and fills up again, for a fixed amount of counting.
"""

import heapq
import math
import random
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np

from jaxgraph._analysis.work import graph_flops

from .schedules import Residuals, Schedule
from .starts import checkpoints, without_heavy_repeats

# The local search ends after counting this many instructions, or this many tries for each value.
_EFFORT, _TRIES = 200_000, 40
_NEAR_PEAK = 16

# Attention runs again before any dense layer does, as long as that adds at most this to the work.
_ATTENTION_SHARE = 0.05


class _Keeping(NamedTuple):
    """Keeping what one instruction makes, in place of repeating it."""

    values: list[int]
    gain: int
    added_bytes: int
    released: list[int]
    spared_reads: Counter[int]

    @property
    def worth(self) -> float:
        return math.inf if self.added_bytes <= 0 else self.gain / self.added_bytes


def _pressure(schedule: Schedule, other: Schedule) -> tuple[bool, float]:
    """Like the peak, but it also falls if just one of several equal peaks does."""
    usage = schedule.memory.usage + (schedule.peak - schedule.memory.usage.max())
    return schedule.peak > other.peak, float(((usage / max(other.peak, 1)) ** 32).sum())


class KeptSearch:
    def __init__(self, residuals: Residuals) -> None:
        self._r = residuals
        self._cheap = residuals.schedule(without_heavy_repeats(residuals))
        self._descended = 0

    def best(self, budget: float, may_repeat_heavy: bool = True) -> Schedule:
        """The cheapest that fits, or else the leanest that is found."""
        if self._cheap.peak <= budget:
            return self._filled(self._cheap, budget)
        if self._attention.peak <= budget:
            found = self._filled(self._attention, budget)
            if found.heavy <= _ATTENTION_SHARE * graph_flops(self._r.graph):
                return found
        if not may_repeat_heavy:
            return self._cheap
        for starts in self._starts:
            if fitting := [start for start in starts if start.peak <= budget]:
                fitting.sort(key=lambda x: x.peak)
                ends = fitting[:1] + fitting[1:][-1:]
                filled = (self._filled(start, budget) for start in ends)
                return self._improved(min(filled, key=lambda x: (x.heavy, x.cost)), budget)
        start = next((x for x in self._descent() if x.peak <= budget), None)
        return self._improved(self._filled(start, budget) if start else self._leaner[-1], budget)

    @cached_property
    def _leaner(self) -> list[Schedule]:
        """The leanest start, and the steps from there that have been taken so far."""
        return [min((self._cheap, *self._starts[-1]), key=lambda x: x.peak)]

    def _descent(self) -> Iterator[Schedule]:
        """Ever leaner schedules. Each keeps one more value, to shorten the repeats at the peak."""
        r, path = self._r, self._leaner
        yield from path
        while self._descended < _EFFORT:
            best, start = path[-1], r.simulated
            trials = (r.schedule([*best.kept, *values]) for values in self._before_peak(best))
            better = next((x for x in trials if _pressure(x, best) < _pressure(best, best)), None)
            self._descended += r.simulated - start if better else _EFFORT
            if better:
                path.append(better)
                yield better

    def _before_peak(self, schedule: Schedule) -> list[list[int]]:
        """What the repeats that are in memory at the peak pass on: the smallest, latest first."""
        (usage, spans, _), count = schedule.memory, len(self._r.sizes)
        moment, reads = int(usage.argmax()), self._reads(schedule)
        alive = (a for value, (a, b) in spans.items() if value >= count and a <= moment <= b)
        window = schedule.order[min(alive, default=moment) : moment + 1]
        moves = (self._keeping(~i, reads, schedule.kept) for i in reversed(window) if i < 0)
        useful = [move for move in moves if move and move.gain > 0]
        useful.sort(key=lambda move: (move.added_bytes, -move.gain))
        return [move.values for move in useful[:_NEAR_PEAK]]

    @property
    def square_root_bytes(self) -> int:
        """Near the least, at the stage marks if they save anything. The very least costs more."""
        staged = min((x.peak for x in self._starts[0]), default=math.inf)
        is_used = staged < 0.9 * self._cheap.peak
        return int(1.05 * (staged if is_used else self._leaner[0].peak))

    @cached_property
    def _attention(self) -> Schedule:
        return self._r.schedule(without_heavy_repeats(self._r, but_attention=True))

    @cached_property
    def _starts(self) -> list[list[Schedule]]:
        """Those that cut at the stage marks, if there are any, and those that cut anywhere."""
        r, saved = self._r, set(self._cheap.kept)
        has_stages = any("mirror_stage" in node.attrs for node in r.nodes)
        return [
            [self._squeezed(r.schedule(kept)) for kept in checkpoints(r, saved, at_stages)]
            for at_stages in [True] * has_stages + [False]
        ]

    def _squeezed(self, schedule: Schedule) -> Schedule:
        """With values in place of larger ones that they come from, as a mask for its bits."""
        reads, found = self._reads(schedule), list[int]()
        for i in (~i for i in schedule.order if i < 0):
            move = self._keeping(i, reads, schedule.kept)
            found += move.values if move and move.added_bytes < 0 else ()
        if not found:
            return schedule
        return min(self._r.schedule([*schedule.kept, *found]), schedule, key=lambda x: x.peak)

    def _filled(self, schedule: Schedule, budget: float, banned: Iterable[int] = ()) -> Schedule:
        refused = {self._r.makers[value] for value in banned}
        while moves := self._promising(schedule, budget, refused):
            # The longest run of them that really fits.
            start, low, high = schedule.kept, 0, len(moves) + 1
            while high - low > 1:
                count = len(moves) if high > len(moves) else (low + high) // 2
                trial = self._r.schedule(start.union(*(move.values for move in moves[:count])))
                if trial.peak <= budget:
                    schedule, low = trial, count
                else:
                    high = count
            refused.update(self._r.makers[move.values[0]] for move in moves[: low + 1])
        return schedule

    def _promising(self, schedule: Schedule, budget: float, refused: set[int]) -> list[_Keeping]:
        """The best things to keep next that seem to fit, judged without counting again."""
        r, kept, reads = self._r, set(schedule.kept), self._reads(schedule)
        usage = schedule.memory.usage + (schedule.peak - schedule.memory.usage.max(initial=0))
        r.simulated += len(schedule.order)
        places = {i: place for place, i in enumerate(schedule.order)}
        repeats = [~i for i in schedule.order if i < 0 and ~i not in refused]
        queue = [(-math.inf, -i) for i in repeats]  # Of equals the latest, which is held least.
        heapq.heapify(queue)
        moves: list[_Keeping] = []
        floor = 0.0
        while queue:
            i = -heapq.heappop(queue)[1]
            if not (move := self._keeping(i, reads, kept)) or move.gain <= 0:
                continue
            if queue and (-move.worth, -i) > queue[0]:
                heapq.heappush(queue, (-move.worth, -i))
                continue
            if move.worth < floor:
                break
            change = np.full_like(usage, r.length * move.added_bytes)
            for value in move.values:
                _, stop = schedule.memory.spans.get(value, (0, places[i] - 1))
                change[stop + 1 : places[~i]] += r.sizes[value]
            for value in move.released:
                _, stop = schedule.memory.spans.get(value, (0, -1))
                change[places[i] + 1 : stop + 1] -= r.sizes[value]
            if (usage + change).max() <= budget:
                usage += change
                moves.append(move)
                kept.update(move.values)
                reads.subtract(move.spared_reads)
            elif moves:  # It may fit once these are counted, so far worse ones must wait.
                floor = max(floor, move.worth / 2)
            else:
                refused.add(i)
        return moves

    def _reads(self, schedule: Schedule) -> Counter[int]:
        """How often the backward pass and its repeats read each forward value."""
        r = self._r
        readers = (~i if i < 0 else i for i in schedule.order if i < 0 or r.is_late[i])
        return Counter(value for i in readers for value in r.reads[i])

    def _keeping(self, i: int, reads: Counter[int], kept: Collection[int]) -> _Keeping | None:
        r, spared, released = self._r, Counter[int](), []

        def wanted(maker: int) -> list[int]:
            results = r.instructions[maker].results
            return [x for x in results if reads[x] > spared[x] and x not in kept]

        if not (values := wanted(i)) or not r.unkept.isdisjoint(values):
            return None
        gain = -sum(map(r.storing_cost, values))
        for maker in (idle := [i]):
            gain += r.costs[maker]
            for value in r.reads[maker]:
                spared[value] += 1
                if spared[value] < reads[value]:
                    continue
                if value in kept:
                    released.append(value)
                    gain += r.storing_cost(value)
                elif not wanted(r.makers[value]):
                    idle.append(r.makers[value])
        added = sum(r.sizes[x] for x in values) - sum(r.sizes[x] for x in released)
        return _Keeping(values, gain, added, released, spared)

    def _improved(self, best: Schedule, budget: float) -> Schedule:
        """While nothing fits, the budget steers no choice. So the least that it reports is met."""
        r, chance = self._r, random.Random(0)
        candidates = [x for x in r.early if x not in r.fixed and x not in r.unkept]
        limit = r.simulated + _EFFORT // 8

        def rank(schedule: Schedule) -> tuple[float, int, int]:
            if schedule.peak > budget:
                return schedule.peak, 0, 0
            return budget, schedule.heavy, schedule.cost

        for _ in range(_TRIES * len(candidates)):
            if r.simulated > limit:
                break
            kept = sorted(best.kept - r.fixed)
            dropped = chance.sample(kept, min(chance.randint(0, 3), len(kept)))
            added = chance.sample(candidates, min(chance.randint(not dropped, 2), len(candidates)))
            trial = r.schedule(best.kept.difference(dropped).union(added))
            if trial.peak <= budget:
                best = min(trial, best, key=rank)
                trial = self._filled(self._filled(trial, budget, dropped), budget)
            best = min(trial, best, key=rank)
        return best
