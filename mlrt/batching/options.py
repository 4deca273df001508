"""Puts a program's function behind `mlrt.batch_function`, and checks the options of one."""

from __future__ import annotations

import numbers
from collections.abc import Collection, Mapping, Sequence
from typing import Any, TypeAlias

from mlrt.batching.batch_axis import EVERYTHING
from mlrt.errors import InputError, printable
from mlrt.ir import control
from mlrt.ir.graph import Port
from mlrt.runtime.engine import check_count
from mlrt.values import conversion
from mlrt_ops.core import dims
from mlrt_ops.core.dtypes import Array
from mlrt_ops.core.types import RuleError, TensorType

Pad: TypeAlias = Mapping[str, Any] | None
Assumed: TypeAlias = bool | Collection[str]


def batch_attributes(
    max_batch_size: int, max_delay: float, pad: Pad, assumed: Assumed
) -> dict[str, Any]:
    """The op's attributes."""
    if not (isinstance(max_delay, numbers.Real) and 0 <= max_delay <= control.MAX_DELAY_S):
        raise InputError(
            f"max_delay must be from 0 to {control.MAX_DELAY_S} seconds, not {max_delay!r}"
        )
    if pad is not None and not (isinstance(pad, Mapping) and all(type(k) is str for k in pad)):
        raise InputError(f"pad must map the names of dimensions to their fills, not {pad!r}")
    names = [EVERYTHING] * assumed if isinstance(assumed, bool) else assumed
    if not isinstance(names, list | tuple | set | frozenset) or not all(
        isinstance(name, str) for name in names
    ):
        raise InputError(
            f"assume_independent must be True, False or a list of kernels' names, not {assumed!r}"
        )
    lists = {"pad": tuple(pad or ()), "assume_independent": tuple(sorted(names))}
    return {
        "max_batch_size": check_count("max_batch_size", max_batch_size, 1),
        "max_delay": float(max_delay),
        **{name: items for name, items in lists.items() if items},
    }


def fill_constants(ports: Sequence[Port], pad: Pad) -> list[Array]:
    """One for each input that has a padded dimension."""
    found: dict[int, Array] = {}
    named = [set(map(dims.public_name, getattr(port.type, "shape", ()))) for port in ports]
    for size, fill in (pad or {}).items():
        having = {at: port for at, port in enumerate(ports) if size in named[at]}
        if not having:
            known = sorted({name for each in named for name in each if name and name[0] != "#"})
            raise InputError(
                printable(f"no input has a dimension named {size!r} to pad; there are {known}")
            )
        wanted = sorted({port.name for port in having.values()})
        if isinstance(fill, Mapping) and set(fill) != set(wanted):
            raise InputError(
                printable(f"padding {size!r} needs a fill for each of {wanted}, not {list(fill)}")
            )
        for at, port in having.items():
            given = fill[port.name] if isinstance(fill, Mapping) else fill
            try:
                array = conversion.convert(given, TensorType(port.type.dtype, ()), {})  # type: ignore[union-attr]
            except RuleError as error:
                raise InputError(printable(f"the fill for {port.name!r}: {error}")) from None
            if repr(found.setdefault(at, array.copy())) != repr(array):
                raise InputError(printable(f"input {port.name!r} cannot have two fills"))
    return [found[at] for at in sorted(found)]
