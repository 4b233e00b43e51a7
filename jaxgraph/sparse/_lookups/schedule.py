"""An order for a graph's nodes in which lookups wait for each other, to be served together."""

from collections.abc import Callable, Collection, Hashable, Iterable
from typing import Any, NamedTuple

from jaxgraph._analysis import index
from jaxgraph._core import Graph
from jaxgraph._jax.equations import is_ordered
from jaxgraph._jax.types import variables

from .reads import Reads


class Task(NamedTuple):
    work: Any
    """A node, or something of the caller's. None stands for serving the lookups that wait."""
    needs: Collection[Hashable] = ()
    gives: Collection[Hashable] = ()
    gives_later: Collection[Hashable] = ()
    """What is there once the lookups have been served."""


class Deadlock(Exception):
    """Some tasks wait for each other."""


def node_tasks(
    graph: Graph, reads: Reads, is_given: Callable[[Any], bool] = lambda _: True
) -> list[Task]:
    """A task for each live node. It gives the node itself, and its results that are `is_given`."""
    tasks, last_effect = [], list[Hashable]()
    for node in index(graph).live:
        needs: list[Hashable] = [*variables(node.inputs)]
        if is_ordered(node.eqn):
            needs, last_effect = [*needs, *last_effect], [node]
        now = [x for x in node.outputs if x not in reads.fetched and is_given(x)]
        tasks.append(
            Task(node, needs, [node, *now], [x for x in node.outputs if x in reads.fetched])
        )
    return tasks


def in_order(graph: Graph, tasks: Iterable[Task]) -> list[Any]:
    """The `work` of the tasks, each after what it needs. Raises `Deadlock`."""
    ready: set[Hashable] = {*graph.inputs, *graph._closed_over}
    waiting, order, promised = list(tasks), [], list[Hashable]()
    while waiting or promised:
        blocked = []
        for task in waiting:
            if ready.issuperset(task.needs):
                order.append(task.work)
                ready.update(task.gives)
                promised += task.gives_later
            else:
                blocked.append(task)
        if len(blocked) == len(waiting):
            if not promised:
                raise Deadlock
            order.append(None)
            ready.update(promised)
            promised = []
        waiting = blocked
    return order
