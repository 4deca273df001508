"""Activations and normalisations. Floats narrower than float32 are computed in float32."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from mlrt_ops.core import dims, dtypes, transcendental, type_rules
from mlrt_ops.core.attributes import FLOAT, INT, Attributes, one_of
from mlrt_ops.core.dims import Shape
from mlrt_ops.core.dtypes import Array
from mlrt_ops.core.kernel import define, example, tensor_rule
from mlrt_ops.core.scalar_expr import Expr, Unsupported
from mlrt_ops.core.types import RuleError, TensorType
from mlrt_ops.core.work import Work, per_result, traffic
from mlrt_ops.gradients import activation as gradients
from mlrt_ops.gradients import normalization as normalization_gradients

_NATIVE_CALL_FLOPS = 48_500
_TANH_SCALE = math.sqrt(2 / math.pi)


def _activation(
    name: str,
    run: Callable[..., Any],
    flops: int,
    shape: Callable[..., Shape] = type_rules.same_shape,
    **facts: Any,
) -> None:
    def in_float32(x: Array, *others: Array, **attributes: Any) -> Any:
        type_rules.one_float(x.dtype, *(other.dtype for other in others))
        wide = run(*map(dtypes.widened, (x, *others)), **attributes)
        return wide.astype(x.dtype, copy=False)

    def prepare(x: TensorType, *others: TensorType, **attributes: Any) -> Any:
        return functools.partial(run, **attributes) if x.rank and x.dtype.itemsize >= 4 else None

    facts.setdefault("examples", [example((2, 3))])
    rule = tensor_rule(shape, type_rules.one_float)
    facts.setdefault("work", per_result(flops))
    define(name, run=in_float32, rule=rule, prepare=prepare, widens=True, **facts)


def _erf(x: Array) -> Array:
    return np.fromiter(map(math.erf, x.flat), x.dtype, x.size).reshape(x.shape)


def _erf_work(operands: Sequence[TensorType], result: TensorType, attributes: Attributes) -> Work:
    """NumPy has no erf. Going element by element, a hundred take as long as a call of native code,
    so that call is counted in, and native code is chosen from about there."""
    flops = {1: 700, 8: 40}.get(result.dtype.itemsize, 12)
    return Work(result.size * flops + _NATIVE_CALL_FLOPS, traffic(*operands, result))


def _gelu(x: Any, approximate: str, erf: Any = _erf, tanh: Any = np.tanh) -> Any:
    if approximate == "tanh":
        return x * 0.5 * (tanh((x + x * x * x * 0.044715) * _TANH_SCALE) + 1)
    return x * 0.5 * (erf(x * math.sqrt(0.5)) + 1)


def _root(x: Array, degree: float) -> Any:
    return np.sqrt(x) if degree == 2 else np.power(x, 1 / degree)


def _root_formula(x: Expr, degree: float) -> Expr:
    if degree not in (1, 2):
        raise Unsupported("native code takes only first and second roots")
    return x.apply("sqrt") if degree == 2 else x


def _root_shape(x: Shape, degree: float) -> Shape:
    if not degree:
        raise RuleError("a root cannot have degree 0")
    return x


def _root_work(operands: Sequence[TensorType], result: TensorType, given: Attributes) -> Work:
    return per_result(4 if given["degree"] in (1, 2) else 60)(operands, result, given)


def _softmax(x: Array, axis: int) -> Any:
    powers = np.exp(x - np.maximum.reduce(x, axis, keepdims=True, initial=-np.inf))
    return powers / np.add.reduce(powers, axis, keepdims=True)


def _softmax_formula(x: Expr, axis: int) -> Expr:
    powers = transcendental.exp(x - x.along(axis).apply("row_max"))
    return powers * (x.like(1) / powers.apply("row_sum"))


def _softmax_work(operands: Sequence[TensorType], result: TensorType, given: Attributes) -> Work:
    native = given["axis"] in (-1, result.rank - 1)
    return per_result(12 if native else 5 * result.dtype.itemsize)(operands, result, given)


def _softmax_shape(x: Shape, axis: int) -> Shape:
    type_rules.normalize_axis(axis, len(x))
    return x


def _layer_norm(x: Array, scale: Array, bias: Array, axis: int, epsilon: float) -> Any:
    _layer_norm_shape(x.shape, scale.shape, bias.shape, axis, epsilon)
    axes = tuple(range(axis % x.ndim, x.ndim))
    count = math.prod(x.shape[axis:])
    centred = x - np.add.reduce(x, axes, keepdims=True) / count
    variance = np.add.reduce(centred * centred, axes, keepdims=True) / count
    return centred / np.sqrt(variance + epsilon) * scale + bias


def _layer_norm_formula(x: Expr, scale: Expr, bias: Expr, axis: int, epsilon: float) -> Expr:
    centred = x - x.along(axis).row_mean()
    deviation = ((centred * centred).row_mean() + epsilon).apply("sqrt")
    return centred * (x.like(1) / deviation) * scale + bias


def _layer_norm_shape(x: Shape, scale: Shape, bias: Shape, axis: int, epsilon: float) -> Shape:
    type_rules.normalize_axis(axis, len(x))
    whole = type_rules.broadcast(x, scale, bias)
    if len(whole) > len(x) or any(map(dims.differ, whole, x)):
        raise RuleError(f"scale {list(scale)} and bias {list(bias)} do not fit shape {list(x)}")
    return x


_activation(
    "nn.root",  # The last step of a norm. Unlike a plain power, it has a gradient of 0 at 0.
    _root,
    4,
    _root_shape,
    attributes={"degree": FLOAT(2.0)},
    work=_root_work,
    formula=_root_formula,
    gradient=gradients.ROOT,
    examples=[example((2, 3)), example((2, 3), degree=3.0)],
)
_activation("nn.erf", _erf, 12, work=_erf_work, formula=transcendental.erf, gradient=gradients.ERF)
_activation(
    "nn.sigmoid",
    lambda x: 1 / (np.exp(-x) + 1),
    12,
    formula=lambda x: x.like(1) / (transcendental.exp(-x) + 1),
    gradient=gradients.SIGMOID,
)
_activation(
    "nn.gelu",
    _gelu,
    12,
    work=_erf_work,
    attributes={"approximate": one_of("none", "tanh")},
    formula=lambda x, approximate: _gelu(x, approximate, transcendental.erf, transcendental.tanh),
    gradient=gradients.GELU,
    examples=[example((2, 3)), example((2, 3), approximate="tanh")],
)
_activation(
    "nn.softmax",
    _softmax,
    12,
    _softmax_shape,
    work=_softmax_work,
    attributes={"axis": INT(-1)},
    formula=_softmax_formula,
    gradient=normalization_gradients.SOFTMAX,
    examples=[example((2, 3)), example((2, 3, 4), axis=1), example((2, 0))],
)
_activation(
    "nn.layer_norm",
    _layer_norm,
    8,
    _layer_norm_shape,
    arity=(3, 3),
    attributes={"axis": INT(-1), "epsilon": FLOAT(1e-5)},
    formula=_layer_norm_formula,
    gradient=normalization_gradients.layer_norm,
    examples=[example((2, 3), (3,), (3,)), example((2, 3, 4), (3, 4), (4,), axis=1)],
)
define(
    "nn.relu",
    run=lambda x: np.maximum(x, x.dtype.type(0)),
    rule=tensor_rule(type_rules.same_shape, lambda x: type_rules.numeric(x)[0]),
    work=per_result(1),
    formula=lambda x: x.maximum(0),
    widens=True,
    gradient=gradients.RELU,
    examples=[example((2, 3)), example(np.array([-1, 2], np.int8))],
)
