"""Kernels that compute each element from the same element of their broadcast operands."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from mlrt_ops.core import axis_maps, dtypes, transcendental, type_rules
from mlrt_ops.core.attributes import Attributes, one_of
from mlrt_ops.core.dtypes import BOOL, STRING, Array, DType
from mlrt_ops.core.kernel import Example, Kernel, KernelKind, define, example, tensor_rule
from mlrt_ops.core.scalar_expr import Expr, Unsupported
from mlrt_ops.core.types import RuleError, TensorType
from mlrt_ops.core.work import Work, WorkRule, free, per_result, traffic
from mlrt_ops.gradients import elementwise as gradients

ExprBuilder = Callable[..., Expr]
_MIN_IN_PLACE_ELEMENTS = 4096  # For fewer, NumPy allocates faster than it checks for overlap.
_SCALAR_OPERATORS = {
    "add": operator.add,
    "subtract": operator.sub,
    "less": operator.lt,
    "greater": operator.gt,
}
_FLOAT_SHAPES = ((2, 3), (3,))
_INTEGERS = (np.array([[7, -7, 0], [3, 1, -128]], np.int8), np.array([2, 3, 5], np.int32))
# For `_work`: what other dtypes cost, in flops for each element.
_STRING_FLOPS = 200
_COMPLEX_SLOWDOWN = 10  # A complex op costs this many times the real one.
_MAX_COMPLEX_FLOPS = 300  # The limit of that product.
_COMPLEX_EXTRA_FLOPS = 10  # Added for an op that takes more than one flop on reals.
# Converting a narrow dtype, for which NumPy has no loop.
_WIDEN_FLOPS = 15  # For an op with a boolean result.
_WIDEN_AND_NARROW_FLOPS = 60  # For an op whose result is converted back.
_SLOW_UFUNC_FLOPS = 50  # From this cost on, float64 is priced like float32.


def _work(flops: int) -> WorkRule:
    """The rule of a ufunc that takes `flops` on float32 or integers. Other dtypes are slower."""

    def work(operands: Sequence[TensorType], result: TensorType, attributes: Attributes) -> Work:
        operand_dtypes = {x.dtype for x in operands}
        flops_per_element = flops
        if STRING in operand_dtypes:
            flops_per_element = _STRING_FLOPS
        elif any(dtype.kind == "c" for dtype in operand_dtypes):
            flops_per_element = min(flops * _COMPLEX_SLOWDOWN, _MAX_COMPLEX_FLOPS)
            flops_per_element += _COMPLEX_EXTRA_FLOPS if flops > 1 else 0
        elif any(dtype == np.float16 or dtypes.is_extension(dtype) for dtype in operand_dtypes):
            conversion = _WIDEN_FLOPS if result.dtype == BOOL else _WIDEN_AND_NARROW_FLOPS
            flops_per_element = flops + conversion
        elif result.dtype == dtypes.F64 and 1 < flops < _SLOW_UFUNC_FLOPS:
            flops_per_element = flops * 2
        return Work(result.size * flops_per_element, traffic(*operands, result))

    return work


def _define_ufunc(
    name: str,
    scalar_expr: ExprBuilder | None = None,
    flops: int = 1,
    *,
    symbolic_operands: slice | None = None,
    examples: Sequence[Example] | None = None,
) -> Kernel:
    """Define `np.<name>`, with the promotion rules of the NumPy ufunc."""
    function: np.ufunc = getattr(np, name)

    def loop_dtypes(*operands: DType) -> tuple[DType, ...]:
        """The dtypes to which NumPy casts the operands, and then that of the result."""
        if not name.endswith(("equal", "less", "greater")) or set(operands) != {STRING}:
            type_rules.require_numeric(*operands)
        try:
            return function.resolve_dtypes((*operands, None))
        except TypeError:
            raise RuleError(f"is not defined for {type_rules.format_dtypes(operands)}") from None

    def promoted_expr(*operands: Expr) -> Expr:
        assert scalar_expr is not None
        targets = loop_dtypes(*(x.dtype for x in operands))
        return scalar_expr(*(x.cast(dtype) for x, dtype in zip(operands, targets, strict=False)))

    def in_place(position: int, *operands: TensorType) -> Callable[..., Any] | None:
        if isinstance(size := operands[position].size, int) and size < _MIN_IN_PLACE_ELEMENTS:
            return None
        return lambda *arrays: function(*arrays, out=arrays[position])

    def prepare_for_scalars(*operands: TensorType) -> Callable[..., Any] | None:
        """A `run` for int64 scalars such as loop counters, whose operators beat the ufuncs."""
        apply = _SCALAR_OPERATORS.get(name)
        if apply is None or any(x.rank or x.dtype != dtypes.I64 for x in operands):
            return None
        return lambda a, b: apply(a if type(a) is np.int64 else a[()], b[()])

    if examples is None:
        examples = [example(*_INTEGERS[: function.nin])]
        if "bitwise" not in name and name != "invert":
            examples.append(example(*_FLOAT_SHAPES[: function.nin]))
    return define(
        f"np.{name}",
        kind=KernelKind.ELEMENTWISE,
        run=function,
        type_rule=tensor_rule(type_rules.broadcast, lambda *operands: loop_dtypes(*operands)[-1]),
        arity=(function.nin, function.nin),
        work=_work(flops),
        scalar_expr=promoted_expr if scalar_expr else None,
        widens_float16=True,
        in_place=in_place,
        prepare=prepare_for_scalars,
        symbolic_operands=symbolic_operands,
        axis_map=axis_maps.elementwise,
        rejects_some_integers=function is np.power,  # A negative exponent.
        gradient=gradients.UFUNCS.get(name),
        examples=examples,
    )


def _primitive(op: str) -> ExprBuilder:
    return lambda x, *others: x.apply(op, *others)


def _logical(op: str) -> ExprBuilder:
    return lambda a, b: a.cast(BOOL).apply(op, b.cast(BOOL))


def _power_expr(x: Expr, exponent: Expr) -> Expr:
    if exponent.constant not in (1, 2, 3, 4):
        raise Unsupported("a native power needs a constant exponent of 1, 2, 3 or 4")
    result = x
    for _ in range(int(exponent.constant) - 1):
        result = result * x
    return result


def _floor_divide_expr(x: Expr, divisor: Expr) -> Expr:
    """The scalar expression of integer floor division.

    The divisor must be a positive constant, which compiles to a multiplication and cannot trap.
    """
    if divisor.constant is None or not divisor.constant > 0:
        raise Unsupported("native floor division needs a positive constant divisor")
    quotient = x.apply("quotient", divisor)
    return quotient - (x < quotient * divisor).cast(x.dtype)


def _shift(op: str) -> ExprBuilder:
    def shift_expr(x: Expr, count: Expr) -> Expr:
        largest = count.bounds[1] if count.bounds and count.constant is None else count.constant
        if largest not in range(8 * x.dtype.itemsize):
            raise Unsupported("a native shift needs a constant count below the dtype's width")
        return x.apply(op, count)

    return shift_expr


def _sign_expr(x: Expr) -> Expr:
    return (x > 0).where(x.like(1), (x < 0).where(-x.like(1), abs(x)))


ADD = _define_ufunc("add", operator.add, symbolic_operands=slice(None))
_define_ufunc("subtract", operator.sub, symbolic_operands=slice(None))
MULTIPLY = _define_ufunc("multiply", operator.mul, symbolic_operands=slice(None))
_define_ufunc("negative", operator.neg, symbolic_operands=slice(None))
_define_ufunc("divide", operator.truediv, 3)
_define_ufunc("reciprocal", lambda x: x.like(1) / x, 3)
_define_ufunc("power", _power_expr, 60)
_define_ufunc("square", lambda x: x * x)
_define_ufunc("absolute", abs)
_define_ufunc("abs", abs)
_define_ufunc("sign", _sign_expr)
_define_ufunc("sqrt", _primitive("sqrt"), 4)
_define_ufunc("maximum", Expr.maximum)
_define_ufunc("minimum", Expr.minimum)
_define_ufunc("exp", transcendental.exp, 18)
_define_ufunc("log", transcendental.log, 20)
_define_ufunc("tanh", transcendental.tanh, 30)
_define_ufunc("isnan", lambda x: x.apply("!=", x))
_define_ufunc("isinf", lambda x: abs(x.cast(dtypes.F64)).apply("==", math.inf))
_define_ufunc("isfinite", lambda x: abs(x.cast(dtypes.F64)) < math.inf)
_define_ufunc("logical_not", lambda x: x.apply("==", 0))
_define_ufunc("invert", lambda x: x.apply("xor", x.like(np.invert(x.dtype.type(0)))))
for _name in ("floor", "ceil", "rint", "trunc"):
    _define_ufunc(_name, _primitive(_name))
for _name in ("and", "or", "xor"):
    _define_ufunc(f"logical_{_name}", _logical(_name))
    _define_ufunc(f"bitwise_{_name}", _primitive(_name))
for _name, _op in {"less": "<", "greater": ">"}.items():
    _define_ufunc(_name, _primitive(_op))
    _define_ufunc(f"{_name}_equal", _primitive(f"{_op}="))
_define_ufunc("equal", _primitive("=="))
_define_ufunc("not_equal", _primitive("!="))
for _name in ("sin", "cos", "tan", "expm1", "log1p", "log2", "log10"):
    _define_ufunc(_name, getattr(transcendental, _name), 25 if _name in ("sin", "cos") else 45)
for _name in ("sinh", "cosh", "arctan", "arcsinh", "arctanh", "cbrt"):
    _define_ufunc(_name, flops=130)
for _name in ("arcsin", "arccos", "arccosh", "exp2", "spacing"):
    _define_ufunc(_name, flops=70)
FLOOR_DIVIDE = _define_ufunc("floor_divide", _floor_divide_expr, 60)
_define_ufunc("remainder", lambda x, divisor: x - _floor_divide_expr(x, divisor) * divisor, 60)
for _name in ("fmod", "heaviside", "nextafter"):
    _define_ufunc(_name, flops=60)
for _name in ("arctan2", "hypot", "logaddexp", "logaddexp2", "float_power"):
    _define_ufunc(_name, flops=150)
for _name in ("gcd", "lcm"):
    _define_ufunc(_name, flops=150, examples=[example(*_INTEGERS)])
for _name, _op in {"left_shift": "shl", "right_shift": "shr"}.items():
    _define_ufunc(_name, _shift(_op), examples=[example(*_INTEGERS)])
_define_ufunc("ldexp", flops=40, examples=[example((2, 3), _INTEGERS[1])])
_define_ufunc("bitwise_count", flops=5)
_define_ufunc("positive", lambda x: x)
_define_ufunc("conjugate", lambda x: x)
_define_ufunc("fabs", abs, 8)
_define_ufunc("copysign", _primitive("copysign"), 5)
_define_ufunc("signbit", lambda x: x.like(1).apply("copysign", x) < 0)
_define_ufunc("fmax", lambda a, b: ((a > b) | b.apply("!=", b)).where(a, b))
_define_ufunc("fmin", lambda a, b: ((a < b) | b.apply("!=", b)).where(a, b))
_define_ufunc("deg2rad", lambda x: x * (x.dtype.type(math.pi) / 180), 10)
_define_ufunc("rad2deg", lambda x: x * (180 / x.dtype.type(math.pi)), 10)


def _define_two_result_ufunc(function: np.ufunc, *parts: str) -> None:
    """Define a ufunc with two results as a kernel whose attribute `part` selects one of them."""

    def dtype(x: DType, part: str) -> DType:
        try:
            return function.resolve_dtypes((*type_rules.require_numeric(x), None, None))[
                1 + parts.index(part)
            ]
        except TypeError:
            raise RuleError(f"is not defined for {type_rules.format_dtypes([x])}") from None

    define(
        f"np.{function.__name__}",
        kind=KernelKind.ELEMENTWISE,
        run=lambda x, part: function(x)[parts.index(part)],
        type_rule=tensor_rule(type_rules.same_shape, dtype),
        attributes={"part": one_of(*parts)},
        work=per_result(40),
        axis_map=axis_maps.elementwise,
        gradient=gradients.UFUNCS[function.__name__],
        examples=[example((2, 3), part=part) for part in parts],
    )


_define_two_result_ufunc(np.frexp, "mantissa", "exponent")
_define_two_result_ufunc(np.modf, "fraction", "whole")

for _name in ("real", "imag"):
    define(
        f"np.{_name}",
        kind=KernelKind.ELEMENTWISE,
        run=operator.attrgetter(_name),
        type_rule=tensor_rule(
            type_rules.same_shape, lambda x: dtypes.real_part(*type_rules.require_numeric(x))
        ),
        work=free,
        aliases=True,
        axis_map=axis_maps.elementwise,
        gradient=gradients.UFUNCS[_name],
        examples=[example(np.array([1 + 2j], np.complex64)), example((2, 3))],
    )


def _string_dtype(*operands: DType) -> DType:
    if set(operands) != {STRING}:
        raise RuleError(f"needs strings, got {type_rules.format_dtypes(operands)}")
    return STRING


define(
    "np.strings.add",
    kind=KernelKind.ELEMENTWISE,
    run=lambda a, b: np.asarray(np.add(a, b), object),
    type_rule=tensor_rule(type_rules.broadcast, _string_dtype),
    arity=(2, 2),
    work=per_result(400),
    axis_map=axis_maps.elementwise,
    examples=[example(np.array(["a", ""], object), np.array("é", object))],
)


def _where_expr(condition: Expr, yes: Expr, no: Expr) -> Expr:
    dtype = type_rules.promote(yes.dtype, no.dtype)
    return condition.where(yes.cast(dtype), no.cast(dtype))


def _where_identity(condition: Array | None, *choices: Array | None) -> int | None:
    """The position of the operand that a constant scalar condition selects, or None."""
    if condition is None or condition.ndim:
        return None
    return 1 if condition else 2


define(
    "np.where",
    kind=KernelKind.ELEMENTWISE,
    run=np.where,
    type_rule=tensor_rule(type_rules.broadcast, lambda condition, *both: type_rules.promote(*both)),
    arity=(3, 3),
    work=per_result(5),
    scalar_expr=_where_expr,
    widens_float16=True,
    identity_operand=_where_identity,
    axis_map=axis_maps.elementwise,
    gradient=gradients.WHERE,
    examples=[example(np.array([True, False, True]), (2, 1), (3,))],
)


def _clip_expr(*operands: Expr) -> Expr:
    dtype = type_rules.promote(*(x.dtype for x in operands))
    x, low, high = (x.cast(dtype) for x in operands)
    return x.maximum(low).minimum(high)


def _clip(*operands: Array) -> Any:
    dtype = type_rules.promote(*(x.dtype for x in operands))
    return np.minimum(np.maximum(*operands[:2], dtype=dtype), operands[2], dtype=dtype)


def _prepare_clip(*operands: TensorType) -> Callable[..., Any] | None:
    x, low, high = operands
    has_fast_path = x.rank and x.dtype == low.dtype == high.dtype and x.dtype.kind in "iuf"
    return np.ndarray.clip if has_fast_path and not dtypes.is_extension(x.dtype) else None


define(
    "np.clip",
    kind=KernelKind.ELEMENTWISE,
    run=_clip,
    type_rule=tensor_rule(
        type_rules.broadcast,
        lambda *operands: type_rules.promote(*type_rules.require_numeric(*operands)),
    ),
    arity=(3, 3),
    work=per_result(2),
    scalar_expr=_clip_expr,
    widens_float16=True,
    prepare=_prepare_clip,
    axis_map=axis_maps.elementwise,
    gradient=gradients.CLIP,
    examples=[example((2, 3), np.float32(-0.5), (3,))],
)


def _truncate_divide(a: Array, b: Array) -> Any:
    if not dtypes.is_integer(np.result_type(a, b)):
        return np.divide(a, b)
    if a.size and not b.all():
        raise ZeroDivisionError("integer division by zero")
    return np.floor_divide(np.subtract(a, np.fmod(a, b)), b)


def _divide_dtype(a: DType, b: DType) -> DType:
    if a != b or a in (BOOL, STRING):
        raise RuleError(f"needs numbers of one type, got {type_rules.format_dtypes([a, b])}")
    return a


TRUNCATING_DIVIDE = define(
    "nn.divide",  # As in ONNX: integers keep their dtype, and round towards zero.
    kind=KernelKind.ELEMENTWISE,
    run=_truncate_divide,
    type_rule=tensor_rule(type_rules.broadcast, _divide_dtype),
    arity=(2, 2),
    work=per_result(3),
    scalar_expr=operator.truediv,
    widens_float16=True,
    axis_map=axis_maps.elementwise,
    rejects_some_integers=True,
    gradient=gradients.DIVIDE,
    examples=[example(_INTEGERS[0], np.int8(-2)), example((2, 3), (3,))],
)
