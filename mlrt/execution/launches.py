"""The ops of a placed program, as frames: launches, and transfers to and from the host.

Whatever blocks, which is compiling, a launch or a large transfer, runs on a thread that holds no
worker slot. Its stream waits as it would for a user's blocking kernel, so other streams go on, and
a call that is cancelled ends at once. A stream resumes only when its launch has ended. So errors
come in their proper place, and a device never has a backlog that a deadline could not stop. The
thread that waited resumes it, and so goes on to the next launch with no hand-off.
"""

from __future__ import annotations

import atexit
import contextvars
import functools
import time
from collections.abc import Callable, Sequence
from typing import Any

import attrs
import numpy as np

from mlrt import formatting
from mlrt.errors import Error, OverloadedError
from mlrt.eventlog.recording import OpStarted
from mlrt.execution.context import CallContext
from mlrt.execution.device_runner import runner_of
from mlrt.execution.variable_ops import COPY_BYTES_PER_NS
from mlrt.ir import device_ops
from mlrt.ir.device_ops import DeviceRegion
from mlrt.ir.graph import Op, Signature
from mlrt.ir.op_ids import OpId
from mlrt.values import ownership
from mlrt_ops.core.device_tensor import DeviceTensor
from mlrt_ops.core.types import TensorList
from mlrt_ops.xla import devices
from mlrt_scheduler import forks, semaphores
from mlrt_scheduler.futures import Frame
from mlrt_scheduler.policy import HEAVY_NS
from mlrt_scheduler.runners.resuming_runner import ResumingRunner
from mlrt_scheduler.semaphores import Permit, Semaphore
from mlrt_scheduler.tasks import Task
from mlrt_scheduler.urgency import Urgency

# One runs while the next is being prepared. An urgent launch would have to wait for any more.
LAUNCHES_IN_FLIGHT = 2
_MAX_INLINE_DOWNLOAD_BYTES = 1 << 16  # Handing a smaller one to a thread would take longer.
_MIN_DOWNLOAD_BYTES = 1 << 14  # What each counts for at least, since each waits for the device.
_LAST_INDEX = 2**31 - 1  # Of an `OpId` that comes after all the ops of its function.


class DeviceQueue:
    """The launches of all runtimes that run on one device or wait for it, most urgent first."""

    def __init__(self, name: str) -> None:
        self.name, self.turns = name, Semaphore(f"a turn on {name}", LAUNCHES_IN_FLIGHT)
        self._launches: dict[Permit, tuple[Urgency, float]] = {}  # With their expected seconds.

    def request(self, urgency: Urgency, seconds: float) -> Permit:
        permit = self.turns.request(urgency)
        self._launches[permit] = urgency, seconds
        return permit

    def release(self, permit: Permit) -> None:
        self._launches.pop(permit, None)
        permit.release()

    def backlog_s(self, urgency: Urgency) -> float:
        """Return the time of the launches that would go first. Those in flight count by half."""
        return sum(
            seconds / 2 if permit.signal.done else seconds * (other <= urgency)
            for permit, (other, seconds) in self._launches.copy().items()
        )


_queues: dict[str, DeviceQueue] = {}
_threads_in_xla: list[None] = []  # An item for each.
_RUNNER = ResumingRunner()
_is_forked = False


def queue_of(device: str) -> DeviceQueue:
    if _is_forked:
        raise Error("XLA cannot be used after a fork: start processes with the `spawn` method")
    return _queues.get(device) or _queues.setdefault(device, DeviceQueue(device))


@forks.in_child
def _forbid_devices() -> None:
    global _is_forked
    _is_forked = True


@atexit.register
def _wait_for_threads() -> None:
    """A cancelled call may have left a thread in XLA, which would crash as Python shuts down."""
    while _threads_in_xla and not _is_forked:
        time.sleep(0.001)


def _counted(function: Callable[[], Any]) -> Any:
    _threads_in_xla.append(None)
    try:
        return function()
    finally:
        _threads_in_xla.pop()


def on_thread(
    call: CallContext,
    description: str,
    function: Callable[[], Any],
    turn: tuple[Permit, Callable[[], None]] | None = None,
) -> Frame:
    """Run `function` on a thread once `turn` is granted. That is a permit, and how to return it."""
    if turn is None:
        permit = semaphores.blocking_threads().request(call.urgency)
        turn = permit, permit.release
    permit, release = turn
    try:
        if not permit.signal.done:
            yield permit.signal
    except BaseException:
        release()
        raise
    # The task takes over the permit, since its function goes on after a cancellation.
    work = functools.partial(_counted, function)
    task = Task(call, work, contextvars.Context(), description, release)
    yield task.start(_RUNNER)
    if task.signal.error is not None:
        raise task.signal.error
    return task.signal.value


def launch(
    call: CallContext, depth: int, operands: list[Any], *, region: DeviceRegion, op_id: OpId | None
) -> Frame:
    """Run `xla.launch`. With `op_id` the call is profiled, and this logs the launch itself."""
    runner, queue = runner_of(region), queue_of(region.device)
    all_operands = runner.with_variables(operands)
    if (compiled := runner.find(all_operands)) is None:
        compile_id = op_id and attrs.evolve(op_id, name=device_ops.COMPILE)
        compile = functools.partial(runner.compile, all_operands, call)
        compiled = yield from _logged(call, compile_id, on_thread(call, "XLA to compile", compile))
    variables = all_operands[len(operands) :]
    if not compiled.code.needs_device and all(type(x) is DeviceTensor for x in variables):
        return runner.launch(compiled, all_operands, call)
    del all_operands, variables
    _shed_if_late(call, queue, compiled.seconds)
    permit = queue.request(call.urgency, compiled.seconds)
    turn = permit, functools.partial(queue.release, permit)
    run = functools.partial(runner.run, operands, call, compiled)
    frame = on_thread(call, f"a launch on {queue.name}", run, turn)
    return (yield from _logged(call, op_id, frame))


