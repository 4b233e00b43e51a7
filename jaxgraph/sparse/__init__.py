"""Training embedding tables at the cost of the rows touched, with the dense result."""

from jaxgraph._row_sparse import RowSparse

from ._dot import dot
from ._trainer import Trainer
from ._value_and_grad import value_and_grad

__all__ = ["RowSparse", "Trainer", "dot", "value_and_grad"]
