"""Finds the ops that can run on fewer rows: a backward analysis of demand, like liveness."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeAlias

import attrs

from mlrt.ir.graph import Function, Op, Value
from mlrt.passes.needed_rows.sizes import (
    BROADCASTING_KINDS,
    Reshape,
    Sizes,
    quotient,
    requested_shape,
    sizes_read,
)
from mlrt.passes.needed_rows.windows import Window, Windows, kernel_use, selection_of, union
from mlrt_ops.core import dims, dtypes, types
from mlrt_ops.core.attributes import Attributes
from mlrt_ops.core.axis_maps import AxisMap, KernelUse
from mlrt_ops.core.dims import UNKNOWN, Dim, Shape
from mlrt_ops.core.kernel import Kernel, KernelKind
from mlrt_ops.core.work import DISPATCH_NS

# Kernels of these kinds fail for no element of their first operand, and have no attribute that
# depends on the size of a mapped axis.
_NARROWABLE_KINDS = (
    *BROADCASTING_KINDS,
    KernelKind.VIEW,
    KernelKind.COPY,
    KernelKind.GATHER,
    KernelKind.REDUCTION,
    KernelKind.NORMALIZATION,
    KernelKind.SCAN,
    KernelKind.WINDOW,
    KernelKind.SEARCH,
)
_MIN_WORK_PS = 4 * DISPATCH_NS * 1000  # Less work would not pay for the views that replace it.


@attrs.frozen
class SizeCheck:
    """Sizes that the op compared, and that its windows hide from it."""

    sizes: tuple[Dim, ...]
    may_broadcast: bool  # Otherwise they must be equal.


@attrs.define
class Narrowing:
    """How one op runs on fewer rows."""

    result: Windows  # The rows that it computes.
    operands: list[Windows]  # The rows that it reads of each operand.
    checks: list[SizeCheck] = attrs.Factory(list)
    shape: Shape = ()  # For a reshape: the sizes to ask for, where there is no window.

    def add_check(self, check: SizeCheck, sizes: Sizes) -> None:
        self.checks.append(check)
        sizes.pin(*(atom for size in check.sizes for atom in sizes.atoms(size)))


# The windows that are needed of each result of a function or a call, or None for an unused one.
Demand: TypeAlias = Sequence[Windows | None]


@attrs.frozen
class NarrowedCall:
    """A call or a branch, with other callees that return only what is needed."""

    results: Demand
    attributes: Attributes


Narrowed: TypeAlias = dict[Op, Narrowing | NarrowedCall]
CallRule: TypeAlias = Callable[[Op, Demand], NarrowedCall | None]


def find_narrowed_ops(
    function: Function, sizes: Sizes, narrow_call: CallRule, returned: Sequence[Windows] = ()
) -> Narrowed:
    """Return the ops to narrow, if the `returned` windows of the results are needed, or else all.

    Every user of such an op needs no more than it computes.
    """
    demands = _Demands()
    demands.add(function.returns, returned or [{}] * len(function.returns))
    candidates: Narrowed = {}
    for op in reversed(function.ops):
        if sizes_read(op) is not None:
            demands.measured.update(op.operands)
            continue
        wanted = [demands.of(value, sizes) for value in op.results]
        reads: list[Windows] = [{}] * len(op.operands)
        if not isinstance(op.definition, Kernel):
            if (call := narrow_call(op, wanted)) is not None:
                candidates[op] = call
        elif wanted and wanted[0] and (narrowing := _narrow(op, wanted[0], sizes)):
            candidates[op], reads = narrowing, list(narrowing.operands)
        if (selection := selection_of(op)) is not None:
            reads[0] = reads[0] | selection.windows
        demands.add(op.operands, reads)
    # Views and light ops are narrowed only on the way to an op that has work to save.
    narrowed: Narrowed = {}
    for op, candidate in reversed(candidates.items()):
        is_on_the_way = any(value.op in narrowed for value in op.operands)
        if is_on_the_way or isinstance(candidate, NarrowedCall) or _is_heavy(op):
            narrowed[op] = candidate
    return narrowed


class _Demands:
    """What the users that have been visited so far need of each value."""

    def __init__(self) -> None:
        self._windows: dict[Value, Windows] = {}
        self.measured: set[Value] = set()  # The values whose shapes are read.

    def add(self, values: Sequence[Value], reads: Sequence[Windows]) -> None:
        for value, windows in zip(values, reads, strict=True):
            if (earlier := self._windows.setdefault(value, windows)) and earlier is not windows:
                self._windows[value] = union(earlier, windows, types.shape_of(value.type))

    def of(self, value: Value, sizes: Sizes) -> Windows | None:
        """The windows of `value` that are needed, or None if nothing uses it."""
        if not (windows := self._windows.get(value)):
            return {} if value in self.measured else windows
        shape = types.shape_of(value.type)
        return {
            axis: window
            for axis, window in windows.items()
            if not sizes.is_only_source(value.op, shape[axis])
        }


def _is_heavy(op: Op) -> bool:
    use = kernel_use(op)
    assert use is not None and isinstance(op.definition, Kernel)
    work_ps = op.definition.work(use.operands, use.result, use.attributes).picoseconds
    return not isinstance(work_ps, int) or work_ps >= _MIN_WORK_PS


def _narrow(op: Op, wanted: Windows, sizes: Sizes) -> Narrowing | None:
    """Narrow `op` to as many of the `wanted` windows as it allows. None if it allows none."""
    kernel, use = op.definition, kernel_use(op)
    if use is None or op.fixed_cost or not isinstance(kernel, Kernel) or use.result.values:
        return None
    narrowing = Narrowing({}, [{} for _ in op.operands])
    if kernel.reshapes:
        if (reshape := sizes.reshape(op)) is not None:
            _narrow_reshape(narrowing, reshape, use, wanted, sizes)
            narrowing.shape = _shape_to_request(narrowing, reshape, requested_shape(kernel, use))
            kept = (
                size for axis, size in enumerate(narrowing.shape) if axis not in narrowing.result
            )
            sizes.pin(*map(sizes.canonical, kept))
    elif kernel.axis_map is not None and _may_skip_rows(kernel, use):
        maps = kernel.axis_map(use)
        for axis, window in wanted.items():
            _narrow_axis(narrowing, kernel, use, maps, axis, window, sizes)
    return narrowing if narrowing.result else None


def _may_skip_rows(kernel: Kernel, use: KernelUse) -> bool:
    """Whether the op can run on part of its operands, and then still raises any error."""
    if kernel.kind not in _NARROWABLE_KINDS or kernel.replicates:
        return False
    if any(x.dtype == dtypes.STRING for x in use.operands):  # A cast may fail to parse one.
        return False
    return not (kernel.rejects_some_integers and dtypes.is_integer(use.result.dtype))


def _narrow_axis(
    narrowing: Narrowing,
    kernel: Kernel,
    use: KernelUse,
    maps: list[AxisMap],
    target: int,
    window: Window,
    sizes: Sizes,
) -> None:
    """Add the window on the result's axis `target` to `narrowing`, if the kernel allows it."""
    broadcasts = kernel.kind in BROADCASTING_KINDS
    ignores_ones = broadcasts or kernel.kind is KernelKind.NORMALIZATION
    sources = {
        (position, axis): size
        for position, (x, axis_map) in enumerate(zip(use.operands, maps, strict=True))
        for axis, size in enumerate(x.shape)
        if axis_map[axis] == target and not (size == 1 and ignores_ones)
    }
    reads_indices = kernel.kind is KernelKind.GATHER and any(position for position, _ in sources)
    if not sources or reads_indices:
        return
    distinct = tuple(dict.fromkeys(sources.values()))
    if distinct != (use.result.shape[target],):
        canonical = {sizes.canonical(size) for size in (*distinct, use.result.shape[target])}
        if len(canonical) > 1 and not (broadcasts and window.is_anchored and not window.merged):
            return
        atoms = [sizes.atoms(size) for size in distinct]
        # If one size has all the atoms, then the ops that made it have compared them.
        if frozenset[Dim]().union(*atoms) not in atoms:
            narrowing.add_check(SizeCheck(distinct, may_broadcast=True), sizes)
    narrowing.result[target] = window
    for position, axis in sources:
        narrowing.operands[position][axis] = window


