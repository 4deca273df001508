"""Kernels that compute each element from the same element of their broadcast operands."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from mlrt_ops.core import dtypes, transcendental, type_rules
from mlrt_ops.core.attributes import DTYPE, Attributes, one_of
from mlrt_ops.core.dtypes import BOOL, STRING, Array, DType
from mlrt_ops.core.float16_expr import HALVES
from mlrt_ops.core.kernel import define, example, tensor_rule
from mlrt_ops.core.scalar_expr import Expr, Unsupported
from mlrt_ops.core.types import RuleError, TensorType
from mlrt_ops.core.work import Work, WorkRule, free, per_result, traffic
from mlrt_ops.gradients import elementwise as gradients
from mlrt_ops.gradients.combinators import pass_through

Formula = Callable[..., Expr]
_WORTH_REUSING = 4096  # NumPy makes an array of fewer elements sooner than it checks for overlap.
_OPERATORS = {
    "add": operator.add,
    "subtract": operator.sub,
    "less": operator.lt,
    "greater": operator.gt,
}
_INTEGERS = (np.array([[7, -7, 0], [3, 1, -128]], np.int8), np.array([2, 3, 5], np.int32))


def _work(flops: int) -> WorkRule:
    """`flops` is for NumPy's loop on float32 or integers. Other dtypes have slower loops."""

    def work(operands: Sequence[TensorType], result: TensorType, attributes: Attributes) -> Work:
        given = {x.dtype for x in operands}
        each = flops
        if STRING in given:
            each = 200
        elif any(dtype.kind == "c" for dtype in given):
            each = min(flops * 10, 300) + 10 * (flops > 1)
        elif any(dtype == np.float16 or dtypes.is_extension(dtype) for dtype in given):
            each = flops + (15 if result.dtype == BOOL else 60)  # Each element is converted.
        elif result.dtype == dtypes.F64 and 1 < flops < 50:
            each = flops * 2
        return Work(result.size * each, traffic(*operands, result))

    return work


def ufunc(name: str, formula: Formula | None = None, flops: int = 1, **facts: Any) -> None:
    """Define `np.<name>`, with the promotion rules of the NumPy ufunc."""
    function: np.ufunc = getattr(np, name)

    def loop(*operands: DType) -> tuple[DType, ...]:
        if not name.endswith(("equal", "less", "greater")) or set(operands) != {STRING}:
            type_rules.numeric(*operands)
        try:
            return function.resolve_dtypes((*operands, None))
        except TypeError:
            raise RuleError(f"is not defined for {type_rules.listed(operands)}") from None

    def promoting(*operands: Expr) -> Expr:
        assert formula is not None
        wanted = loop(*(x.dtype for x in operands))
        return formula(*(x.cast(dtype) for x, dtype in zip(operands, wanted, strict=False)))

    def into(position: int, *operands: TensorType) -> Callable[..., Any] | None:
        if isinstance(size := operands[position].size, int) and size < _WORTH_REUSING:
            return None
        return lambda *arrays: function(*arrays, out=arrays[position])

    def on_scalars(*operands: TensorType) -> Callable[..., Any] | None:
        """A loop's counter: NumPy's scalars have operators of their own, which are much faster."""
        apply = _OPERATORS.get(name)
        if apply is None or any(x.rank or x.dtype != dtypes.I64 for x in operands):
            return None
        return lambda a, b: apply(a if type(a) is np.int64 else a[()], b[()])

    operands = [_INTEGERS] if "bitwise" in name or name == "invert" else [_INTEGERS, ((2, 3), (3,))]
    facts.setdefault("examples", [example(*each[: function.nin]) for each in operands])
    define(
        f"np.{name}",
        run=function,
        rule=tensor_rule(type_rules.broadcast, lambda *operands: loop(*operands)[-1]),
        arity=(function.nin, function.nin),
        work=_work(flops),
        formula=promoting if formula else None,
        widens=True,
        overwrite=into,
        prepare=on_scalars,
        gradient=gradients.UFUNCS.get(name),
        **facts,
    )


