"""A tensor in a device's memory, as programs pass it between their launches."""

from __future__ import annotations

import math
from typing import Any, NoReturn, Protocol

from mlrt_ops.core.dtypes import Array, DType

HOST = "cpu"  # The name of the device on which programs run unless they are placed.


class Memory(Protocol):
    """The device that holds a tensor. `mlrt_ops.xla.devices.XlaDevice` implements it."""

    name: str
    shares_host_memory: bool

    def download(self, array: Any) -> Array: ...


class DeviceTensor:
    """An immutable tensor on a device. It never becomes a NumPy array unless that is asked for.

    Attributes:
        array: The `jax.Array`.
        host: Its elements on the host, read-only, once they have been there.
        copies: Its copies on other devices, by their names.
        is_shared: Whether it outlives the call, as an input, a weight or a variable's value does.
    """

    __slots__ = ("array", "device", "dtype", "shape", "host", "copies", "is_shared", "__weakref__")

    def __init__(self, array: Any, device: Memory, dtype: DType, shape: tuple[int, ...]) -> None:
        self.array, self.device, self.dtype, self.shape = array, device, dtype, shape
        self.host: Array | None = None
        self.copies: dict[str, DeviceTensor] = {}
        self.is_shared = False

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    def to_host(self) -> Array:
        """Return the elements, read-only. The first call transfers them, and blocks meanwhile."""
        if self.host is None:
            self.host = self.device.download(self.array)
        return self.host

    def take_to_host(self) -> Array:
        """Return the elements in a writable array of the caller's own, once the call is over."""
        is_private, array = self.host is None and not self.is_shared, self.to_host()
        # A download from a GPU is a new array already. That from a CPU device is a view.
        if is_private and array.flags.owndata and array.flags.c_contiguous:
            array.flags.writeable = True
            return array
        return array.copy()

    def item(self) -> Any:
        """Return the only element, for a loop's condition that arrives through a promise."""
        return self.to_host().item()

    def __array__(self, *_: object, **__: object) -> NoReturn:
        raise TypeError(f"a tensor on {self.device.name} was used on the host without a transfer")
