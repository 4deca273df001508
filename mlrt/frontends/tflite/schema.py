"""Plain records for the tables of a TFLite file. Tensors are referred to by index."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import attrs
import numpy as np

from mlrt_ops.core.dtypes import F32, I64, Array, DType
from mlrt_ops.core.types import RuleError

DETECTION_POSTPROCESS = "custom TFLite_Detection_PostProcess"  # The only custom operator supported.


@attrs.frozen(eq=False)
class Quantization:
    """A tensor's scales and zero points: `real = scale * (integer - zero_point)`.

    An unquantized tensor has an instance with no scales, which is falsy.
    """

    scales: Array = attrs.Factory(lambda: np.empty(0, F32))
    zero_points: Array = attrs.Factory(lambda: np.empty(0, I64))
    axis: int = 0  # The axis along which scales vary, if there are several.
    block_size: int = 0  # If nonzero, each block of this size along the last axis has a scale.

    def __bool__(self) -> bool:
        return bool(self.scales.size)

    @property
    def scale(self) -> np.float32:
        if self.scales.size != 1:
            raise RuleError(f"needs a tensor quantized with one scale, not {self.scales.size}")
        return np.float32(self.scales.flat[0])

    @property
    def zero_point(self) -> int:
        if np.unique(self.zero_points).size > 1:
            raise RuleError("needs a tensor quantized with one zero point")
        return int(self.zero_points.flat[0]) if self else 0

    def equals(self, other: Quantization) -> bool:
        return np.array_equal(self.scales, other.scales) and np.array_equal(
            self.zero_points, other.zero_points
        )


@attrs.frozen(eq=False)
class SparseLevel:
    """One dimension of a sparse tensor: dense, or compressed like the rows of a CSR matrix."""

    size: int
    segments: Array | None = None  # None if the dimension is dense, as is `indices`.
    indices: Array | None = None


@attrs.frozen(eq=False)
class Sparsity:
    """The storage format of a sparse tensor: a level for each dimension, and for each block's."""

    # The dimension that each level stores. Dimension `rank + i` runs within block `i`.
    traversal_order: Sequence[int]
    block_map: Sequence[int]  # The dimensions that are cut into blocks.
    levels: Sequence[SparseLevel]


@attrs.frozen(eq=False)
class Tensor:
    """The declaration of a tensor, with its data if it is a constant."""

    name: str
    dtype: DType | None  # None for a resource or a variant.
    shape: tuple[int, ...]
    shape_signature: tuple[int, ...]  # -1 where any size will do.
    data: Array  # Raw bytes. Empty unless the tensor is a constant.
    quantization: Quantization
    sparsity: Sparsity | None
    is_variable: bool
    has_rank: bool  # Tells a scalar from a tensor of any rank. Old converters never set it.


@attrs.frozen(eq=False)
class Operator:
    """One operator of a subgraph. Its inputs, outputs and intermediates are tensor indices."""

    name: str
    inputs: Sequence[int]  # -1 for an omitted input.
    outputs: Sequence[int]
    intermediates: Sequence[int]
    options: Mapping[str, Any]


@attrs.frozen(eq=False)
class Subgraph:
    name: str
    tensors: Sequence[Tensor]
    inputs: Sequence[int]
    outputs: Sequence[int]
    operators: Sequence[Operator]


@attrs.frozen(eq=False)
class SignatureDef:
    """A named entry point: a subgraph, with names for its inputs and outputs."""

    key: str
    subgraph: int
    inputs: Sequence[tuple[str, int]]  # (name, tensor index) pairs.
    outputs: Sequence[tuple[str, int]]


@attrs.frozen(eq=False)
class Model:
    subgraphs: Sequence[Subgraph]
    signatures: Sequence[SignatureDef]
