"""Summarises how the shapes of a function's calls vary, and how their latency follows."""

from __future__ import annotations

import math
import statistics
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

import numpy as np

from mlrt.costmodel import input_shapes
from mlrt.eventlog.history import History
from mlrt.profiler import records
from mlrt.runtime.call_log import CallLog
from mlrt_ops.core import types
from mlrt_ops.core.types import TensorType, Type

# The name and type of each of a call's inputs, and of each result whose size a kernel chose.
CallShapes: TypeAlias = tuple[tuple[str, Type], ...]
_MAX_GROUPS = 6
_MAX_NAMES = 2  # For tensors that always have the same shape as each other.


def type_of_hint(hint: Any) -> Type:
    return types.type_of(hint) if isinstance(hint, np.ndarray | np.generic) else hint


def shapes_of(call: CallLog, history: History) -> CallShapes:
    """Return the shapes of one call. Of a kernel that ran several times, they are its largest."""
    shapes = dict(zip(call.entry.inputs, map(type_of_hint, call.inputs), strict=True))
    for op_id, runs in sorted(history.results.items(), key=lambda item: item[0].key):
        name = op_id.name
        if name in shapes or f"{name}[0]" in shapes:
            name += f" at {op_id.location.rpartition('/')[2]}"
        for index, hints in enumerate(zip(*runs, strict=True)):
            label = name if len(runs[0]) == 1 else f"{name}[{index}]"
            shapes[label] = max(map(type_of_hint, hints), key=_elements)
    return tuple(shapes.items())


def _elements(type: Type) -> int:
    return math.prod(size for size in types.shape_of(type) if isinstance(size, int))


def _describe_range(seen: Iterable[Type | None]) -> str:
    """Describe several types at once, as in "int64[1, 7..128]"."""
    distinct = [type for type in dict.fromkeys(seen) if type is not None]
    by_kind: defaultdict[object, list[TensorType]] = defaultdict(list)
    descriptions = []
    for type in distinct:
        if isinstance(type, TensorType):
            by_kind[type.dtype, len(type.shape)].append(type)
        else:
            descriptions.append(input_shapes.describe(type))
    for tensors in by_kind.values():
        axes = (sorted(set(sizes)) for sizes in zip(*(x.shape for x in tensors), strict=True))
        sizes = (f"{axis[0]}..{axis[-1]}" if len(axis) > 1 else str(axis[0]) for axis in axes)
        dtype = input_shapes.describe(tensors[0]).partition("[")[0]
        descriptions.append(f"{dtype}[{', '.join(sizes)}]")
    return " or ".join(descriptions[:2]) + (" and more" if len(descriptions) > 2 else "") or "-"


def spread(calls: Sequence[tuple[CallShapes, int]]) -> records.ShapeSpread:
    """Return the spread of calls, given the shapes and the wall time of each."""
    walls: defaultdict[CallShapes, list[int]] = defaultdict(list)
    for shapes, wall in calls:
        walls[shapes].append(wall)
    by_size = sorted(walls, key=lambda shapes: sum(_elements(type) for _, type in shapes))
    columns = _varying_tensors(by_size)
    groups = []
    for members in _quantiles([len(walls[shapes]) for shapes in by_size]) if columns else ():
        times = [wall for index in members for wall in walls[by_size[index]]]
        ranges = [_describe_range(seen[index] for index in members) for seen in columns.values()]
        groups.append(records.ShapeGroup(ranges, len(times), statistics.median_low(times)))
    tensors = [(name, _describe_range(seen)) for name, seen in columns.items()]
    return records.ShapeSpread(len(walls), tensors, groups)


def _varying_tensors(calls: Sequence[CallShapes]) -> dict[str, list[Type | None]]:
    """Return the types of each tensor that varies. Tensors that vary alike share an entry."""
    by_name = list(map(dict, calls))
    alike: dict[object, tuple[list[str], list[Type | None]]] = {}
    for name in dict.fromkeys(name for shapes in by_name for name in shapes):
        seen = [shapes.get(name) for shapes in by_name]
        if len(set(seen) - {None}) > 1:  # A kernel that some calls skip has no other shape.
            alike.setdefault(tuple(seen), ([], seen))[0].append(name)
    return {_join_names(names): seen for names, seen in alike.values()}


def _join_names(names: Sequence[str]) -> str:
    if len(names) > _MAX_NAMES:
        return f"{names[0]} and {len(names) - 1} more"
    return " and ".join(names)


def _quantiles(counts: Sequence[int]) -> list[list[int]]:
    """Divide the indices of `counts`, in order, into a few groups of about the same total."""
    if len(counts) <= _MAX_GROUPS:
        return [[index] for index in range(len(counts))]
    groups: defaultdict[int, list[int]] = defaultdict(list)
    total, passed = sum(counts), 0
    for index, count in enumerate(counts):
        groups[(2 * passed + count) * _MAX_GROUPS // (2 * total)].append(index)
        passed += count
    return list(groups.values())
