"""Imports TensorFlow SavedModels, without TensorFlow.

`folder` finds and reads the files, and `bundle` the variables' values. `graph` gives TensorFlow's
two kinds of graph one form, `v1_control_flow` turns dataflow loops and branches into While and If,
and `pruning` finds the nodes that a result needs. `translation` then emits those nodes, inlining
every call. Variables, tables and the structure of tensor lists are resolved during the import, so
only tensors and plain lists remain in the program.
"""

from mlrt.frontends.saved_model import operators as operators  # Registers the translators.
from mlrt.frontends.saved_model.loader import load

__all__ = ["load"]
