"""Checks the options of `Program.batched` and `mlrt.batch_function`, and converts them."""

from __future__ import annotations

import numbers
from collections.abc import Collection, Mapping, Sequence
from typing import Any, TypeAlias

from mlrt.batching.batch_axis import EVERYTHING
from mlrt.errors import InputError, escape_controls
from mlrt.ir import control
from mlrt.ir.graph import Port
from mlrt.option_checks import check_count
from mlrt.values import conversion
from mlrt_ops.core import dims, types
from mlrt_ops.core.dtypes import Array
from mlrt_ops.core.types import RuleError, TensorType

# By a dimension's name: one fill value, or a mapping with a fill for each input's name.
Pad: TypeAlias = Mapping[str, Any] | None
# `assume_independent`: the names of kernels that keep rows apart, or True for the whole function.
Assumed: TypeAlias = bool | Collection[str]


def batch_attributes(
    max_batch_size: int, max_delay: float, pad: Pad, assumed: Assumed
) -> dict[str, Any]:
    """Return the attributes of an `mlrt.batch_function` op, or raise `InputError`."""
    if not (isinstance(max_delay, numbers.Real) and 0 <= max_delay <= control.MAX_DELAY_S):
        raise InputError(
            f"max_delay must be from 0 to {control.MAX_DELAY_S} seconds, not {max_delay!r}"
        )
    if pad is not None and not (isinstance(pad, Mapping) and all(type(k) is str for k in pad)):
        raise InputError(f"pad must map the names of dimensions to their fills, not {pad!r}")
    kernel_names = _assumed_kernels(assumed)
    attributes: dict[str, Any] = {
        "max_batch_size": check_count("max_batch_size", max_batch_size, 1),
        "max_delay": float(max_delay),
    }
    if pad:
        attributes["pad"] = tuple(pad)
    if kernel_names:
        attributes["assume_independent"] = kernel_names
    return attributes


def _assumed_kernels(assumed: Assumed) -> tuple[str, ...]:
    if isinstance(assumed, bool):
        return (EVERYTHING,) if assumed else ()
    if not isinstance(assumed, list | tuple | set | frozenset) or not all(
        isinstance(name, str) for name in assumed
    ):
        raise InputError(
            f"assume_independent must be True, False or a list of kernels' names, not {assumed!r}"
        )
    return tuple(sorted(assumed))


def fill_constants(ports: Sequence[Port], pad: Pad) -> list[Array]:
    """Return a scalar fill for each of `ports` that has a padded dimension, in order."""
    fills: dict[int, Array] = {}
    for dimension, fill in (pad or {}).items():
        padded_ports = _ports_with_dimension(ports, dimension)
        names = sorted({port.name for port in padded_ports.values()})
        if isinstance(fill, Mapping) and set(fill) != set(names):
            raise InputError(
                escape_controls(
                    f"padding {dimension!r} needs a fill for each of {names}, not {list(fill)}"
                )
            )
        for index, port in padded_ports.items():
            scalar = _convert_fill(fill[port.name] if isinstance(fill, Mapping) else fill, port)
            # Comparing the text makes NaN equal to NaN.
            if repr(fills.setdefault(index, scalar.copy())) != repr(scalar):
                raise InputError(escape_controls(f"input {port.name!r} cannot have two fills"))
    return [fills[index] for index in sorted(fills)]


def _ports_with_dimension(ports: Sequence[Port], dimension: str) -> dict[int, Port]:
    """Return the ports whose shapes name `dimension`, by index. Raises `InputError` if none do."""
    names_by_port = [set(map(dims.public_name, types.shape_of(port.type))) for port in ports]
    matches = {
        index: ports[index] for index, names in enumerate(names_by_port) if dimension in names
    }
    if not matches:
        choices = sorted(name for name in set().union(*names_by_port) if name and name[0] != "#")
        raise InputError(
            escape_controls(
                f"no input has a dimension named {dimension!r} to pad; there are {choices}"
            )
        )
    return matches


def _convert_fill(fill: Any, port: Port) -> Array:
    try:
        scalar: Array = conversion.convert(fill, TensorType(port.type.dtype, ()), {})  # type: ignore[union-attr]
    except RuleError as error:
        raise InputError(escape_controls(f"the fill for {port.name!r}: {error}")) from None
    return scalar
