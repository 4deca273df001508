"""The wording of run-time failures, which both executors share."""

from __future__ import annotations

from collections.abc import Sequence

from mlrt.errors import KernelError, printable
from mlrt.ir.graph import Location
from mlrt_ops.core import types


class KernelRaised(Exception):
    """Carries, as its cause, whatever a user's kernel raised, be that an mlrt error or not.

    Its message, if any, is advice to show after the cause.
    """


def kernel_error(
    name: str, location: Location, operands: Sequence[object], cause: BaseException
) -> KernelError:
    advice = ""
    if isinstance(cause, KernelRaised):
        advice, cause = str(cause), cause.__cause__ or cause
    known = [type for type in map(types.type_of, operands) if types.is_data(type)]
    shown = [str(type) for type in known]
    reason = str(cause).strip()
    if not isinstance(cause, types.RuleError):
        reason = ": ".join(filter(None, [type(cause).__name__, reason]))
    reason += f" ({advice})" if advice else ""
    given = f" on ({', '.join(shown[:8])}{', ...' * (len(shown) > 8)})" if shown else ""
    error = KernelError(
        printable(f"{location}: {name} failed{given}: {reason}"), name, str(location), shown
    )
    error.__cause__ = cause
    return error
