"""Which requests may merge, how their operands are joined, and how results are cut apart."""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from typing import Any

import attrs
import numpy as np

from mlrt.batching import batch_axis as rows
from mlrt.batching.batch_axis import EVERYTHING, SHARED
from mlrt.ir import control
from mlrt.ir.graph import Location, Module
from mlrt.values.ownership import copy_value
from mlrt_ops.core import dims, dtypes, types
from mlrt_ops.core.attributes import Attributes
from mlrt_ops.core.dims import UNKNOWN, Dim, Sym
from mlrt_ops.core.types import RuleError

_COMPARED_BYTES = 4096  # A larger shared operand must be the very same array.


@attrs.frozen(eq=False)
class Request:
    operands: Sequence[Any]  # The callee's, then the fills.
    rows: int
    lengths: tuple[int, ...]  # Of the padded dimensions.
    sizes: dict[str, int]
    kind: Hashable  # Requests of one kind may merge.

    @property
    def area(self) -> int:
        return math.prod(self.lengths)


class Layout:
    def __init__(self, module: Module, given: Attributes, location: Location) -> None:
        """Raises `ProgramError` for a function that cannot be batched so."""
        self.signature = signature = module.functions[given["callee"].name].signature
        self.pad: tuple[str, ...] = tuple(dict.fromkeys(given["pad"]))
        self._axes = control.batch_axes(signature, given)
        self._padded = control.padded_axes(signature, given)
        found = rows.analyse(module, signature.name, self._axes, given["assume_independent"])
        self._results = [each.axis for each in found]
        self._guessed = EVERYTHING in given["assume_independent"]  # The results' axes may be.
        self._trims = [
            self._trim(each, port.name, port.type, location) if self.pad else {}
            for each, port in zip(found, signature.results, strict=True)
        ]

    def _trim(
        self, found: rows.Found, name: str, declared: types.Type, location: Location
    ) -> dict[int, Dim]:
        """The size that each axis of a result has without padding, where that differs."""
        known = {
            size.name
            for port in self.signature.params
            for size in getattr(port.type, "shape", ())
            if isinstance(size, Sym)
        }
        shape = getattr(found.type, "shape", getattr(declared, "shape", (UNKNOWN,) * 2))
        trims: dict[int, Dim] = {}
        for axis, size in enumerate(shape):
            if axis == found.axis or isinstance(size, int):
                continue
            if size is UNKNOWN or any(each.startswith("?") for each in size.names):
                size = getattr(declared, "shape", shape)[axis]
                if isinstance(size, Sym) and (size is UNKNOWN or size.name not in known):
                    raise location.error(
                        f"padding cannot be trimmed from result {name!r}, a {declared}: "
                        "its sizes do not follow from those of the inputs"
                    )
            if isinstance(size, Sym) and size.names & set(self.pad):
                trims[axis] = size
        return trims

    def request(self, operands: Sequence[Any]) -> Request | None:
        """None for operands that merge with nothing. If they are wrong, the callee says so."""
        sizes: dict[str, int] = {}
        counts, kind = set(), []
        try:
            for value, port in zip(operands, self.signature.params, strict=False):
                types.check(value, port.type, sizes)
        except RuleError:
            return None
        for index, value in enumerate(operands):
            axis = self._axes[index] if index < len(self._axes) else SHARED
            if axis == SHARED:
                kind.append(_identity(value))
                continue
            counts.add(value.shape[axis] if value.size else 0)
            loose = (axis, *self._padded.get(index, ()))
            kind.append(tuple([n for at, n in enumerate(value.shape) if at not in loose]))
        if len(counts) > 1 or 0 in counts:
            return None
        lengths = tuple([sizes[name] for name in self.pad])
        return Request(operands, counts.pop(), lengths, sizes, tuple(kind))

    def join(self, requests: Sequence[Request]) -> list[Any]:
        """The callee's operands. None is borrowed from just one request, which may leave."""
        first = requests[0].operands
        fills = dict(zip(self._padded, first[len(self._axes) :], strict=True))
        joined = []
        for index, axis in enumerate(self._axes):
            parts = [request.operands[index] for request in requests]
            if axis == SHARED:
                joined.append(copy_value(parts[0]) if _is_compared(parts[0]) else parts[0])
            elif index in fills:
                joined.append(_padded(parts, axis, fills[index]))
            else:
                joined.append(np.concatenate(parts, axis))
        return joined

    def alone(self, request: Request) -> Sequence[Any]:
        return request.operands[: len(self._axes)]

    def split(self, results: Sequence[Any], requests: Sequence[Request]) -> list[list[Any]]:
        """Each request's results, as copies, so that none keeps or can see the others'."""
        total = sum(request.rows for request in requests)
        for value, axis, port in zip(results, self._results, self.signature.results, strict=True):
            if axis != SHARED and value.shape[axis : axis + 1] != (total,):
                raise RuleError(
                    f"result {port.name!r} has shape {list(value.shape)} for {total} rows"
                )
        answers, start = [], 0
        for request in requests:
            own, start = slice(start, start + request.rows), start + request.rows
            answer = []
            for value, axis, trims in zip(results, self._results, self._trims, strict=True):
                key = [own if at == axis else slice(None) for at in range(value.ndim)]
                for at, size in trims.items():
                    key[at] = slice(self._size(size, request))
                answer.append(copy_value(np.asarray(value)[(*key, ...)]))
            if self._guessed:  # A wrong cut must fail the batch, and not its requests.
                sizes = dict(request.sizes)
                for value, port in zip(answer, self.signature.results, strict=True):
                    types.check(value, port.type, sizes)
            answers.append(answer)
        return answers

    @staticmethod
    def _size(size: Dim, request: Request) -> int:
        known = dims.substitute(size, request.sizes)
        if not isinstance(known, int):
            raise RuleError(f"a result's size, {size}, does not follow from the named sizes")
        return max(known, 0)


def _is_compared(value: Any) -> bool:
    return isinstance(value, np.ndarray | np.generic) and value.nbytes <= _COMPARED_BYTES


def _identity(value: Any) -> Hashable:
    if not _is_compared(value):
        return id(value)
    content = tuple(value.flat) if value.dtype == dtypes.STRING else value.tobytes()
    return value.dtype, value.shape, content


def _padded(parts: Sequence[Any], axis: int, fill: Any) -> Any:
    shape = [max(sizes) for sizes in zip(*(part.shape for part in parts), strict=True)]
    shape[axis] = sum(part.shape[axis] for part in parts)
    joined, start = np.full(shape, fill, parts[0].dtype), 0
    for part in parts:
        place = [slice(size) for size in part.shape]
        place[axis] = slice(start, start := start + part.shape[axis])
        joined[tuple(place)] = part
    return joined
