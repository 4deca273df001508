"""Lists the devices that programs can be placed on. docs/devices.md has the rules."""

from __future__ import annotations

import importlib.util
from typing import Any

import attrs

from mlrt import extras
from mlrt.errors import InputError, escape_controls
from mlrt.values import pytrees
from mlrt_ops.core.device_tensor import HOST
from mlrt_ops.core.types import RuleError


@attrs.frozen
class Device:
    """Something that a program can run on. `str` gives its name. Get one from `mlrt.devices`.

    Attributes:
        name: "cpu" for mlrt's own kernels, or one of XLA's, such as "cuda:0" or "xla-cpu:1".
        kind: The hardware, as its driver calls it.

    Example:
        >>> str(mlrt.Device("cpu", "cpu"))
        'cpu'
    """

    name: str
    kind: str

    def __str__(self) -> str:
        return self.name


def _has_jax() -> bool:
    return importlib.util.find_spec("jax") is not None


def devices() -> list[Device]:
    """Return the devices of this process: "cpu", and then XLA's, accelerators first.

    XLA's need the `xla` extra. Listing them imports JAX and starts its back ends.

    Returns:
        The devices, each of which `with_options(device=...)` takes.

    Raises:
        InputError: JAX is installed, but cannot start.

    Example:
        >>> [str(device) for device in mlrt.devices()]  # doctest: +SKIP
        ['cpu', 'cuda:0', 'xla-cpu:0']
    """
    host = Device(HOST, "cpu")
    if not _has_jax():
        return [host]
    try:
        from mlrt_ops.xla.devices import by_name

        return [host, *(Device(name, x.handle.device_kind) for name, x in by_name().items())]
    except (ImportError, RuntimeError) as error:
        raise InputError(f"JAX cannot start, so the only device is {HOST}: {error}") from error


# The rest is for mlrt's other modules, and is not public.


def device_name(device: object) -> str:
    """Return the name of a device that is given by name or as a `Device`, or raise `InputError`."""
    if not isinstance(device, str | Device):
        raise InputError(f"a device is a name, or an item of mlrt.devices(), not {device!r}")
    if (name := str(device)) == HOST:
        return name
    if name in (names := list(map(str, devices()))):
        return name
    message = f"there is no device {name[:80]!r}: the devices are {', '.join(names)}"
    if not _has_jax():
        message += f". Any other {extras.needs_extra('xla')}"
    raise InputError(escape_controls(message))


def with_device_tensors(arguments: Any) -> Any:
    """Return a tree of arguments, with its tensors on devices in the form that programs take."""
    from mlrt_ops.xla.devices import adopt

    leaves, structure = pytrees.flatten(arguments)
    try:
        return pytrees.build(structure, map(adopt, leaves))
    except RuleError as error:
        raise InputError(escape_controls(f"an argument cannot be used: {error}")) from None
