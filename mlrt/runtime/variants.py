"""Finds the form of an entry point for the options that change its code."""

from __future__ import annotations

from typing import NamedTuple

from mlrt.errors import InputError
from mlrt.ir.graph import Module
from mlrt.runtime.entry import Entry
from mlrt_ops.core.device_tensor import HOST
from mlrt_scheduler import forks

_placing = forks.new_lock()  # So that threads that race share their executables.


class Variant(NamedTuple):
    """The arguments of `with_options` that change the code which a call runs."""

    check_numerics: bool = False
    device: str | None = None
    keep_on_device: bool = False

    @property
    def takes_device_tensors(self) -> bool:
        return self.keep_on_device or self.device not in (None, HOST)


def numerics_error() -> InputError:
    return InputError(
        "check_numerics does not work on a device, where XLA fuses the ops that it would check: "
        "run the program on the CPU to find the op"
    )


def placed(entry: Entry, variant: Variant) -> Entry:
    """Return `entry` with the variant's placement, which is made on first use."""
    device, keeps = variant.device or HOST, variant.keep_on_device
    if device == HOST and not keeps:
        return entry
    if (known := entry.placements.get((device, keeps))) is not None:
        return known
    if device == HOST and not uses_devices(entry.source_module, entry.name):
        raise InputError("keep_on_device needs a device: give one to with_options(device=...)")
    from mlrt.runtime.placed_entry import PlacedEntry  # It imports JAX.

    with _placing:
        base = entry if device == HOST else entry.placements.get((device, False))
        if not isinstance(base, PlacedEntry):
            base = PlacedEntry(entry.source_module, entry.name, device)
            entry.placements[device, False] = base
        return (
            entry.placements.setdefault((device, True), base.keeping_outputs()) if keeps else base
        )


def select(entry: Entry, variant: Variant) -> Entry:
    """Return the entry that a call with these options runs."""
    entry = placed(entry, variant)
    if not variant.check_numerics:
        return entry
    if entry.is_placed:
        raise numerics_error()
    return entry.with_checks()


def uses_devices(module: Module, name: str) -> bool:
    """Whether traced code has placed any op of the function `name`, or of its callees."""
    ops = (op for function in module.bottom_up([name]) for op in function.ops)
    return any(op.location.device not in ("", HOST) for op in ops)


def placed_by_its_ops(module: Module, name: str) -> Entry:
    """Return the entry of a function for which `uses_devices` holds."""
    from mlrt.runtime.placed_entry import PlacedEntry

    return PlacedEntry(module, name, HOST)
