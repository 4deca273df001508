"""NumPy's convolution and cross-correlation of two vectors."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from mlrt_ops.core import dims, type_rules
from mlrt_ops.core.attributes import Attributes, one_of
from mlrt_ops.core.dims import Shape
from mlrt_ops.core.dtypes import Array
from mlrt_ops.core.kernel import KernelKind, define, example, tensor_rule
from mlrt_ops.core.types import RuleError, TensorType
from mlrt_ops.core.work import Work, traffic
from mlrt_ops.gradients import conv as gradients
from mlrt_ops.host import blas


def _shape(a: Shape, v: Shape, mode: str) -> Shape:
    type_rules.require_vectors(a, v)
    if 0 in (*a, *v):
        raise RuleError("neither operand can be empty")
    total, shorter = a[0] + v[0], dims.minimum(a[0], v[0])
    return ({"full": total - 1, "same": total - shorter, "valid": total - 2 * shorter + 1}[mode],)


def _work(operands: Sequence[TensorType], result: TensorType, attributes: Attributes) -> Work:
    a, v = operands
    return Work(a.size * v.size * 10 + (a.size + v.size) * 40, 2 * traffic(a, v), "matrix")


def _define_correlation(function: Any) -> None:
    def run(a: Array, v: Array, mode: str) -> Any:
        if min(a.size, v.size) < blas.THREADLESS_ELEMENTS:
            return function(a, v, mode)
        with blas.one_thread:
            return function(a, v, mode)

    define(
        f"np.{function.__name__}",
        kind=KernelKind.WINDOW,
        run=run,
        type_rule=tensor_rule(_shape, lambda a, v, mode: type_rules.probe_dtype(function, a, v)),
        arity=(2, 2),
        attributes={"mode": one_of("full", "same", "valid")},
        work=_work,
        gradient=gradients.convolve_or_correlate(function is np.correlate),
        examples=[example((3,), (6,), mode=mode) for mode in ("full", "same", "valid")],
    )


_define_correlation(np.convolve)
_define_correlation(np.correlate)
