"""A profile as text and as HTML."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from jaxgraph._analysis.tree import PHASES
from jaxgraph._display import (
    clip,
    html_block,
    html_table,
    in_bytes,
    in_flops,
    in_seconds,
    markup,
    printable,
    text_table,
)
from jaxgraph._jax.source import short

from .peak import HeldAtPeak
from .rows import Branch, largest

_LINES, _LINES_IN_NOTEBOOK, _LINES_OPEN = 48, 2000, 14
_VALUES = 8
_PEAK_HEADER = ("alive at the peak", "operation", "type", "source", "bytes")
_TABLE = "font-family:monospace;overflow:auto;max-height:44em;max-width:140ch"
_BAR = "linear-gradient(to right,#e8590c55 {0:.1%},transparent {0:.1%})"


@dataclass(frozen=True)
class ProfileView:
    title: str
    root: Branch
    is_timed: bool
    memory: Callable[[], str]
    """It plans `jg.optimize`, so it waits until the profile is shown."""
    peak: Sequence[HeldAtPeak]
    notes: Sequence[str]

    @cached_property
    def measure(self) -> str:
        """The column that decides what is shown."""
        return "seconds" if self.is_timed else "flops" if self.root.total("flops") else "bytes"

    def text(self) -> str:
        shown = largest(self.root, self.measure, _LINES)

        def lines(branch: Branch, depth: int) -> Iterator[Sequence[str]]:
            for child in _abridged(branch, shown):
                yield ["  " * depth + clip(child.name, 64), *self._cells(child)]
                yield from lines(child, depth + 1)

        totals = [[branch.name, *self._cells(branch)] for branch in self._totals()]
        table = [["", *self._header()], *totals, [""], *lines(self.root, 0)]
        parts = [printable(self.title), text_table(table, right=range(1, 9)), self.memory()]
        if self.peak:
            parts.append(text_table([_PEAK_HEADER, *self._peak_rows()], right=[4]))
        return "\n\n".join([*parts, *["\n".join(map(printable, self.notes))] * bool(self.notes)])

    def html(self) -> str:
        """Groups open without a script, so it also shows in a notebook that is not trusted."""
        shown = largest(self.root, self.measure, _LINES_IN_NOTEBOOK)
        at_first = largest(self.root, self.measure, _LINES_OPEN)

        def lines(branch: Branch, depth: int) -> Iterator[str]:
            for child in _abridged(branch, shown):
                inside = "".join(lines(child, depth + 1))
                name = "▸ " * bool(inside) + clip(child.name, 200)
                indent = 2 * (depth + (not inside))
                line = _line(name, self._cells(child), self._share(child), indent)
                is_open = " open" * (not at_first.isdisjoint(child.children))
                summary = f'<summary style="display:block;cursor:pointer">{line}</summary>'
                yield f"<details{is_open}>{summary}{inside}</details>" if inside else line

        head = f'<div style="font-weight:bold">{_line("", self._header(), 0)}</div>'
        totals = "".join(_line(x.name, self._cells(x), self._share(x)) for x in self._totals())
        table = f"{head}{totals}<br>{''.join(lines(self.root, 0))}"
        parts = [
            f"<b>{markup(printable(self.title))}</b>",
            f'<div style="{_TABLE}">{table}</div><br>',
            *(f"<div>{markup(line)}</div>" for line in self.memory().splitlines()),
            html_table("", _PEAK_HEADER, self._peak_rows()),
            *(f"<p>{markup(printable(note))}</p>" for note in self.notes),
        ]
        return html_block("".join(parts))

    def _totals(self) -> list[Branch]:
        phases = [Branch(x, [row for row in self.root.rows if row.phase == x]) for x in PHASES]
        return [
            *(x for x in phases if x.rows and self._has_backward),
            Branch("all", self.root.rows),
        ]

    @cached_property
    def _has_backward(self) -> bool:
        return any(row.phase == "backward" for row in self.root.rows)

    def _header(self) -> list[str]:
        saved, phases = (["saved"], PHASES[:2]) if self._has_backward else ([], ())
        return ["FLOPs", "moved", *saved, *["time"] * self.is_timed, "share", *phases]

    def _cells(self, branch: Branch) -> list[str]:
        spell = {"flops": in_flops, "seconds": in_seconds}

        def cell(column: str, phase: str | None = None) -> str:
            return spell.get(column, in_bytes)(x) if (x := branch.total(column, phase)) else "-"

        by_title = {
            "FLOPs": cell("flops"),
            "moved": cell("bytes"),
            "saved": cell("saved_bytes"),
            "time": cell("seconds"),
            "share": f"{self._share(branch):.1%}",
            "forward": cell(self.measure, "forward"),
            "backward": cell(self.measure, "backward"),
        }
        return [by_title[title] for title in self._header()]

    def _share(self, branch: Branch) -> float:
        return branch.total(self.measure) / (self._whole or 1)

    @cached_property
    def _whole(self) -> float:
        return self.root.total(self.measure)

    def _peak_rows(self) -> Iterator[Sequence[str]]:
        for held in self.peak[:_VALUES]:
            kind = held.type if held.arrays == 1 else f"{held.arrays} x {held.type}"
            texts = (held.name, held.op, kind, short(held.source))
            yield *(clip(text, 64) for text in texts), in_bytes(held.bytes)
        if rest := self.peak[_VALUES:]:
            more = f"... {sum(x.arrays for x in rest):,} more"
            yield more, "", "", "", in_bytes(sum(x.bytes for x in rest))


def _abridged(branch: Branch, shown: set[Branch]) -> list[Branch]:
    """Its children that are shown, and one for all the others. Time that is not placed shows."""
    kept = [x for x in branch.children if x in shown or not x.rows[0].phase]
    others = [x for x in branch.children if x not in kept]
    if not kept or len(others) <= 1:
        return branch.children if kept else []
    return [*kept, Branch(f"... {len(others):,} more", [row for x in others for row in x.rows])]


def _line(name: str, cells: Sequence[str], share: float, indent: int = 0) -> str:
    numbers = "".join(f'<span style="flex:0 0 11ch;text-align:right">{x}</span>' for x in cells)
    style = f"flex:1 0 30ch;box-sizing:border-box;padding-left:{indent}ch;overflow-wrap:anywhere;"
    style += f"background:{_BAR.format(share)}"
    return f'<span style="display:flex"><span style="{style}">{markup(name)}</span>{numbers}</span>'
