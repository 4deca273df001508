"""The storage of variables. An op refers to a variable by holding its `Cell` as an attribute.

A cell's array is read-only, and never changes: a write swaps in another array. So a read needs no
lock and no copy, and an atomic update is a compare-and-swap that holds no lock while it computes.
The array is C-contiguous, unless it is one that programs append to in place.

A placed program leaves what it writes on its device. The host's copy is made when it is first read.
"""

from __future__ import annotations

import contextlib
import itertools
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Protocol

import attrs
import numpy as np

from mlrt_ops.core import dims, types
from mlrt_ops.core.attributes import Kind
from mlrt_ops.core.device_tensor import DeviceTensor
from mlrt_ops.core.dtypes import Array
from mlrt_ops.core.types import RuleError, TensorType, Type
from mlrt_ops.host import growth
from mlrt_scheduler import forks, interrupts

_serials = itertools.count()
_VALUE = itertools.repeat("value")
# One lock for all cells, so that a checkpoint or a fork sees them at one instant.
_swap_lock = forks.wait_for(threading.RLock())
any_written_on_device = False  # Until it is set, no read of a variable can need a transfer.


@attrs.define(eq=False, repr=False)
class Cell:
    """The storage for a variable's current value.

    The constructor takes ownership of `value`, and raises RuleError if it does not have `type`.
    """

    name: str  # May be empty, and need not be unique: see `by_unique_name`.
    type: Type
    value: Array
    mutable: bool = True
    serial: int = attrs.field(init=False, factory=lambda: next(_serials))  # Creation order.
    # The value on a device. It is current if `value` is unset, or is this tensor's `host`.
    # A write on the host drops it, to free the device's memory.
    resident: DeviceTensor | None = attrs.field(init=False, default=None)

    def __attrs_post_init__(self) -> None:
        if types.dtype_of(self.type) is None:
            raise RuleError(f"a variable holds a tensor of a known dtype, not a {self.type}")
        self.type = types.erase_dim_names(self.type)
        self.value = self.admit(self.value)

    @classmethod
    def of(cls, name: str, value: Array, mutable: bool = True) -> Cell:
        """Return a variable whose dtype and shape are fixed to those of `value`."""
        return cls(name, TensorType(value.dtype, value.shape), value, mutable)

    @property
    def has_fixed_shape(self) -> bool:
        return isinstance(self.type, TensorType) and dims.static_size(self.type.shape) is not None

    if not TYPE_CHECKING:

        def __getattr__(self, name):
            """Fetch `value` from a device. While the host has it, this is never called."""
            if name != "value":
                raise AttributeError(name)
            value = _on_host(current := self.in_place())
            with _swap_lock:
                if self.in_place() is current:
                    self.value = value
            return value

    def in_place(self) -> Array | DeviceTensor:
        """Return the current value with no transfer: on a device if it is on one."""
        with _swap_lock:
            try:
                value: Array = object.__getattribute__(self, "value")
            except AttributeError:
                assert self.resident is not None
                return self.resident
            return self.resident if self.resident and self.resident.host is value else value

    def holds(self, value: Array) -> bool:
        """Whether `value` is still current. Unlike reading `self.value`, this never transfers."""
        try:
            return object.__getattribute__(self, "value") is value
        except AttributeError:
            return False

    def mirror(self, tensor: DeviceTensor, value: Array) -> DeviceTensor:
        """Note that `tensor` is a copy of `value`, in case that is still current. Returns it."""
        with _swap_lock:
            if self.in_place() is value:
                tensor.host, self.resident = value, tensor
        tensor.is_shared = True
        return tensor

    def check(self, value: Any) -> None:
        """Raise RuleError unless `value` has the cell's type."""
        try:
            types.check(value, self.type, {})
        except RuleError as error:
            raise RuleError(f"{self}: {error}") from None

    def admit(self, value: Any) -> Array:
        """Check `value` against the cell's type, and return it read-only, ready for `swap`.

        A C-contiguous array is not copied, so the caller must hold the only writable reference.
        """
        self.check(value)
        array = np.asarray(value, order=None if growth.is_grown(value) else "C")
        array.flags.writeable = False
        return array.view()  # A view of a read-only array cannot be made writable.

    def swap(self, new: Array, unless: Callable[[], bool] = bool) -> bool:
        """Store an array that `admit` returned, and return whether it was stored.

        `unless` is called under the lock, and prevents the store by returning true.
        """
        with _swap_lock:
            if unless():
                return False
            self.value, self.resident = new, None
            return True

    def __str__(self) -> str:
        return f"variable {types.quote(self.name)}" if self.name else "a variable"


