"""Lowers the kernels on tensor lists and optionals, which exist only while a region is lowered.

A list is represented by views of its items, and an optional by its content or None. `RULES` maps
each of these kernels to its lowering.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import attrs
import numpy as np

from mlrt_ops.core.kernel import Kernel
from mlrt_ops.cpu.emitter import CpuEmitter
from mlrt_ops.kernels import lists, optionals
from mlrt_ops.lowering import data_movement
from mlrt_ops.lowering.errors import NotNative
from mlrt_ops.lowering.views import View


@attrs.frozen
class ListValue:
    """A tensor list. Each part holds some of the items, stacked along its first axis."""

    parts: tuple[View, ...]
    # Stands for the earlier items, where those are not known: inside a loop that appends to the
    # list, or if the list was made outside the region.
    prefix: object = None


def concatenate(emitter: CpuEmitter, parts: Sequence[View]) -> View:
    """Emit the concatenation of a list's parts along their first axis."""
    kinds = [[x.dtype, *x.shape[1:]] for x in parts]
    if not parts or any(kind != kinds[0] for kind in kinds) or not all(x.size for x in parts):
        raise NotNative("its list is empty, or has items of different shapes")
    shape = (sum(x.shape[0] for x in parts), *parts[0].shape[1:])
    return data_movement.concatenate(emitter, shape, *parts, axis=0)


def appended_parts(items: Any, prefix: object) -> Sequence[View]:
    """Return what has been appended to the list that `prefix` stands for, to give `items`."""
    if not isinstance(items, ListValue) or items.prefix != prefix:
        raise NotNative("its loop replaces a list")
    return items.parts


def _append(emitter: CpuEmitter, items: Any, *added: Any, **_: Any) -> ListValue:
    if not isinstance(items, ListValue) or not all(type(x) is View for x in added):
        raise NotNative("its list holds more than tensors")
    parts = (x.as_strided((1, *x.shape), (0, *x.strides)) for x in added)
    return ListValue((*items.parts, *parts), items.prefix)


def _stack(emitter: CpuEmitter, items: Any, *if_empty: Any, axis: int = 0) -> View:
    if not isinstance(items, ListValue) or items.prefix is not None:
        raise NotNative("it stacks a list whose earlier items are not known")
    stacked = concatenate(emitter, items.parts)
    rank = len(stacked.shape)
    if not -rank <= axis < rank:
        raise NotNative("its stacking axis is out of range")
    order = list(range(1, rank))
    order.insert(axis % rank, 0)
    return stacked.transpose(order)


def _first_content(emitter: CpuEmitter, *choices: Any) -> Any:
    """Return the content of the first optional that is not empty."""
    for choice in choices:
        if choice is not None:
            return choice
    raise NotNative("it reads an empty optional")


RULES: dict[Kernel, Callable[..., Any]] = {
    lists.NEW_LIST: lambda emitter, *items, **_: _append(emitter, ListValue(()), *items),
    lists.APPEND: _append,
    lists.STACK: _stack,
    optionals.NEW_OPTIONAL: lambda emitter, content=None, **_: content,
    optionals.HAS_CONTENT: lambda emitter, content: View.of(np.bool_(content is not None)),
    optionals.GET_CONTENT: _first_content,
}