def _shed_if_late(call: CallContext, queue: DeviceQueue, seconds: float) -> None:
    """On a runtime that sheds, refuse a call that the device's backlog would make late."""
    ticket = getattr(call, "ticket", None)  # See `mlrt.runtime.shedding`.
    if ticket is None or ticket.timeout is None or not ticket.function.may_drop_late:
        return
    left_s, backlog_s = call.urgency.deadline - time.perf_counter(), queue.backlog_s(call.urgency)
    if backlog_s and backlog_s + seconds > left_s:
        ticket.shedder.count += 1
        limit, own, wait = (
            formatting.duration(x * 1e9) for x in (ticket.timeout, seconds, backlog_s)
        )
        raise OverloadedError(
            f"the call cannot meet its timeout of {limit}: its launch takes {own}, and the work "
            f"ahead of it on {queue.name} takes {wait}"
        )


def _logged(call: CallContext, op_id: OpId | None, frame: Frame) -> Frame:
    return frame if op_id is None else _logging(call, op_id, frame)


def _logging(call: CallContext, op_id: OpId, frame: Frame) -> Frame:
    start = call.trace.started(OpStarted(op_id))
    result = yield from frame
    call.trace.op_ended(op_id, start)
    return result


def to_device(
    call: CallContext,
    depth: int,
    operands: list[Any],
    *,
    device: str,
    op_id: OpId | None,
    kept: list[DeviceTensor] | None,
) -> Frame:
    """Run `xla.to_device`. For a constant, `kept` holds its copy from one call to the next."""
    if kept:
        return kept.copy()
    target = devices.by_name()[queue_of(device).name]
    if all(type(x) is DeviceTensor and x.device is target for x in operands):
        return operands
    receive = target.receive if kept is None else target.keep
    frame = on_thread(call, f"a transfer to {device}", lambda: list(map(receive, operands)))
    results = yield from _logged(call, op_id, frame)
    if kept is not None:
        kept[:] = results
    return results


def _remote_tensors(values: Sequence[Any]) -> list[DeviceTensor]:
    """Return the tensors in some values whose elements the host does not have."""
    tensors = []
    for value in values:
        if type(value) is DeviceTensor and value.host is None:
            tensors.append(value)
        elif isinstance(value, TensorList):
            tensors += _remote_tensors(value.items())
    return tensors


def is_quick_to_fetch(values: Sequence[Any], copies: bool = False) -> bool:
    """Whether any thread can afford to bring values to the host, and with `copies` to copy them."""
    downloaded_bytes = 0
    for tensor in _remote_tensors(values):
        # An input may be the result of the user's own work in JAX, which has not ended.
        if tensor.is_shared and not tensor.array.is_ready():
            return False
        if not tensor.device.shares_host_memory:
            downloaded_bytes += max(tensor.nbytes, _MIN_DOWNLOAD_BYTES)
    if copies and sum(map(ownership.size_in_bytes, values)) >= HEAVY_NS * COPY_BYTES_PER_NS:
        return False
    return downloaded_bytes <= _MAX_INLINE_DOWNLOAD_BYTES


def on_host(value: Any) -> Any:
    """Return a tensor, a list or an optional with all its tensors on the host. This may block."""
    if type(value) is DeviceTensor:
        return value.to_host()
    if isinstance(value, TensorList) and not all(type(x) is np.ndarray for x in value.items()):
        return TensorList(list(map(on_host, value.items())))
    return value


def to_host(
    call: CallContext, depth: int, operands: Sequence[Any], *, op_id: OpId | None = None
) -> Frame:
    """Run `xla.to_host`."""
    if is_quick_to_fetch(operands) and (op_id is None or not _remote_tensors(operands)):
        return list(map(on_host, operands))
    frame = on_thread(call, "a transfer to the host", lambda: list(map(on_host, operands)))
    return (yield from _logged(call, op_id, frame))


def transfer_outputs(
    call: CallContext,
    move: Callable[[Sequence[Any]], Any],
    values: Sequence[Any],
    is_quick: bool,
    op_id: OpId | None,
) -> Frame:
    """Return `move(values)`, which puts outputs where the caller gets them."""
    if op_id is not None and not _remote_tensors(values):
        op_id = None
    if is_quick and op_id is None:
        return move(values)
    frame = on_thread(call, "a transfer of the outputs", lambda: move(values))
    return (yield from _logged(call, op_id, frame))


def return_op_id(signature: Signature) -> OpId:
    """Return the id under which a profile has the transfer of a function's outputs."""
    return OpId(
        signature.name, _LAST_INDEX, device_ops.TO_HOST.name, str(signature.location), "waits"
    )


def frame_of(op: Op, op_id: OpId | None) -> Callable[..., Frame] | None:
    """Return the function that makes the frame of one of `device_ops`, for generated code.

    Returns None for a transfer that is left to its launch. A profiled call has none, to time them.
    """
    if op.definition is device_ops.TO_DEVICE:
        is_constant = all(value.constant is not None for value in op.operands)
        if op.attributes["by_launch"] and op_id is None:
            return None
        kept: list[DeviceTensor] | None = [] if is_constant else None
        return functools.partial(to_device, device=op.attributes["device"], op_id=op_id, kept=kept)
    frame: Any = launch if op.definition is device_ops.LAUNCH else to_host
    return functools.partial(frame, **op.attributes, op_id=op_id)
