"""Builds the `KernelError` for a failed op, for both generated code and the interpreter."""

from __future__ import annotations

from collections.abc import Sequence

from mlrt.errors import KernelError, escape_controls
from mlrt.ir.graph import Location
from mlrt_ops.core import types

_MAX_SHOWN_OPERANDS = 8  # A concatenation may have thousands.


class KernelRaised(Exception):
    """Wraps, as its `__cause__`, whatever a user's kernel raised, even an mlrt error.

    The wrapper's own message, if it has one, is advice to show after the cause.
    """


def kernel_error(
    name: str, location: Location, operands: Sequence[object], cause: BaseException
) -> KernelError:
    """Return the error that reports op `name` failing on the run-time values `operands`."""
    advice = ""
    if isinstance(cause, KernelRaised):
        advice, cause = str(cause), cause.__cause__ or cause
    reason = str(cause).strip()
    if not isinstance(cause, types.RuleError):
        reason = ": ".join(filter(None, [type(cause).__name__, reason]))
    if advice:
        reason += f" ({advice})"
    operand_types = [str(type) for type in map(types.type_of, operands) if types.is_data(type)]
    listed = ", ".join(operand_types[:_MAX_SHOWN_OPERANDS])
    if len(operand_types) > _MAX_SHOWN_OPERANDS:
        listed += ", ..."
    on_operands = f" on ({listed})" if listed else ""
    message = escape_controls(f"{location}: {name} failed{on_operands}: {reason}")
    error = KernelError(message, name, str(location), operand_types)
    error.__cause__ = cause
    return error
