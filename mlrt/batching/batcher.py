"""The state that an `mlrt.batch_function` op keeps between calls, and the running of a batch."""

from __future__ import annotations

import logging
import warnings
import weakref
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeAlias

import attrs

from mlrt.batching import padding, weights
from mlrt.batching.batch_axis import SHARED
from mlrt.batching.join_split import Layout, Request
from mlrt.errors import ProgramError, escape_controls
from mlrt.execution.context import CallContext
from mlrt.ir import control
from mlrt.ir.effects import find_emit
from mlrt.ir.graph import Function, Location, Module, Op
from mlrt.plan.native_mode import NativeMode
from mlrt_ops.core import attributes, types
from mlrt_ops.core.attributes import Attributes
from mlrt_ops.core.kernel import Kernel
from mlrt_scheduler import forks
from mlrt_scheduler.futures import Frame

_log = logging.getLogger("mlrt")
# A rough rate at which joining and splitting copy memory, to tell the scheduler their cost.
_COPIED_BYTES_PER_NS = 16
# With less, a request may be too small to run natively, so joining rows is tried first.
_LARGE_WEIGHT_BYTES = 256 << 10


@attrs.frozen
class BatchStatistics:
    """The batching totals of a program or function, since it was made.

    Attributes:
        requests: Calls of a batched function.
        batches: Batches that were started. A request that ran alone counts as a batch.
        failed_batches: Batches that failed, so that their requests ran again, each alone.
        padding_differs: Whether padding has changed an answer. If so, only equal lengths merge.
    """

    requests: int = 0
    batches: int = 0
    failed_batches: int = 0
    padding_differs: bool = False


# Batchers whose statistics are added up (see `statistics_rollup`). A batcher whose function has
# been freed is replaced with its final statistics.
Tally: TypeAlias = "dict[object, Batcher | BatchStatistics]"


class Batcher:
    """The options, statistics and queues of one op. Get it from `batcher_of`.

    Attributes:
        layout: How the rows of requests are joined into one call, or None if they never are.
        shares_passes: Whether requests that are not joined share their passes over the weights.
    """

    def __init__(
        self, module: Module, op_attributes: Attributes, location: Location, on_device: bool = False
    ) -> None:
        name = op_attributes["callee"].name
        ops = [op for function in module.bottom_up([name]) for op in function.ops]
        if any(op.definition is control.BATCH and name in op.callees() for op in ops):
            raise location.error(f"@{name} cannot be batched from inside itself")
        self.waits_outside = any(map(_waits_outside, ops))
        self.layout, self.shares_passes = (
            (_device_layout(module, op_attributes, location), False)
            if on_device
            else _choose_methods(module, op_attributes, location, ops)
        )
        # XLA compiles for each size of batch. Spare rows are safe where nothing can see them.
        self._rounds_rows = on_device and not any(map(_may_see_spare_rows, ops))
        self._on_devices: Batcher | None = None
        self.location, self.parameter_count = location, len(module.functions[name].params)
        self.max_rows: int = op_attributes["max_batch_size"]
        self.max_delay: float = op_attributes["max_delay"]
        # Guards the queues and the counters. A collected frame re-enters it from a finalizer.
        self.lock = forks.new_lock()
        self.queues: dict[Hashable, Any] = {}  # The module `batch_queue` manages these.
        # By `SharedWeights`. They outlive the queues, and the module `pass_queue` manages them.
        self.last_passes: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()
        # By a queue's subject: the worker time that its last batch took for each member.
        self.member_times: weakref.WeakKeyDictionary[Any, float] = weakref.WeakKeyDictionary()
        # The requests that are running with shared passes, by `Urgency.rank`.
        self.sharing: Counter[int] = Counter()
        self.largest_pass = 0  # In bytes of weights, so far.
        self.padding_checker = padding.PaddingChecker()
        self.requests = self.batches = self.failed_batches = 0
        self.copies: Tally = {}  # The batchers of this op's copies in traced code.
        self.counted_in: list[Tally] = []  # The `copies` of each op that this op was copied from.

    def statistics(self) -> BatchStatistics:
        parts = [self, self._on_devices] if self._on_devices else [self]
        return BatchStatistics(
            sum(part.requests for part in parts),
            sum(part.batches for part in parts),
            sum(part.failed_batches for part in parts),
            any(part.padding_checker.failed for part in parts),
        )

    def for_devices(self, module: Module, op: Op) -> Batcher:
        """Return the batcher of this one's `op` where that is placed. It can only join rows."""
        if self._on_devices is None:
            op_attributes = attributes.with_defaults(op.attributes, op.definition.attributes)
            self._on_devices = Batcher(module, op_attributes, self.location, on_device=True)
        return self._on_devices

    def spare_rows(self, rows: int) -> int:
        """Return how many rows to add to a batch, so that batches come in few sizes."""
        if not self._rounds_rows or rows >= self.max_rows:
            return 0
        return min(1 << (rows - 1).bit_length(), self.max_rows) - rows

    def run_batch(
        self, call: CallContext, callee: Callable[..., Frame], requests: Sequence[Request]
    ) -> Frame:
        """Join `requests`, call `callee` and split its results, as a scheduler frame.

        Returns each request's results, or None if padding changed an answer, so that each request
        must run alone. The integers that the frame yields are costs in nanoseconds, and the 0 that
        `callee` gets is the depth of nested calls.
        """
        layout, checker = self.layout, self.padding_checker
        assert layout is not None
        request_bytes = sum(getattr(operand, "nbytes", 0) for operand in requests[0].operands)
        yield request_bytes * len(requests) // _COPIED_BYTES_PER_NS
        spare_rows = self.spare_rows(sum(request.rows for request in requests))
        results = (yield callee(call, 0, *layout.join(requests, spare_rows))) or ()
        yield sum(value.nbytes for value in results) // _COPIED_BYTES_PER_NS
        answers = layout.split(results, requests, spare_rows)
        del results
        for index in checker.to_check(requests) if layout.pad else ():
            request, ports = requests[index], layout.signature.results
            unpadded = (yield callee(call, 0, *layout.unbatched_operands(request))) or ()
            for actual, expected, port in zip(answers[index], unpadded, ports, strict=True):
                if problem := padding.describe_difference(actual, expected):
                    self._give_up_padding(f"{port.name!r} {problem}", request, layout)
                    return None
            checker.record_pass(request, requests)
        # Another batch may have failed its check meanwhile.
        was_padded = any(request.lengths != requests[0].lengths for request in requests)
        return None if was_padded and checker.failed else answers

    def _give_up_padding(self, problem: str, request: Request, layout: Layout) -> None:
        """Merge only equal lengths from here on, and warn of that once."""
        with self.lock:
            already_failed, self.padding_checker.failed = self.padding_checker.failed, True
        if already_failed:
            return
        sizes = ", ".join(f"{name} = {request.sizes[name]}" for name in layout.pad)
        message = escape_controls(
            f"{self.location}: padding changes the answer: for {sizes}, result {problem}. "
            "Check each input's fill, and that the program masks padding out. Answers stay "
            "right, since only requests of equal lengths merge from now on."
        )
        try:
            warnings.warn(message, RuntimeWarning, stacklevel=1)
        except RuntimeWarning:  # Warnings are errors here, and a batch has no caller to tell.
            _log.warning("%s", message)


