"""Kernels on strings."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable
from typing import Any

import numpy as np

from mlrt_ops.core import axis_maps, dtypes, type_rules
from mlrt_ops.core.attributes import INT, STRING, one_of
from mlrt_ops.core.dims import UNKNOWN
from mlrt_ops.core.dtypes import Array, DType
from mlrt_ops.core.kernel import KernelKind, define, example, tensor_rule
from mlrt_ops.core.types import RuleError
from mlrt_ops.core.work import per_operand, per_result

_WORDS = np.array([["a b", "Cd"], ["", "e  f g"]], object)


def string_dtype_rule(result: DType) -> Callable[..., DType]:
    """The dtype rule of a kernel from strings to `result`."""

    def dtype(*operands: DType, **attributes: Any) -> DType:
        if set(operands) != {dtypes.STRING}:
            raise RuleError(f"needs strings, got {type_rules.format_dtypes(operands)}")
        return result

    return dtype


def _map_strings(function: Callable[[str], Any], x: Array, dtype: DType) -> Array:
    return np.fromiter(map(function, x.flat), dtype, x.size).reshape(x.shape)


define(
    "nn.string_concat",
    kind=KernelKind.ELEMENTWISE,
    run=lambda a, b: np.asarray(np.add(a, b), object),
    type_rule=tensor_rule(type_rules.broadcast, string_dtype_rule(dtypes.STRING)),
    arity=(2, 2),
    work=per_result(400),
    axis_map=axis_maps.elementwise,
    examples=[example(_WORDS, _WORDS[0])],
)
define(
    "nn.string_case",
    kind=KernelKind.ELEMENTWISE,
    run=lambda x, case: _map_strings(getattr(str, case), x, dtypes.STRING),
    type_rule=tensor_rule(type_rules.same_shape, string_dtype_rule(dtypes.STRING)),
    attributes={"case": one_of("lower", "upper")},
    work=per_result(700),
    axis_map=axis_maps.elementwise,
    examples=[example(_WORDS, case="upper")],
)


@functools.lru_cache(maxsize=256)
def compile_pattern(pattern: str) -> re.Pattern[str]:
    """Compile `pattern`. Classes such as `\\w` match only ASCII, as in RE2."""
    if re.search(r"\[:\^?[a-z]+:\]", pattern):  # Python would read these as plain characters.
        raise RuleError("named classes such as [:alpha:] are not supported")
    try:
        return re.compile(pattern, re.ASCII)
    except (re.error, RecursionError, OverflowError) as error:
        raise RuleError(f"pattern {pattern[:80]!r} is not supported: {error}") from None


def _match_dtype(x: DType, pattern: str) -> DType:
    compile_pattern(pattern)
    return string_dtype_rule(dtypes.BOOL)(x)


define(
    "nn.string_match",  # Whether the whole string matches.
    kind=KernelKind.ELEMENTWISE,
    run=lambda x, pattern: _map_strings(compile_pattern(pattern).fullmatch, x, dtypes.BOOL),
    type_rule=tensor_rule(type_rules.same_shape, _match_dtype),
    attributes={"pattern": STRING},
    work=per_result(3000),
    axis_map=axis_maps.elementwise,
    examples=[example(_WORDS, pattern=r"\w+")],
)


def _split(x: Array, delimiter: str, most: int, part: str) -> Array:
    rows = [item.split(delimiter or None, most) for item in x.flat]
    counts = np.array(list(map(len, rows)), dtypes.I64)
    if part == "counts":
        return counts.reshape(x.shape)
    pieces = np.full((x.size, counts.max(initial=0)), "", object)
    for target, row in zip(pieces, rows, strict=True):
        target[: len(row)] = row
    return pieces.reshape(*x.shape, pieces.shape[1])


define(
    "nn.string_split",  # With no delimiter, at runs of white space. Short rows end in "".
    kind=KernelKind.CODING,
    run=_split,
    type_rule=tensor_rule(
        lambda x, part, **_: x if part == "counts" else (*x, UNKNOWN),
        lambda x, part, **_: string_dtype_rule(dtypes.I64 if part == "counts" else x)(x),
    ),
    attributes={"delimiter": STRING(""), "most": INT(-1), "part": one_of("pieces", "counts")},
    work=per_operand(16000),
    shape_operands=slice(1),
    examples=[example(_WORDS), example(_WORDS, delimiter=" ", part="counts")],
)
