"""Open results: those whose shapes only a run can tell, such as a tokenizer's or `np.nonzero`'s.

A user describes them in the `shapes` and `inputs` of `mlrt.cost`, under these keys:

    "tokens"            a dimension that kernels name in their `results`
    "app.tokenize"      every result of the ops with this name, node or FILE:LINE
    "app.tokenize[1]"   one of those results
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from mlrt.costmodel.input_shapes import Shapes, as_shape
from mlrt.costmodel.scenario import ResultHint, matching_ops
from mlrt.errors import InputError, escape_controls
from mlrt.ir import control
from mlrt.ir.graph import Op
from mlrt.ir.op_ids import OpId
from mlrt.plan.data_dependence import shape_needs_elements
from mlrt_ops.core import dims, dtypes, types
from mlrt_ops.core.dims import Dim
from mlrt_ops.core.kernel import Kernel
from mlrt_ops.core.types import RuleError, TensorType, Type

_ONE_RESULT = re.compile(r"(.+)\[(\d{1,4})\]", re.DOTALL)


def is_open(op: Op) -> bool:
    """Whether the cost model may have to be told about the results of `op`.

    It cannot run a user's kernel or read a queue, and does not have the elements that decide some
    built-in kernels' shapes.
    """
    if isinstance(op.definition, Kernel) and op.definition.builtin:
        return shape_needs_elements(op) and not _has_fixed_shape(op.results[0].type)
    is_source = op.definition in (control.DEQUEUE, control.DEQUEUE_OR)
    return bool(op.results) and (is_source or isinstance(op.definition, Kernel))


def dimension_names(op: Op, index: int) -> list[str | None]:
    """Return the name that a user's kernel declares for each axis of its result `index`."""
    declared = op.definition.declared_results if isinstance(op.definition, Kernel) else ()
    shape = types.shape_of(declared[index] if declared else op.results[index].type)
    return [dims.public_name(dim) if declared else None for dim in shape]


def _has_fixed_shape(type: Type) -> bool:
    return isinstance(type, TensorType) and dims.static_size(type.shape) is not None