def _choose_methods(
    module: Module, op_attributes: Attributes, location: Location, ops: Sequence[Op]
) -> tuple[Layout | None, bool]:
    """Return the `layout` and `shares_passes` of a batcher whose callee has `ops`, at any depth."""
    callee = module.functions[op_attributes["callee"].name].signature
    total, shareable = weights.survey(module, callee.name)
    axes = control.batch_axes(callee, op_attributes)
    if all(axis == SHARED for axis in axes):
        if not total:
            raise location.error(f"@{callee.name} has no batch axis, and no weights to share")
        return None, True
    try:
        layout = _joining_layout(module, op_attributes, location)
    except ProgramError as refusal:
        if not total:
            raise
        _log.info("calls share only their passes over weights, since %s", refusal)
        return None, True
    if NativeMode.from_environment() is NativeMode.OFF:  # Only native plans share their passes.
        return layout, False
    sizes_vary = any(
        not isinstance(size, int) and axis != batch_axis
        for port, batch_axis in zip(callee.params, axes, strict=True)
        for axis, size in enumerate(types.shape_of(port.type))
    )
    # A user's kernel gains only from being called once for all the rows.
    has_user_kernel = any(map(_is_user_kernel, ops))
    if not sizes_vary or has_user_kernel or 2 * shareable <= total:
        return layout, False
    return (None, True) if shareable >= _LARGE_WEIGHT_BYTES else (layout, not layout.pad)


def _joining_layout(module: Module, op_attributes: Attributes, location: Location) -> Layout:
    """Return how calls join their rows. Raises `ProgramError` if they cannot."""
    callee = module.functions[op_attributes["callee"].name].signature
    if all(axis == SHARED for axis in control.batch_axes(callee, op_attributes)):
        raise location.error(f"@{callee.name} has no batch axis")
    if emit := find_emit(module, callee.name):
        raise emit.location.error(
            "mlrt.emit cannot be batched, since one call's items would reach another"
        )
    return Layout(module, op_attributes, location)


def _device_layout(module: Module, op_attributes: Attributes, location: Location) -> Layout:
    try:
        return _joining_layout(module, op_attributes, location)
    except ProgramError as refusal:
        advice = "On a device, calls merge only by joining their rows, so leave out the batching."
        raise ProgramError(f"{refusal}\n{advice}") from None


def _is_user_kernel(op: Op) -> bool:
    return isinstance(op.definition, Kernel) and not op.definition.builtin


def _may_see_spare_rows(op: Op) -> bool:
    return _is_user_kernel(op) or op.definition in control.WRITES or _waits_outside(op)


def _waits_outside(op: Op) -> bool:
    definition = op.definition
    return bool(definition.effects.waits_on if isinstance(definition, Kernel) else definition.waits)


# A function is linked again for profiles and for `runtime.start`. All its links share batchers.
_batchers: weakref.WeakKeyDictionary[Function, dict[Hashable, Batcher]] = (
    weakref.WeakKeyDictionary()
)


def _find_entry(module: Module, op: Op) -> tuple[dict[Hashable, Batcher], Hashable, Attributes]:
    """Return the table that holds the batcher of `op`, its key there, and the op's attributes."""
    op_attributes = attributes.with_defaults(op.attributes, op.definition.attributes)
    batchers = _batchers.setdefault(module.functions[op_attributes["callee"].name], {})
    return batchers, tuple(op_attributes.items()), op_attributes


def batcher_of(module: Module, op: Op) -> Batcher:
    """Return the batcher of `op`. Ops with the same callee and the same attributes share one."""
    batchers, key, op_attributes = _find_entry(module, op)
    return batchers.get(key) or batchers.setdefault(
        key, Batcher(module, op_attributes, op.location)
    )


def set_batcher(module: Module, op: Op, batcher: Batcher) -> None:
    """Choose the batcher of `op` in a placed module, whose launches no analysis can see into."""
    batchers, key, _ = _find_entry(module, op)
    batchers[key] = batcher
