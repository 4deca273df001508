"""mlrt behind ONNX's standard backend interface, `onnx.backend.base`.

The module itself can stand in for the class, as in `onnx.backend.test.BackendTest(mlrt.backend)`.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx
from onnx import helper
from onnx.backend import base

from mlrt import passes
from mlrt.api.program import Program
from mlrt.errors import InputError, ProgramError
from mlrt.frontends.onnx import convert, type_protos
from mlrt.frontends.onnx.registry import NEWEST_OPSET
from mlrt_ops.core import dtypes
from mlrt_ops.core.types import ListType, TensorType, Type, UnrankedType

__all__ = [
    "Backend",
    "BackendRep",
    "is_compatible",
    "prepare",
    "run_model",
    "run_node",
    "supports_device",
]

_FILE_NAME = "<model>"  # The file name in the locations of a model that has none.


class BackendRep(base.BackendRep):
    """A compiled model, as `prepare` returns it.

    Attributes:
        program: The model as an ordinary `mlrt.Program`.
    """

    def __init__(self, program: Program) -> None:
        self.program = program
        self._outputs = base.namedtupledict("Outputs", program.output_names)

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Run the model, and block until it finishes.

        Args:
            inputs: A list of arrays in the model's order, a mapping from input names, or one array.
            **kwargs: Ignored.

        Returns:
            A tuple of the outputs, which can also be indexed by output name.

        Raises:
            InputError: The inputs do not fit the model.
            KernelError: An operator failed.
        """
        arguments = inputs if isinstance(inputs, list | tuple) else [inputs]
        return self._outputs(*self.program.run_sync(*arguments).values())