def _primitive(op: str) -> Formula:
    return lambda x, *others: x.apply(op, *others)


def _logical(op: str) -> Formula:
    return lambda a, b: a.cast(BOOL).apply(op, b.cast(BOOL))


def _power(x: Expr, exponent: Expr) -> Expr:
    if exponent.constant not in (1, 2, 3, 4):
        raise Unsupported("a native power needs a constant exponent of 1, 2, 3 or 4")
    result = x
    for _ in range(int(exponent.constant) - 1):
        result = result * x
    return result


def _floor_divide(x: Expr, divisor: Expr) -> Expr:
    """Only a positive constant becomes a multiplication, and can never trap."""
    if divisor.constant is None or not divisor.constant > 0:
        raise Unsupported("native floor division needs a positive constant divisor")
    quotient = x.apply("quotient", divisor)
    return quotient - (x < quotient * divisor).cast(x.dtype)


def _shift(op: str) -> Formula:
    def shifted(x: Expr, count: Expr) -> Expr:
        if count.constant not in range(8 * x.dtype.itemsize):
            raise Unsupported("a native shift needs a constant count below the dtype's width")
        return x.apply(op, count)

    return shifted


def _sign(x: Expr) -> Expr:
    return (x > 0).where(x.like(1), (x < 0).where(-x.like(1), abs(x)))


ufunc("add", operator.add, symbolic=slice(None))
ufunc("subtract", operator.sub, symbolic=slice(None))
ufunc("multiply", operator.mul, symbolic=slice(None))
ufunc("negative", operator.neg, symbolic=slice(None))
ufunc("divide", operator.truediv, 3)
ufunc("reciprocal", lambda x: x.like(1) / x, 3)
ufunc("power", _power, 60)
ufunc("square", lambda x: x * x)
ufunc("absolute", abs)
ufunc("abs", abs)
ufunc("sign", _sign)
ufunc("sqrt", _primitive("sqrt"), 4)
ufunc("maximum", Expr.maximum)
ufunc("minimum", Expr.minimum)
ufunc("exp", transcendental.exp, 18)
ufunc("log", transcendental.log, 20)
ufunc("tanh", transcendental.tanh, 30)
ufunc("isnan", lambda x: x.apply("!=", x))
ufunc("isinf", lambda x: abs(x.cast(dtypes.F64)).apply("==", math.inf))
ufunc("isfinite", lambda x: abs(x.cast(dtypes.F64)) < math.inf)
ufunc("logical_not", lambda x: x.apply("==", 0))
ufunc("invert", lambda x: x.apply("xor", x.like(np.invert(x.dtype.type(0)))))
for _name in ("floor", "ceil", "rint", "trunc"):
    ufunc(_name, _primitive(_name))
for _name in ("and", "or", "xor"):
    ufunc(f"logical_{_name}", _logical(_name))
    ufunc(f"bitwise_{_name}", _primitive(_name))
for _name, _op in {"less": "<", "greater": ">"}.items():
    ufunc(_name, _primitive(_op))
    ufunc(f"{_name}_equal", _primitive(f"{_op}="))
ufunc("equal", _primitive("=="))
ufunc("not_equal", _primitive("!="))
for _name in ("sin", "cos", "tan", "expm1", "log1p", "log2", "log10"):
    ufunc(_name, getattr(transcendental, _name), 25 if _name in ("sin", "cos") else 45)
for _name in ("sinh", "cosh", "arctan", "arcsinh", "arctanh", "cbrt"):
    ufunc(_name, flops=130)
for _name in ("arcsin", "arccos", "arccosh", "exp2", "spacing"):
    ufunc(_name, flops=70)
ufunc("floor_divide", _floor_divide, 60)
ufunc("remainder", lambda x, divisor: x - _floor_divide(x, divisor) * divisor, 60)
for _name in ("fmod", "heaviside", "nextafter"):
    ufunc(_name, flops=60)