VARIABLE = Kind("a variable's name", lambda value: value if isinstance(value, Cell) else None)


def by_unique_name(cells: Iterable[Cell]) -> dict[str, Cell]:
    """Return the cells by name, in creation order. Empty and repeated names get a number."""
    ordered = sorted(set(cells), key=lambda cell: cell.serial)
    declared_names = {cell.name for cell in ordered}
    by_name: dict[str, Cell] = {}
    numbers = itertools.count()
    for cell in ordered:
        name = cell.name
        while not name or name in by_name or (name != cell.name and name in declared_names):
            name = f"{cell.name or 'variable'}_{next(numbers)}"
        by_name[name] = cell
    return by_name


def read_all(cells: Mapping[str, Cell]) -> dict[str, Array]:
    """Return the values that the cells have at one instant, in C order."""
    # Transfers come after the lock is released, since every write to any variable needs it.
    values = map(_on_host, read_in_place(list(cells.values())))
    return {name: np.asarray(value, order="C") for name, value in zip(cells, values, strict=True)}


def _on_host(value: Array | DeviceTensor) -> Array:
    return value.to_host() if isinstance(value, DeviceTensor) else value


@interrupts.protect
def swap_all(admitted: Mapping[Cell, Array]) -> None:
    """Store several arrays that `Cell.admit` returned, as one atomic step."""
    with _swap_lock:
        for cell, new in admitted.items():
            cell.value, cell.resident = new, None


class Stoppable(Protocol):
    @property
    def stopped(self) -> bool: ...


def commit(
    cells: Sequence[Cell],
    arrays: Sequence[Array],
    expected: Iterable[tuple[Cell, Array]],
    call: Stoppable,
) -> bool:
    """Store new arrays of the cells' types, as one atomic step. Returns whether it did.

    Nothing is stored if `call` has stopped, or if a cell no longer has its `expected` value.
    """
    views = []
    for array in arrays:
        array.setflags(False)  # type: ignore[call-arg]  # A keyword would take twice as long.
        views.append(array.view())
    with _swap_lock:
        for cell, old in expected:
            if not (cell.value is old if cell.resident is None else cell.holds(old)):
                return False
        if call.stopped:
            return False
        # No bytecode runs between the stores, so Ctrl-C cannot separate them.
        list(map(setattr, cells, _VALUE, views))
        for cell in cells:
            cell.resident = None
    return True


def read_in_place(cells: Sequence[Cell]) -> list[Array | DeviceTensor]:
    """Return the values that the cells have at one instant, each where it is."""
    with _swap_lock:
        return [cell.in_place() for cell in cells]


@interrupts.protect
def commit_on_device(
    cells: Sequence[Cell],
    tensors: Sequence[DeviceTensor],
    expected: Iterable[tuple[Cell, DeviceTensor]],
    call: Stoppable,
) -> bool:
    """Do as `commit` does, with values that stay on their device."""
    global any_written_on_device
    any_written_on_device = True
    with _swap_lock:
        if call.stopped or any(cell.in_place() is not old for cell, old in expected):
            return False
        for cell, tensor in zip(cells, tensors, strict=True):
            tensor.is_shared, cell.resident = True, tensor
            with contextlib.suppress(AttributeError):
                del cell.value
    return True
