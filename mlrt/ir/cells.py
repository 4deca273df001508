"""The storage of variables. An op names its variable by holding the `Cell` as an attribute.

A cell's array is read-only and never changes: a write swaps in another. So a read takes no lock
and no copy, and an atomic update is a compare-and-swap, which holds nothing while it computes.
"""

from __future__ import annotations

import itertools
import threading
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import attrs
import numpy as np

from mlrt_ops.core import types
from mlrt_ops.core.attributes import Kind
from mlrt_ops.core.dtypes import Array
from mlrt_ops.core.types import RuleError, TensorType, Type
from mlrt_scheduler import forks, interrupts

_serials = itertools.count()
# One lock for all cells, so that a checkpoint or a fork sees them at one instant.
_swapping = forks.wait_for(threading.RLock())


@attrs.define(eq=False, repr=False)
class Cell:
    """Raises RuleError unless `value`, which it keeps, is a `type`."""

    name: str  # May be empty, and need not be unique: see `named`.
    type: Type
    value: Array
    mutable: bool = True
    serial: int = attrs.field(init=False, factory=lambda: next(_serials))

    def __attrs_post_init__(self) -> None:
        if types.dtype_of(self.type) is None:
            raise RuleError(f"a variable holds a tensor of a known dtype, not a {self.type}")
        self.type = types.anonymous(self.type)
        self.value = self.admit(self.value)

    @classmethod
    def of(cls, name: str, value: Array, mutable: bool = True) -> Cell:
        """A variable that keeps the shape of its first value."""
        return cls(name, TensorType(value.dtype, value.shape), value, mutable)

    def admit(self, value: Any) -> Array:
        """`value`, which nothing else may write to, checked and ready to swap in."""
        try:
            types.check(value, self.type, {})
        except RuleError as error:
            raise RuleError(f"{self}: {error}") from None
        array = np.asarray(value)
        array.flags.writeable = False
        return array.view()  # Which cannot be made writable again.

    def swap(self, new: Array, unless: Callable[[], bool] = bool) -> bool:
        """Store what `admit` gave, unless the test holds at that very moment."""
        with _swapping:
            if unless():
                return False
            self.value = new
            return True

    def __str__(self) -> str:
        return f"variable {types.quote(self.name)}" if self.name else "a variable"


VARIABLE = Kind("a variable's name", lambda value: value if isinstance(value, Cell) else None)


def named(cells: Iterable[Cell]) -> dict[str, Cell]:
    """Each under a name of its own, in the order in which they were made."""
    ordered = sorted(set(cells), key=lambda cell: cell.serial)
    given = {cell.name for cell in ordered}
    result: dict[str, Cell] = {}
    numbers = itertools.count()
    for cell in ordered:
        name = cell.name
        while not name or name in result or (name != cell.name and name in given):
            name = f"{cell.name or 'variable'}_{next(numbers)}"
        result[name] = cell
    return result


def read_all(cells: Mapping[str, Cell]) -> dict[str, Array]:
    with _swapping:
        return {name: cell.value for name, cell in cells.items()}


@interrupts.protect
def swap_all(admitted: Mapping[Cell, Array]) -> None:
    with _swapping:
        for cell, new in admitted.items():
            cell.value = new
