"""The ops that placing a program on a device adds: launches, and transfers to and from the host.

They exist only in the module that `mlrt.plan.devices` makes for a call. They are not registered,
so no text or file can hold one, and saved programs stay portable.
"""

from __future__ import annotations

from collections.abc import Container, Sequence
from typing import Any

import attrs

from mlrt.ir.cells import Cell
from mlrt.ir.graph import Control, Op, Value
from mlrt_ops.core import types
from mlrt_ops.core.attributes import BOOL, STRING, Attributes, Kind
from mlrt_ops.core.types import Type


@attrs.define(eq=False)
class DeviceRegion:
    """Ops that XLA compiles together, and that run as one launch.

    Attributes:
        ops: Built-in kernels, casts, and reads and assignments of variables.
        static: The values that are computed with NumPy when compiling, since a shape needs them.
        static_inputs: The positions of the inputs among those. Each new value of one compiles.
        data_inputs: The positions of the inputs that the device reads. Of the rest, only the shapes
            matter.
        weights: The large constants, which are copied to the device once.
        reads: The variables whose values from before the launch it uses.
        writes: The variables that it stores to, all at once, if it succeeds.
        updates: Those that it updates atomically. If one changes meanwhile, it runs again.
        runner: Holds its executables. `mlrt.execution.launches` makes it on first use.
    """

    device: str
    ops: Sequence[Op]
    inputs: Sequence[Value]
    outputs: Sequence[Value]
    static: Container[Value]
    static_inputs: Sequence[int]
    data_inputs: Sequence[int]
    weights: Sequence[Value]
    reads: Sequence[Cell]
    writes: Sequence[Cell]
    updates: Container[Cell]
    runner: Any = None


def _launch_rule(operands: Sequence[Type], attributes: Attributes, _: object) -> Sequence[Type]:
    return [types.erase_internal_dims(value.type) for value in attributes["region"].outputs]


def _transfer_rule(operands: Sequence[Type], *_: object) -> Sequence[Type]:
    return operands


_REGION = Kind("a device region", lambda value: value if isinstance(value, DeviceRegion) else None)

LAUNCH = Control("xla.launch", _launch_rule, {"region": _REGION}, waits=True)
# A transfer does nothing to a value that is in the right place already. With `by_launch`, the one
# launch that takes the results may as well make the transfer, which is quicker.
TO_DEVICE = Control(
    "xla.to_device", _transfer_rule, {"device": STRING, "by_launch": BOOL}, waits=True
)
TO_HOST = Control("xla.to_host", _transfer_rule, waits=True)
ALL = (LAUNCH, TO_DEVICE, TO_HOST)
COMPILE = "xla.compile"  # What a profile calls the compiling that a launch waits for.
LOGGED_NAMES = frozenset({COMPILE, *(op.name for op in ALL)})
