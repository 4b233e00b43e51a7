"""What a picture says, and that its boxes and edges are where they belong."""

import functools
import itertools
import json
import random
import re
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxgraph as jg
from jaxgraph import partition
from jaxgraph._draw import layout
from jaxgraph._draw.wiring import BOUNDARY

X = np.ones(3, np.float32)


def picture(graph, **options):
    return ElementTree.fromstring(jg.draw(graph, **options)._repr_svg_().encode())


def styled(svg, name):
    return [element for element in svg.iter() if name in element.get("class", "").split()]


def words(svg, name):
    return [element.text for element in styled(svg, name)]


def split(fn, *args, ops=("exp", "add"), **options):
    backend = partition.Backend("mine", partition.by_op(*ops))
    return partition.split(backend, **options)(jg.trace(fn, *args))


def connections(graph):
    """Each pair of titles of plain boxes that an edge joins, followed through every port."""
    picture = jg.draw(graph, depth=100)._picture
    after = {}
    for group, edges in picture.layouts.edges.items():
        for edge in edges:
            ends = []
            for (child, port), inner, outer in ((edge.tail, "in", "out"), (edge.head, "out", "in")):
                box = group if child == BOUNDARY else group.children[child]
                side = inner if child == BOUNDARY else outer
                ends.append((box, side, port) if box.is_group else box)
            after.setdefault(ends[0], []).append(ends[1])

    def reached(end):
        for following in after.get(end, ()):
            yield from reached(following) if isinstance(following, tuple) else [following.title]

    return {(box.title, to) for box in after if not isinstance(box, tuple) for to in reached(box)}


def test_nodes_edges_and_regions_say_what_they_are():
    def model(x):
        with jg.annotate(lr_mult=0.5):
            y = jnp.exp(x)
        return jax.nn.relu(jnp.sort(y)).astype(jnp.int8) + 7

    other = partition.Backend("other", partition.by_op("custom_jvp_call"))
    svg = picture(partition.split(other)(split(model, X)))
    assert {"exp", "sort", "relu", "args[0]", "output"} < set(words(svg, "title"))
    assert set(words(svg, "label")) == {"f32[3]", "i8[3]"}
    assert f"test_draw.py:{model.__code__.co_firstlineno + 2}" in words(svg, "dim")
    assert words(svg, "attr") == ["lr_mult=0.5"] and words(svg, "operand") == ["← 7"]
    notes = " ".join(words(svg, "note"))
    assert "left out by backend 'mine': unsupported" in notes and "would close a cycle" in notes
    colours = [g.get("color") for g in svg.iter() if len(g) and g[0].get("class") == "tint"]
    assert colours[0] == colours[2] != colours[1] and len(colours) == 3


@pytest.mark.parametrize("depth", [0, 1])
def test_slots_show_whether_they_are_deduplicated(depth):
    def model(x):
        y = x + x
        return jnp.sin(y), jnp.cos(y)

    on, off = (picture(split(model, X, dedup_subgraph=d), depth=depth) for d in (True, False))
    assert (words(on, "number"), words(off, "number")) == (["0", "0"], ["0", "1", "0", "1"])
    assert "2 in, 2 out" in words(off, "dim")
    assert len(styled(off, "edge")) - len(styled(on, "edge")) == 1 + 2 * depth


def test_weights_are_written_in_their_readers_and_share_a_port():
    def model(params, x):
        return sum((params[key] for key in params), x + X)

    svg = picture(split(model, dict.fromkeys("abcde", X), X))
    assert words(svg, "number") == ["0", "6 slots", "0"]
    assert words(svg, "operand")[:2] == ["← constant f32[3]", "← args[0]['a'] f32[3]"]


