"""The `Work` of one kernel call (flops and bytes), and the cost rules that compute it."""

from __future__ import annotations

import enum
from collections.abc import Callable, Sequence
from typing import TypeAlias

import attrs

from mlrt_ops.core import dims
from mlrt_ops.core.attributes import Attributes
from mlrt_ops.core.dims import Dim
from mlrt_ops.core.types import TensorType

# Rates of the reference machine, one core of an AVX2 server.
DISPATCH_NS = 500  # To call a kernel from Python.
_PS_PER_BYTE = 30
_PS_PER_FLOP = {"elementwise": 100, "matrix": 14}


@attrs.frozen
class Work:
    """The arithmetic and the memory traffic of one call of a kernel."""

    flops: Dim = 0
    bytes: Dim = 0
    family: str = "elementwise"  # Or "matrix", whose flops run at the rate of a GEMM.

    @property
    def picoseconds(self) -> Dim:
        return self.flops * _PS_PER_FLOP[self.family] + self.bytes * _PS_PER_BYTE


class Sweep(enum.Enum):
    """A grid of shapes on which calibration times the kernels that dominate real models."""

    MATMUL = enum.auto()
    INTEGER_MATMUL = enum.auto()
    CONV = enum.auto()
    INTEGER_CONV = enum.auto()
    POOL = enum.auto()
    REDUCTION = enum.auto()
    GATHER = enum.auto()


WorkRule: TypeAlias = Callable[[Sequence[TensorType], TensorType, Attributes], Work]


def traffic(*tensors: TensorType) -> Dim:
    """The bytes that reading or writing each of `tensors` once moves."""
    return dims.total(tensor.size * tensor.dtype.itemsize for tensor in tensors)


def per_result(flops: int) -> WorkRule:
    """The rule of a kernel that reads every operand and spends `flops` on each result element."""
    return lambda operands, result, _: Work(result.size * flops, traffic(*operands, result))


def per_operand(flops: int) -> WorkRule:
    """The rule of a kernel that spends `flops` on each element of its first operand."""
    return lambda operands, result, _: Work(operands[0].size * flops, traffic(*operands, result))


def per_operand_read(flops: int) -> WorkRule:
    """`per_operand` without the result's bytes, for a result whose size depends on the data."""
    return lambda operands, *_: Work(operands[0].size * flops, traffic(*operands))


def copies(operands: Sequence[TensorType], result: TensorType, attributes: Attributes) -> Work:
    """The rule of a kernel that reads and writes as much as its result holds."""
    return Work(0, traffic(result, result))


def free(operands: Sequence[TensorType], result: TensorType, attributes: Attributes) -> Work:
    """The rule of a kernel that touches no elements, such as a view."""
    return Work()
