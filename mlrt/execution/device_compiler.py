"""Compiles a device region for the shapes of its operands, by partial evaluation under JAX.

What decides a shape is computed with NumPy while tracing, and so is arithmetic on a few known
numbers. Every other kernel becomes operations of JAX. A wrong shape is therefore found here, with
its op's location, and a wrong element, such as an index, sets a flag that comes back with the
results.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from mlrt.errors import KernelError
from mlrt.ir import control
from mlrt.ir.cells import Cell
from mlrt.ir.device_ops import DeviceRegion
from mlrt.ir.graph import Op, Value
from mlrt.ir.kernel_errors import kernel_error
from mlrt_ops.core import constant_folding, dims, types
from mlrt_ops.core.device_tensor import DeviceTensor
from mlrt_ops.core.dtypes import Array
from mlrt_ops.core.kernel import Kernel
from mlrt_ops.core.types import TensorType
from mlrt_ops.xla import executables, kernels
from mlrt_ops.xla.devices import XlaDevice
from mlrt_ops.xla.rules import Check


class Source(NamedTuple):
    """Where a region's output comes from. One of the fields is set."""

    result: int | None = None  # A position among the executable's results.
    operand: int | None = None  # A position among the operands, of one that passes through.
    constant: Array | None = None


class Specialization:
    """A region, traced for some operands: its inputs, and then the values of `region.reads`.

    Only the operands' types matter, and the elements of the static inputs.

    Attributes:
        arguments: The positions of the operands that the executable takes, before the weights.
        outputs: The source of each output.
        writes: For each of `region.writes`, the position of its new value among the results.
        result_types: Those of the executable, without the status of the checks, which comes last.
        work_ps: What the kernels' work rules say that the host would take for the device's part.

    Raises:
        KernelError: An op does not accept these shapes.
    """

    def __init__(self, region: DeviceRegion, device: XlaDevice, operands: Sequence[Any]) -> None:
        self._region, self._device = region, device
        self.arguments = [*region.data_inputs, *range(len(region.inputs), len(operands))]
        self.outputs: list[Source] = []
        self.writes: list[int] = []
        self.result_types: list[TensorType] = []
        self.work_ps = 0
        self.executable: executables.Executable | None = None
        self._errors: list[tuple[Op, Sequence[TensorType], Any]] = []  # One for each check.
        self._operand_types = [TensorType(x.dtype, x.shape) for x in operands]
        self._static = {i: np.array(operands[i]) for i in region.static_inputs}
        weights: list[Any] = [value.constant for value in region.weights]
        argument_types = [self._operand_types[position] for position in self.arguments]
        argument_types += [TensorType(weight.dtype, weight.shape) for weight in weights]
        self._traced = executables.trace(self._evaluate, argument_types, device)

    @property
    def needs_device(self) -> bool:
        """False if every output is an operand, or follows from shapes."""
        return bool(self.result_types or self._errors)

    @property
    def output_types(self) -> list[TensorType]:
        return [
            self.result_types[result]
            if result is not None
            else (kernels.type_of(constant) if operand is None else self._operand_types[operand])
            for result, operand, constant in self.outputs
        ]

    def compile(self) -> None:
        if self.needs_device:
            self.executable = executables.Executable(self._traced, self._device)
        self._traced = None

    def launch(self, arrays: Sequence[Any]) -> list[DeviceTensor]:
        """Run the executable, and block until it ends.

        XLA cannot raise, so checks such as an index's range are reported in one more output. If
        one failed, this raises its op's error.
        """
        assert self.executable is not None
        device, results = self._device, self.executable.launch(arrays)
        if self._errors:
            failed, detail = device.download(results[-1]).tolist()
            if failed >= 0:
                op, operand_types, error = self._errors[failed]
                raise _error_of(op, operand_types, error(detail))
        return [
            DeviceTensor(array, device, type.dtype, type.shape)  # type: ignore[arg-type]
            for array, type in zip(results, self.result_types, strict=False)
        ]

    def _evaluate(self, *tracers: Any) -> list[Any]:
        """The function that JAX traces. It also fills in the attributes."""
        region = self._region
        operands: list[Any] = [self._static.get(i, x) for i, x in enumerate(self._operand_types)]
        for position, tracer in zip(self.arguments, tracers, strict=False):
            operands[position] = tracer
        evaluator = _Evaluator(region, operands, tracers[len(self.arguments) :])
        for op in region.ops:
            evaluator.run(op)
        self.work_ps = evaluator.work_ps
        results: dict[int, tuple[int, Any]] = {}  # By id, since tracers cannot be hashed.

        def result_position(value: Any) -> int:
            return results.setdefault(id(value), (len(results), value))[0]

        passed = {id(operands[position]): position for position in self.arguments}
        for value in map(evaluator.values.__getitem__, region.outputs):
            if isinstance(value, np.ndarray):
                value = value.view()
                value.flags.writeable = False
                self.outputs.append(Source(constant=value))
            elif id(value) in passed:
                self.outputs.append(Source(operand=passed[id(value)]))
            else:
                self.outputs.append(Source(result=result_position(value)))
        self.writes = [result_position(evaluator.variables[cell]) for cell in region.writes]
        arrays = [kernels.as_traced(value) for _, value in results.values()]
        self.result_types = list(map(kernels.type_of, arrays))
        self._errors = [(op, types, check.error) for op, types, check in evaluator.checks]
        checks = [check for *_, check in evaluator.checks]
        return [*arrays, kernels.first_failure(checks)] if checks else arrays


