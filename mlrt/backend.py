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
from mlrt.frontends.onnx import convert, tensors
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

_NAME = "<model>"


class BackendRep(base.BackendRep):
    """A prepared model. `program` is an ordinary `mlrt.Program`."""

    def __init__(self, program: Program) -> None:
        self.program = program
        self._outputs = base.namedtupledict("Outputs", program.output_names)

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Takes a list, a mapping, or one array. The outputs are found by position or by name."""
        arguments = inputs if isinstance(inputs, list | tuple) else [inputs]
        return self._outputs(*self.program.run_sync(*arguments).values())


class Backend(base.Backend):
    @classmethod
    def supports_device(cls, device: str) -> bool:
        return device.partition(":")[0] == "CPU"

    @classmethod
    def is_compatible(cls, model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> bool:
        try:
            convert(model, _NAME)
        except ProgramError:
            return False
        return cls.supports_device(device)

    @classmethod
    def prepare(cls, model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> BackendRep:
        if not cls.supports_device(device):
            raise ProgramError(f"mlrt runs on the CPU, not on {device!r}")
        if not isinstance(model, onnx.ModelProto):
            raise ProgramError(
                f"prepare takes a ModelProto, not {type(model).__name__}; for a file, use mlrt.load"
            )
        return BackendRep(Program(passes.optimize(convert(model, _NAME))))

    @classmethod
    def run_node(
        cls,
        node: onnx.NodeProto,
        inputs: Any,
        device: str = "CPU",
        outputs_info: Any = None,
        **kwargs: Any,
    ) -> tuple[Any, ...]:
        """Run one node, at the newest opset unless `opset_version` is given."""
        names = list(filter(None, node.input))
        if not isinstance(inputs, Mapping):
            if len(inputs) != len(names):
                raise InputError(f"the node has {len(names)} inputs, but {len(inputs)} are given")
            inputs = dict(zip(names, inputs, strict=True))
        graph = helper.make_graph(
            [node],
            "node",
            [helper.make_value_info(n, tensors.describe(_type(x))) for n, x in inputs.items()],
            [onnx.ValueInfoProto(name=name) for name in node.output if name],
        )
        opsets = {node.domain: 1, "": kwargs.get("opset_version", NEWEST_OPSET)}
        imports = [helper.make_opsetid(*pair) for pair in opsets.items()]
        return cls.run_model(helper.make_model(graph, opset_imports=imports), inputs, device)


def _type(value: Any) -> Type:
    if isinstance(value, list) and value and isinstance(value[0], np.ndarray):
        return ListType(UnrankedType(value[0].dtype))
    array = np.asarray(value)
    return TensorType(dtypes.STRING if array.dtype.kind in "UT" else array.dtype, array.shape)


is_compatible = Backend.is_compatible
prepare = Backend.prepare
run_model = Backend.run_model
run_node = Backend.run_node
supports_device = Backend.supports_device
