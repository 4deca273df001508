"""Imports TFLite models. Needs the `tflite` extra, which provides the flatbuffer schema.

`reader` decodes the file into the records of `schema`. `loader` then exports a function for each
entry point, `subgraph_translation` walks its operators, and the translators in `operators` emit
mlrt kernels.

The glossary in docs/architecture.md defines the project's terms.
"""

from mlrt.frontends.tflite import operators
from mlrt.frontends.tflite.loader import load

__all__ = ["load", "operators"]
