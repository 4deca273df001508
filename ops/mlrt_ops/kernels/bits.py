"""Packs booleans into bytes, and unpacks them, along the last axis."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from mlrt_ops.core import axis_maps, dtypes, type_rules
from mlrt_ops.core.attributes import one_of
from mlrt_ops.core.dims import UNKNOWN, Shape, ceil_div
from mlrt_ops.core.dtypes import Array, DType
from mlrt_ops.core.kernel import KernelKind, define, example, tensor_rule
from mlrt_ops.core.work import per_operand


def _packed_shape(x: Shape, bitorder: str) -> Shape:
    type_rules.normalize_axis(-1, len(x))
    return (*x[:-1], ceil_div(x[-1], 8) if isinstance(x[-1], int) else UNKNOWN)


def _unpacked_shape(x: Shape, bitorder: str) -> Shape:
    return (*x[:-1], x[type_rules.normalize_axis(-1, len(x))] * 8)


def _define_bit_kernel(function: Callable[..., Array], shape: Callable[..., Shape]) -> None:
    def dtype(x: DType, bitorder: str) -> DType:
        return type_rules.probe_dtype(function, x)

    define(
        f"np.{function.__name__}",
        kind=KernelKind.CODING,
        run=lambda x, bitorder: function(x, -1, bitorder=bitorder),
        type_rule=tensor_rule(shape, dtype),
        attributes={"bitorder": one_of("big", "little")},
        work=per_operand(2),
        axis_map=axis_maps.along_last_axis,
        examples=[example(np.eye(2, 9, dtype=dtypes.BY_NAME["ui8"]))],
    )


_define_bit_kernel(np.packbits, _packed_shape)
_define_bit_kernel(np.unpackbits, _unpacked_shape)
