"""The CPU back end's entry point: collects the commands of one native region."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NamedTuple

from mlrt_ops.core.dtypes import DType
from mlrt_ops.core.forests import Combine, Forest
from mlrt_ops.core.quantized_weights import QuantizedWeights
from mlrt_ops.core.scalar_expr import Expr
from mlrt_ops.core.sliding_window import Axis
from mlrt_ops.core.symbolic import same
from mlrt_ops.cpu import (
    box_selection,
    conv,
    conv_transpose,
    conv_weights_gradient,
    elementwise,
    gather,
    matmul,
    narrow_matmul,
    pooling,
    reduction,
    trees,
)
from mlrt_ops.cpu.commands import Command, CommandList, HostCallback, Loop, Result, Step
from mlrt_ops.cpu.copy import copy, copy_or_decline
from mlrt_ops.cpu.loop_builder import LoopBuilder, PartialUpdate
from mlrt_ops.host import growth
from mlrt_ops.lowering.emitter_protocol import ReduceOp, ZeroPoints
from mlrt_ops.lowering.flat_expr import FlatExpr
from mlrt_ops.lowering.views import Sizes, View


class _Prefix(NamedTuple):
    """The first part of what `CpuEmitter.append` made, and the commands that copy it."""

    view: View
    copies: Sequence[Step]
    whole: View
    order: list[int]


class CpuEmitter:
    """Implements `lowering.emitter_protocol.Emitter`, which documents the operations.

    Pass the emitter to `fusion_groups.lower` for each kernel, then call `output` and `finish`.
    """

    def __init__(self, single_kernel: bool = False) -> None:
        self._commands = CommandList(single_kernel)
        self._needless: set[Step] = set()

    # For the planner.

    @property
    def origin(self) -> int:
        """A number for the kernel that is being lowered. Its commands are tagged with it."""
        return self._commands.origin

    @origin.setter
    def origin(self, origin: int) -> None:
        self._commands.origin = origin

    @property
    def is_empty(self) -> bool:
        """Whether everything so far was a view or a constant."""
        return not self._commands.steps

    @contextlib.contextmanager
    def loop(self, trips: int, initial: Sequence[View]) -> Iterator[LoopBuilder]:
        """Repeats what the block emits. The loop has a variable for each of `initial`.

        Loops do not nest. Raises `NotNative` if the block emits a host callback. After any
        exception from the block, the emitter must be discarded.
        """
        commands = self._commands
        loop = LoopBuilder(commands, trips, initial)
        outer_steps, origin, commands.steps = commands.steps, commands.origin, []
        yield loop
        outer_steps += loop.finish()
        commands.steps, commands.origin = outer_steps, origin

    def append(self, first: View, others: Sequence[View], axis: int) -> View:
        """Concatenates views of one dtype, with `axis` outermost. See `output_in_place`."""
        shape, start = list(first.shape), first.shape[axis]
        shape[axis] += sum(x.shape[axis] for x in others)
        order = growth.outermost_first(axis, len(shape))
        result, before = View.new(first.dtype, tuple(shape), order), self.checkpoint()
        copy_or_decline(self._commands, first, result.narrow(axis, 0, start))
        result.buffer.prefix = _Prefix(first, self._commands.steps[before:], result, order)
        for x in others:
            copy_or_decline(self._commands, x, result.narrow(axis, start, x.shape[axis]))
            start += x.shape[axis]
        return result

    def output_in_place(self, x: View, slot: int, operands: Sequence[View]) -> View | None:
        """Like `output`, if `x` is from `append` and starts with one of the region's operands.

        A run then lengthens that operand in place, and no command copies it.
        """
        if x.buffer.prefix is None or not x.buffer.is_temporary or x.buffer.overread:
            return None
        first, copies, whole, order = x.buffer.prefix
        position, commands = first.buffer.slot, self._commands
        is_operand = position is not None and position < len(operands)
        if not (is_operand and first.is_same_as(operands[position]) and x.is_same_as(whole)):
            return None
        self._needless.update(copies)
        x.buffer.slot = slot
        commands.results.append(Result(x, order, lengthens=position))
        return x

    def output(self, x: View, slot: int, c_order: bool = True) -> View:
        """Makes `x` the region's next result. Slots count the operands, and then the results.

        A result is the whole of a buffer, in C order or else in any order of its axes. If `x` is
        not, it is copied, and the copy counts towards the last command's kernel.
        """
        commands, buffer = self._commands, x.buffer
        if commands.steps and not isinstance(commands.steps[-1], Loop):
            commands.origin = commands.steps[-1].origin
        order = list(range(len(x.shape))) if c_order else x.order
        if not (_fills_buffer(x.transpose(order)) and buffer.is_temporary) or buffer.overread:
            x, order = copy_or_decline(commands, x, View.new(x.dtype, x.shape)), sorted(order)
        x.buffer.slot = slot
        commands.results.append(Result(x, order))
        return x

    def finish(self) -> CommandList:
        """The command list, without dead commands."""
        self._commands.steps = [x for x in self._commands.steps if x not in self._needless]
        self._commands.remove_dead_commands()
        return self._commands

    # For lowering rules.

    def elementwise(
        self, expr: FlatExpr, inputs: Sequence[View], dtype: DType, shape: Sizes
    ) -> View:
        if expr.reductions:
            return reduction.evaluate_fused(self._commands, expr, inputs, dtype, shape)
        return elementwise.evaluate(self._commands, expr, inputs, dtype, shape)

    def elementwise_into(
        self, function: Callable[..., Expr], target: View, *operands: View
    ) -> View:
        return elementwise.compute(self._commands, function, target, *operands)

    def copy(self, source: View, target: View) -> View:
        return copy(self._commands, source, target)

    def update(self, x: View, select: Callable[[View], View], values: View) -> View:
        result = copy(self._commands, x, View.new(x.dtype, x.shape, x.order))
        start = self.checkpoint()
        copy(self._commands, values, select(result))
        for command in self._commands.steps[start:]:
            assert isinstance(command, Command)
            command.overwrites = True
        result.buffer.update = PartialUpdate(x, select, values, result.strides)
        result.buffer.row_length = 0
        return result

    def gather(self, table: View, indices: View, axis: int, shape: Sizes) -> View:
        return gather.gather(self._commands, table, indices, axis, shape)

    def reduce(self, op: ReduceOp, x: View, axes: Collection[int]) -> View:
        return reduction.reduce(self._commands, op, x, axes)

    def matmul(self, a: View, b: View, zero_points: ZeroPoints | None = None) -> View:
        if zero_points is None:
            return matmul.float_matmul(self._commands, a, b)
        return matmul.integer_matmul(self._commands, a, b, zero_points)

    def quantized_matmul(self, a: View, weights: QuantizedWeights[View], round_input: bool) -> View:
        a = matmul.widen(self._commands, a)
        return narrow_matmul.quantized_matmul(self._commands, a, weights, round_input)

    def conv(
        self,
        x: View,
        weights: View,
        window: Sequence[Axis],
        groups: int,
        shape: Sizes,
        zero_points: ZeroPoints | None = None,
    ) -> View:
        if zero_points is None:
            return conv.float_conv(self._commands, x, weights, window, groups, shape)
        return conv.integer_conv(self._commands, x, weights, window, groups, shape, zero_points)

    def conv_transpose(
        self,
        x: View,
        weights: View,
        window: Sequence[Axis],
        crops: Sequence[int],
        groups: int,
        shape: Sizes,
    ) -> View:
        return conv_transpose.conv_transpose(
            self._commands, x, weights, window, crops, groups, shape
        )

    def conv_weights_gradient(self, g: View, x: View, window: Sequence[Axis], groups: int) -> View:
        return conv_weights_gradient.weights_gradient(self._commands, g, x, window, groups)

    def pool(self, op: ReduceOp, x: View, window: Sequence[Axis], shape: Sizes) -> View:
        return pooling.pool(self._commands, op, x, window, shape)

    def tree_ensemble(self, x: View, forest: Forest[View], combine: Combine, shape: Sizes) -> View:
        return trees.tree_ensemble(self._commands, x, forest, combine, shape)

    def select_boxes(
        self,
        boxes: View,
        scores: View,
        count: int,
        per_class: int,
        max_overlap: float,
        min_score: float,
    ) -> View:
        limits = count, per_class, max_overlap, min_score
        return box_selection.select_boxes(self._commands, boxes, scores, *limits)

    def host_callback(
        self,
        run: Callable[..., Any],
        operands: Sequence[View],
        target: View,
        ns: float,
        reason: str,
    ) -> None:
        self._commands.steps.append(HostCallback(run, operands, target, ns, reason, self.origin))

    def checkpoint(self) -> int:
        return len(self._commands.steps)

    def rollback(self, checkpoint: int) -> None:
        del self._commands.steps[checkpoint:]


def _fills_buffer(x: View) -> bool:
    """Whether `x` is all of its buffer, in C order."""
    is_whole = same(x.size * x.dtype.itemsize, x.buffer.size) and same(x.offset, 0)
    return is_whole and x.is_contiguous
