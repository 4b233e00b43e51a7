"""The lookups in a graph that is already differentiated, and the gradients that they leave.

`candidates` guesses the tables, and `straighten` opens the calls that hide them. `reads` proves
that a value is read only by the row, and `sums` that one is zero but for some rows. `runner` runs
the graph without ever making either kind whole, in the order that `schedule` finds.
"""

from .addresses import RowIds
from .reads import Reads, follow, follow_all
from .runner import RowTerms, Runner, joined
from .schedule import Deadlock, Task, in_order, node_tasks
from .step_graph import StepGraph
from .sums import Sums, find_sums

__all__ = [
    "Deadlock",
    "Reads",
    "RowIds",
    "RowTerms",
    "Runner",
    "StepGraph",
    "Sums",
    "Task",
    "find_sums",
    "follow",
    "follow_all",
    "in_order",
    "joined",
    "node_tasks",
]
