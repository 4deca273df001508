"""The list of tensors that a program holds as one value."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np

from mlrt.api.specs import TensorSpec
from mlrt.errors import InputError
from mlrt.values.active_trace import RECORDER


class TensorList(list[Any]):
    """A list of arrays of one dtype, whose length traced code need not know.

    A plain list is unrolled when traced; this one can grow in `mlrt.while_loop`. `element` is the
    spec of its items, which an empty one needs.
    """

    def __new__(cls, items: Iterable[Any] = (), element: TensorSpec | None = None) -> Any:
        if element is not None and not isinstance(element, TensorSpec):
            raise InputError(f"element must be an mlrt.TensorSpec, not {element!r}")
        recorder = RECORDER.get()
        return recorder.new_list(list(items), element) if recorder else super().__new__(cls)

    def __init__(self, items: Iterable[Any] = (), element: TensorSpec | None = None) -> None:
        super().__init__(items)
        self.element = element

    def length(self) -> Any:
        return len(self)

    def stack(self, axis: int = 0) -> Any:
        return np.stack(self, axis)

    def concatenate(self, axis: int = 0) -> Any:
        return np.concatenate(self, axis)

    def copy(self) -> TensorList:
        return TensorList(self, self.element)
