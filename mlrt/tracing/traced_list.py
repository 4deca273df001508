"""The tracer for an `mlrt.TensorList`, and `make_tracer`, which picks the class for a value."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NoReturn

from mlrt.api.lists import TensorList
from mlrt.api.specs import TensorSpec, type_of_spec
from mlrt.ir.graph import Value
from mlrt.tracing.errors import trace_error
from mlrt.tracing.scope import current
from mlrt.tracing.tracer import Memory, Tracer, WeakScalar, asarray, coerce, emit
from mlrt_ops.core import types
from mlrt_ops.core.types import ListType


class TracedList(Tracer):
    """The tracer for a `TensorList`. An item that is read or stored shares no memory with it."""

    __slots__ = ()

    def append(self, item: Any) -> None:
        self.write(emit("mlrt.list_append", self, self._coerce_item(item)))

    def __getitem__(self, index: Any) -> Tracer:
        item = emit("mlrt.list_get", self, _list_index(index))
        return Tracer(item.value, Memory(current(), "an item of a TensorList"))

    def __setitem__(self, index: Any, item: Any) -> None:
        self.write(emit("mlrt.list_set", self, _list_index(index), self._coerce_item(item)))

    def length(self) -> Tracer:
        return WeakScalar(emit("mlrt.list_length", self).value)

    def stack(self, axis: int = 0) -> Tracer:
        return emit("mlrt.list_stack", self, axis=axis)

    def concatenate(self, axis: int = 0) -> Tracer:
        return emit("mlrt.list_concatenate", self, axis=axis)

    def copy(self) -> Tracer:
        return TracedList(self.value)

    def __len__(self) -> NoReturn:
        self._raise_uncatchable(
            "the length of a TensorList is not known until the program runs",
            "Use its length(), stack() or concatenate(), or go over it with mlrt.map.",
        )

    def _untraced_class(self) -> Any:
        return TensorList

    def _coerce_item(self, item: Any) -> Tracer:
        assert isinstance(self.type, ListType)
        return coerce(item, self.type.element)


def _list_index(index: Any) -> Tracer:
    if isinstance(index, slice | tuple):
        raise trace_error("a traced TensorList takes one integer as its index")
    return asarray(index)


def new_list(items: Sequence[Any], element: TensorSpec | None) -> TracedList:
    """Record `mlrt.TensorList(items, element)` in traced code, and return its tracer."""
    if not items and element is None:
        raise trace_error(
            "an empty TensorList needs the type of its items",
            'Give it: mlrt.TensorList(element=mlrt.TensorSpec((4,), "float32")).',
        )
    declared = element and types.erase_dim_names(type_of_spec(element))
    return TracedList(emit("mlrt.list", *items, element=declared).value)


def make_tracer(value: Value, owner: str = "", weak: bool = False) -> Tracer:
    """Return a tracer of the class that suits `value`. `weak` marks a Python number.

    With an `owner`, the tracer is read-only, and the error for a write describes it in those words.
    """
    memory = Memory(current(), owner)
    if isinstance(value.type, ListType):
        return TracedList(value, memory)
    return WeakScalar(value, memory) if weak else Tracer(value, memory)
