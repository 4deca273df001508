"""The devices that XLA can compile for, and transfers to and from them."""

from __future__ import annotations

import contextlib
import functools
import threading
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeAlias

import jax
import numpy as np

from mlrt_ops.core import dtypes
from mlrt_ops.core.device_tensor import DeviceTensor
from mlrt_ops.core.dtypes import Array
from mlrt_ops.core.types import RuleError

Setting: TypeAlias = tuple[Any, object]  # One of JAX's, and a value for it.

# JAX's platforms, and how the names of their devices begin.
_PREFIXES = {"cuda": "cuda", "rocm": "rocm", "tpu": "tpu", "cpu": "xla-cpu"}
_DLPACK_GPUS = (2, 10)  # The DLDeviceType values of CUDA and ROCm.
_DOWNLOAD_SETTINGS = [(jax.transfer_guard_device_to_host, "allow")]
_listing_lock = threading.Lock()


def call_with(
    settings: Sequence[Setting], function: Callable[..., Any], args: Sequence[Any]
) -> Any:
    """Call `function` with these values for some of JAX's settings, in this thread only.

    Entering one of JAX's contexts takes some 8 µs, so that is only done where the value differs.
    """
    for index, (setting, value) in enumerate(settings):
        if setting.value not in (None, value):
            with setting(value):
                return call_with(settings[index + 1 :], function, args)
    return function(*args)


class XlaDevice:
    """One of JAX's local devices.

    Attributes:
        shares_host_memory: Whether a transfer may alias its source, as on XLA's CPU devices.
    """

    def __init__(self, name: str, handle: Any) -> None:
        self.name, self.handle = name, handle
        self.sharding = jax.sharding.make_single_device_sharding(handle)
        self.shares_host_memory = handle.platform == "cpu"
        self._weights: weakref.WeakValueDictionary[Hashable, DeviceTensor] = (
            weakref.WeakValueDictionary()
        )
        self._weights_lock = threading.Lock()

    def receive(self, tensor: DeviceTensor | Array) -> DeviceTensor:
        """Return `tensor` on this device. One that is here already is returned as it is."""
        if not isinstance(tensor, DeviceTensor):
            # The caller may write to its array again, once the call is over.
            return self._put(np.array(tensor) if self.shares_host_memory else tensor)
        if tensor.device is self:
            return tensor
        if self.name not in tensor.copies:
            copy = tensor.copies[self.name] = self._put(tensor.array)
            copy.is_shared = tensor.is_shared
        return tensor.copies[self.name]

    def keep(self, array: Array) -> DeviceTensor:
        """Return a copy of an array that never changes. It is made once, for all who hold it."""
        key = (array.__array_interface__["data"][0], array.dtype, array.shape, array.strides)
        with self._weights_lock:
            if (tensor := self._weights.get(key)) is None:
                tensor = self._weights[key] = self._put(array)
                tensor.host, tensor.is_shared = array, True  # So the address is not reused.
        return tensor

    def download(self, array: Any) -> Array:
        """Return the elements of a `jax.Array`, read-only."""
        # `jax.device_get` would take 25 µs longer.
        host: Array = call_with(_DOWNLOAD_SETTINGS, np.asarray, (array,))
        return host

    def duplicate(self, tensor: DeviceTensor) -> Any:
        """Return a `jax.Array` with the elements of `tensor`, in memory of its own."""
        with jax.enable_x64(True):
            return jax.device_put(tensor.array, self.sharding, may_alias=False).block_until_ready()

    def _put(self, source: Any) -> DeviceTensor:
        with jax.enable_x64(True):  # Or else JAX would narrow 64-bit elements.
            array = jax.device_put(source, self.sharding).block_until_ready()
        return DeviceTensor(array, self, source.dtype, source.shape)


def by_name() -> dict[str, XlaDevice]:
    """Return this process's devices, accelerators first. The first call starts JAX's back ends."""
    with _listing_lock:
        return _list_devices()


@functools.cache
def _list_devices() -> dict[str, XlaDevice]:
    jax.devices()  # Raises if a back end that is installed cannot start.
    devices = {}
    for platform, prefix in _PREFIXES.items():
        with contextlib.suppress(RuntimeError):  # JAX has no such platform here.
            for index, handle in enumerate(jax.local_devices(backend=platform)):
                devices[f"{prefix}:{index}"] = XlaDevice(f"{prefix}:{index}", handle)
    return devices


def adopt(argument: Any) -> Any:
    """Return a `jax.Array`, or another library's tensor on a GPU, as a `DeviceTensor`.

    Only a PyTorch tensor that is not contiguous is copied. Any other argument is returned as it is.

    Raises:
        RuleError: The tensor cannot be shared.
    """
    if not isinstance(argument, jax.Array):
        locate = getattr(argument, "__dlpack_device__", None)
        try:
            if locate is None or locate()[0] not in _DLPACK_GPUS:
                return argument
            # DLPack would drop PyTorch's lazy flags, and XLA takes no slice with gaps.
            if hasattr(argument, "resolve_neg"):
                argument = argument.resolve_conj().resolve_neg().contiguous()
            with jax.enable_x64(True):
                argument = jax.dlpack.from_dlpack(argument)
        except (BufferError, RuntimeError, TypeError, ValueError) as error:
            raise RuleError(f"a {type(argument).__name__} cannot be shared: {error}") from None
    if isinstance(argument, jax.core.Tracer):
        raise RuleError("it is traced by JAX, and a program cannot be part of a JAX function")
    if argument.is_deleted():
        raise RuleError("this jax.Array has been deleted")
    if argument.dtype not in dtypes.NAMES:
        raise RuleError(f"arrays of dtype {argument.dtype} are not supported")
    handles = argument.devices()
    device = next((x for x in _list_devices().values() if handles == {x.handle}), None)
    if device is None:
        raise RuleError("it must be on one local device: move it with jax.device_put")
    tensor = DeviceTensor(argument, device, argument.dtype, argument.shape)
    tensor.is_shared = True
    return tensor
