"""Finds the ops that can run on fewer rows: a backward analysis of demand, like liveness."""

from __future__ import annotations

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


def find_narrowed_ops(function: Function, sizes: Sizes) -> dict[Op, Narrowing]:
    """Return the ops to narrow. Every user of one needs no more than it computes."""
    demands: dict[Value, Windows] = {value: {} for value in function.returns}
    candidates: dict[Op, Narrowing] = {}
    for op in reversed(function.ops):
        if sizes_read(op) is not None:
            continue
        wanted = demands.get(op.results[0]) if op.results else None
        narrowing = _narrow(op, wanted, sizes) if wanted else None
        if narrowing is not None:
            candidates[op] = narrowing
        reads = list(narrowing.operands) if narrowing else [{}] * len(op.operands)
        if (selection := selection_of(op)) is not None:
            reads[0] = reads[0] | selection.windows
        for value, windows in zip(op.operands, reads, strict=True):
            if (earlier := demands.setdefault(value, windows)) and earlier is not windows:
                demands[value] = union(earlier, windows, types.shape_of(value.type))
    # Views and light ops are narrowed only on the way to an op that has work to save.
    narrowed: dict[Op, Narrowing] = {}
    for op, narrowing in reversed(candidates.items()):
        if any(value.op in narrowed for value in op.operands) or _is_heavy(op):
            narrowed[op] = narrowing
    return narrowed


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
    wanted = {
        axis: window
        for axis, window in wanted.items()
        if not sizes.is_only_source(op, use.result.shape[axis])
    }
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
            narrowing.checks.append(SizeCheck(distinct, may_broadcast=True))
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
        involves_merge = bool(window.merged or source.merged)
        if involves_merge:
            # The sizes around a merged axis are taken to be whole, so it is the only window.
            own = (source.merged or window.merged or (1, 1, 1))[1]
            if narrowing.result or reshape.assumes_equal or window.count(own) is None:
                continue
            sizes.pin(*source.merged or (), *window.merged or ())
        actual = use.operands[0].shape[axis]
        if sizes.canonical(actual) != reshape.operand[axis]:
            narrowing.checks.append(SizeCheck((actual, reshape.operand[axis]), may_broadcast=False))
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
