"""The root of a call whose inputs may be futures, and whose outputs resolve one by one."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from mlrt.api.futures import Future as HostFuture
from mlrt.errors import BrokenPromiseError, Error, printable
from mlrt.execution.context import CallContext
from mlrt.ir.failures import kernel_error
from mlrt.passes.streaming_outputs import shared_sizes
from mlrt.runtime.entry import Entry
from mlrt.values import ownership
from mlrt_ops.core import types
from mlrt_scheduler.futures import PENDING, Frame, Signal, new_future


def runs_whole(entry: Entry, arguments: Sequence[Any]) -> bool:
    """With all its inputs and one output, a tape gives it as soon as the eager form would."""
    ready = not any(isinstance(given, HostFuture) for given in arguments)
    return entry.is_taped and ready and len(entry.outputs) == 1


def root(
    call: CallContext, entry: Entry, arguments: Sequence[Any], outputs: Sequence[Signal]
) -> Frame:
    sizes: dict[str, int] = {}
    inputs = [new_future() for _ in arguments]
    results = [new_future() for _ in outputs]
    rulers = {name: new_future() for name in shared_sizes(entry.signature)}

    def deliver(index: int, value: Any) -> None:
        call.fulfil(inputs[index], value)
        for name, ruler in rulers.items():
            if name in sizes and ruler.value is PENDING:
                call.fulfil(ruler, np.broadcast_to(False, sizes[name]))

    def receive(index: int, given: HostFuture) -> Frame:
        name = entry.inputs[index]
        if not given.done():
            arrived = Signal(f"input {name!r}, from {given._signal.description}")
            given._signal.subscribe(arrived.set)
            try:
                yield arrived
            finally:
                given._signal.unsubscribe(arrived.set)
        error = given._signal.error
        if error is not None and given._seen is not None:
            given._seen(error)  # This call answers for it now.
        if isinstance(error, Error):
            call.stop(error)
        elif error is not None:
            raise BrokenPromiseError(
                printable(f"the promise for input {name!r} failed: {error!r}")
            ) from error
        else:
            deliver(index, entry.convert(index, given._signal.value, sizes))

    def publish(index: int) -> Frame:
        if results[index].value is PENDING:
            yield results[index]
        value, results[index].value = results[index].value, None
        try:
            types.check(value, entry.signature.results[index].type, sizes)
        except types.RuleError as error:
            raise kernel_error("return", entry.signature.location, [value], error) from error
        yield getattr(value, "nbytes", 0) // 16
        # Always a copy: other kernels may still be reading the value when the caller writes to it.
        outputs[index].set(ownership.copy_for_user(value))

    streams = []
    for index, given in enumerate(arguments):
        if isinstance(given, HostFuture):
            streams.append(call.spawn(receive(index, given)))
        else:
            types.check(given, entry.signature.params[index].type, sizes)
            deliver(index, given)
    streams += [call.spawn(publish(index)) for index in range(len(outputs))]
    if runs_whole(entry, arguments):
        call.fulfil(results[0], (yield entry.generator(call, 0, *arguments)).pop())
    else:
        yield entry.eager(call, 0, *inputs, *rulers.values(), *results)
    for stream in streams:
        if stream.value is PENDING:
            yield stream
    return [signal.value for signal in outputs]
