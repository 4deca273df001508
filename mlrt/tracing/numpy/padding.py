"""`np.pad` and `np.trim_zeros`."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from mlrt.tracing.numpy.concatenate import concatenate
from mlrt.tracing.numpy.support.arrays import broadcast, emit
from mlrt.tracing.numpy.support.casts import cast
from mlrt.tracing.numpy.support.checks import check_option
from mlrt.tracing.numpy.support.registration import implements
from mlrt.tracing.numpy.support.sizes import as_integers, normalize_axes
from mlrt_ops.core import dtypes


def _pairs_per_axis(argument: Any, rank: int) -> list[Any]:
    """A `(before, after)` pair for each axis, from any of the forms that `np.pad` accepts."""

    def is_sequence(item: Any) -> bool:
        return isinstance(item, list | tuple) or bool(np.ndim(item))

    rows = list(argument) if is_sequence(argument) else [argument]
    rows = [list(row) for row in rows] if is_sequence(rows[0]) else [rows]
    if len(rows) not in (1, rank) or any(len(row) not in (1, 2) for row in rows):
        raise ValueError(f"needs one pair, or one for each of {rank} axes")
    return [(row[0], row[-1]) for row in rows] * (rank if len(rows) == 1 else 1)


_STATISTICS: dict[str, Any] = {
    "maximum": np.max,
    "minimum": np.min,
    "mean": np.mean,
    "median": np.median,
}


@implements(np.pad)
def pad(
    array: Any,
    pad_width: Any,
    mode: str = "constant",
    *,
    constant_values: Any = None,
    reflect_type: str = "even",
) -> Any:
    x = array
    check_option(
        "mode", mode, "constant", "edge", "reflect", "symmetric", "wrap", "empty", *_STATISTICS
    )
    check_option("reflect_type", reflect_type, "even")
    if constant_values is not None and mode != "constant":
        raise ValueError(f"mode {mode!r} takes no constant_values")
    if isinstance(pad_width, dict):
        width_by_axis = dict(
            zip(normalize_axes(list(pad_width), x.ndim), pad_width.values(), strict=True)
        )
        pad_width = [_pairs_per_axis(width_by_axis.get(axis, 0), 1)[0] for axis in range(x.ndim)]
    if not x.ndim:
        return x
    widths = [as_integers(pair) for pair in _pairs_per_axis(pad_width, x.ndim)]
    default_fill = "" if x.dtype == dtypes.STRING else 0
    fills = _pairs_per_axis(default_fill if constant_values is None else constant_values, x.ndim)
    if mode in _STATISTICS or any(fill is not fills[0][0] for pair in fills for fill in pair):
        return _pad_by_concatenating(x, mode, widths, fills)  # The kernel takes only one fill.
    before, after = zip(*widths, strict=True)
    mode = "constant" if mode == "empty" else mode
    return emit("np.pad", x, cast(fills[0][0], x.dtype), before=before, after=after, mode=mode)


def _pad_by_concatenating(x: Any, mode: str, widths: list[Any], fills: list[Any]) -> Any:
    """Pad one axis after another, with a statistic of the axis or with its pair of `fills`."""
    for axis in range(x.ndim):
        values = [_statistic(x, mode, axis)] * 2 if mode in _STATISTICS else fills[axis]
        before, after = map(functools.partial(_border, x, axis), values, widths[axis])
        x = concatenate([before, x, after], axis)
    return x


def _statistic(x: Any, mode: str, axis: int) -> Any:
    value = _STATISTICS[mode](x, axis, keepdims=True)
    return np.round(value) if dtypes.is_integer(x.dtype) else value


def _border(x: Any, axis: int, value: Any, width: Any) -> Any:
    return broadcast(cast(value, x.dtype), [*x.shape[:axis], width, *x.shape[axis + 1 :]])


@implements(np.trim_zeros, may_alias=True)
def trim_zeros(filt: Any, trim: str = "fb") -> Any:
    check_option("trim", trim.lower(), "fb", "bf", "f", "b")
    if filt.ndim != 1:
        raise ValueError("only one dimension can be trimmed")
    nonzero = np.flatnonzero(filt)
    start = np.min(nonzero, initial=filt.size) if "f" in trim.lower() else None
    stop = np.max(nonzero, initial=-1) + 1 if "b" in trim.lower() else None
    return filt[start:stop]
