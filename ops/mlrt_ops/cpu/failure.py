"""The ways in which a run of a native plan can fail."""

from __future__ import annotations

import enum


class FailureKind(enum.Enum):
    """Why a native plan stopped without results."""

    CANCELLED = enum.auto()
    OUT_OF_MEMORY = enum.auto()
    KERNEL_ERROR = enum.auto()  # The operands are bad, so NumPy should raise an error too.
    HAND_BACK = enum.auto()  # A microkernel met values that it leaves to NumPy by design.
    INTERNAL = enum.auto()  # A bug in mlrt: native code failed where NumPy should not.


class NativeFailure(Exception):
    """A native plan stopped without results. `reason` is a clause that can be shown to a user.

    The traceback keeps the run's buffers alive, so leave the `except` block before falling back.
    """

    def __init__(self, kind: FailureKind, reason: str) -> None:
        super().__init__(kind, reason)
        self.kind, self.reason = kind, reason

    def __str__(self) -> str:
        return self.reason


class Status(enum.IntEnum):
    """What one call of the native driver returns: the first failure that any thread met."""

    OK = 0
    CANCELLED = 1
    OUT_OF_MEMORY = 2
    INDEX_OUT_OF_RANGE = 3
    # A run-time check that `Expr.provided` put in a scalar expression was false. Such checks
    # are that a Winograd convolution's outputs, and a transposed one's weights, are finite.
    GUARD_FAILED = 4


GAVE_WAY = 1 << 32  # Returned in place of a `Status` by a run that has stopped for another call.


_FAILURES: dict[int, tuple[FailureKind, str]] = {
    Status.CANCELLED: (FailureKind.CANCELLED, "the call was cancelled"),
    Status.OUT_OF_MEMORY: (FailureKind.OUT_OF_MEMORY, "there is not enough memory"),
    Status.INDEX_OUT_OF_RANGE: (FailureKind.KERNEL_ERROR, "an index is out of range"),
    Status.GUARD_FAILED: (
        FailureKind.HAND_BACK,
        "a convolution met values that are not finite, which it leaves to NumPy",
    ),
}


def failure_of(status: int) -> NativeFailure:
    """The exception for a `Status` other than OK."""
    return NativeFailure(*_FAILURES[status])