class OpenResults:
    """The open results of the ops in `op_ids`, and the keys by which a user describes them."""

    def __init__(self, op_ids: Mapping[Op, OpId]) -> None:
        self._ops = {op: op_id for op, op_id in op_ids.items() if is_open(op)}
        names = (name for op, index in self._results() for name in dimension_names(op, index))
        self.dimensions = list(dict.fromkeys(filter(None, names)))

    def _results(self) -> Iterator[tuple[Op, int]]:
        return ((op, index) for op in self._ops for index in range(len(op.results)))

    def has_key(self, key: str) -> bool:
        return key in self.dimensions or bool(self._named(key))

    def examples(self) -> list[str]:
        """Return a key for each thing that has a size to give, for an error message."""
        unnamed = (
            op.name
            for op, index in self._results()
            if not _has_fixed_shape(op.results[index].type) and not any(dimension_names(op, index))
        )
        return [*self.dimensions, *dict.fromkeys(unnamed)]

    def key_of(self, op: Op, index: int) -> str:
        """Return the shortest key that stands for just this result, or its equals elsewhere."""
        namesakes = {op_id for other, op_id in self._ops.items() if other.name == op.name}
        name = op.name if len(namesakes) <= 1 else op.location.node or str(op.location)
        return name if len(op.results) == 1 else f"{name}[{index}]"

    def _named(self, key: str) -> list[tuple[Op, int]]:
        """Return the results that `key` names by their op."""
        name, position = key, None
        if isinstance(key, str) and (match := _ONE_RESULT.fullmatch(key)):
            name, position = match[1], int(match[2])
        op_ids = matching_ops(name, self._ops)
        return [
            (op, index)
            for op, index in self._results()
            if self._ops[op] in op_ids and position in (None, index)
        ]

    def resolve(
        self, shapes: Shapes, inputs: Mapping[str, Any]
    ) -> dict[OpId, list[Sequence[ResultHint]]]:
        """Return the `Scenario.results` for these keys. One that names an op beats a dimension.

        Raises InputError if a shape or a value does not fit the results that it is for.
        """
        sizes = {
            name: _one_size(name, size) for name, size in shapes.items() if name in self.dimensions
        }
        hints = {result: _with_sizes(*result, sizes) for result in self._results()}
        for key, shape in shapes.items():
            if key not in sizes:
                hints |= self._shape_hints(key, as_shape(key, shape))
        for key, value in inputs.items():
            hints |= self._value_hints(key, value)
        return {
            op_id: [[hints[op, index] for index in range(len(op.results))]]
            for op, op_id in self._ops.items()
        }

    def _shape_hints(self, key: str, shape: tuple[int, ...]) -> dict[tuple[Op, int], ResultHint]:
        """Give `shape` to each result of `key` that it fits. One size stands for all open ones."""
        hints: dict[tuple[Op, int], ResultHint] = {}
        for op, index in (results := self._named(key)):
            type = types.innermost_type(op.results[index].type)
            declared, filled = types.shape_of(type), shape
            if len(shape) == 1 and len(declared) > 1:
                filled = tuple(dim if isinstance(dim, int) else shape[0] for dim in declared)
            has_rank = not isinstance(type, TensorType) or len(declared) == len(filled)
            if has_rank and not any(map(dims.differ, declared, filled)):
                hints[op, index] = _open_sizes(type, filled)
        if not hints:
            given = (str(types.erase_dim_names(op.results[index].type)) for op, index in results)
            problem = f"{key!r} cannot have shape {list(shape)}: it gives"
            raise InputError(escape_controls(f"{problem} {', '.join(dict.fromkeys(given))}"))
        return hints

    def _value_hints(self, key: str, value: Any) -> dict[tuple[Op, int], ResultHint]:
        """Give `value` to the results of `key`. For an op with several, it is a tuple."""
        if not (results := self._named(key)):
            raise InputError(escape_controls(f"{key!r} is a dimension: give its size as a shape"))
        hints: dict[tuple[Op, int], ResultHint] = {}
        for op, index in results:
            item, count = value, len(op.results)
            if count > 1 and not _ONE_RESULT.fullmatch(key):
                if not isinstance(value, tuple | list) or len(value) != count:
                    problem = f"{key!r} has {count} results: give a tuple, or one as '{key}[0]'"
                    raise InputError(escape_controls(problem))
                item = value[index]
            type = types.erase_dim_names(op.results[index].type)
            try:
                hints[op, index] = array = np.asarray(item, types.dtype_of(type))
                types.check(array, type, {})
            except (RuleError, TypeError, ValueError, OverflowError) as error:
                raise InputError(escape_controls(f"the value for {key!r}: {error}")) from None
        return hints


def _one_size(name: str, size: Any) -> int:
    if len(shape := as_shape(name, size)) != 1:
        raise InputError(f"{name!r} is a dimension, so it takes one size")
    return shape[0]


def _with_sizes(op: Op, index: int, sizes: Mapping[str, int]) -> ResultHint:
    """Return the result's type with those of `sizes` that it names, or None if it names none."""
    names, type = dimension_names(op, index), op.results[index].type
    if not isinstance(type, TensorType) or sizes.keys().isdisjoint(names):
        return None
    return _open_sizes(type, [sizes.get(name or "", dims.UNKNOWN) for name in names])


def _open_sizes(declared: Type, shape: Sequence[Dim]) -> TensorType:
    """Return a hint of `shape` without its fixed sizes, so that `warm_up` varies only the rest."""
    fixed = [axis for axis, dim in enumerate(types.shape_of(declared)) if isinstance(dim, int)]
    sizes = (dims.UNKNOWN if axis in fixed else size for axis, size in enumerate(shape))
    return TensorType(types.dtype_of(declared) or dtypes.F32, tuple(sizes))
