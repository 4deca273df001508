"""Joins the operands of requests into a batch, and splits the batch's results among them."""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from typing import Any

import attrs
import numpy as np

from mlrt.batching import batch_axis
from mlrt.batching.batch_axis import EVERYTHING, SHARED
from mlrt.ir import control
from mlrt.ir.graph import Location, Module, Port
from mlrt.values.ownership import copy_value
from mlrt_ops.core import dims, dtypes, types
from mlrt_ops.core.attributes import Attributes
from mlrt_ops.core.dims import UNKNOWN, Dim, Sym
from mlrt_ops.core.types import RuleError

# Shared operands up to this size are compared by value. A larger one must be the very same array.
_MAX_COMPARED_BYTES = 4096


@attrs.frozen(eq=False)
class Request:
    """The operands of a call of a batched function, with the sizes that decide how it can merge."""

    operands: Sequence[Any]  # The callee's operands, and then the fills.
    rows: int
    lengths: tuple[int, ...]  # The sizes of the padded dimensions.
    sizes: dict[str, int]  # The size of every named dimension.
    merge_key: Hashable  # Requests with equal keys may share a batch.

    @property
    def area(self) -> int:
        """The product of the padded dimensions' sizes, which measures the work in one row."""
        return math.prod(self.lengths)


class Layout:
    """The batch axis and the padded axes of each operand and result of one batched function.

    The constructor raises `ProgramError` if the function cannot be batched with these attributes.
    """

    def __init__(self, module: Module, attributes: Attributes, location: Location) -> None:
        self.signature = signature = module.functions[attributes["callee"].name].signature
        self.pad: tuple[str, ...] = tuple(dict.fromkeys(attributes["pad"]))  # Dimensions' names.
        self._operand_axes = control.batch_axes(signature, attributes)
        self._padded_axes = control.padded_axes(signature, attributes)
        assumed = attributes["assume_independent"]
        results = batch_axis.infer_result_axes(module, signature.name, self._operand_axes, assumed)
        self._result_axes = [result.axis for result in results]
        self._result_axes_are_guessed = EVERYTHING in assumed
        self._unpadded_dims = [
            self._find_unpadded_dims(result.axis, result.type, port, location) if self.pad else {}
            for result, port in zip(results, signature.results, strict=True)
        ]

    def _find_unpadded_dims(
        self, row_axis: int, inferred: types.Type, port: Port, location: Location
    ) -> dict[int, Dim]:
        """Return {axis: size without padding} for each axis of a result that padding lengthens.

        A size that the analysis could not infer is taken from the result's declared type.
        """
        input_dims = {
            size.name
            for param in self.signature.params
            for size in types.shape_of(param.type)
            if isinstance(size, Sym)
        }
        ranked = [type for type in (inferred, port.type) if isinstance(type, types.TensorType)]
        # If the rank is unknown, assume two unknown sizes: at least one is then not the batch axis.
        shape = ranked[0].shape if ranked else (UNKNOWN, UNKNOWN)
        declared_shape = port.type.shape if isinstance(port.type, types.TensorType) else shape
        unpadded: dict[int, Dim] = {}
        for axis, size in enumerate(shape):
            if axis == row_axis or isinstance(size, int):
                continue
            if size is UNKNOWN or any(name.startswith("?") for name in size.names):
                size = declared_shape[axis]
                if isinstance(size, Sym) and (size is UNKNOWN or size.name not in input_dims):
                    raise location.error(
                        f"padding cannot be trimmed from result {port.name!r}, a {port.type}: "
                        "its sizes do not follow from those of the inputs"
                    )
            if isinstance(size, Sym) and size.names & set(self.pad):
                unpadded[axis] = size
        return unpadded

    def request(self, operands: Sequence[Any]) -> Request | None:
        """Return the request for `operands`, or None if they must run alone.

        Operands run alone if they are empty or wrong. The callee then reports any error.
        """
        sizes: dict[str, int] = {}
        row_counts, merge_key = set(), []
        try:
            for value, port in zip(operands, self.signature.params, strict=False):
                types.check(value, port.type, sizes)
        except RuleError:
            return None
        for index, value in enumerate(operands):
            axis = self._operand_axes[index] if index < len(self._operand_axes) else SHARED
            if axis == SHARED:
                merge_key.append(_shared_operand_key(value))
                continue
            row_counts.add(value.shape[axis] if value.size else 0)
            may_differ = (axis, *self._padded_axes.get(index, ()))
            merge_key.append(tuple([n for i, n in enumerate(value.shape) if i not in may_differ]))
        if len(row_counts) > 1 or 0 in row_counts:
            return None
        lengths = tuple([sizes[name] for name in self.pad])
        return Request(operands, row_counts.pop(), lengths, sizes, tuple(merge_key))

    def join(self, requests: Sequence[Request], spare_rows: int = 0) -> list[Any]:
        """Return the callee's operands for a batch, ending in `spare_rows` copies of its first row.

        No operand is borrowed from just one request, because that request may be cancelled.
        """
        fill_values = requests[0].operands[len(self._operand_axes) :]
        fills = dict(zip(self._padded_axes, fill_values, strict=True))
        joined = []
        for index, axis in enumerate(self._operand_axes):
            parts = [request.operands[index] for request in requests]
            if spare_rows and axis != SHARED:
                parts.append(parts[0].take([0] * spare_rows, axis))
            if axis == SHARED:
                joined.append(copy_value(parts[0]) if _is_compared(parts[0]) else parts[0])
            elif index in fills:
                joined.append(_pad_and_concatenate(parts, axis, fills[index]))
            else:
                joined.append(np.concatenate(parts, axis))
        return joined

    def unbatched_operands(self, request: Request) -> Sequence[Any]:
        """Return the callee's operands for `request` alone."""
        return request.operands[: len(self._operand_axes)]

    def split(
        self, results: Sequence[Any], requests: Sequence[Request], spare_rows: int = 0
    ) -> list[list[Any]]:
        """Return each request's results, as copies that neither expose nor keep alive another's."""
        total_rows = sum(request.rows for request in requests) + spare_rows
        ports = self.signature.results
        for value, axis, port in zip(results, self._result_axes, ports, strict=True):
            if axis != SHARED and value.shape[axis : axis + 1] != (total_rows,):
                raise RuleError(
                    f"result {port.name!r} has shape {list(value.shape)} for {total_rows} rows"
                )
        answers, start = [], 0
        for request in requests:
            answers.append(self._slice_results(results, request, start))
            start += request.rows
        return answers

    def _slice_results(self, results: Sequence[Any], request: Request, start: int) -> list[Any]:
        """Return the results of the request whose rows begin at `start`, without padding."""
        rows, answer = slice(start, start + request.rows), []
        for value, row_axis, unpadded in zip(
            results, self._result_axes, self._unpadded_dims, strict=True
        ):
            index = [rows if axis == row_axis else slice(None) for axis in range(value.ndim)]
            for axis, size in unpadded.items():
                index[axis] = slice(_evaluate_size(size, request))
            answer.append(copy_value(np.asarray(value)[(*index, ...)]))
        if self._result_axes_are_guessed:  # A wrong guess must fail the batch, not its requests.
            sizes = dict(request.sizes)
            for value, port in zip(answer, self.signature.results, strict=True):
                types.check(value, port.type, sizes)
        return answer


