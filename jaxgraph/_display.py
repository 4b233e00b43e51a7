"""Text and tables for terminals and notebooks. Whatever a user named stays text."""

import html
import itertools
import unicodedata
from collections.abc import Callable, Container, Iterable, Sequence
from typing import TypeVar

T = TypeVar("T")

# No colours are set, so that a table suits light and dark notebooks alike.
_CELL = 'style="text-align:left;vertical-align:top;padding:2px 10px;font-family:monospace"'
_SCROLLS = 'style="max-height:32em;overflow:auto"'


def printable(text: str) -> str:
    """The text on one line, with control characters and the like spelled as escapes.

    >>> print(printable("é" + chr(10) + chr(0)).replace(chr(92), "/"))
    é/n/x00
    """
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def markup(text: str) -> str:
    """The text for use in HTML or SVG, between tags. Line breaks are kept."""
    return html.escape("\n".join(map(printable, text.split("\n"))), quote=False)


def columns(text: str) -> int:
    """How many cells of a fixed-width font the text takes."""
    if text.isascii():
        return len(text)
    return sum(2 if unicodedata.east_asian_width(c) in "WF" else 1 for c in text)


def clip(text: str, limit: int) -> str:
    """The printable text, with its middle cut out if it is longer than `limit`."""
    text = printable(text)
    if len(text) <= limit:
        return text
    tail = (limit - 1) // 2
    return f"{text[: limit - 1 - tail]}…{text[-tail:]}"


def abridge(items: Sequence[T], limit: int, gap: Callable[[int], T]) -> list[T]:
    """The first and last items, `limit` in all, around `gap(how many are left out)`.

    >>> abridge("abcdefg", 4, str)
    ['a', 'b', 'c', '3', 'g']
    """
    if len(items) <= limit + 1:
        return list(items)
    tail = max(1, limit // 4)
    return [*items[: limit - tail], gap(len(items) - limit), *items[-tail:]]


def in_bytes(size: float) -> str:
    """With three digits and a binary unit.

    >>> in_bytes(3 * 2**19)
    '1.50 MiB'
    """
    return _in_units(size, 1024, ("B", "KiB", "MiB", "GiB", "TiB", "PiB"))


def in_flops(count: float) -> str:
    return _in_units(count, 1000, ("", "k", "M", "G", "T", "P", "E"))


def in_seconds(seconds: float) -> str:
    return _in_units(seconds * 1e9, 1000, ("ns", "us", "ms", "s"))


def _in_units(number: float, base: int, units: Sequence[str]) -> str:
    """With three digits, in the largest unit that it fills."""
    power = 0
    while number >= 999.5 and power + 1 < len(units):
        number, power = number / base, power + 1
    digits = 0 if number >= 99.95 or not power else 1 if number >= 9.995 else 2
    return f"{number:,.{digits}f} {units[power]}".rstrip()


def text_table(rows: Sequence[Sequence[str]], right: Container[int] = ()) -> str:
    """Aligned columns, to the left but for those in `right`. A row of one cell runs across them."""
    full = [row for row in rows if len(row) > 1]
    widths = [max(map(columns, column)) for column in zip(*full, strict=True)] or [0]

    def padded(column: int, cell: str) -> str:
        gap = " " * (widths[column] - columns(cell))
        return gap + cell if column in right else cell + gap

    return "\n".join("  ".join(itertools.starmap(padded, enumerate(row))).rstrip() for row in rows)


def html_table(caption: str, header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """A table under a caption, which scrolls if it is long. A row of one cell runs across it."""

    def line(tag: str, cells: Sequence[str]) -> str:
        span = f' colspan="{len(header)}"' if len(cells) == 1 else ""
        texts = (markup(cell).replace("  ", "\xa0\xa0") for cell in cells)
        return "<tr>" + "".join(f"<{tag} {_CELL}{span}>{text}</{tag}>" for text in texts) + "</tr>"

    body = "".join(line("td", row) for row in rows)
    table = f"<table><thead>{line('th', header)}</thead><tbody>{body}</tbody></table>"
    return html_block(
        f"<b>{markup(caption)}</b>" + (f"<div {_SCROLLS}>{table}</div>" if body else "")
    )


def html_text(text: str) -> str:
    """Lines as they are, the unindented ones in bold, which scroll if they are many."""
    lines = (
        markup(line) if line.startswith(" ") else f"<b>{markup(line)}</b>"
        for line in text.split("\n")
    )
    body = "\n".join(lines)
    return html_block(f'<div {_SCROLLS}><pre style="white-space:pre-wrap">{body}</pre></div>')


def html_block(content: str) -> str:
    # Notebooks would typeset whatever lies between two dollar signs.
    return f'<div class="tex2jax_ignore mathjax_ignore">{content}</div>'
