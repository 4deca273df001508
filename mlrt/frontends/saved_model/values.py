"""What an output of a node can be during the import, besides a tensor."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TypeAlias

import attrs

from mlrt.frontends.emitter import Size
from mlrt.ir.graph import Value
from mlrt_ops.core import types
from mlrt_ops.core.dtypes import Array, DType
from mlrt_ops.core.types import Type
from mlrt_ops.kernels.lists import NEW_LIST


class Stored:
    """A tensor that is known at import, but is read or computed only if a signature needs it."""

    def __init__(self, load: Callable[[], Array]) -> None:
        self._load = load

    @functools.cached_property
    def array(self) -> Array:
        array = self._load()
        array.flags.writeable = False
        return array


@attrs.define(eq=False)
class Resource:
    """The target of a handle. Its contents come from the checkpoint or from an initialiser."""

    name: str
    failure: Failure | None = attrs.field(default=None, kw_only=True)  # Why it has no contents.


@attrs.define(eq=False)
class Variable(Resource):
    type: Type
    initial: Stored | None = None


@attrs.define(eq=False)
class Table(Resource):
    key_dtype: DType
    value_dtype: DType
    # Gives the keys and their values.
    entries: Callable[[], tuple[Array, Array]] | None = None
    absent_keys: tuple[Stored, ...] = ()  # Keys that mark the free slots of a saved table.


@attrs.frozen
class Reference:
    """A TensorFlow 1 variable. A node that takes it as a tensor reads it when that node runs."""

    variable: Variable
    # The result of the assignment that gave this reference, which another call cannot change.
    value: Value | None = None


@attrs.frozen
class Failure:
    """An output of an initialiser's node that could not be translated."""

    reason: str


@attrs.frozen
class TensorList:
    """One of TensorFlow's tensor lists. `operators/tensor_lists.py` explains its forms."""

    items: Value  # A list, or else a tensor whose rows are the elements.
    element: Type  # The declared type of an element.
    reserved: Size = 0  # Unless this is 0, it is the length, and `items` may lack the last slots.
    stored: Type | None = None  # A type that covers every element so far, if there is any.
    next_indices: tuple[Value, ...] = ()  # Integers that are known to equal the length of `items`.

    @property
    def is_dense(self) -> bool:
        return types.is_tensor(self.items.type)

    @property
    def is_empty(self) -> bool:
        """Whether `items` is known to be an empty list."""
        op = self.items.op
        return op is not None and op.definition is NEW_LIST and not op.operands


# None is an output that nothing uses.
Output: TypeAlias = Value | Stored | Resource | Reference | Failure | TensorList | None
