"""A train step that fits no card as it is written, so the tuned one is the reference."""

from collections.abc import Iterator

import jaxgraph as jg

from .. import decoder
from .rows import Row, Setting
from .steps import TINY, step_rows


def rows(setting: Setting) -> Iterator[Row]:
    model = decoder.BILLION if setting.is_full else TINY
    steps = {
        "tuned": decoder.tuned(model, setting.platform),
        "jg.optimize": jg.optimize(decoder.plain(model), platform=setting.platform),
    }
    group = "BILLION step" if setting.is_full else "Tiny step for BILLION"
    return step_rows(group, model, steps, setting)
