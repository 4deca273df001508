"""Finds an op's definition by name, among control ops, built-in kernels and users' kernels."""

from __future__ import annotations

import difflib
from collections.abc import Sequence

from mlrt.ir.control import CONTROLS
from mlrt.ir.graph import Control
from mlrt_ops.core.kernel import Kernel
from mlrt_ops.core.types import RuleError, Type
from mlrt_ops.kernels import KERNELS

RESERVED = ("np.", "nn.", "mlrt.", "func.", "builtin.")
USER_KERNELS: dict[str, Kernel] = {}


def is_unregistered(name: str) -> bool:
    """Whether `name` could be a user's kernel, which this process has not registered."""
    return "." in name and not name.startswith(RESERVED) and name not in USER_KERNELS


def placeholder(name: str, results: Sequence[Type]) -> Kernel:
    """Stands for an unregistered kernel in a module that is only shown."""
    return Kernel(
        name=name,
        run=lambda *_: lookup(name),  # Which raises.
        type_rule=lambda *_: tuple(results),
        arity=(0, None),
        builtin=False,
    )


def lookup(name: str) -> Kernel | Control:
    definition = KERNELS.get(name) or CONTROLS.get(name) or USER_KERNELS.get(name)
    if definition is not None:
        return definition
    close = difflib.get_close_matches(name[:80], [*KERNELS, *CONTROLS, *USER_KERNELS], 1, 0.8)
    if close:
        hint = f"did you mean {close[0]}?"
    elif name.startswith(RESERVED):
        hint = "this version of mlrt does not have it"
    else:
        hint = "register it with @mlrt.kernel before loading, or pass --kernels MODULE"
    raise RuleError(f"unknown kernel {name[:200]!r}: {hint}")
