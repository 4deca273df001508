"""Constant folding, shape folding, common subexpression elimination and dead code removal.

If an op is removed, so is any error that only that op would have raised.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import attrs
import numpy as np

from mlrt.ir import control
from mlrt.ir.builder import Builder, dims_operands
from mlrt.ir.effects import is_droppable
from mlrt.ir.graph import Function, Module, Op, Signature, Value
from mlrt.passes import narrow_weights
from mlrt.passes.narrow_weights import NarrowWeights, WeightFinder
from mlrt.passes.string_order import group_string_kernels
from mlrt_ops.core import constant_folding, dims, dtypes, types
from mlrt_ops.core.dims import UNKNOWN
from mlrt_ops.core.dtypes import Array
from mlrt_ops.core.kernel import Kernel
from mlrt_ops.core.types import TensorType
from mlrt_ops.host import spill
from mlrt_ops.kernels import KERNELS
from mlrt_ops.kernels.creation import CONST, DIMS

# Folding must not turn a small file into a large one, or a load into a long computation.
_MAX_GROWTH = 4  # Folded results may take this many times the bytes of the constants they replace,
_OP_ALLOWANCE_BYTES = 1 << 16  # plus this much for any one op,
_MODULE_ALLOWANCE_BYTES = 1 << 26  # and this much in the whole module.
_MAX_FOLD_PS = 200 * 10**9  # The most work to fold one op: 0.2 s.
_MAX_MERGED_BYTES = 1024  # Larger constants are rarely equal, and slow to compare.


def simplify(module: Module) -> Module:
    """Return a simplified copy of `module`, without the functions that no export reaches."""
    signatures = module.signatures
    functions, allowance = {}, _MODULE_ALLOWANCE_BYTES  # All the functions share it.
    finder = WeightFinder()
    for name, function in module.functions.items():
        simplifier = _Simplifier(function, signatures, allowance, finder)
        functions[name] = simplifier.run()
        allowance = min(allowance, simplifier.budget_bytes)
    live = {function.name for function in Module(functions).bottom_up(module.exports)}
    return Module({name: function for name, function in functions.items() if name in live})


def _stored_bytes(array: Array | None) -> int:
    """Return the bytes that a constant takes in a file, where broadcast axes are stored once."""
    return 0 if array is None else dtypes.collapse_broadcast(array).nbytes


class _Simplifier:
    """Rebuilds one function in a single forward pass, simplifying each op as it is copied."""

    def __init__(
        self,
        function: Function,
        signatures: Mapping[str, Signature],
        allowance: int,
        finder: WeightFinder,
    ) -> None:
        self._function, self._finder = function, finder
        self._builder = Builder(function.signature, signatures)
        self._values = dict(zip(function.params, self._builder.params, strict=True))  # Old to new.
        # Widened weights, by their old values. Their ops wait until something needs them wide.
        self._weights: dict[Value, NarrowWeights] = {}
        # The results of each distinct constant and pure op so far, for merging duplicates.
        self._emitted: dict[object, Sequence[Value]] = {}
        results = (result for op in function.ops for result in op.results)
        constant_bytes = sum(_stored_bytes(result.constant) for result in results)
        self.budget_bytes = _MAX_GROWTH * constant_bytes + allowance  # Left for folded results.

    def run(self) -> Function:
        original = self._function
        for op in original.ops:
            if not self._keep_weights_narrow(op):
                self._copy(op)
        returns = list(map(self._new_value, original.returns))
        function = self._builder.finish(returns, original.return_location)
        ops = live_ops(function.ops, function.returns)
        function.ops = hoist_shape_reads(group_string_kernels(ops))
        return function

    def _copy(self, op: Op) -> None:
        results = self._rewrite(op, list(map(self._new_value, op.operands)))
        self._values.update(zip(op.results, results, strict=True))

    def _new_value(self, old: Value) -> Value:
        """The value that replaces `old`. Conversions that were put off are made now."""
        postponed, source = [], old
        while source not in self._values:
            assert source.op is not None
            postponed.append(source.op)
            source = source.op.operands[0]
        for op in reversed(postponed):
            self._copy(op)
        return self._values[old]

    def _keep_weights_narrow(self, op: Op) -> bool:
        """Put off an op that widens weights, or rewrite one that can take them narrow, if it is."""
        if op.fixed_cost or not op.operands:
            return False
        if op.definition in narrow_weights.CONVERSIONS:
            first, *parameters = op.operands
            source = self._weights.get(first) or self._new_value(first).constant
            constants = [self._new_value(value).constant for value in parameters]
            if (weights := self._finder.convert(op, source, constants)) is not None:
                self._weights[op.results[0]] = weights
            return weights is not None
        if self._weights.keys().isdisjoint(op.operands) or not is_droppable(op):
            return False

        def emit(name: str, *operands: Value | Array, **attributes: Any) -> Value:
            values = [x if isinstance(x, Value) else self._emit_constant(x, op) for x in operands]
            step = Op(KERNELS[name], (), attributes, op.location, op.results)
            return self._emit_pure(step, values)[0]

        operands = [self._weights.get(value) or self._new_value(value) for value in op.operands]
        if (result := narrow_weights.rewrite(op, operands, emit)) is not None:
            self._values[op.results[0]] = result
        return result is not None

    def _rewrite(self, op: Op, operands: list[Value]) -> Sequence[Value]:
        """Return the values that replace the results of `op`, given its new operands."""
        if op.definition is CONST:
            return [self._emit_constant(op.attributes["value"], op)]
        if op.definition is control.CAST and types.implies(
            operands[0].type, types.erase_internal_dims(op.results[0].type)
        ):
            return operands
        if not is_droppable(op):
            return self._builder.copy(op, operands)
        return self._emit_pure(*_sizes_as_attributes(op, operands))

    def _emit_constant(self, array: Array, op: Op) -> Value:
        """Return a constant for `array` in place of `op`, reusing an equal one if there is one."""
        small = array.nbytes <= _MAX_MERGED_BYTES
        # The bytes of an array of strings are pointers, so compare the strings themselves.
        content = (*array.flat,) if small and array.dtype == dtypes.STRING else None
        key = (array.dtype, array.shape, content or array.tobytes()) if small else id(array)
        if key not in self._emitted:
            like = op if op.definition is CONST else None
            self._emitted[key] = self._builder.emit(
                CONST, (), {"value": array}, op.location, like=like
            )
            self._emitted[key][0].name = op.results[0].name
        return self._emitted[key][0]

    def _emit_pure(self, op: Op, operands: Sequence[Value]) -> Sequence[Value]:
        """Return the results of a pure op: an equal op's, folded ones, or else those of a copy."""
        key = (op.definition, op.location.device, *operands, *op.attributes.items())
        if key not in self._emitted:
            # Copying infers types from the new operands. If the copy folds, `live_ops` removes it.
            results = self._builder.copy(op, operands)
            copy = self._builder.ops[-1]
            self._emitted[key] = (
                self._fold_inferred(copy)
                or self._fold_constants(copy)
                or _fold_identity(copy)
                or results
            )
        return self._emitted[key]

    def _fold_inferred(self, op: Op) -> Sequence[Value] | None:
        """Replace an op whose elements inference knows, if only as symbolic sizes.

        Numbers become a constant, and symbolic sizes become one `mlrt.dims` op.
        """
        type = op.results[0].type if len(op.results) == 1 else None
        if not isinstance(type, TensorType) or type.values is None or op.definition is DIMS:
            return None
        if (elements := constant_folding.inferred_elements(type)) is not None:
            return [self._emit_constant(_read_only_view(elements), op)]
        if type.rank > 1 or any(value is UNKNOWN for value in type.values):
            return None
        operands, sizes = dims_operands(type.values, self._builder.sources.__getitem__)
        attributes: dict[str, Any] = {"sizes": tuple(sizes)}
        if type.rank == 0:
            attributes["scalar"] = True
        return self._emit_pure(Op(DIMS, (), attributes, op.location, op.results), operands)

    def _fold_constants(self, op: Op) -> Sequence[Value] | None:
        """Replace a built-in kernel on constants by its result, if that is small and quick."""
        kernel = op.definition
        if not isinstance(kernel, Kernel) or not kernel.builtin:
            return None
        constants = {position: value.constant for position, value in enumerate(op.operands)}
        if any(constant is None for constant in constants.values()):
            return None
        type = op.results[0].type
        if not isinstance(type, TensorType) or (size := dims.static_size(type.shape)) is None:
            return None
        data_types, attributes = kernel.resolve(op.operand_types, op.attributes)
        work_ps = kernel.work(data_types, type, attributes).picoseconds  # type: ignore[arg-type]
        if not isinstance(work_ps, int) or work_ps > _MAX_FOLD_PS:
            return None
        result_bytes = size * type.dtype.itemsize
        operand_bytes = sum(map(_stored_bytes, constants.values()))
        if result_bytes > min(self.budget_bytes, _OP_ALLOWANCE_BYTES + _MAX_GROWTH * operand_bytes):
            return None
        folded = constant_folding.fold_kernel(kernel, op.attributes, op.operand_types, constants)
        if folded is None:
            return None
        self.budget_bytes -= result_bytes
        result = spill.derived(np.asarray(folded.value, order="C"), constants.values())
        return [self._emit_constant(_read_only_view(result), op)]


