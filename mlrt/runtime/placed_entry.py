"""The entry point of a function that is placed on devices, in whole or in part."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Sequence
from typing import Any

from mlrt.batching.batcher import batcher_of, set_batcher
from mlrt.codegen.linker import LinkedModule
from mlrt.errors import Error, InputError, escape_controls
from mlrt.execution import launches
from mlrt.execution.context import CallContext, InlineContext
from mlrt.execution.device_runner import Compiled, runner_of
from mlrt.ir import control, device_ops
from mlrt.ir.effects import EffectAnalysis
from mlrt.ir.graph import Module
from mlrt.ir.kernel_errors import kernel_error
from mlrt.plan.devices.rewrite import PlacedModule, place
from mlrt.plan.planner import plan_module
from mlrt.runtime.binding import InputBinder
from mlrt.runtime.entry import Entry
from mlrt.values import ownership
from mlrt_ops.core import constant_folding, types
from mlrt_ops.core.device_tensor import HOST, DeviceTensor
from mlrt_ops.core.types import RuleError, TensorList
from mlrt_ops.host import garbage
from mlrt_ops.xla import devices, kernels
from mlrt_scheduler import interrupts
from mlrt_scheduler.futures import Frame
from mlrt_scheduler.urgency import ROUTINE


def adopt(argument: Any) -> Any:
    """Return an input with a `DeviceTensor` for each tensor in it that is on a device."""
    if type(argument) in (list, tuple) and argument and hasattr(argument[0], "__dlpack__"):
        return list(map(adopt, argument))
    return devices.adopt(argument)


def _place(module: Module, name: str, device: str) -> PlacedModule:
    """Place a function. A batched call that reaches a device gets a batcher that joins rows."""
    placed = place(module, name, device)
    functions = placed.module.bottom_up([name])
    for op in (op for f in functions for op in f.ops if op.definition is control.BATCH):
        batcher, body = batcher_of(module, op), placed.module.bottom_up(list(op.callees()))
        if any(inner.definition is device_ops.LAUNCH for f in body for inner in f.ops):
            batcher = batcher.for_devices(module, op)
        set_batcher(placed.module, op, batcher)
    return placed


class PlacedEntry(Entry):
    """Runs the function `name` of `source`, with `device` for the ops that name none.

    Its `module` is the placed one. Raises `ProgramError` if the function cannot be placed.

    Attributes:
        keeps_outputs: Whether its outputs are `jax.Array`s.
        is_one_launch: Whether it does nothing else, so that `try_launch` applies.
        host_reasons: As in `PlacedModule`.
    """

    is_placed = True

    def __init__(self, source: Module, name: str, device: str) -> None:
        self.device, self.keeps_outputs = device, False
        with garbage.collector_paused:
            placed = _place(source, name, device)
            linked = LinkedModule(plan_module(placed.module, [name]))
        effects = EffectAnalysis(placed.module).functions[name]
        super().__init__(placed.module, name, linked, effects)
        self.source_module, self.host_reasons = source, placed.host_reasons
        self._streaming.use_source(source, lambda module, root: _place(module, root, device).module)
        self.scalar_inputs = InputBinder(source, name).scalar_inputs
        self._single_launch = placed.single_launch
        self.gives_outputs_at_once = self.is_one_launch = placed.single_launch is not None
        self._checked_code: object = None

    def _use_code(self, linked: LinkedModule, unlogged: Entry | None) -> None:
        super()._use_code(linked, unlogged)
        self.generator = functools.partial(self._run_and_export, self.generator)
        self.inline_form = None

    def keeping_outputs(self) -> PlacedEntry:
        """Return an entry with the same code, whose outputs stay on the device."""
        other = copy.copy(self)
        other._use_code(self._linked, unlogged=self)  # So that they share the streaming form.
        other.keeps_outputs, other._is_logged = True, False
        return other

    def convert(self, index: int, argument: Any, sizes: dict[str, int]) -> Any:
        try:
            argument = adopt(argument)
        except RuleError as error:
            raise InputError(escape_controls(f"input {self.inputs[index]!r}: {error}")) from None
        if type(argument) is DeviceTensor and index in self.scalar_inputs and argument.ndim:
            argument = argument.to_host()
        return super().convert(index, argument, sizes)

    def _run_and_export(
        self, generator: Callable[..., Frame], call: CallContext, *arguments: Any
    ) -> Frame:
        results = yield generator(call, *arguments)
        return (yield from self.export(call, range(len(self.outputs)), results or []))

    def export(self, call: CallContext, positions: Sequence[int], values: Sequence[Any]) -> Frame:
        """Move the outputs at `positions` to where the caller gets them, and return them."""
        if not self.keeps_outputs:
            op_id = launches.return_op_id(self.signature) if self._is_logged else None
            return (yield from launches.to_host(call, 0, values, op_id=op_id))
        move = functools.partial(self._exported, positions, values)
        is_ready = len(set(map(id, values))) == len(values) and all(map(self._is_fresh, values))
        if is_ready and not self._keyed_outputs:
            return move()
        return (yield from launches.on_thread(call, "a transfer of the outputs", move))

    def _is_fresh(self, value: Any) -> bool:
        is_private = type(value) is DeviceTensor and not value.is_shared
        return is_private and self.device in (HOST, value.device.name)

    def _exported(self, positions: Sequence[int], values: Sequence[Any]) -> list[Any]:
        if not self.keeps_outputs:
            return list(map(launches.on_host, values))
        ports = (self.signature.results[position] for position in positions)
        return [
            self._kept(value) if port.keys is None else launches.on_host(value)
            for port, value in zip(ports, values, strict=True)
        ]

    def _kept(self, value: Any) -> Any:
        """Return an output on the device, in memory of its own, so the caller may donate it."""
        if isinstance(value, TensorList):
            return TensorList(list(map(self._kept, value.items())))
        if value is None or kernels.why_not_held(types.type_of(value)):
            return value
        if self.device != HOST:
            value = devices.by_name()[self.device].receive(value)
        if type(value) is not DeviceTensor:
            return value
        device: Any = value.device
        array, value.is_shared = device.duplicate(value) if value.is_shared else value.array, True
        return DeviceTensor(array, device, value.dtype, value.shape)

    def _detached_outputs(self, results: Sequence[Any], arguments: Sequence[Any]) -> dict[str, Any]:
        return dict(zip(self.outputs, map(ownership.copy_for_user, results), strict=True))

    @interrupts.protect
    def try_launch(self, arguments: Sequence[Any], context: InlineContext) -> list[Any] | None:
        """Run a function that is one launch on this thread, which would only wait in any case.

        Returns None if it has to be compiled, or to wait its turn.
        """
        assert self._single_launch is not None
        region, inputs, outputs = self._single_launch
        runner, queue = runner_of(region), launches.queue_of(region.device)
        operands = [arguments[position] for position in inputs]
        for position in region.static_inputs:
            operands[position] = launches.on_host(operands[position])
        operands = list(runner.with_variables(operands))
        compiled = runner.find(operands)
        if compiled is None or not self._has_declared_types(compiled, arguments, outputs):
            return None
        permit = queue.request(ROUTINE, compiled.seconds)
        try:
            if not permit.signal.done:
                return None
            if (results := runner.launch(compiled, operands, context)) is None:
                return None
            return self._exported(range(len(outputs)), [results[position] for position in outputs])
        except Error:
            raise
        except Exception as error:
            name, location = device_ops.LAUNCH.name, region.ops[0].location
            raise kernel_error(name, location, operands, error) from error
        finally:
            queue.release(permit)

    def _has_declared_types(
        self, compiled: Compiled, arguments: Sequence[Any], outputs: Sequence[int]
    ) -> bool:
        """Make the checks of the function's return in advance. They go by shapes alone."""
        shapes = compiled, [getattr(x, "shape", None) for x in arguments]
        if self._checked_code != shapes:
            output_types, sizes = compiled.code.output_types, dict[str, int]()
            results = (constant_folding.placeholder(output_types[at]) for at in outputs)
            ports = (*self.signature.params, *self.signature.results)
            try:
                for value, port in zip((*arguments, *results), ports, strict=True):
                    types.check(value, port.type, sizes)
            except RuleError:
                return False
            self._checked_code = shapes
        return True
