"""`TensorList`: a list of tensors that a program holds as one value."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np

from mlrt.api.specs import TensorSpec
from mlrt.errors import InputError
from mlrt.values.active_trace import RECORDER


class TensorList(list[Any]):
    """A list of arrays of one dtype, whose length traced code need not know.

    A plain list is unrolled when traced. A `TensorList` can grow in `mlrt.while_loop`, and can be
    an input or an output of any length. Outside traced code it is a subclass of `list`.

    Args:
        items: The first items.
        element: The spec of the items. An empty list needs it.

    Raises:
        InputError: `element` is not a `TensorSpec`.

    Example:
        >>> stack = mlrt.function(lambda rows: rows.stack())
        >>> stack(mlrt.TensorList([np.zeros(2), np.ones(2)])).tolist()
        [[0.0, 0.0], [1.0, 1.0]]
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
        """Return the number of items. Unlike `len`, this also works in traced code."""
        return len(self)

    def stack(self, axis: int = 0) -> Any:
        """Return the items joined along a new `axis`, as by `np.stack`."""
        return np.stack(self, axis)

    def concatenate(self, axis: int = 0) -> Any:
        """Return the items joined along an existing `axis`, as by `np.concatenate`."""
        return np.concatenate(self, axis)

    def copy(self) -> TensorList:
        """Return a new list of the same arrays, with the same `element`."""
        return TensorList(self, self.element)
