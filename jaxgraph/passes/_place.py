"""The pass that runs each `ctx_group` on its own device."""

import dataclasses
import itertools
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import jax
from jax.extend.core import Literal, Var

from jaxgraph._attrs import annotate
from jaxgraph._compose import ENGINES, Reach
from jaxgraph._core import Graph, Node, Note, Region
from jaxgraph._errors import GraphError, did_you_mean
from jaxgraph._jax.equations import ends_or_starts_ref, moves_between_devices, replay
from jaxgraph._jax.source import current_line, short
from jaxgraph._jax.types import Value, is_ref
from jaxgraph._transform import Pass, Transformed

from ._devices import Device, assign_devices, groups_of, notes_on_gathering

# Their regions could hold nodes of several groups.
_GROUP_BLIND = ("attention", "blockwise", "bfloat16", "channels_last", "rematerialize", *ENGINES)
_UNDER_JIT = (
    "it is placed on devices with passes.place, and a jit, scan or other trace around it would "
    "run it as one program on one device. Call it, or jax.grad of it, outside jit: each region is "
    "compiled already. To inspect it, use its .graph(*args)."
)


def place(groups: Mapping[str, Device]) -> Pass:
    """A pass that runs each `ctx_group` as compiled regions on the device that `groups` gives.

    Unmarked nodes follow their neighbours, and a value moves at most once to each device. Call
    the result outside `jit`; `grad` and `vmap` work.

    >>> marked = annotate(ctx_group="head")(jnp.negative)
    >>> device = jax.devices()[-1]
    >>> transform(marked, place({"head": device}))(1.0).devices() == {device}
    True
    """
    if not isinstance(groups, Mapping) or not all(
        isinstance(name, str) and isinstance(device, jax.Device) for name, device in groups.items()
    ):
        raise GraphError(
            f"place at {short(current_line())} got {groups!r}. Give a dict from each ctx_group to "
            "one device, such as {'encoder': jax.devices()[0]}."
        )
    groups = _DeviceGroups(groups)

    @Reach("place", "passes.place", precedes=_GROUP_BLIND)
    def place_pass(graph: Graph) -> Graph:
        present = {group for node in graph.nodes for group in groups_of(node)}
        notes = [
            Note(
                f"No node is in ctx_group {name!r}.{did_you_mean(name, present)} "
                "Open jg.annotate(ctx_group=...) inside the function."
            )
            for name in groups
            if name not in present
        ]
        if not present:
            return graph.with_notes(*notes)
        devices = assign_devices(graph, groups)
        notes += notes_on_gathering(graph, devices)
        whole = graph.region(graph.nodes)
        graph = graph.replace({whole: partial(_run_in_stages, graph, whole, devices)})
        graph = graph.replace({region: region for region in _stages(graph)})
        return dataclasses.replace(graph, _not_traceable=_UNDER_JIT).with_notes(*notes)

    return place_pass