for _name in ("arctan2", "hypot", "logaddexp", "logaddexp2", "float_power"):
    ufunc(_name, flops=150)
for _name in ("gcd", "lcm"):
    ufunc(_name, flops=150, examples=[example(*_INTEGERS)])
for _name, _op in {"left_shift": "shl", "right_shift": "shr"}.items():
    ufunc(_name, _shift(_op), examples=[example(*_INTEGERS)])
ufunc("ldexp", flops=40, examples=[example((2, 3), _INTEGERS[1])])
ufunc("bitwise_count", flops=5)
ufunc("positive", lambda x: x)
ufunc("conjugate", lambda x: x)
ufunc("fabs", abs, 8)
ufunc("copysign", _primitive("copysign"), 5)
ufunc("signbit", lambda x: x.like(1).apply("copysign", x) < 0)
ufunc("fmax", lambda a, b: ((a > b) | b.apply("!=", b)).where(a, b))
ufunc("fmin", lambda a, b: ((a < b) | b.apply("!=", b)).where(a, b))
ufunc("deg2rad", lambda x: x * (x.dtype.type(math.pi) / 180), 10)
ufunc("rad2deg", lambda x: x * (180 / x.dtype.type(math.pi)), 10)


def _two_results(function: np.ufunc, *parts: str) -> None:
    """A kernel has one result, so `part` says which of the ufunc's."""

    def dtype(x: DType, part: str) -> DType:
        try:
            return function.resolve_dtypes((*type_rules.numeric(x), None, None))[
                1 + parts.index(part)
            ]
        except TypeError:
            raise RuleError(f"is not defined for {type_rules.listed([x])}") from None

    define(
        f"np.{function.__name__}",
        run=lambda x, part: function(x)[parts.index(part)],
        rule=tensor_rule(type_rules.same_shape, dtype),
        attributes={"part": one_of(*parts)},
        work=per_result(40),
        gradient=gradients.UFUNCS[function.__name__],
        examples=[example((2, 3), part=part) for part in parts],
    )


_two_results(np.frexp, "mantissa", "exponent")
_two_results(np.modf, "fraction", "whole")

for _name in ("real", "imag"):
    define(
        f"np.{_name}",
        run=operator.attrgetter(_name),
        rule=tensor_rule(type_rules.same_shape, lambda x: dtypes.real_part(*type_rules.numeric(x))),
        work=free,
        aliases=True,
        gradient=gradients.UFUNCS[_name],
        examples=[example(np.array([1 + 2j], np.complex64)), example((2, 3))],
    )


def _strings(*operands: DType) -> DType:
    if set(operands) != {STRING}:
        raise RuleError(f"needs strings, got {type_rules.listed(operands)}")
    return STRING


define(
    "np.strings.add",
    run=lambda a, b: np.asarray(np.add(a, b), object),
    rule=tensor_rule(type_rules.broadcast, _strings),
    arity=(2, 2),
    work=per_result(400),
    examples=[example(np.array(["a", ""], object), np.array("é", object))],
)


def _where_formula(condition: Expr, yes: Expr, no: Expr) -> Expr:
    dtype = type_rules.promoted(yes.dtype, no.dtype)
    return condition.where(yes.cast(dtype), no.cast(dtype))


define(
    "np.where",
    run=np.where,
    rule=tensor_rule(type_rules.broadcast, lambda condition, *both: type_rules.promoted(*both)),
    arity=(3, 3),
    work=per_result(5),
    formula=_where_formula,
    widens=True,
    forwards=lambda choice, *_: None if choice is None or choice.ndim else 1 if choice else 2,
    gradient=gradients.WHERE,
    examples=[example(np.array([True, False, True]), (2, 1), (3,))],
)


def _clip_formula(*operands: Expr) -> Expr:
    dtype = type_rules.promoted(*(x.dtype for x in operands))
    x, low, high = (x.cast(dtype) for x in operands)
    return x.maximum(low).minimum(high)


