"""The environment variable `MLRT_NATIVE`, which is read whenever a program is linked."""

from __future__ import annotations

import enum
import os

from mlrt.errors import InputError


class NativeMode(enum.Enum):
    """Whether a program uses native code, and what happens when that fails."""

    OFF = "0"  # Every kernel runs in NumPy, and LLVM is never loaded.
    ON = "1"  # A native region that fails runs in NumPy, with a warning.
    STRICT = "strict"  # A native region that fails where NumPy does not is an error.

    @staticmethod
    def from_environment() -> NativeMode:
        setting = os.environ.get("MLRT_NATIVE", "").strip().lower()
        try:
            return NativeMode(setting or NativeMode.ON.value)
        except ValueError:
            raise InputError(f"MLRT_NATIVE must be 0, 1 or strict, not {setting!r}") from None