class _DeviceGroups(dict[str, Device]):
    """A device cannot be pickled, so it is stored as its platform and number."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _find_devices, ({name: (d.platform, d.id) for name, d in self.items()},)


def _find_devices(stored: Mapping[str, tuple[str, int]]) -> _DeviceGroups:
    platforms = {platform for platform, _ in stored.values()}
    present = {(d.platform, d.id): d for platform in platforms for d in jax.devices(platform)}
    if missing := set(stored.values()) - present.keys():
        raise GraphError(f"This pickle places nodes on {sorted(missing)}, which JAX lacks here.")
    return _DeviceGroups({name: present[key] for name, key in stored.items()})


def place_arguments(placed: Transformed[..., Any], /, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
    """`args`, with each array on the device that first uses it in `placed(*args, **kwargs)`.

    Do this once for the parameters, so that they do not travel on every step.
    """
    if not hasattr(placed, "graph") or not (graph := placed.graph(*args, **kwargs))._not_traceable:
        raise GraphError(
            f"place_arguments at {short(current_line())} got a function that places nothing. Pass "
            "the result of jg.transform(fn, passes.place(...)), for an fn with ctx_group marks."
        )
    homes: dict[int, Device] = {}
    for node in graph.nodes:
        if moves_between_devices(node.eqn):
            homes.setdefault(id(node.inputs[0]), node.params["devices"][0])

    def put(array: Any, value: object) -> Any:
        return jax.device_put(array, homes[id(value)]) if id(value) in homes else array

    assert graph._templates, "a transformed function's graph is traced, so it knows its arguments"
    return tuple(jax.tree.map(put, args, graph._templates[0].fill(graph.inputs)[0]))


def _run_in_stages(graph: Graph, whole: Region, devices: Sequence[Device], *inputs: Any) -> Any:
    """Run the nodes with the transfers between them, each node tagged with its device."""
    # Each node runs in the earliest stage that it can, so that the devices overlap.
    stages: list[int] = []
    for position, earlier in enumerate(graph._predecessors):
        steps = (stages[p] + (devices[p] != devices[position]) for p in earlier)
        stages.append(max(steps, default=0))
    marked = (device for node, device in zip(graph.nodes, devices, strict=True) if groups_of(node))
    rank = {device: index for index, device in enumerate(dict.fromkeys(marked))}
    order = sorted((stage, rank[devices[p]], p) for p, stage in enumerate(stages))
    copies = _Copies(whole, inputs)
    for _, stage in itertools.groupby(order, lambda item: item[:2]):
        positions = [position for *_, position in stage]
        nodes, device = [graph.nodes[p] for p in positions], devices[positions[0]]
        made = {value for node in nodes for value in node.outputs}
        needed = [
            (v, n) for n in nodes for v in n.inputs if not (isinstance(v, Literal) or v in made)
        ]
        for value, node in needed:
            copies.on(value, device, node)
        with annotate(__device__=str(device)):
            for node in nodes:
                results = replay(node.eqn, [copies.on(v, device, node) for v in node.inputs])
                # The function's own transfer may have taken its result anywhere.
                moved = moves_between_devices(node.eqn)
                copies.add(node.outputs, results, None if moved else device)
        if not needed:  # with no operand to follow, its program runs on the default device
            copies.pin([value for value in whole.outputs if value in made], device)
    return [copies.first(value) for value in whole.outputs]


class _Copies:
    """Each value on each device that has needed it. The key None is wherever an input came."""

    def __init__(self, region: Region, inputs: Sequence[Any]) -> None:
        self._constants = region.constants
        self._copies: dict[Var, dict[Device, Any]] = {}
        self.add(region.inputs, inputs, None)

    def add(self, values: Sequence[Var], arrays: Sequence[Any], device: Device) -> None:
        self._copies.update((v, {device: x}) for v, x in zip(values, arrays, strict=True))

    def pin(self, values: Sequence[Var], device: Device) -> None:
        self.add(values, [jax.device_put(self.first(value), device) for value in values], device)

    def first(self, value: Var) -> Any:
        return next(iter(self._copies[value].values()))

    def on(self, value: Value, device: Device, reader: Node) -> Any:
        if isinstance(value, Literal):
            return value.val
        copies = self._copies[value]
        if device not in copies:
            # Naming the source sends each cotangent back there, to be summed on one device.
            source = next(filter(None, copies), None)
            if is_ref(value) and source:
                raise GraphError(
                    f"{reader} on {device} uses a Ref that is used on {source}. A Ref cannot move: "
                    "put all its uses in one group."
                )
            if is_ref(value):
                copies[device] = copies[None]
            elif value in self._constants:
                with jax.core.eval_context():
                    copies[device] = jax.device_put(self._constants[value], device)
            else:
                copies[device] = jax.device_put(copies[source], device, src=source)
        return copies[device]


def _stages(graph: Graph) -> list[Region]:
    def device_of(node: Node) -> object:
        stays_out = moves_between_devices(node.eqn) or ends_or_starts_ref(node.eqn)
        return None if stays_out else node.attrs.get("device")

    runs = [(key, list(run)) for key, run in itertools.groupby(graph.nodes, device_of) if key]
    return [
        graph.region(run, name=f"stage_{index}", backend=str(device))
        for index, (device, run) in enumerate(runs)
    ]
