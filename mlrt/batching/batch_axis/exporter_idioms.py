"""Rewrites idioms of model exporters so that type inference keeps track of the batch size.

The rewritten ops serve the analysis only, and never run.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import attrs

from mlrt.batching.batch_axis.states import depends_on_batch_size
from mlrt.ir.builder import Builder
from mlrt.ir.graph import Op, Value
from mlrt_ops.core import dims, dtypes, index_expr, types
from mlrt_ops.core.dims import UNKNOWN, Shape
from mlrt_ops.core.kernel import Kernel
from mlrt_ops.core.types import TensorType
from mlrt_ops.kernels.casts import ASTYPE
from mlrt_ops.kernels.elementwise import FLOOR_DIVIDE, TRUNCATING_DIVIDE
from mlrt_ops.kernels.getitem_setitem import GETITEM
from mlrt_ops.kernels.layout import RESHAPE
from mlrt_ops.kernels.slicing import SLICE

_TENSORFLOW_END = 2**31 - 1  # TensorFlow's way to write "to the end".


def extracted_column(op: Op, concatenation: Op, columns: Sequence[Value]) -> Value | None:
    """Return `columns[i]` if `op` is `concatenate(columns, -1)[..., i]` on columns of width 1.

    GatherND's indices are built that way, and taken apart again when it is imported.
    """
    if op.definition is not GETITEM or concatenation.attributes.get("axis") != -1:
        return None
    if not all(types.shape_of(column.type)[-1:] == (1,) for column in columns):
        return None
    match index_expr.parse(op.attributes["key"]):
        case (first, int(index)) if first is ... and 0 <= index < len(columns):
            column = columns[index]
            return column if column.type.dtype == op.results[0].type.dtype else None  # type: ignore[union-attr]
    return None


def rebuild_op(builder: Builder, op: Op, kernel: Kernel, operands: Sequence[Value]) -> Op:
    """Return a copy of `op` on `operands`, with new types. `builder` does not keep the copy."""
    attributes = _simplify_attributes(op, kernel, operands)
    elements: list[Shape] = [getattr(value.type, "values", None) or () for value in operands]
    on_batch_size = any(depends_on_batch_size(size) for sizes in elements for size in sizes)
    if on_batch_size and kernel is ASTYPE and attributes["dtype"] in (dtypes.I64, "int32"):
        # Inference follows sizes in 64 bits only, and a reshape keeps them.
        kernel, attributes = RESHAPE, {"shape": operands[0].type.shape}  # type: ignore[union-attr]
    (result,) = builder.emit(kernel, operands, attributes, op.location)
    divides = kernel in (TRUNCATING_DIVIDE, FLOOR_DIVIDE)
    if on_batch_size and divides and list(map(len, elements)) == [1, 1]:
        quotient = dims.exact_quotient(elements[0][0], elements[1][0])
        if isinstance(result.type, TensorType) and quotient is not UNKNOWN:
            result.type = attrs.evolve(result.type, values=(quotient,))
    return builder.ops.pop()


def _simplify_attributes(op: Op, kernel: Kernel, operands: Sequence[Value]) -> dict[str, Any]:
    """Return the op's attributes, in an equivalent form from which inference learns more."""
    attributes = dict(op.attributes)
    if kernel is RESHAPE and attributes.get("copy_zeros"):
        # An empty request is never batched, so a symbolic size is not 0.
        sizes = kernel.resolve([value.type for value in operands], attributes)[1]["shape"]
        attributes["copy_zeros"] = not isinstance(sizes, tuple) or 0 in sizes
    if kernel is SLICE and "ends" in attributes:
        ends = attributes["ends"]
        attributes["ends"] = tuple(2**63 - 1 if end >= _TENSORFLOW_END else end for end in ends)
    return attributes
