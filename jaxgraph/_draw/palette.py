"""Colours, for light and dark surroundings."""

import colorsys
from collections.abc import Iterable

# Mid tones, which show on both papers. Amber is kept for notes.
_FIRST_COLOURS = ("#2f81f7", "#1fa67a", "#a371f7", "#e5609e", "#17a2b8", "#7f9c1c")
_LIGHT = {
    "paper": "#ffffff",
    "card": "#ffffff",
    "ink": "#1f2328",
    "dim": "#59636e",
    "line": "#8c959f",
    "note": "#9a5b00",
    "attr": "#6f42c1",
}
_DARK = {
    "paper": "#11151b",
    "card": "#1c222b",
    "ink": "#e6edf3",
    "dim": "#a0aab5",
    "line": "#747f8b",
    "note": "#e8b44a",
    "attr": "#d2a8ff",
}

_SHAPES = """
.jg text{font:10px ui-monospace,Menlo,"DejaVu Sans Mono",Consolas,monospace;white-space:pre}
.jg .title{font-size:12px;font-weight:700}
.jg .cost{font-weight:700}
.jg .heat{fill:#e8590c}
.jg .scoped{font-style:italic}
.jg .number{text-anchor:middle}
.jg .label{paint-order:stroke;stroke-width:3;stroke-opacity:.7;stroke-linejoin:round}
.jg .tint{fill:currentColor;fill-opacity:.09;stroke:currentColor;stroke-width:1.5}
.jg .wash{fill:#808890;fill-opacity:.06}
.jg .dashed{stroke-dasharray:5 3}
.jg .edge{fill:none;stroke-width:1.2}
.jg .faint{stroke-opacity:.3}
"""
# Plain values, since many SVG viewers know no CSS variables.
_COLOURS = """
@.jg{{color:{dim}}}
@.jg text{{fill:{ink}}}
@.jg .paper{{fill:{paper}}}
@.jg .card{{fill:{card};stroke:{line}}}
@.jg .wash,@.jg .edge{{stroke:{line}}}
@.jg .arrow{{fill:{line}}}
@.jg .dim,@.jg .label{{fill:{dim}}}
@.jg .label{{stroke:{paper}}}
@.jg .note{{fill:{note}}}
@.jg .attr{{fill:{attr}}}
@.jg .noted{{stroke:{note};stroke-width:1.5}}
@.jg .owned{{stroke:currentColor}}
@.jg .slot{{fill:currentColor;stroke:currentColor}}
@.jg .hollow{{fill:{card}}}
@.jg .slot+.number{{fill:{paper};font-weight:700}}
@.jg .hollow+.number{{fill:{dim};font-weight:400}}
"""


def colours_for(backends: Iterable[str]) -> dict[str, str]:
    return {name: _colour(index) for index, name in enumerate(dict.fromkeys(backends))}


def picture_style() -> str:
    """Follows the viewer's preference."""
    light, dark = (_COLOURS.format(**theme).replace("@", "") for theme in (_LIGHT, _DARK))
    return f"{_SHAPES}{light}@media(prefers-color-scheme:dark){{{dark}}}"


def page_style() -> str:
    """Follows the class of the root element, which the page's script sets."""
    rules = _SHAPES
    for selector, theme in (("html ", _LIGHT), (".dark ", _DARK)):
        variables = ";".join(f"--{name}:{colour}" for name, colour in theme.items())
        rules += f"{selector}{{{variables}}}" + _COLOURS.format(**theme).replace("@", selector)
    return rules


def _colour(index: int) -> str:
    if index < len(_FIRST_COLOURS):
        return _FIRST_COLOURS[index]
    channels = colorsys.hls_to_rgb(index * 0.618034 % 1, 0.5, 0.55)
    return "#" + "".join(f"{round(255 * channel):02x}" for channel in channels)