def _error_of(op: Op, operand_types: Sequence[TensorType], cause: Exception) -> KernelError:
    operands = list(map(constant_folding.placeholder, operand_types))
    return kernel_error(op.name, op.location, operands, cause)


class _Evaluator:
    """Runs a region's ops. A value is a NumPy array, a tracer, or just a `TensorType`."""

    def __init__(self, region: DeviceRegion, operands: Sequence[Any], weights: Sequence[Any]):
        self._region = region
        self.values: dict[Value, Any] = dict(zip(region.inputs, operands, strict=False))
        self.variables: dict[Cell, Any] = dict(
            zip(region.reads, operands[len(region.inputs) :], strict=True)
        )
        self.checks: list[tuple[Op, Sequence[TensorType], Check]] = []
        self.work_ps = 0
        self._weights = dict(zip(region.weights, weights, strict=True))
        self._sizes = {
            name: size
            for value in reversed(region.inputs)
            for dim, size in zip(types.shape_of(value.type), self.values[value].shape, strict=False)
            if (name := dims.public_name(dim))
        }

    def run(self, op: Op) -> None:
        operands = [self.values[x] if x.constant is None else x.constant for x in op.operands]
        operand_types = list(map(kernels.type_of, operands))
        try:
            with np.errstate(all="ignore"):
                result = self._apply(op, operands, operand_types)
        except Exception as error:
            raise _error_of(op, operand_types, error) from error
        self.values.update(dict.fromkeys(op.results, result))

    def _apply(self, op: Op, operands: Sequence[Any], operand_types: Sequence[TensorType]) -> Any:
        if op.definition is control.READ_VARIABLE:
            return self.variables[op.attributes["variable"]]
        traced = [self._weights.get(x, y) for x, y in zip(op.operands, operands, strict=True)]
        if op.definition is control.CAST:
            declared = types.erase_internal_dims(op.results[0].type)
            types.check(constant_folding.placeholder(operand_types[0]), declared, self._sizes)
            return operands[0] if op.results[0] in self._region.static else traced[0]
        if op.definition is control.ASSIGN_VARIABLE:
            cell = op.attributes["variable"]
            cell.check(constant_folding.placeholder(operand_types[0]))
            self.variables[cell] = kernels.as_traced(traced[0])
            return None
        kernel = op.definition
        assert isinstance(kernel, Kernel)
        known = [x if isinstance(x, np.ndarray) else None for x in operands]
        if self._folds(op, kernel, known, operand_types):
            pairs = zip(known, operand_types, strict=True)
            arrays = [constant_folding.placeholder(type) if x is None else x for x, type in pairs]
            return np.asarray(kernel.bind(operand_types, op.attributes)(*arrays))
        result, checks = kernels.lower(kernel, op.attributes, traced, known)
        data, attributes = kernel.resolve(operand_types, op.attributes)
        work_ps = kernel.work(data, kernels.type_of(result), attributes).picoseconds  # type: ignore[arg-type]
        self.work_ps += work_ps if isinstance(work_ps, int) else 0
        self.checks += [(op, operand_types, check) for check in checks]
        return result

    def _folds(
        self, op: Op, kernel: Kernel, known: Sequence[Any], operand_types: Sequence[TensorType]
    ) -> bool:
        """Whether to compute a kernel's result now, with NumPy."""
        if not kernel.reads_data or op.results[0] in self._region.static:
            return True
        if len(kernels.static_operands(kernel, operand_types, op.attributes)) == len(known):
            return True
        if any(x is None or not types.has_few_elements(x.size) for x in known):
            return False
        (result,) = kernel.infer(operand_types, op.attributes)
        return types.has_few_elements(dims.static_size(types.shape_of(result)))
