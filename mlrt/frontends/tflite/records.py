"""What a TFLite file holds, as plain records."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import attrs
import numpy as np

from mlrt_ops.core.dtypes import F32, I64, Array, DType
from mlrt_ops.core.types import RuleError


@attrs.frozen(eq=False)
class Scheme:
    """How a tensor is quantized. It is false for one that is not."""

    scales: Array = attrs.Factory(lambda: np.empty(0, F32))
    zero_points: Array = attrs.Factory(lambda: np.empty(0, I64))
    axis: int = 0
    block_size: int = 0  # If set, each run of this many along the last axis has its own scale.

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

    def equals(self, other: Scheme) -> bool:
        return np.array_equal(self.scales, other.scales) and np.array_equal(
            self.zero_points, other.zero_points
        )


@attrs.frozen(eq=False)
class Level:
    """One dimension of a sparse tensor: whole, or compressed as the rows of a CSR matrix are."""

    size: int
    segments: Array | None = None
    indices: Array | None = None


@attrs.frozen(eq=False)
class Sparsity:
    order: Sequence[int]  # The dimension of each level. Those past the rank lie within a block.
    blocked: Sequence[int]  # The dimensions that are cut into blocks.
    levels: Sequence[Level]


@attrs.frozen(eq=False)
class Tensor:
    name: str
    dtype: DType | None  # None for a resource or a variant.
    shape: tuple[int, ...]
    shape_signature: tuple[int, ...]  # -1 where any size will do.
    data: Array  # Bytes; none unless it is a constant.
    scheme: Scheme
    sparsity: Sparsity | None
    is_variable: bool
    has_rank: bool  # Tells a scalar from a tensor of any rank. Old converters never set it.


@attrs.frozen(eq=False)
class Operator:
    name: str
    inputs: Sequence[int]  # -1 for an omitted one.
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
    key: str
    subgraph: int
    inputs: Sequence[tuple[str, int]]  # Each name, and its tensor.
    outputs: Sequence[tuple[str, int]]


@attrs.frozen(eq=False)
class Model:
    subgraphs: Sequence[Subgraph]
    signatures: Sequence[SignatureDef]
