"""Holds the executables and the weights of one device region, and launches it."""

from __future__ import annotations

import logging
import threading
from collections.abc import Hashable, Sequence
from time import perf_counter
from typing import Any

import attrs

from mlrt.errors import escape_controls
from mlrt.execution.device_compiler import Specialization
from mlrt.ir import cells
from mlrt.ir.cells import Cell, Stoppable
from mlrt.ir.device_ops import DeviceRegion
from mlrt_ops.core.bounded_cache import LruCache
from mlrt_ops.core.device_tensor import DeviceTensor
from mlrt_ops.xla import devices

MAX_EXECUTABLES = 64  # For each region.
_COMPILATIONS_BEFORE_WARNING = 16  # Padding to a few sizes stays below this.
_log = logging.getLogger("mlrt")
_runners_lock = threading.Lock()


@attrs.define(eq=False)
class Compiled:
    """A region that is ready to launch, and the least time that a recent launch took."""

    code: Specialization
    seconds: float = 0


def runner_of(region: DeviceRegion) -> DeviceRunner:
    if region.runner is None:
        with _runners_lock:
            region.runner = region.runner or DeviceRunner(region)
    runner: DeviceRunner = region.runner
    return runner


class DeviceRunner:
    """Runs `region`. Any threads may share it. Only `find` never blocks."""

    def __init__(self, region: DeviceRegion) -> None:
        self.region, self.device = region, devices.by_name()[region.device]
        self._compiled: LruCache[Compiled] = LruCache()
        self._last_traced: tuple[Hashable, Specialization] | None = None
        self._compile_lock = threading.Lock()
        self._compilations = 0  # Those that calls have waited for.
        self._weights: list[DeviceTensor] = []  # Other regions find these for as long as they live.
        self._weight_arrays: list[Any] = []

    def with_variables(self, inputs: Sequence[Any]) -> Sequence[Any]:
        """Return the region's operands: `inputs`, and the current values of its variables."""
        return [*inputs, *cells.read_in_place(self.region.reads)] if self.region.reads else inputs

    def _key(self, operands: Sequence[Any]) -> Hashable:
        key: list[Any] = [(x.dtype, x.shape) for x in operands]
        for position in self.region.static_inputs:
            key.append(operands[position].tobytes())
        return tuple(key)

    def find(self, operands: Sequence[Any]) -> Compiled | None:
        compiled: Compiled | None = self._compiled.get(self._key(operands))
        return compiled

    def compile(self, operands: Sequence[Any], call: Stoppable | None = None) -> Compiled | None:
        """Return the code for `operands`, or None if `call` stopped while it waited its turn."""
        with self._compile_lock:
            if (compiled := self.find(operands)) or (call is not None and call.stopped):
                return compiled
            code = Specialization(self.region, self.device, operands)
            code.compile()
            if code.needs_device and len(self._weights) < len(self.region.weights):
                constants: list[Any] = [value.constant for value in self.region.weights]
                self._weights = list(map(self.device.keep, constants))
                self._weight_arrays = [weight.array for weight in self._weights]
            if call is not None and code.needs_device:
                self._count_compilation(operands)
            return self._compiled.put(self._key(operands), Compiled(code), MAX_EXECUTABLES)

    def warm_up(self, operands: Sequence[Any]) -> Specialization:
        """Compile for operands of which, unless they are static, only the types are needed."""
        compiled = self.compile(operands)
        assert compiled is not None
        return compiled.code

    def trace(self, operands: Sequence[Any]) -> Specialization:
        """Return what `warm_up` would, but compile nothing. It is for the cost model."""
        if compiled := self.find(operands):
            return compiled.code
        key = self._key(operands)
        if self._last_traced is None or self._last_traced[0] != key:
            self._last_traced = key, Specialization(self.region, self.device, operands)
        return self._last_traced[1]

    def _count_compilation(self, operands: Sequence[Any]) -> None:
        self._compilations += 1
        if self._compilations == _COMPILATIONS_BEFORE_WARNING:
            _log.warning(
                "%s: XLA has compiled this region for %d different shapes, the last being %s. "
                "Each new one takes a compilation: pad the inputs to a few sizes, and give those "
                "to warm_up.",
                escape_controls(str(self.region.ops[0].location)),
                self._compilations,
                ", ".join(str(list(x.shape)) for x in operands[:4]),
            )

    def run(
        self, inputs: Sequence[Any], call: Stoppable, compiled: Compiled | None
    ) -> list[Any] | None:
        """Launch the region, wait for it, and store its writes. Returns None if `call` stopped.

        `compiled` is for `inputs`, and for the variables as they were when the launch was queued.
        """
        while True:
            operands = self.with_variables(inputs)
            if self.region.reads:  # Their shapes may have changed.
                compiled = self.find(operands) or self.compile(operands, call)
            if compiled is None or call.stopped:
                return None
            if (outputs := self.launch(compiled, operands, call)) is not None:
                return outputs

    def launch(
        self, compiled: Compiled, operands: Sequence[Any], call: Stoppable
    ) -> list[Any] | None:
        """Return the outputs, or None if the region's writes could not be stored."""
        region, code, results = self.region, compiled.code, []
        if region.reads:
            operands = [*operands[: len(region.inputs)], *self._resident(operands)]
        if code.needs_device:
            arrays = [
                self.device.receive(x).array if type(x := operands[i]) is DeviceTensor else x
                for i in code.arguments
            ]
            start = perf_counter()
            results = code.launch(arrays + self._weight_arrays)
            # It follows a slower device gradually, so that one slow launch sheds no calls.
            seconds = perf_counter() - start
            compiled.seconds = min(seconds, compiled.seconds * 1.25 or seconds)
        if region.writes:
            old = zip(region.reads, operands[len(region.inputs) :], strict=True)
            expected = [(cell, value) for cell, value in old if cell in region.updates]
            new = [results[position] for position in code.writes]
            if not cells.commit_on_device(region.writes, new, expected, call):
                return None
        return [
            results[result] if result is not None else x if operand is None else operands[operand]
            for result, operand, x in code.outputs
        ]

    def _resident(self, operands: Sequence[Any]) -> list[DeviceTensor]:
        """Return the variables' values among `operands`, and leave them on the device for later."""

        def on_device(cell: Cell, value: Any) -> DeviceTensor:
            is_on_device = type(value) is DeviceTensor
            return value if is_on_device else cell.mirror(self.device.receive(value), value)

        return list(map(on_device, self.region.reads, operands[len(self.region.inputs) :]))
