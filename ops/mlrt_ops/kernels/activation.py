"""Activation functions. Floats narrower than float32 are computed in float32."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from mlrt_ops.core import axis_maps, dtypes, transcendental, type_rules
from mlrt_ops.core.attributes import FLOAT, Attributes, Kind, one_of
from mlrt_ops.core.axis_maps import AxisMapRule
from mlrt_ops.core.dims import Shape
from mlrt_ops.core.dtypes import Array
from mlrt_ops.core.kernel import Example, Gradient, Kernel, KernelKind, define, example, tensor_rule
from mlrt_ops.core.scalar_expr import Expr, Unsupported
from mlrt_ops.core.types import RuleError, TensorType
from mlrt_ops.core.work import Work, WorkRule, per_result, traffic
from mlrt_ops.gradients import activation as gradients

_NATIVE_CALL_FLOPS = 48_500  # As long as one call of native code takes.
_ANY_MATRIX = example((2, 3))
_TANH_SCALE = math.sqrt(2 / math.pi)
# The cost of erf for each element.
_ERF_FLOPS = 12
_ERF_FLOPS_BY_ITEMSIZE = {1: 700, 8: 40}  # For the dtype sizes that are slower.
_GELU_CUBIC = 0.044715  # The coefficient of x**3 in the tanh approximation.


def define_float_kernel(
    name: str,
    run: Callable[..., Any],
    *,
    work: WorkRule,
    scalar_expr: Callable[..., Expr],
    gradient: Gradient,
    kind: KernelKind = KernelKind.ELEMENTWISE,
    shape: Callable[..., Shape] = type_rules.same_shape,
    arity: tuple[int, int] = (1, 1),
    attributes: Mapping[str, Kind] | None = None,
    axis_map: AxisMapRule = axis_maps.elementwise,
    examples: Sequence[Example] = (_ANY_MATRIX,),
) -> Kernel:
    """Define a kernel on floats of one dtype. `run` never sees a dtype narrower than float32."""

    def run_widened(x: Array, *others: Array, **attributes: Any) -> Any:
        type_rules.require_one_float(x.dtype, *(other.dtype for other in others))
        wide = run(*map(dtypes.widen, (x, *others)), **attributes)
        return wide.astype(x.dtype, copy=False)

    def prepare(x: TensorType, *others: TensorType, **attributes: Any) -> Any:
        return functools.partial(run, **attributes) if x.rank and x.dtype.itemsize >= 4 else None

    return define(
        name,
        kind=kind,
        run=run_widened,
        type_rule=tensor_rule(shape, type_rules.require_one_float),
        arity=arity,
        attributes=attributes or {},
        work=work,
        scalar_expr=scalar_expr,
        widens_float16=True,
        prepare=prepare,
        axis_map=axis_map,
        gradient=gradient,
        examples=examples,
    )


def _erf(x: Array) -> Array:
    return np.fromiter(map(math.erf, x.flat), x.dtype, x.size).reshape(x.shape)


def _erf_work(operands: Sequence[TensorType], result: TensorType, attributes: Attributes) -> Work:
    """The work of a kernel that needs erf, which NumPy lacks.

    `_erf` loops in Python, so a hundred elements take as long as a call of native code. Counting
    that call in makes the planner choose native code from about that size.
    """
    flops = _ERF_FLOPS_BY_ITEMSIZE.get(result.dtype.itemsize, _ERF_FLOPS)
    return Work(result.size * flops + _NATIVE_CALL_FLOPS, traffic(*operands, result))


def _gelu(x: Any, approximate: str, erf: Any = _erf, tanh: Any = np.tanh) -> Any:
    """GELU of an array or, with other `erf` and `tanh` functions, of a scalar expression."""
    if approximate == "tanh":
        return x * 0.5 * (tanh((x + x * x * x * _GELU_CUBIC) * _TANH_SCALE) + 1)
    return x * 0.5 * (erf(x * math.sqrt(0.5)) + 1)


def _root(x: Array, degree: float) -> Any:
    return np.sqrt(x) if degree == 2 else np.power(x, 1 / degree)


def _root_expr(x: Expr, degree: float) -> Expr:
    if degree not in (1, 2):
        raise Unsupported("native code takes only first and second roots")
    return x.apply("sqrt") if degree == 2 else x


def _root_shape(x: Shape, degree: float) -> Shape:
    if not degree:
        raise RuleError("a root cannot have degree 0")
    return x


def _root_work(operands: Sequence[TensorType], result: TensorType, attributes: Attributes) -> Work:
    return per_result(4 if attributes["degree"] in (1, 2) else 60)(operands, result, attributes)


define_float_kernel(
    "nn.root",  # x ** (1 / degree), the last step of a norm. Its gradient at 0 is 0.
    _root,
    shape=_root_shape,
    attributes={"degree": FLOAT(2.0)},
    work=_root_work,
    scalar_expr=_root_expr,
    gradient=gradients.ROOT,
    examples=[example((2, 3)), example((2, 3), degree=3.0)],
)
define_float_kernel(
    "nn.erf", _erf, work=_erf_work, scalar_expr=transcendental.erf, gradient=gradients.ERF
)
define_float_kernel(
    "nn.sigmoid",
    lambda x: 1 / (np.exp(-x) + 1),
    work=per_result(12),
    scalar_expr=transcendental.sigmoid,
    gradient=gradients.SIGMOID,
)
define_float_kernel(
    "nn.gelu",
    _gelu,
    work=_erf_work,
    attributes={"approximate": one_of("none", "tanh")},
    scalar_expr=lambda x, approximate: _gelu(
        x, approximate, transcendental.erf, transcendental.tanh
    ),
    gradient=gradients.GELU,
    examples=[example((2, 3)), example((2, 3), approximate="tanh")],
)
define(
    "nn.relu",
    kind=KernelKind.ELEMENTWISE,
    run=lambda x: np.maximum(x, x.dtype.type(0)),
    type_rule=tensor_rule(type_rules.same_shape, lambda x: type_rules.require_numeric(x)[0]),
    work=per_result(1),
    scalar_expr=lambda x: x.maximum(0),
    widens_float16=True,
    axis_map=axis_maps.elementwise,
    gradient=gradients.RELU,
    examples=[example((2, 3)), example(np.array([-1, 2], np.int8))],
)