def _clip(*operands: Array) -> Any:
    dtype = type_rules.promoted(*(x.dtype for x in operands))
    return np.minimum(np.maximum(*operands[:2], dtype=dtype), operands[2], dtype=dtype)


def _prepare_clip(*operands: TensorType) -> Callable[..., Any] | None:
    x, low, high = operands
    plain = x.rank and x.dtype == low.dtype == high.dtype and x.dtype.kind in "iuf"
    return np.ndarray.clip if plain and not dtypes.is_extension(x.dtype) else None


define(
    "np.clip",
    run=_clip,
    rule=tensor_rule(
        type_rules.broadcast, lambda *each: type_rules.promoted(*type_rules.numeric(*each))
    ),
    arity=(3, 3),
    work=per_result(2),
    formula=_clip_formula,
    widens=True,
    prepare=_prepare_clip,
    gradient=gradients.CLIP,
    examples=[example((2, 3), np.float32(-0.5), (3,))],
)


def _astype(x: Array, dtype: DType) -> Array:
    x = np.asarray(x)
    if x.dtype == dtype:
        return x
    if dtype == STRING:
        return np.array([str(item) for item in x.flat], object).reshape(x.shape)
    if x.dtype == STRING:
        return np.array([_parse_number(item, dtype) for item in x.flat], dtype).reshape(x.shape)
    if x.dtype.kind == "c" and dtype.kind not in "cb":
        x = x.real
    if not np.can_cast(x.dtype, dtype, "unsafe"):  # ml_dtypes lacks some pairs of its own types.
        x = x.astype(dtypes.F32)
    return x.astype(dtype)


def _cast_formula(x: Expr, dtype: DType) -> Expr:
    # From float64, going through float32 would round twice.
    return x.cast(dtypes.F32 if dtype in HALVES and x.dtype != dtypes.F64 else dtype)


def _prepare_cast(x: TensorType, dtype: DType) -> Callable[..., Any] | None:
    plain = all(d.kind in "biuf" and not dtypes.is_extension(d) for d in (x.dtype, dtype))
    return operator.methodcaller("astype", dtype) if plain and x.dtype != dtype else None


def _parse_number(text: str, dtype: DType) -> complex:
    if dtype.kind == "c":
        return complex(text)
    whole = dtypes.is_integer(dtype) and text.strip().lstrip("+-").isdigit()
    return int(text) if whole else float(text)  # Through a float, long integers lose digits.


define(
    "np.astype",
    run=_astype,
    rule=tensor_rule(type_rules.same_shape, lambda x, dtype: dtype),
    attributes={"dtype": DTYPE},
    work=per_result(1),
    aliases=True,
    formula=_cast_formula,
    widens=True,
    prepare=_prepare_cast,
    forwards=lambda x: 0,
    gradient=pass_through,
    examples=[example(_INTEGERS[0], dtype=dtypes.F32), example((2, 3), dtype=STRING)],
)


def _truncate_divide(a: Array, b: Array) -> Any:
    if not dtypes.is_integer(np.result_type(a, b)):
        return np.divide(a, b)
    if a.size and not b.all():
        raise ZeroDivisionError("integer division by zero")
    return np.floor_divide(np.subtract(a, np.fmod(a, b)), b)


def _one_number(a: DType, b: DType) -> DType:
    if a != b or a in (BOOL, STRING):
        raise RuleError(f"needs numbers of one type, got {type_rules.listed([a, b])}")
    return a


define(
    "nn.divide",
    run=_truncate_divide,
    rule=tensor_rule(type_rules.broadcast, _one_number),
    arity=(2, 2),
    work=per_result(3),
    formula=operator.truediv,
    widens=True,
    gradient=gradients.DIVIDE,
    examples=[example(_INTEGERS[0], np.int8(-2)), example((2, 3), (3,))],
)