def test_edges_reach_the_right_nodes_in_loops_and_branches():
    def model(a, b, c):
        p, q, r = lax.sin(a), lax.cos(b), lax.tan(c)
        w = lax.while_loop(lambda h: lax.lt(h, p), lambda h: lax.add(h, q), r)
        s, ys = lax.scan(lambda h, x: (lax.mul(h, p), lax.neg(x)), w, jnp.arange(2.0))
        index = lax.convert_element_type(ys[0], np.int32)
        return lax.cond(index, lambda: lax.exp(s), lambda: lax.log(q)), lax.abs(ys)

    found = connections(split(model, 1.0, 2.0, 3.0, ops=("add", "mul", "exp", "cos")))
    assert found >= {("iota", "neg"), ("neg", "abs"), ("abs", "output[1]")}
    assert {pair for pair in found if pair[0] in ("sin", "cos", "tan", "add", "mul", "lt")} == {
        *[("sin", "lt"), ("cos", "add"), ("tan", "lt"), ("tan", "add")],
        *[("sin", "mul"), ("add", "mul"), ("mul", "exp"), ("cos", "log")],
    }
    assert {tail for tail, head in found if head == "output[0]"} == {"exp", "log"}


def test_flax_modules_are_groups_that_open_by_depth():
    nn = pytest.importorskip("flax.linen")

    class Net(nn.Module):
        @nn.compact
        def __call__(self, x):
            return nn.Dense(2, use_bias=False)(nn.Dense(4)(x))

    params = jax.eval_shape(Net().init, jax.random.key(0), X)
    graph = jg.trace(Net().apply, params, X)
    assert "+ Net" in words(picture(graph, depth=0), "title")
    assert "+ Dense_1" in words(picture(graph, depth=1), "title")
    assert words(picture(graph, depth=1), "scoped") == ["Dense_0"]
    assert "add" in words(picture(graph, depth=2), "title")
    gradient = jg.trace(jax.grad(lambda p: Net().apply(p, X).sum()), params)
    assert any("backward" in title for title in words(picture(gradient), "title"))


def test_a_residual_network_without_scopes_folds_into_its_blocks():
    def layer(x):
        return lax.tanh(lax.neg(lax.sin(x)))

    def network(x):
        for _ in range(16):
            x = lax.abs(lax.add(x, layer(lax.abs(layer(lax.abs(layer(x)))))))
        return x

    titles = words(picture(jg.trace(network, X)), "title")
    assert titles[1:-1] == ["+ layer x3, abs x3, add"] * 16


def tangle(x, seed, nodes):
    rng, values = random.Random(seed), [x]
    for index in range(nodes):
        with jax.named_scope(f"s{index // 40}"), jax.named_scope(f"t{index // rng.randint(5, 6)}"):
            values.append(rng.choice([lax.add, lax.mul])(*rng.choices(values[-12:], k=2)))
    return values[-3:]


@pytest.mark.parametrize("effort", [0, layout._EFFORT])
@pytest.mark.parametrize("dedup", [True, False])
def test_every_node_is_drawn_once_clear_of_boxes_and_edges(effort, dedup, monkeypatch):
    monkeypatch.setattr(layout, "_EFFORT", effort)
    graph = split(functools.partial(tangle, seed=0, nodes=150), X, dedup_subgraph=dedup)
    drawn = jg.draw(graph, depth=100)._picture
    titles = words(ElementTree.fromstring(drawn.svg().encode()), "title")
    assert titles.count("add") + titles.count("mul") == 150
    for placed in drawn.showing.values():
        for a, b in itertools.combinations(placed.children, 2):
            assert a.row != b.row or a.x + a.width < b.x or b.x + b.width < a.x
        for rect in placed.children:
            assert 0 < rect.x < rect.x + rect.width < placed.shape.width
            assert 0 < rect.y < rect.y + rect.height < placed.shape.height
        for row, x in (place for route in placed.routes if route for place in route.passes):
            assert not any(r.row == row and r.x < x < r.x + r.width for r in placed.children)


