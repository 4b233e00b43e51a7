"""The rules for the names of modules and classes."""

import ast
from collections import defaultdict
from pathlib import Path

ROOT = Path(__file__).parents[1]
# Stored pickles name it.
KEPT = ROOT / "jaxgraph" / "_row_sparse" / "_array.py"
FILES = [file for top in ("jaxgraph", "ops", "partition") for file in (ROOT / top).rglob("*.py")]


def test_only_the_first_private_step_of_a_path_has_an_underscore():
    for file in set(FILES) - {KEPT}:
        steps = [step for step in file.relative_to(ROOT).parts if not step.startswith("__")]
        is_public_package = file.name.startswith("__") and not any("_" in s[:1] for s in steps)
        assert sum(step.startswith("_") for step in steps) == (not is_public_package), file


def test_a_class_name_has_one_meaning():
    places = defaultdict(list)
    for file in FILES:
        for node in ast.parse(file.read_text(encoding="utf-8")).body:
            if isinstance(node, ast.ClassDef):
                places[node.name.lstrip("_")].append(str(file.relative_to(ROOT)))
    assert len(places) > 50
    assert not {name: files for name, files in places.items() if len(files) > 1}
