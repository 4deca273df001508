"""Builds an op so that inference loses less of what exporters' idioms say of the batch."""

from __future__ import annotations

from collections.abc import Sequence

import attrs

from mlrt.batching.batch_axis.states import counts_rows
from mlrt.ir.builder import Builder
from mlrt.ir.graph import Op, Value
from mlrt_ops.core import dims, dtypes, index_expr
from mlrt_ops.core.dims import UNKNOWN, Shape
from mlrt_ops.core.kernel import Kernel
from mlrt_ops.core.types import TensorType

_END = 2**31 - 1  # TensorFlow's way to write "to the end".


def column(op: Op, parts: Sequence[Value], join: Op) -> Value | None:
    """The part that `op` takes out again, if `join` put index columns side by side."""
    if op.name != "np.getitem" or join.attributes.get("axis") != -1:
        return None
    columns = all(getattr(part.type, "shape", ())[-1:] == (1,) for part in parts)
    match index_expr.parse(op.attributes["key"]):
        case (first, int(index)) if first is ... and columns and 0 <= index < len(parts):
            return parts[index] if parts[index].type.dtype == op.results[0].type.dtype else None  # type: ignore[union-attr]
    return None


def rebuilt(builder: Builder, op: Op, kernel: Kernel, operands: Sequence[Value]) -> Op:
    given = dict(op.attributes)
    known: list[Shape] = [getattr(value.type, "values", None) or () for value in operands]
    counts = any(counts_rows(size) for sizes in known for size in sizes)
    if given.get("copy_zeros"):  # An empty request is never batched, so a symbol is not 0.
        sizes = kernel.resolve([value.type for value in operands], given)[1]["shape"]
        given["copy_zeros"] = not isinstance(sizes, tuple) or 0 in sizes
    if kernel.name == "nn.slice" and "ends" in given:
        given["ends"] = tuple(2**63 - 1 if end >= _END else end for end in given["ends"])
    if counts and kernel.name == "np.astype" and given["dtype"] in (dtypes.I64, "int32"):
        # Inference follows sizes in 64 bits only, and a reshape keeps them.
        kernel_name, given = "np.reshape", {"shape": operands[0].type.shape}  # type: ignore[union-attr]
        builder.emit(kernel_name, operands, given, op.location)
        return builder.ops.pop()
    (result,) = builder.emit(kernel, operands, given, op.location)
    if (
        counts
        and kernel.name in ("nn.divide", "np.floor_divide")
        and list(map(len, known)) == [1, 1]
    ):
        quotient = dims.exact_quotient(known[0][0], known[1][0])
        if isinstance(result.type, TensorType) and quotient is not UNKNOWN:
            result.type = attrs.evolve(result.type, values=(quotient,))
    return builder.ops.pop()
