import functools
import itertools
import json

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.extend.core import check_jaxpr

import jaxgraph as jg
from jaxgraph import partition

from .graphs import as_function, random_graphs

ARGS = (np.float32(0.3), np.float32(-0.7))


def split(graph, selected, dedup=True, **settings):
    chosen = {node for node, taken in zip(graph.nodes, selected, strict=True) if taken}
    return partition.split(partition.Backend("b", chosen.__contains__, **settings), dedup)(graph)


def is_acyclic(nodes, groups):
    """By brute force: contract the groups, then peel off whatever waits for nothing."""
    name = {i: min(group) for group in groups for i in group}
    edges = {
        (name.get(p - 2, p - 2), name.get(i, i))
        for i, (_, operands) in enumerate(nodes)
        for p in operands
    }
    edges = {(a, b) for a, b in edges if a != b}
    while free := {a for a, _ in edges} - {b for _, b in edges}:
        edges = {(a, b) for a, b in edges if a not in free}
    return not edges


def groups_of(graph, result):
    return [{graph.nodes.index(node) for node in region.nodes} for region in result.regions]


@settings(max_examples=150)
@given(random_graphs(), st.booleans())
def test_fewest_regions_and_their_slots(case, dedup):
    nodes, outputs, selected = case
    graph = jg.trace(as_function(nodes, outputs), *ARGS)
    result = split(graph, selected, dedup)
    check_jaxpr(result.jaxpr.jaxpr)

    @functools.cache
    def runs(i):
        """The most separate runs of selected nodes on a path that ends at node i."""
        earlier = [p - 2 for p in nodes[i][1] if p >= 2]
        return max([+selected[i], *(runs(j) + (selected[i] and not selected[j]) for j in earlier)])

    groups = groups_of(graph, result)
    assert len(groups) == max(map(runs, range(len(nodes))))
    assert sorted(itertools.chain(*groups)) == [i for i, taken in enumerate(selected) if taken]
    assert is_acyclic(nodes, groups)
    calls = [node for node in result.nodes if node.region]
    for group, call in zip(groups, calls, strict=True):
        reads = [p for i in sorted(group) for p in nodes[i][1] if p - 2 not in group]
        outside = [p for i, (_, ps) in enumerate(nodes) if i not in group for p in ps] + outputs
        writes = sorted(p for p in outside if p - 2 in group)
        values = [*graph.inputs, *(node.outputs[0] for node in graph.nodes)]
        for side, edges in (("inputs", reads), ("outputs", writes)):
            slots = list(dict.fromkeys(edges)) if dedup else edges
            assert getattr(call.region, side) == tuple(values[p] for p in slots)
            assert len(getattr(call, side)) == len(slots)


@settings(max_examples=150)
@given(random_graphs())
def test_connected_regions_are_connected_and_cannot_grow(case):
    nodes, outputs, selected = case
    graph = jg.trace(as_function(nodes, outputs), *ARGS)
    groups = groups_of(graph, split(graph, selected, connected=True))
    edges = [{p - 2, i} for i, (_, operands) in enumerate(nodes) for p in operands]
    assert is_acyclic(nodes, groups)
    assert sum(map(len, groups)) == sum(selected)
    for group in groups:
        reached = {min(group)}
        for _ in group:
            reached = reached.union(*(edge for edge in edges if edge <= group and edge & reached))
        assert reached == group
    for a, b in itertools.combinations(groups, 2):
        if any(edge & a and edge & b for edge in edges):
            assert not is_acyclic(nodes, [a | b, *(g for g in groups if g not in (a, b))])


@settings(max_examples=150)
@given(random_graphs(), st.data())
def test_a_proposal_is_taken_exactly_when_it_is_safe(case, data):
    nodes, outputs, _ = case
    graph = jg.trace(as_function(nodes, outputs), *ARGS)
    proposals = data.draw(st.lists(st.sets(st.integers(0, len(nodes) - 1), min_size=1, max_size=3)))
    expected = []
    for group in proposals:
        if not any(group & other for other in expected) and is_acyclic(nodes, [*expected, group]):
            expected.append(group)
    selector = partition.by_groups(lambda g: [[g.nodes[i] for i in group] for group in proposals])
    result = partition.split(partition.Backend("b", selector))(graph)
    assert sorted(map(sorted, groups_of(graph, result))) == sorted(map(sorted, expected))
    assert len(result.notes) == len(nodes) - sum(map(len, expected))


@settings(max_examples=25)
@given(random_graphs(effects=True), st.booleans(), st.booleans(), st.data())
def test_values_gradients_and_effects_after_trimming(case, dedup, connected, data):
    nodes, outputs, selected = case
    log = []
    fn = as_function(nodes, outputs, log)
    graph = jg.trace(fn, *ARGS)
    dropped = data.draw(st.sets(st.sampled_from(graph.nodes), max_size=2))
    result = split(
        graph, selected, dedup, connected=connected, review=lambda r: set(r.nodes) - dropped
    )
    inside = {node for region in result.regions for node in region.nodes}
    assert inside == set(itertools.compress(graph.nodes, selected)) - dropped
    assert {note.node for note in result.notes if note.node} == set(graph.nodes) - inside

    def with_tangents(f):
        return jax.jit(lambda *args: jax.jvp(f, args, args))

    jg.verify(with_tangents(fn), with_tangents(result), *ARGS, atol=1e-5)
    jax.effects_barrier()
    assert log == [i for i, (op, _) in enumerate(nodes) if op == "debug_callback"] * 2


@pytest.mark.parametrize("dedup", [True, False])
def test_regions_recorded_from_mxnet(outside_case, dedup):
    recorded = json.loads(outside_case("mxnet_regions.json").read_text())
    compared = 0
    for case in recorded["graphs"]:
        ids = ["x", "y", *(node["id"] for node in case["nodes"])]
        nodes = [(node["op"], list(map(ids.index, node["args"]))) for node in case["nodes"]]
        graph = jg.trace(as_function(nodes, list(map(ids.index, case["outputs"]))), *ARGS)
        selected = [op in case["select"] for op, _ in nodes]
        theirs = case["dedup_on" if dedup else "dedup_off"]
        connected = split(graph, selected, dedup, connected=True)
        with jax.disable_jit():  # Hundreds of regions would each be compiled.
            np.testing.assert_allclose(connected(*ARGS), case["values"], rtol=1e-5, atol=1e-6)
        if theirs is None:
            continue
        assert len(split(graph, selected).regions) <= len(connected.regions) <= len(theirs)
        for expected in theirs:
            members = [graph.nodes[ids.index(name) - 2] for name in expected["nodes"]]
            region = graph.region(members, dedup_subgraph=dedup)
            slots = len(region.inputs), len(region.outputs)
            if dedup:  # MXNet misses some duplicates
                assert slots[0] <= expected["inputs"] and slots[1] <= expected["outputs"]
            else:
                assert slots == (expected["inputs"], expected["outputs"]), case["name"]
            compared += 1
    assert compared > 40
