"""Runs one kernel, or one fused group, as a tape of its own."""

from __future__ import annotations

import contextlib
import functools
import logging
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from mlrt_ops.core.dtypes import Array
from mlrt_ops.core.fusion import Member
from mlrt_ops.core.kernel import Tuned
from mlrt_ops.core.layout_cache import finish, remember
from mlrt_ops.core.threads import check_cancelled
from mlrt_ops.cpu.availability import unavailable_reason
from mlrt_ops.cpu.failure import NativeFailure
from mlrt_ops.cpu.thread_pool import IntraOpPool
from mlrt_ops.lowering.errors import NotNative

if TYPE_CHECKING:
    from mlrt_ops.cpu.commands import CommandList
    from mlrt_ops.cpu.native_plan import NativePlan
    from mlrt_ops.lowering.groups import NumpyCost

# Kernels with no formula that are worth a tape even alone.
HEAVY = frozenset(
    [
        *("np.matmul", "nn.matmul_integer", "nn.conv", "nn.conv_integer", "nn.conv_transpose"),
        *("nn.max_pool", "nn.sum_pool", "nn.average_pool", "nn.extent"),
    ]
)
_NEW: Any = object()


def draft_of(
    members: Sequence[Member],
    constants: Sequence[Array | None],
    layouts: Sequence[Any],
    alone: bool = True,
) -> tuple[CommandList, NumpyCost] | None:
    """`layouts` has each operand's dtype, shape and strides."""
    from mlrt_ops.cpu.emitter import CpuEmitter
    from mlrt_ops.lowering import groups, views

    operands = [
        views.View.operand(slot, *layout) if constant is None else views.View.of(constant)
        for slot, (layout, constant) in enumerate(zip(layouts, constants, strict=True))
    ]
    emitter = CpuEmitter(alone)
    try:
        result, effort = groups.lower(emitter, groups.group_of(members), operands)
        if emitter.is_empty:
            return None
        emitter.output(result, len(operands), c_order=False)
    except NotNative:
        return None
    commands = emitter.finish()
    return None if commands.host_callbacks else (commands, effort)


_warn_once = functools.cache(logging.getLogger("mlrt").warning)


def is_available() -> bool:
    if (reason := unavailable_reason()) is not None:
        _warn_once("native code is off, so kernels run in NumPy, more slowly: %s", reason)
    return reason is None


class Lone:
    """A tuned implementation of `members`, of which only the last is used outside.

    It leaves to `otherwise`, or declines (gives None), whatever it cannot run, bad operands
    included: the members then run one by one, and the right one reports the error.
    """

    def __init__(
        self,
        members: Sequence[Member],
        constants: Sequence[Array | None],
        otherwise: Tuned | None = None,
    ) -> None:
        self._members, self._constants, self._otherwise = members, constants, otherwise
        self._tapes: dict[object, NativePlan | None] = {}

    def __call__(self, threads: IntraOpPool, *operands: Array) -> Any:
        key: Any = (threads.size, *[(x.dtype, x.shape, x.strides) for x in operands])
        tape = self._tapes.get(key, _NEW)
        if tape is _NEW:
            tape = remember(self._tapes, key, threads.workers.run_protected(self._plan, *key))
        if tape is not None:
            with contextlib.suppress(NativeFailure):
                return tape.run(threads, operands)[0]
        check_cancelled(threads.cancel_flag)
        return self._otherwise and self._otherwise(threads, *operands)

    def _plan(self, workers: int, *layouts: Any) -> NativePlan | None:
        from mlrt_ops.cpu.assembler import assemble

        if (found := draft_of(self._members, self._constants, layouts)) is None:
            return None
        return finish(assemble(found[0], workers)) if is_available() else None
