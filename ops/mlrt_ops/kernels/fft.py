"""Discrete Fourier transforms along one axis."""

from __future__ import annotations

from typing import Any

import numpy as np

from mlrt_ops.core import axis_maps, dtypes, type_rules
from mlrt_ops.core.attributes import INT, SIZES, one_of
from mlrt_ops.core.dims import UNKNOWN, Shape
from mlrt_ops.core.dtypes import Array
from mlrt_ops.core.kernel import KernelKind, define, example, tensor_rule
from mlrt_ops.core.types import RuleError
from mlrt_ops.core.work import per_result
from mlrt_ops.gradients import fft as gradients


def _define_transform(name: str) -> None:
    def run(x: Array, n: Shape | None, axis: int, norm: str) -> Any:
        x = x.astype(dtypes.F32) if dtypes.is_extension(x.dtype) else x
        return getattr(np.fft, name)(
            x, None if n is None else type_rules.single_size("n", n), axis, norm
        )

    def shape(x: Shape, n: Shape | None, axis: int, norm: str) -> Shape:
        axis = type_rules.normalize_axis(axis, len(x))
        default_size = 2 * (x[axis] - 1) if name == "irfft" else x[axis]
        size = default_size if n is None else type_rules.single_size("n", n)
        if isinstance(size, int) and size < 1:
            raise RuleError(f"cannot transform {size} points")
        if name == "rfft":
            size = size // 2 + 1 if isinstance(size, int) else UNKNOWN
        return (*x[:axis], size, *x[axis + 1 :])

    define(
        f"np.fft.{name}",
        kind=KernelKind.LINEAR_ALGEBRA,
        run=run,
        type_rule=tensor_rule(
            shape, lambda x, **_: type_rules.probe_dtype(lambda x: run(x, (2,), 0, "backward"), x)
        ),
        attributes={
            "n": SIZES(None),
            "axis": INT(-1),
            "norm": one_of("backward", "ortho", "forward"),
        },
        work=per_result(80),
        axis_map=axis_maps.along_axis,
        gradient=gradients.fourier(name),
        examples=[example((2, 6)), example((5, 2), np.int64(7), axis=0, norm="ortho")],
    )


for _name in ("fft", "ifft", "rfft", "irfft"):
    _define_transform(_name)
