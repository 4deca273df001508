"""The shapes that a user gives for a model's inputs, in place of the declared ones."""

from __future__ import annotations

from collections.abc import Collection, Mapping

import attrs

from mlrt.errors import InputError, printable
from mlrt.frontends.limits import refuse_enormous
from mlrt_ops.core import dims, types
from mlrt_ops.core.dims import Shape
from mlrt_ops.core.types import OptionalType, RuleError, TensorType, Type, UnrankedType


@attrs.frozen
class InputShapes:
    given: Mapping[str, Shape | None] = attrs.Factory(dict)  # None is any rank.

    @property
    def dimension_names(self) -> set[str]:
        sizes = (size for shape in self.given.values() for size in shape or ())
        return {name for size in sizes if (name := dims.public_name(size))}

    def check_names(self, inputs: Collection[str]) -> None:
        for name in self.given:
            if name not in inputs:
                listed = ", ".join(map(repr, inputs)) or "no inputs"
                raise InputError(printable(f"shapes: unknown input {name!r}: it takes {listed}"))

    def replace(self, name: str, declared: Type) -> Type:
        """The type of an input that is among those given."""
        if isinstance(declared, OptionalType):
            return OptionalType(types.anonymous(self.replace(name, declared.element)))
        try:
            if not isinstance(declared, TensorType | UnrankedType):
                raise RuleError(f"it is a {declared}, not a tensor")
            if (shape := self.given[name]) is None:
                return UnrankedType(declared.dtype)
            refuse_enormous(type := TensorType(declared.dtype, shape))
        except RuleError as error:
            raise InputError(printable(f"shapes: input {name!r}: {error}")) from None
        return type