class Backend(base.Backend):
    """The ONNX backend. Its methods are also available as functions of `mlrt.backend`."""

    @classmethod
    def supports_device(cls, device: str) -> bool:
        """Whether this interface can run a model on a device.

        For an accelerator, use `prepare(model).program.with_options(device=...)`.

        Args:
            device: A device in ONNX's notation, such as "CPU" or "CUDA:1".

        Returns:
            True only for the CPU.

        Example:
            >>> import mlrt.backend
            >>> mlrt.backend.supports_device("CPU"), mlrt.backend.supports_device("CUDA:1")
            (True, False)
        """
        return device.partition(":")[0] == "CPU"

    @classmethod
    def is_compatible(cls, model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> bool:
        """Whether mlrt can import a model and run it on a device.

        Args:
            model: The model. The check imports it, but does not optimise it.
            device: A device in ONNX's notation.
            **kwargs: Ignored.

        Returns:
            False wherever `prepare` would raise. Its error says why.

        Raises:
            TypeError: `model` is not a `ModelProto`.
        """
        if not isinstance(model, onnx.ModelProto):
            raise TypeError(f"is_compatible takes a ModelProto, not {type(model).__name__}")
        try:
            convert(model, _FILE_NAME)
        except ProgramError:
            return False
        return cls.supports_device(device)

    @classmethod
    def prepare(cls, model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> BackendRep:
        """Import and compile a model, so that it can be run many times.

        Args:
            model: The model, with any external data already loaded. For a file, use `mlrt.load`.
            device: A device in ONNX's notation, which must be the CPU.
            **kwargs: Ignored.

        Returns:
            The compiled model.

        Raises:
            ProgramError: The model is invalid or unsupported, or the device is not the CPU.

        Example:
            >>> import mlrt.backend, onnx.parser
            >>> model = onnx.parser.parse_model(
            ...     '<ir_version: 10, opset_import: ["" : 21]> '
            ...     "negate (float[n] x) => (float[n] y) { y = Neg(x) }"
            ... )
            >>> mlrt.backend.prepare(model).run([np.float32([1, -2])])["y"].tolist()
            [-1.0, 2.0]
        """
        if not cls.supports_device(device):
            raise ProgramError(
                f"mlrt.backend runs on the CPU, which ONNX spells 'CPU', not on {device!r}; "
                "for an accelerator, use `prepare(model).program.with_options(device=...)`"
            )
        if not isinstance(model, onnx.ModelProto):
            raise ProgramError(
                f"prepare takes a ModelProto, not {type(model).__name__}; for a file, use mlrt.load"
            )
        return BackendRep(Program(passes.optimize(convert(model, _FILE_NAME))))

    @classmethod
    def run_model(
        cls, model: onnx.ModelProto, inputs: Any, device: str = "CPU", **kwargs: Any
    ) -> tuple[Any, ...]:
        """Compile a model and run it once. To run it again without compiling, use `prepare`.

        Args:
            model: The model, with any external data already loaded.
            inputs: A list of arrays in the model's order, a mapping from input names, or one array.
            device: A device in ONNX's notation, which must be the CPU.
            **kwargs: Ignored.

        Returns:
            A tuple of the outputs, which can also be indexed by output name.

        Raises:
            ProgramError: The model is invalid or unsupported, or the device is not the CPU.
            InputError: The inputs do not fit the model.
            KernelError: An operator failed.
        """
        return cls.prepare(model, device, **kwargs).run(inputs)

    @classmethod
    def run_node(
        cls,
        node: onnx.NodeProto,
        inputs: Any,
        device: str = "CPU",
        outputs_info: Any = None,
        **kwargs: Any,
    ) -> tuple[Any, ...]:
        """Compile and run a single node.

        Args:
            node: The node.
            inputs: A value for each input that the node does not omit, as `run_model` takes them.
            device: A device in ONNX's notation, which must be the CPU.
            outputs_info: Ignored, since the outputs' types are inferred.
            **kwargs: `opset_version` selects the opset. The default is the newest that mlrt reads.

        Returns:
            A tuple of the outputs, which can also be indexed by output name.

        Raises:
            InputError: The number of inputs is wrong.
            ProgramError: The node is invalid or unsupported, or the device is not the CPU.
            KernelError: The operator failed.

        Example:
            >>> import mlrt.backend, onnx.helper
            >>> node = onnx.helper.make_node("Relu", ["x"], ["y"])
            >>> mlrt.backend.run_node(node, [np.float32([-1, 2])])[0].tolist()
            [0.0, 2.0]
        """
        names = list(filter(None, node.input))
        if not isinstance(inputs, Mapping):
            values = inputs if isinstance(inputs, list | tuple) else [inputs]
            if len(values) != len(names):
                raise InputError(f"the node has {len(names)} inputs, but {len(values)} are given")
            inputs = dict(zip(names, values, strict=True))
        graph = helper.make_graph(
            [node],
            "node",
            [_value_info(name, value) for name, value in inputs.items()],
            [onnx.ValueInfoProto(name=name) for name in node.output if name],
        )
        opsets = {node.domain: 1, "ai.onnx.ml": onnx.defs.onnx_ml_opset_version()}
        opsets |= {"": kwargs.get("opset_version", NEWEST_OPSET)}
        imports = [helper.make_opsetid(*pair) for pair in opsets.items()]
        return cls.run_model(helper.make_model(graph, opset_imports=imports), inputs, device)


def _value_info(name: str, value: Any) -> onnx.ValueInfoProto:
    return helper.make_value_info(name, type_protos.to_proto(_type_of(value)))


def _type_of(value: Any) -> Type:
    if isinstance(value, list) and value and isinstance(value[0], np.ndarray):
        return ListType(UnrankedType(value[0].dtype))
    array = np.asarray(value)
    return TensorType(
        dtypes.STRING if array.dtype.kind in dtypes.NUMPY_TEXT_KINDS else array.dtype, array.shape
    )


is_compatible = Backend.is_compatible
prepare = Backend.prepare
run_model = Backend.run_model
run_node = Backend.run_node
supports_device = Backend.supports_device
