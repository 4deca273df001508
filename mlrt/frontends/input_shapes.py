"""The `shapes` option of `mlrt.load`, which overrides the input shapes that a model declares."""

from __future__ import annotations

from collections.abc import Collection, Mapping

import attrs

from mlrt.errors import InputError, escape_controls
from mlrt.frontends.limits import check_tensor_size
from mlrt_ops.core import dims, types
from mlrt_ops.core.dims import Shape
from mlrt_ops.core.types import OptionalType, RuleError, TensorType, Type, UnrankedType


@attrs.frozen
class InputShapes:
    """The shapes that a user gives for some of a model's inputs."""

    by_name: Mapping[str, Shape | None] = attrs.Factory(dict)  # None allows any rank.

    @property
    def dimension_names(self) -> set[str]:
        """The names of the symbolic dimensions in these shapes."""
        sizes = (size for shape in self.by_name.values() for size in shape or ())
        return {name for size in sizes if (name := dims.public_name(size))}

    def check_names(self, inputs: Collection[str]) -> None:
        """Raise `InputError` if a shape is given for a name that is not in `inputs`."""
        for name in self.by_name:
            if name not in inputs:
                input_list = ", ".join(map(repr, inputs)) or "no inputs"
                raise InputError(
                    escape_controls(f"shapes: unknown input {name!r}: it takes {input_list}")
                )

    def input_type(self, name: str, declared: Type) -> Type:
        """The `declared` type of input `name`, with the shape that `by_name` gives for it."""
        if isinstance(declared, OptionalType):
            return OptionalType(types.erase_dim_names(self.input_type(name, declared.element)))
        try:
            if not isinstance(declared, TensorType | UnrankedType):
                raise RuleError(f"it is a {declared}, not a tensor")
            if (shape := self.by_name[name]) is None:
                return UnrankedType(declared.dtype)
            check_tensor_size(type := TensorType(declared.dtype, shape))
        except RuleError as error:
            raise InputError(escape_controls(f"shapes: input {name!r}: {error}")) from None
        return type
