"""How graphs, reports and row-sparse arrays show in a terminal and in a notebook."""

from xml.etree import ElementTree

import jax
import jax.numpy as jnp
import numpy as np
from IPython.lib.pretty import pretty

import jaxgraph as jg
from jaxgraph import partition, sparse

X = np.ones(3, np.float32)
HOSTILE = "<script>\"&'\\\x1b[2J é"


def table(shown):
    rows = ElementTree.fromstring(shown._repr_html_()).iter("tr")
    return [[(cell.text or "").replace("\xa0", " ") for cell in row] for row in rows]


def chain(x):
    for _ in range(300):
        x = jax.lax.cos(jax.lax.sin(x))
    return x


def test_a_graph_is_a_table_of_its_nodes():
    def model(x):
        with jg.annotate(__tag__=HOSTILE):
            y = jax.nn.relu(x * 2)
        return jax.lax.scan(lambda h, _: (jnp.sin(h), None), y, length=2)[0]

    graph = jg.trace(model, X)
    rows = table(graph)[1:]
    assert [row[:4] for row in rows] == [
        ["%0", "input", "", "f32[3]"],
        ["%1", "mul", "%0 2.0", "f32[3]"],
        ["%2", "relu", "%1", "f32[3]"],
        ["%3", "scan", "%2", "f32[3]"],
        ["%4", "  input", "", "f32[3]"],
        ["%5", "  sin", "%4", "f32[3]"],
        ["", "  output", "%5", ""],
        ["", "output", "%3", ""],
    ]
    assert rows[1][4].startswith("test_display.py:")
    assert rows[1][4].endswith('tag="<script>"&\'\\\\x1b[2J é"')
    assert [line.split() for line in str(graph).split("\n")[2:]] == [
        " ".join(row).split() for row in rows
    ]
    assert pretty(graph) == str(graph)
    assert pretty([graph]) == "[<Graph: 3 nodes, 0 regions, 0 notes>]"


def test_big_graphs_and_reports_are_abridged():
    graph = jg.trace(chain, X)
    assert len(str(graph).split("\n")) == 43 and "562 more rows" in str(graph)
    assert len(table(graph)) == 202
    backend = partition.Backend("<b>", partition.by_op("sin"))
    report = partition.split(backend)(graph).report()
    assert len(repr(report).split("\n")) == 81 and "print the report" in repr(report)
    assert "<b>_150 " in str(report) and "<b>_150 " not in repr(report)
    assert "".join(ElementTree.fromstring(report._repr_html_()).itertext()) == report


def test_a_row_sparse_shows_its_slots():
    small = sparse.RowSparse([[1.5, 2.0], [0.0, 0.0], [3.0, 4.0]], [2, 5, 0], shape=(5, 2))
    assert [line.split() for line in str(small).split("\n")[2:]] == [
        ["2", "1.5", "2"],
        ["0", "3", "4"],
    ]
    big = sparse.RowSparse(np.ones((1000, 64), jnp.bfloat16), np.arange(1000), (10**6, 64))
    rows = table(big)
    assert rows[9] == ["... 990 more"] and rows[-1][0] == "999" and len(rows[-1][1]) < 80

    def show_without_values(array):
        assert str(array) == repr(array) and table(array) == []

    jax.eval_shape(show_without_values, small)
    show_without_values(jax.eval_shape(lambda: small))
    show_without_values(jax.tree.map(lambda x: x[None], small))


def test_a_sparse_report_lists_dense_tables_first():
    def loss(params, ids):
        return sum(table[ids].sum() for table in params.values()) + params[HOSTILE].sum()

    params = {name: np.ones((8, 2), np.float32) for name in [HOSTILE, *map(str, range(60))]}
    report = sparse.value_and_grad(loss).report(params, np.arange(2))
    rows = table(report)
    assert "<script>" in rows[1][0] and rows[1][1] == "dense" and "reduce_sum" in rows[1][2]
    assert [row[1] for row in rows[2:]] == ["sparse"] * 60
    assert len(str(report).split("\n")) == 61 and len(repr(report).split("\n")) == 41
