"""The `Emitter` protocol: the tensor operations that a back end offers to lowering rules.

This module is only the interface. `mlrt_ops.cpu.emitter` implements it.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import Any, Literal, NamedTuple, Protocol, TypeAlias

from mlrt_ops.core.dtypes import DType
from mlrt_ops.core.forests import Combine, Forest
from mlrt_ops.core.quantized_weights import QuantizedWeights
from mlrt_ops.core.scalar_expr import Expr
from mlrt_ops.core.sliding_window import Axis
from mlrt_ops.lowering.flat_expr import FlatExpr
from mlrt_ops.lowering.views import Sizes, View

ReduceOp: TypeAlias = Literal["sum", "max", "min"]


class ZeroPoints(NamedTuple):
    """The zero points that an integer matmul or conv subtracts. Each broadcasts to its operand."""

    x: View
    weights: View


class Emitter(Protocol):
    """Records device-neutral operations, in the order in which they are to take effect.

    An operation that has no `target` returns a view in whatever layout the back end prefers. Any
    operation but `host_callback` may raise `Unsupported`, for a dtype or size that the back end
    lacks or would be slow at. Images are (batch, channels, spatial axes...), with any strides.
    """

    # Elementwise.

    def elementwise(
        self, expr: FlatExpr, inputs: Sequence[View], dtype: DType, shape: Sizes
    ) -> View:
        """Evaluates `expr` on the broadcast `inputs`, of which there is one for each input node.

        `expr` may reduce along the last axis. If its result is a reduction, `shape` ends in 1.
        """

    def elementwise_into(
        self, function: Callable[..., Expr], target: View, *operands: View
    ) -> View:
        """Writes `function` of the broadcast operands to `target`, and returns `target`.

        `function` has no reductions, and is passed to `flat_expr.trace_function`.
        """

    # Data movement.

    def copy(self, source: View, target: View) -> View:
        """Broadcasts `source` to `target`, which has the same dtype, and returns `target`."""

    def update(self, x: View, select: Callable[[View], View], values: View) -> View:
        """Returns `x` with `values` broadcast to the part that `select` gives of such a tensor."""

    def gather(self, table: View, indices: View, axis: int, shape: Sizes) -> View:
        """Selects `indices` along `axis`, like `np.take`. An index out of range fails the run."""

    # Reduction and contraction.

    def reduce(self, op: ReduceOp, x: View, axes: Collection[int]) -> View:
        """Reduces and drops `axes`, which are not negative."""

    def matmul(self, a: View, b: View, zero_points: ZeroPoints | None = None) -> View:
        """Multiplies matrices, or broadcast stacks of them.

        The result is float32 even for 16-bit floats. Zero points make it int32.
        """

    def quantized_matmul(self, a: View, weights: QuantizedWeights[View], round_input: bool) -> View:
        """Multiplies rows of float32 or 16-bit floats by the transposed weights, into float32.

        With `round_input`, the rows first go through `quantized_weights.round_blocks`.
        """

    # Sliding windows. `window` has the size, stride, dilation and padding along each spatial axis.
    # *Taps* are the elements of one window, and `shape` is the result's.

    def conv(
        self,
        x: View,
        weights: View,
        window: Sequence[Axis],
        groups: int,
        shape: Sizes,
        zero_points: ZeroPoints | None = None,
    ) -> View:
        """Convolves the images `x`. Zero points make the result int32.

        `weights` is (filters, channels / groups, taps...).
        """

    def conv_transpose(
        self,
        x: View,
        weights: View,
        window: Sequence[Axis],
        crops: Sequence[int],
        groups: int,
        shape: Sizes,
    ) -> View:
        """Computes the transposed convolution of the images `x`.

        `weights` is (channels, filters / groups, taps...). The padding in `window` is not used:
        `crops` has the number of elements to drop from the start of each spatial axis of the
        uncropped result, and `shape` says where each axis ends.
        """

    def conv_weights_gradient(self, g: View, x: View, window: Sequence[Axis], groups: int) -> View:
        """Computes the cotangent of the weights of `conv`, from the cotangent `g` of its result."""

    def pool(self, op: ReduceOp, x: View, window: Sequence[Axis], shape: Sizes) -> View:
        """Reduces each window with "sum" or "max". Padding counts as the op's identity."""

    # Decision trees.

    def tree_ensemble(self, x: View, forest: Forest[View], combine: Combine, shape: Sizes) -> View:
        """Combines, for each row of `x` and each target, the weights of the leaves that it reaches.

        The forest may come from any file, so the back end has to check its indices.
        """

    # Detection.

    def select_boxes(
        self,
        boxes: View,
        scores: View,
        count: int,
        per_class: int,
        max_overlap: float,
        min_score: float,
    ) -> View:
        """Non-maximum suppression, as `nn.select_boxes` defines it."""

    # The fallback.

    def host_callback(
        self,
        run: Callable[..., Any],
        operands: Sequence[View],
        target: View,
        ns: float,
        reason: str,
    ) -> None:
        """Records a call back into Python, which computes `target` as `run(threads, *arrays)`.

        `ns` is the call's estimated time, and `reason` says why the kernel is not native.
        """

    def checkpoint(self) -> int:
        """Returns a marker of the operations recorded so far, for `rollback`."""

    def rollback(self, checkpoint: int) -> None:
        """Discards the operations since `checkpoint`, after a rule has declined halfway."""
