"""The root frame of a call whose inputs may be futures, and whose outputs resolve one by one."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from mlrt.errors import BrokenPromiseError, Error, escape_controls
from mlrt.execution import numerics
from mlrt.execution.context import CallContext
from mlrt.execution.variable_ops import COPY_BYTES_PER_NS
from mlrt.ir.kernel_errors import kernel_error
from mlrt.passes.streaming_outputs import shared_sizes
from mlrt.runtime.entry import Entry
from mlrt.runtime.host_futures import HostFuture, signal_of, take_error
from mlrt.values import maps, ownership
from mlrt_ops.core import types
from mlrt_ops.core.device_tensor import DeviceTensor
from mlrt_scheduler.futures import PENDING, Frame, Signal, new_future
from mlrt_scheduler.policy import HEAVY_NS


def needs_streaming_form(entry: Entry, arguments: Sequence[Any]) -> bool:
    """Whether an input is a future, or the streaming form could return some output sooner."""
    return any(isinstance(x, HostFuture) for x in arguments) or not entry.gives_outputs_at_once


class StreamingCall:
    """Connects the caller's futures to those of the function's streaming form."""

    def __init__(self, call: CallContext, entry: Entry, outputs: Sequence[Signal]) -> None:
        self._call, self._entry, self._outputs = call, entry, outputs
        self._sizes: dict[str, int] = {}  # The named sizes of the inputs that have arrived.
        self._is_exported = False  # Whether the results are where the caller gets them.
        self._inputs = [new_future() for _ in entry.inputs]
        self._results = [new_future() for _ in outputs]
        # For each size that several inputs share, a future for any tensor of that length.
        self._shared_sizes = {name: new_future() for name in shared_sizes(entry.signature)}

    def run(self, arguments: Sequence[Any]) -> Frame:
        """Run the call as its root frame, with a stream for each future input and each output."""
        call, entry, results = self._call, self._entry, self._results
        streams = []
        for index, argument in enumerate(arguments):
            if isinstance(argument, HostFuture):
                streams.append(call.spawn(self._receive(index, argument)))
            else:
                types.check(argument, entry.signature.params[index].type, self._sizes)
                self._deliver(index, argument)
        streams += [call.spawn(self._publish(index)) for index in range(len(results))]
        if needs_streaming_form(entry, arguments):
            if is_slow := entry.streaming_form_is_slow_to_link:
                yield HEAVY_NS  # Linking takes as long as loading did, so a worker does it.
            futures = (*self._inputs, *self._shared_sizes.values())
            with call.trace.planning() if is_slow and call.trace else contextlib.nullcontext():
                generator = entry.link_streaming_form()
            yield generator(call, 0, *futures, *results)
        else:
            values, self._is_exported = (yield entry.generator(call, 0, *arguments)), True
            for result in results:
                call.fulfil(result, values.pop(0))
        for stream in streams:
            if stream.value is PENDING:
                yield stream
        return [signal.value for signal in self._outputs]

    def _deliver(self, index: int, value: Any) -> None:
        """Pass input `index` to the function, with any shared sizes that it makes known."""
        self._call.fulfil(self._inputs[index], value)
        for name, future in self._shared_sizes.items():
            if name in self._sizes and future.value is PENDING:
                self._call.fulfil(future, np.broadcast_to(False, self._sizes[name]))

    def _receive(self, index: int, future: HostFuture) -> Frame:
        """Wait for the caller's future for input `index`, and deliver its value or fail."""
        name, signal = self._entry.inputs[index], signal_of(future)
        if not signal.done:
            arrived = Signal(f"input {name!r}, from {signal.description}")
            signal.subscribe(arrived.set)
            try:
                yield arrived
            finally:
                signal.unsubscribe(arrived.set)
        error = take_error(future)
        if isinstance(error, Error):
            self._call.stop(error)
        elif error is not None:
            message = escape_controls(f"the promise for input {name!r} failed: {error!r}")
            raise BrokenPromiseError(message) from error
        else:
            self._deliver(index, self._entry.convert(index, signal.value, self._sizes))

    def _publish(self, index: int) -> Frame:
        """Wait for result `index`, check it, and give a copy to the caller's future."""
        result, signature = self._results[index], self._entry.signature
        if result.value is PENDING:
            yield result
        value, result.value = result.value, None
        try:
            types.check(value, signature.results[index].type, self._sizes)
        except types.RuleError as error:
            raise kernel_error("return", signature.location, [value], error) from error
        if self._entry.checks_numerics:
            numerics.check_output(signature, index, value)
        if not self._is_exported:
            value = yield from self._entry.export(self._call, index, value)
        yield 0 if type(value) is DeviceTensor else getattr(value, "nbytes", 0) // COPY_BYTES_PER_NS
        # Always a copy: other kernels may still be reading the value when the caller writes to it.
        port = signature.results[index]
        copy = ownership.copy_for_user(value) if port.keys is None else maps.to_dicts(value, port)
        self._outputs[index].set(copy)
