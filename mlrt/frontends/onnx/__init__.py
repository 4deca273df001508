"""Imports ONNX models.

`loader` has the entry points. `importer` walks a graph and calls a translator for each node.
The translators are in `operators`: they register with `registry`, and emit IR through `node`.

The glossary in docs/architecture.md defines the project's terms.
"""

from mlrt.frontends.onnx import operators
from mlrt.frontends.onnx.loader import convert, load

__all__ = ["convert", "load", "operators"]