def _evaluate_size(size: Dim, request: Request) -> int:
    value = dims.substitute(size, request.sizes)
    if not isinstance(value, int):
        raise RuleError(f"a result's size, {size}, does not follow from the named sizes")
    return max(value, 0)


def _is_compared(value: Any) -> bool:
    """Whether a shared operand is compared by value, rather than by identity."""
    return isinstance(value, np.ndarray | np.generic) and value.nbytes <= _MAX_COMPARED_BYTES


def _shared_operand_key(value: Any) -> Hashable:
    if not _is_compared(value):
        return id(value)
    content = tuple(value.flat) if value.dtype == dtypes.STRING else value.tobytes()
    return value.dtype, value.shape, content


def _pad_and_concatenate(parts: Sequence[Any], axis: int, fill: Any) -> Any:
    """Concatenate along `axis`, padding every other axis at its end to the longest size."""
    shape = [max(sizes) for sizes in zip(*(part.shape for part in parts), strict=True)]
    shape[axis] = sum(part.shape[axis] for part in parts)
    joined, start = np.full(shape, fill, parts[0].dtype), 0
    for part in parts:
        index = [slice(size) for size in part.shape]
        index[axis] = slice(start, start + part.shape[axis])
        joined[tuple(index)] = part
        start += part.shape[axis]
    return joined
