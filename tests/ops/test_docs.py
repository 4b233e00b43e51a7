"""The docstring examples and the manual's snippets run as written."""

import doctest
import re
from pathlib import Path

from jaxgraph.ops import _corner


def test_docstring_examples():
    failed, attempted = doctest.testmod(_corner)
    assert attempted and not failed


def test_manual_snippets():
    manual = (Path(__file__).parents[2] / "docs" / "corner-pooling.md").read_text()
    snippets = re.findall(r"```python\n(.*?)```", manual, re.DOTALL)
    assert snippets
    exec("\n".join(snippets), {})
