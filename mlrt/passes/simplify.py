"""Folds constants and shape arithmetic, merges repeated ops, and removes dead ones.

An error that only a removed op would have raised is not raised.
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
from mlrt_ops.core import dims, dtypes, types
from mlrt_ops.core.dims import UNKNOWN
from mlrt_ops.core.dtypes import Array
from mlrt_ops.core.kernel import Kernel
from mlrt_ops.core.types import TensorType
from mlrt_ops.kernels.shapes import CONST, DIMS

# Folding must not turn a small file into a large one, or a load into a long computation.
_FREE_BYTES = 1 << 16
_SPARE_BYTES = 1 << 26
_MAX_FOLD_PS = 200 * 10**9
_MERGED_BYTES = 1024  # Larger constants are rarely equal, and slow to compare.


def simplify(module: Module) -> Module:
    signatures = module.signatures
    functions, spare = {}, _SPARE_BYTES  # All the functions share it.
    for name, function in module.functions.items():
        simplifier = _Simplifier(function, signatures, spare)
        functions[name] = simplifier.run()
        spare = min(spare, simplifier.budget)
    live = {function.name for function in Module(functions).bottom_up(module.exports)}
    return Module({name: function for name, function in functions.items() if name in live})


def _stored_bytes(array: Array | None) -> int:
    return 0 if array is None else dtypes.compact(array).nbytes


class _Simplifier:
    def __init__(self, function: Function, signatures: Mapping[str, Signature], spare: int) -> None:
        self._function = function
        self._builder = Builder(function.signature, signatures)
        self._seen: dict[object, Sequence[Value]] = {}
        held = sum(_stored_bytes(r.constant) for op in function.ops for r in op.results)
        self.budget = 4 * held + spare

    def run(self) -> Function:
        old = self._function
        new = dict(zip(old.params, self._builder.params, strict=True))
        for op in old.ops:
            results = self._rewrite(op, [new[value] for value in op.operands])
            new.update(zip(op.results, results, strict=True))
        function = self._builder.finish([new[v] for v in old.returns], old.return_location)
        function.ops = _shape_reads_first(live_ops(function.ops, function.returns))
        return function

    def _rewrite(self, op: Op, operands: list[Value]) -> Sequence[Value]:
        if op.definition is CONST:
            return [self._constant(op.attributes["value"], op)]
        if op.definition is control.CAST and types.implies(
            operands[0].type, types.public(op.results[0].type)
        ):
            return operands
        if not is_droppable(op):
            return self._builder.copy(op, operands)
        return self._pure(*_sizes_as_attributes(op, operands))

    def _constant(self, array: Array, op: Op) -> Value:
        small = array.nbytes <= _MERGED_BYTES
        content = (*array.flat,) if small and array.dtype == dtypes.STRING else None
        key = (array.dtype, array.shape, content or array.tobytes()) if small else id(array)
        if key not in self._seen:
            like = op if op.definition is CONST else None
            self._seen[key] = self._builder.emit(
                CONST, (), {"value": array}, op.location, like=like
            )
            self._seen[key][0].name = op.results[0].name
        return self._seen[key][0]

    def _pure(self, op: Op, operands: Sequence[Value]) -> Sequence[Value]:
        key = (op.definition, *operands, *op.attributes.items())
        if key not in self._seen:
            results = self._builder.copy(op, operands)
            made = self._builder.ops[-1]
            self._seen[key] = self._known(made) or self._folded(made) or _forwarded(made) or results
        return self._seen[key]

    def _known(self, op: Op) -> Sequence[Value] | None:
        """The result, if inference knows its elements, as a constant or one read of shapes."""
        type = op.results[0].type if len(op.results) == 1 else None
        if not isinstance(type, TensorType) or type.values is None or op.definition is DIMS:
            return None
        if dims.static_size(type.values) is not None:
            shape: Any = type.shape
            return [self._constant(_frozen(np.array(type.values, type.dtype).reshape(shape)), op)]
        if type.rank > 1 or any(value is UNKNOWN for value in type.values):
            return None
        operands, sizes = dims_operands(type.values, self._builder.sources.__getitem__)
        given: dict[str, Any] = {"sizes": tuple(sizes)}
        if type.rank == 0:
            given["scalar"] = True
        return self._pure(Op(DIMS, (), given, op.location, op.results), operands)

    def _folded(self, op: Op) -> Sequence[Value] | None:
        kernel = op.definition
        arrays = [value.constant for value in op.operands]
        if not isinstance(kernel, Kernel) or not kernel.builtin or any(a is None for a in arrays):
            return None
        result = op.results[0].type
        if not isinstance(result, TensorType) or (size := dims.static_size(result.shape)) is None:
            return None
        data, attributes = kernel.resolve(op.operand_types, op.attributes)
        work = kernel.work(data, result, attributes).picoseconds  # type: ignore[arg-type]
        size *= result.dtype.itemsize
        allowed = min(self.budget, _FREE_BYTES + 4 * sum(map(_stored_bytes, arrays)))
        if size > allowed or not isinstance(work, int) or work > _MAX_FOLD_PS:
            return None
        try:
            with np.errstate(all="ignore"):
                value = kernel.bind(op.operand_types, op.attributes)(*arrays)
        except Exception:
            return None  # If the op ever runs, it reports this itself.
        self.budget -= size
        return [self._constant(_frozen(np.asarray(value, order="C")), op)]


def _forwarded(op: Op) -> Sequence[Value] | None:
    """The operand, if the op does nothing to it."""
    if (
        not isinstance(op.definition, Kernel)
        or op.definition.identity_operand is None
        or op.fixed_cost
    ):
        return None
    position = op.definition.identity_operand(*(value.constant for value in op.operands))
    if position is None or not isinstance(type := op.results[0].type, TensorType):
        return None
    return [op.operands[position]] if op.operands[position].type == type else None


def _frozen(array: Array) -> Array:
    view = array.view()
    view.flags.writeable = False
    return view


def _sizes_as_attributes(op: Op, operands: list[Value]) -> tuple[Op, list[Value]]:
    """`op` with each constant operand that stands for an attribute turned into that attribute."""
    assert isinstance(op.definition, Kernel)
    names = op.definition.dynamic_names(len(operands), op.attributes)
    if not names:
        return op, operands
    kept, given = operands[: -len(names)], dict(op.attributes)
    for name, value in zip(names, operands[-len(names) :], strict=True):
        sizes = None if value.constant is None else tuple(value.constant.ravel().tolist())
        if sizes is None or op.definition.attributes[name].convert(sizes) is None:
            kept.append(value)
        else:
            given[name] = sizes
    return attrs.evolve(op, attributes=given), kept


def live_ops(ops: Sequence[Op], returns: Iterable[Value]) -> list[Op]:
    needed = set(returns)
    kept = []
    for op in reversed(ops):
        if not is_droppable(op) or not needed.isdisjoint(op.results):
            kept.append(op)
            needed.update(op.operands)
    return kept[::-1]


def _shape_reads_first(ops: list[Op]) -> list[Op]:
    """Move ops that only read shapes up to their operands, so that they keep no tensor alive."""
    place: dict[Op | None, tuple[int, int]] = {None: (-1, 0)}
    for index, op in enumerate(ops):
        place[op] = (index, 0)
        if isinstance(op.definition, Kernel) and not op.definition.reads_data:
            place[op] = (max(place[value.op] for value in op.operands)[0], index + 1)
    return sorted(ops, key=place.__getitem__)
