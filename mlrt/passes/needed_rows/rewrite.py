"""Rebuilds a function with its narrowed ops. A new op has the location of the op it serves."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from mlrt.ir.builder import Builder, dims_operands
from mlrt.ir.graph import Function, Location, Op, Signature, Value
from mlrt.passes.needed_rows.analysis import Narrowed, NarrowedCall, Narrowing, SizeCheck
from mlrt.passes.needed_rows.sizes import Sizes, names_in, sizes_read
from mlrt.passes.needed_rows.windows import Selection, Window, Windows, selection_of
from mlrt.passes.simplify import hoist_shape_reads, live_ops
from mlrt_ops.core import dims, dtypes, index_expr, types
from mlrt_ops.core.dims import Dim, Sym
from mlrt_ops.core.kernel import Kernel
from mlrt_ops.host import spill
from mlrt_ops.kernels.checks import ENSURE
from mlrt_ops.kernels.creation import DIMS
from mlrt_ops.kernels.getitem_setitem import GETITEM
from mlrt_ops.kernels.layout import RESHAPE

_WHOLE = slice(None)


def narrow_function(
    function: Function, narrowed: Narrowed, sizes: Sizes, signatures: Mapping[str, Signature]
) -> Function:
    """Return `function` with these ops narrowed. The two share the ops before the first of them."""
    start = next(index for index, op in enumerate(function.ops) if op in narrowed)
    rewriter = _Rewriter(Builder.resume(function, start, signatures), narrowed, sizes)
    return rewriter.run(function, start, [{}] * len(function.returns))


def narrowed_copy(
    function: Function,
    returned: Sequence[Windows],
    narrowed: Narrowed,
    sizes: Sizes,
    signatures: Mapping[str, Signature],
) -> Function:
    """Return a copy of `function` with these ops narrowed, which returns only these windows."""
    rewriter = _Rewriter(Builder(function.signature, signatures), narrowed, sizes)
    return rewriter.run(function, 0, returned)


class _Rewriter:
    def __init__(self, builder: Builder, narrowed: Narrowed, sizes: Sizes) -> None:
        self._builder, self._narrowed, self._sizes = builder, narrowed, sizes
        self._values: dict[Value, Value] = {}  # Old to new.
        self._windows: dict[Value, Windows] = {}  # What the new form of an old value holds.
        # The new size for each old symbol that a tensor still has in full.
        self._full_sizes: dict[str, Dim] = {name: dims.symbol(name) for name in builder.sources}
        self._emitted: dict[object, Value] = {}  # For merging equal views and size arithmetic.
        self._location = Location()

    def run(self, function: Function, start: int, returned: Sequence[Windows]) -> Function:
        """Rewrite the ops from position `start` on. The builder has those before it."""
        self._values.update(zip(function.params, self._builder.params, strict=True))
        for op in function.ops[start:]:
            self._location, narrowing = op.location, self._narrowed.get(op)
            if isinstance(narrowing, NarrowedCall):
                self._rewrite_call(op, narrowing)
                continue
            for old, new in zip(op.results, self._new_results(op, narrowing), strict=True):
                self._record(old, new, narrowing.result if narrowing else {})
        self._location = function.return_location
        returns = list(map(self._rows, function.returns, returned))
        result = self._builder.finish(returns, function.return_location)
        result.ops = hoist_shape_reads(live_ops(result.ops, returns))
        return result

    def _new_value(self, old: Value) -> Value:
        return self._values.get(old, old)

    def _record(self, old: Value, new: Value, windows: Windows) -> None:
        self._values[old], self._windows[old] = new, windows
        shapes = types.shape_of(old.type), types.shape_of(new.type)
        for axis, (size, new_size) in enumerate(zip(*shapes, strict=False)):
            if isinstance(size, Sym) and size.name and axis not in windows:
                self._full_sizes.setdefault(size.name, new_size)

    def _rewrite_call(self, op: Op, call: NarrowedCall) -> None:
        operands = list(map(self._new_value, op.operands))
        results = iter(
            self._builder.emit(op.definition, operands, call.attributes, op.location, like=op)
        )
        for old, windows in zip(op.results, call.results, strict=True):
            if windows is not None:
                self._record(old, next(results), windows)

    def _new_results(self, op: Op, narrowing: Narrowing | None) -> Sequence[Value]:
        if narrowing is None and not any(map(self._windows.get, op.operands)):
            return self._builder.copy(op, list(map(self._new_value, op.operands)))
        if (values := sizes_read(op)) is not None:
            is_scalar = not types.shape_of(op.results[0].type)
            return [self._size_tensor(list(map(self._full_size, values)), is_scalar)]
        if (selection := selection_of(op)) is not None:
            return [self._select(op, selection, narrowing.operands[0] if narrowing else {})]
        assert narrowing is not None and isinstance(op.definition, Kernel)
        operands = list(map(self._rows, op.operands, narrowing.operands))
        for check in narrowing.checks:
            # The last such operand is a mask or a residual, so the check divides no chain of ops.
            position = max(index for index, cut in enumerate(narrowing.operands) if cut)
            operands[position] = self._checked(operands[position], check, op)
        if op.definition.reshapes:
            return [self._reshape(op, op.definition, narrowing, operands)]
        return self._builder.copy(op, operands)

    def _select(self, op: Op, selection: Selection, passed_on: Windows) -> Value:
        rows = self._rows(op.operands[0], passed_on | selection.windows)
        if selection.has_arrays:
            return self._builder.copy(op, [rows, *map(self._new_value, op.operands[1:])])[0]
        return self._index(rows, selection.key_within(passed_on), op.location)

    def _rows(self, old: Value, wanted: Windows) -> Value:
        """The `wanted` windows of `old`, which are within those that are computed."""
        value, computed = self._new_value(old), self._windows.get(old, {})
        for axis, window in wanted.items():
            if axis not in computed:
                value = self._cut(value, axis, window)
            elif window != computed[axis]:
                size = types.shape_of(old.type)[axis]
                value = self._cut(value, axis, window.within(computed[axis], size))
        return value

    def _cut(self, value: Value, axis: int, window: Window) -> Value:
        location = window.required_by or self._location
        if window.merged is None:
            return self._index(value, [*[_WHOLE] * axis, *window.key], location)
        shape = types.shape_of(value.type)
        before, after = shape[:axis], shape[axis + 1 :]
        split = self._reshaped(value, [*before, *map(self._full_size, window.merged), *after])
        rows = self._index(split, [*[_WHOLE] * (axis + 1), *window.key], location)
        return self._reshaped(rows, [*before, self._merged_size(window), *after])

    def _merged_size(self, window: Window) -> Dim:
        assert window.merged is not None
        outer, _, inner = window.merged
        return self._full_size(outer * inner) * window.length

    def _index(self, value: Value, key: list[Any], location: Location) -> Value:
        while key and key[-1] == _WHOLE:
            key.pop()
        if not key:
            return value
        text = index_expr.format_key(key)
        if (constant := value.constant) is None:
            return self._emit(GETITEM, value, location=location, key=text)
        if (value, text) not in self._emitted:
            part = np.asarray(constant[(*key, ...)])
            if dtypes.collapse_broadcast(part).size == part.size:
                part = spill.derived(part.copy(), [constant])  # So that the rest can be freed.
            self._emitted[value, text] = self._builder.constant(part, location)
        return self._emitted[value, text]

    def _reshape(
        self, op: Op, kernel: Kernel, narrowing: Narrowing, operands: list[Value]
    ) -> Value:
        is_static = dims.static_size(types.shape_of(op.operands[0].type)) is not None
        if kernel.size_attribute is None and not is_static:
            return self._builder.copy(op, operands)[0]  # It names the axes to add or to drop.
        cut_sizes = {}
        # The analysis lists the two sides' windows in the same order.
        for (target, window), (axis, source) in zip(
            narrowing.result.items(), narrowing.operands[0].items(), strict=True
        ):
            if window.merged:
                cut_sizes[target] = self._merged_size(window)
            else:
                own_size = types.shape_of(operands[0].type)[axis]
                cut_sizes[target] = window.length if source.merged else own_size
        shape = [
            cut_sizes[axis] if axis in cut_sizes else self._full_size(size)
            for axis, size in enumerate(narrowing.shape)
        ]
        return self._reshaped(operands[0], shape)

    def _reshaped(self, value: Value, shape: Sequence[Dim]) -> Value:
        if dims.static_size(tuple(shape)) is not None:
            return self._emit(RESHAPE, value, shape=tuple(shape))
        return self._emit(RESHAPE, value, self._size_tensor(shape))

    def _checked(self, value: Value, check: SizeCheck, op: Op) -> Value:
        """`value`, once the sizes have passed the check that `op` made when it saw them."""
        size, *others = map(self._broadcast_size, check.sizes)
        for other in others:
            fits = self._emit("np.equal", size, other)
            if check.may_broadcast:
                for either in (size, other):
                    fits = self._emit("np.logical_or", fits, self._is_one(either))
            message = f"the shapes that {op.name} is given do not fit together"
            value = self._emit(ENSURE, value, fits, message=message)
            size = self._broadcast(size, other)
        return value

    def _broadcast_size(self, size: Dim) -> Value:
        """A scalar that holds the old `size`, which no tensor may have any more."""
        canonical = self._sizes.canonical(size)
        is_readable = names_in(canonical) <= self._full_sizes.keys()
        atoms = [canonical] if is_readable else sorted(self._sizes.atoms(size), key=repr)
        scalars = (self._size_tensor([self._full_size(atom)], scalar=True) for atom in atoms)
        return functools.reduce(self._broadcast, scalars)

    def _broadcast(self, a: Value, b: Value) -> Value:
        return self._emit("np.where", self._is_one(a), b, a)

    def _is_one(self, size: Value) -> Value:
        return self._emit("np.equal", size, self._size_tensor([1], scalar=True))

    def _full_size(self, size: Dim) -> Dim:
        """An old size, in terms of the new function's symbols."""
        if not names_in(size) <= self._full_sizes.keys():
            size = self._sizes.canonical(size)
        return dims.substitute(size, self._full_sizes)

    def _size_tensor(self, sizes: Sequence[Dim], scalar: bool = False) -> Value:
        """A tensor that holds `sizes`, which are in the new function's symbols."""
        if dims.static_size(tuple(sizes)) is not None:
            array = np.array(sizes[0] if scalar else sizes, dtypes.I64)
            return self._builder.constant(array, self._location)
        operands, polynomials = dims_operands(sizes, self._builder.sources.__getitem__)
        flags: dict[str, Any] = {"scalar": True} if scalar else {}
        return self._emit(DIMS, *operands, sizes=tuple(polynomials), **flags)

    def _emit(
        self,
        kernel: Kernel | str,
        *operands: Value,
        location: Location | None = None,
        **attributes: Any,
    ) -> Value:
        key = (kernel, *operands, *attributes.items())
        if key not in self._emitted:
            place = location or self._location
            (self._emitted[key],) = self._builder.emit(kernel, operands, attributes, place)
        return self._emitted[key]
