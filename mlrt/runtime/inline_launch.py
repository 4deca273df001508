"""Runs a placed function that is one launch on its caller's thread, with no scheduler."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from mlrt.errors import Error
from mlrt.eventlog.recording import Recording
from mlrt.execution import launches
from mlrt.execution.context import Services
from mlrt.execution.device_runner import Compiled, runner_of
from mlrt.execution.inline_form import InlineForm
from mlrt.ir import device_ops
from mlrt.ir.graph import Signature
from mlrt.ir.kernel_errors import kernel_error
from mlrt.plan.devices.rewrite import SingleLaunch
from mlrt.runtime import untraced_deadline
from mlrt_ops.core import constant_folding, types
from mlrt_ops.core.types import RuleError
from mlrt_scheduler import interrupts
from mlrt_scheduler.urgency import ROUTINE


class InlineLaunch:
    """The inline path of such a function. `export` turns its results into what the caller gets.

    Even XLA's dispatch can block, for seconds when a GPU is short of memory. So this path is only
    for a thread that would just wait in any case, and that has no deadline to watch.
    """

    def __init__(
        self, launch: SingleLaunch, signature: Signature, export: Callable[[list[Any]], list[Any]]
    ) -> None:
        self._launch, self._signature, self._export = launch, signature, export
        self._last_checked: object = None

    def try_run(
        self,
        form: InlineForm | None,
        services: Services,
        arguments: Sequence[Any],
        timeout: float | None,
        log: Recording | None,
        may_block: bool = True,
    ) -> list[Any] | None:
        """Return the results, or None if the call has to compile or to wait for a turn."""
        if log is not None or not may_block or untraced_deadline.time_left(timeout) is not None:
            return None
        region = self._launch.region
        runner = runner_of(region)
        operands = [arguments[position] for position in self._launch.inputs]
        for position in region.static_inputs:
            operands[position] = launches.on_host(operands[position])
        compiled = runner.find(all_operands := runner.with_variables(operands))
        if compiled is None or not self._has_declared_types(compiled, arguments):
            return None
        try:
            return self._try_launch(compiled, all_operands, services)
        except Error:
            raise
        except Exception as error:
            location = region.ops[0].location
            raise kernel_error(device_ops.LAUNCH.name, location, operands, error) from error

    @interrupts.protect
    def _try_launch(
        self, compiled: Compiled, operands: Sequence[Any], services: Services
    ) -> list[Any] | None:
        region = self._launch.region
        queue = launches.queue_of(region.device)
        permit = queue.request(ROUTINE, compiled.seconds)  # Urgency only matters to one that waits.
        try:
            if not permit.signal.done:
                return None
            results = runner_of(region).launch(compiled, operands, services.inline_context)
        finally:
            queue.release(permit)
        if results is None:
            return None
        return self._export([results[position] for position in self._launch.outputs])

    def _has_declared_types(self, compiled: Compiled, arguments: Sequence[Any]) -> bool:
        """Make the checks of the function's return in advance. They go by shapes alone."""
        shapes = compiled, [getattr(x, "shape", None) for x in arguments]
        if self._last_checked != shapes:
            output_types, sizes = compiled.code.output_types, dict[str, int]()
            results = (constant_folding.placeholder(output_types[i]) for i in self._launch.outputs)
            ports = (*self._signature.params, *self._signature.results)
            try:
                for value, port in zip((*arguments, *results), ports, strict=True):
                    types.check(value, port.type, sizes)
            except RuleError:
                return False
            self._last_checked = shapes
        return True