def _narrow_reshape(
    narrowing: Narrowing, reshape: Reshape, use: KernelUse, wanted: Windows, sizes: Sizes
) -> None:
    """Add to `narrowing` the windows whose rows stay apart in the reshape's operand."""
    # The last axes come first: if two would merge, the batch axis is the likelier to be short.
    for target, window in sorted(wanted.items(), reverse=True):
        if (found := _window_before_reshape(reshape, target, window)) is None:
            continue
        axis, source = found
        actual, assumed = sizes.canonical(use.operands[0].shape[axis]), reshape.operand[axis]
        if source.merged:
            assumed = source.merged[1]
            outer, own, inner = (reshape.broadcasts.get(size, size) for size in source.merged)
            if outer * own * inner != actual:
                continue
            actual, source = own, attrs.evolve(source, merged=(outer, own, inner))
        involves_merge = bool(window.merged or source.merged)
        # The sizes around a merged axis are taken to be whole, so it is the only window.
        if involves_merge and (narrowing.result or window.count(actual) is None):
            continue
        sizes.pin(*source.merged or (), *window.merged or ())
        if actual != assumed:
            narrowing.add_check(SizeCheck((actual, assumed), may_broadcast=False), sizes)
        narrowing.result[target], narrowing.operands[0][axis] = window, source
        if involves_merge:
            break


def _shape_to_request(narrowing: Narrowing, reshape: Reshape, requested: Shape) -> Shape:
    """The requested shape, without its -1 if a window may leave no elements to infer that from."""
    windows = narrowing.result.values()
    may_be_empty = any(not window.is_anchored and not window.required_by for window in windows)
    return reshape.result if may_be_empty else requested


def _window_before_reshape(
    reshape: Reshape, target: int, window: Window
) -> tuple[int, Window] | None:
    """The operand's axis that holds the rows of the result's axis `target`, and their window."""
    outer, own, _ = window.merged or (1, reshape.result[target], 1)
    if not window.fits(own):
        return None
    before = dims.product(reshape.result[:target]) * outer
    for axis, size in enumerate(reshape.operand):
        outer = quotient(before, dims.product(reshape.operand[:axis]))
        if outer is not UNKNOWN and (inner := quotient(size, outer * own)) is not UNKNOWN:
            merged = None if (outer, inner) == (1, 1) else (outer, own, inner)
            return axis, attrs.evolve(window, merged=merged)
    return None