def _fold_identity(op: Op) -> Sequence[Value] | None:
    """Replace an op that returns an operand unchanged, such as a needless cast, by that operand."""
    if (
        not isinstance(op.definition, Kernel)
        or op.definition.identity_operand is None
        or op.fixed_cost
    ):
        return None
    constants = [value.constant for value in op.operands]
    position = constant_folding.identity_operand(
        op.definition, op.operand_types, constants, op.results[0].type
    )
    return None if position is None else [op.operands[position]]


def _read_only_view(array: Array) -> Array:
    view = array.view()
    view.flags.writeable = False
    return view


def _sizes_as_attributes(op: Op, operands: list[Value]) -> tuple[Op, list[Value]]:
    """Turn constant operands that supply attributes, such as a shape, into those attributes.

    Returns the op with its new attributes, and its remaining operands.
    """
    assert isinstance(op.definition, Kernel)
    names = op.definition.dynamic_names(len(operands), op.attributes)
    if not names:
        return op, operands
    remaining, attributes = operands[: -len(names)], dict(op.attributes)
    for name, value in zip(names, operands[-len(names) :], strict=True):
        sizes = None if value.constant is None else tuple(value.constant.ravel().tolist())
        if sizes is None or op.definition.attributes[name].convert(sizes) is None:
            remaining.append(value)
        else:
            attributes[name] = sizes
    return attrs.evolve(op, attributes=attributes), remaining


def live_ops(ops: Sequence[Op], returns: Iterable[Value]) -> list[Op]:
    """Return `ops` without the pure ops that nothing uses (dead code elimination)."""
    live_values = set(returns)
    live = []
    for op in reversed(ops):
        if not is_droppable(op) or not live_values.isdisjoint(op.results):
            live.append(op)
            live_values.update(op.operands)
    return live[::-1]


def hoist_shape_reads(ops: list[Op]) -> list[Op]:
    """Move ops that only read shapes up to their operands, so that they keep no tensor alive."""
    # A hoisted op sorts right after the op that defines the last of its operands.
    sort_key: dict[Op | None, tuple[int, int]] = {None: (-1, 0)}
    for index, op in enumerate(ops):
        sort_key[op] = (index, 0)
        if isinstance(op.definition, Kernel) and not op.definition.reads_data:
            sort_key[op] = (max(sort_key[value.op] for value in op.operands)[0], index + 1)
    return sorted(ops, key=sort_key.__getitem__)
