"""The entry point of a function that is placed on devices, in whole or in part."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Sequence
from typing import Any

from mlrt.batching.batcher import batcher_of, set_batcher
from mlrt.codegen.linker import LinkedModule
from mlrt.errors import InputError, KernelError, escape_controls
from mlrt.execution import launches
from mlrt.execution.context import CallContext
from mlrt.ir import control, device_ops
from mlrt.ir.effects import EffectAnalysis
from mlrt.ir.graph import Module
from mlrt.ir.kernel_errors import kernel_error
from mlrt.ir.op_ids import OpId
from mlrt.plan.devices.rewrite import PlacedModule, place
from mlrt.plan.planner import plan_module
from mlrt.runtime.binding import InputBinder
from mlrt.runtime.entry import Entry
from mlrt.runtime.inline_launch import InlineLaunch
from mlrt.values import ownership
from mlrt_ops.core import types
from mlrt_ops.core.device_tensor import HOST, DeviceTensor
from mlrt_ops.core.types import FreshResults, RuleError, TensorList
from mlrt_ops.host import garbage
from mlrt_ops.xla import devices, kernels
from mlrt_scheduler.futures import Frame


def adopt(argument: Any) -> Any:
    """Return an input with a `DeviceTensor` for each tensor in it that is on a device."""
    if type(argument) in (list, tuple) and argument and hasattr(argument[0], "__dlpack__"):
        return list(map(adopt, argument))
    return devices.adopt(argument)


def _place(module: Module, name: str, device: str) -> PlacedModule:
    """Rewrite the function `name` to launch its regions on devices.

    Only native CPU plans can share passes over weights. So each `batch_function` op whose callee
    has a launch gets a batcher that concatenates its requests instead.
    """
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
        single_launch: As in `PlacedModule`.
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
        self.single_launch = placed.single_launch
        self.gives_outputs_at_once = placed.single_launch is not None
        self._choose_inline_path()

    def _choose_inline_path(self) -> None:
        if self.single_launch is not None:
            self.inline_path = InlineLaunch(self.single_launch, self.signature, self._for_caller)

    def _use_code(self, linked: LinkedModule, unlogged: Entry | None) -> None:
        super()._use_code(linked, unlogged)
        self.generator = functools.partial(self._run_and_export, self.generator)
        self.inline_form = None

    def keeping_outputs(self) -> PlacedEntry:
        """Return an entry with the same code, whose outputs stay on the device."""
        other = copy.copy(self)
        other._use_code(self._linked, unlogged=self)  # So that they share the streaming form.
        other.keeps_outputs, other._is_logged = True, False
        other._choose_inline_path()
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
        results = (yield generator(call, *arguments)) or []
        if self.keeps_outputs:
            is_distinct = len(set(map(id, results))) == len(results)
            is_quick = is_distinct and all(map(self._is_fresh, results)) and not self._keyed_outputs
        else:
            is_quick = launches.is_quick_to_fetch(results, copies=True)
        op_id = self._return_op_id
        frame = launches.transfer_outputs(call, self._for_caller, results, is_quick, op_id)
        try:
            return (yield from frame)
        except Exception as error:
            raise self._return_error(results, error) from error

    def export(self, call: CallContext, position: int, value: Any) -> Frame:
        try:
            if not self.keeps_outputs or self.signature.results[position].keys is not None:
                return (yield from launches.to_host(call, 0, [value], op_id=self._return_op_id))[0]
            # Launches that are still to come may read it, so the caller must not get it to delete.
            move = functools.partial(self._kept, value, is_in_use=True)
            return (yield from launches.on_thread(call, "a copy of an output", move))
        except Exception as error:
            raise self._return_error([value], error) from error

    def _return_error(self, values: Sequence[Any], cause: Exception) -> KernelError:
        return kernel_error("return", self.signature.location, values, cause)

    @property
    def _return_op_id(self) -> OpId | None:
        is_timed = self._is_logged and not self.keeps_outputs
        return launches.return_op_id(self.signature) if is_timed else None

    def _is_fresh(self, value: Any) -> bool:
        is_private = type(value) is DeviceTensor and not value.is_shared
        return is_private and self.device in (HOST, value.device.name)

    def _for_caller(self, results: Sequence[Any]) -> list[Any]:
        """Return the outputs of a call that has nothing left to do, in memory of their own."""
        if not self.keeps_outputs:
            return FreshResults(map(_taken_to_host, results))
        return [
            self._kept(value) if port.keys is None else launches.on_host(value)
            for port, value in zip(self.signature.results, results, strict=True)
        ]

    def _kept(self, value: Any, is_in_use: bool = False) -> Any:
        """Return an output on the device, in memory of its own, so the caller may donate it."""
        if isinstance(value, TensorList):
            return TensorList([self._kept(item, is_in_use) for item in value.items()])
        if value is None or kernels.why_not_held(types.type_of(value)):
            return value
        is_in_use = is_in_use and type(value) is DeviceTensor
        if self.device != HOST:
            value = devices.by_name()[self.device].receive(value)
        if type(value) is not DeviceTensor:
            return value
        device: Any = value.device
        array = device.duplicate(value) if value.is_shared or is_in_use else value.array
        value.is_shared = True
        return DeviceTensor(array, device, value.dtype, value.shape)

    def _detached_outputs(self, results: Sequence[Any], arguments: Sequence[Any]) -> dict[str, Any]:
        return dict(zip(self.outputs, map(ownership.copy_for_user, results), strict=True))


def _taken_to_host(value: Any) -> Any:
    if type(value) is DeviceTensor:
        return value.take_to_host()
    if isinstance(value, TensorList):
        return list(map(_taken_to_host, value.items()))
    return ownership.copy_value(value)