def test_a_big_graph_starts_small_and_its_page_holds_everything(tmp_path):
    graph = jg.trace(lambda x: functools.reduce(lambda h, _: lax.sin(h), range(1500), x), X)
    assert len(styled(picture(graph), "card")) <= 40
    assert words(picture(graph, depth=9), "title").count("sin") == 1500  # over 65,535 points tall
    jg.draw(graph).save(tmp_path / "graph.html")
    assert (tmp_path / "graph.html").read_text(encoding="utf-8").count(">sin</text>") == 1500


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: None,
        lambda x: (x, x, 1.0),
        lambda x: {"all": [x] * 20, "new": [-x] * 20},
        lambda x: lax.cond(True, lambda: None, lambda: jax.debug.print("{}", x)),
        lambda x: lax.scan(lambda h, _: (h, 1.0), x, length=0),
        lambda x: jax.random.normal(jax.random.key(0)),
        lambda x: jax.new_ref(x)[...],
    ],
)
def test_odd_graphs_draw(fn):
    for graph in (jg.trace(fn, X), jg.Graph.from_jaxpr(jax.make_jaxpr(fn)(X))):
        assert len(styled(picture(graph, depth=9), "title")) > len(graph.nodes)
        assert "iframe" in jg.draw(graph)._repr_html_()


@pytest.mark.parametrize(
    ("name", "shown"),
    [
        ("</script><script>x()</script>", None),
        ("<!--<script>]]>&amp;{0}", None),
        ("\"'\\N\\", None),
        ("é漢字🙂", None),
        ("a\n\0\x1b\u202e\ufffe", "a\\n\\x00\\x1b\\u202e\\ufffe"),
    ],
)
def test_names_stay_text(name, shown, tmp_path):
    def model(x):
        with jax.named_scope(name), jg.annotate(__a__=name):
            return -x[name]

    graph = jg.trace(model, {name: X})
    graph = graph.replace({(region := graph.region(graph.nodes, name="r", backend=name)): region})
    graph = graph.with_notes(jg.Note(name), jg.Note(name, graph.nodes[0]))
    svg, shown = picture(graph), shown or name
    assert words(svg, "attr") == [f'a="{shown}"'] and words(svg, "scoped") == [shown]
    assert words(svg, "note") == [shown, shown]
    jg.draw(graph).save(tmp_path / "graph.html")
    page = (tmp_path / "graph.html").read_text(encoding="utf-8")
    assert (page.count("<script"), page.count("</script"), page.count("<!--")) == (2, 2, 0)
    assert json.loads(re.search(r'json">(.*?)</script>', page)[1])["boxes"]
    assert not re.search(r"https?://(?!www.w3.org/2000/svg)|\b(src|href)=", page)


def test_bad_input_names_the_line_and_the_cure(tmp_path):
    graph = jg.trace(lax.sin, X)
    with pytest.raises(jg.GraphError, match=r"test_draw.py:\d+ passes a function .* jg.trace"):
        jg.draw(lax.sin)
    with pytest.raises(jg.GraphError, match=r"depth=-1 .* 0 or more"):
        jg.draw(graph, depth=-1)
    drawing = jg.draw(graph)
    with pytest.raises(jg.GraphError, match=r"test_draw.py:\d+.*must end in .svg"):
        drawing.save(tmp_path / "graph.png")
    with pytest.raises(jg.GraphError, match="Give a path"):
        drawing.save(None)
    with pytest.raises(FileNotFoundError, match=r"Create the folder .*missing"):
        drawing.save(tmp_path / "missing" / "graph.svg")
    (tmp_path / "folder.svg").mkdir()
    with pytest.raises(OSError, match="Choose a file"):
        drawing.save(tmp_path / "folder.svg")


def test_it_needs_no_program_and_loads_graphviz_late(tmp_path):
    script = (
        "import os, sys, jaxgraph as jg; assert 'pygraphviz' not in sys.modules;"
        "os.environ['PATH'] = ''; jg.draw(jg.trace(abs, 1.0)).save(sys.argv[1])"
    )
    command = [sys.executable, "-c", script, tmp_path / "graph.svg"]
    done = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parents[2])
    assert done.returncode == 0 and "Fontconfig" not in done.stderr, done.stderr
    assert "abs" in words(ElementTree.parse(tmp_path / "graph.svg"), "title")
