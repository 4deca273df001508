"""Kernels on optional values. At run time an optional is its content, or None."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from mlrt_ops.core import dtypes, types
from mlrt_ops.core.attributes import TYPE, Attributes
from mlrt_ops.core.kernel import KernelKind, define, example
from mlrt_ops.core.types import OptionalType, RuleError, TensorType, Type
from mlrt_ops.core.work import free
from mlrt_ops.gradients import optionals as gradients


def _content(type: Type) -> Type:
    """The type of an optional's content. A plain value counts as an optional that holds it."""
    if not types.is_data(type):
        raise RuleError(f"needs a tensor, a list or an optional, got {type}")
    return type.element if isinstance(type, OptionalType) else type


def _new_rule(operands: Sequence[Type], attributes: Attributes) -> tuple[Type, ...]:
    contents = [*operands, *filter(None, [attributes["element"]])]
    if not contents:
        raise RuleError("an empty optional needs its type, such as {element = tensor<4xf32>}")
    return (
        OptionalType(
            types.erase_dim_names(types.join(_content(contents[0]), _content(contents[-1])))
        ),
    )


def _get(*choices: Any) -> Any:
    """Return the first of `choices` that is not an empty optional."""
    for choice in choices:
        if choice is not None:
            return choice
    raise RuleError("the optional is empty")


def _has_rule(operands: Sequence[Type], attributes: Attributes) -> tuple[Type, ...]:
    _content(operands[0])
    return (TensorType(dtypes.BOOL, ()),)


NEW_OPTIONAL = define(
    "mlrt.optional",
    kind=KernelKind.WHOLE_VALUE,
    run=lambda content=None, *, element: content,
    type_rule=_new_rule,
    arity=(0, 1),
    attributes={"element": TYPE(None)},
    work=free,
    aliases=True,
    gradient=gradients.OPTIONAL,
    examples=[example((2, 3)), example(element=TensorType(dtypes.F32, (2,)))],
)
HAS_CONTENT = define(
    "mlrt.optional_has",
    kind=KernelKind.WHOLE_VALUE,
    run=lambda content: np.bool_(content is not None),
    type_rule=_has_rule,
    work=free,
    examples=[example((2,))],
)
GET_CONTENT = define(
    "mlrt.optional_get",  # A second operand is the default.
    kind=KernelKind.WHOLE_VALUE,
    run=_get,
    type_rule=lambda operands, _: (types.join(_content(operands[0]), _content(operands[-1])),),
    arity=(1, 2),
    work=free,
    aliases=True,
    gradient=gradients.OPTIONAL_GET,
    examples=[example((2,)), example((2,), (3,))],
)
