"""Finds an op's definition by name, among control ops, built-in kernels and users' kernels."""

from __future__ import annotations

import difflib
from collections.abc import Sequence

from mlrt.ir.control import CONTROLS
from mlrt.ir.graph import Control
from mlrt_ops.core.kernel import Kernel
from mlrt_ops.core.types import RuleError, Type
from mlrt_ops.kernels import KERNELS

RESERVED = ("np.", "nn.", "mlrt.", "func.", "builtin.")  # Prefixes that users' kernels cannot have.
_MIN_SIMILARITY = 0.8  # Of a name that is suggested in place of an unknown one, from 0 to 1.
USER_KERNELS: dict[str, Kernel] = {}


def is_unregistered(name: str) -> bool:
    """Whether `name` is valid for a user's kernel, but is not registered in this process."""
    return "." in name and not name.startswith(RESERVED) and name not in USER_KERNELS


def placeholder(name: str, results: Sequence[Type]) -> Kernel:
    """Return a stand-in for an unregistered kernel, so that a module can be shown but not run."""
    return Kernel(
        name=name,
        run=lambda *_: lookup(name),  # Raises the "unknown kernel" error.
        type_rule=lambda *_: tuple(results),
        arity=(0, None),
        builtin=False,
    )


def lookup(name: str) -> Kernel | Control:
    """Return the definition of op `name`. Raises RuleError, with a hint, if there is none."""
    definition = KERNELS.get(name) or CONTROLS.get(name) or USER_KERNELS.get(name)
    if definition is not None:
        return definition
    similar = difflib.get_close_matches(
        name[:80], [*KERNELS, *CONTROLS, *USER_KERNELS], n=1, cutoff=_MIN_SIMILARITY
    )
    if similar:
        hint = f"did you mean {similar[0]}?"
    elif name.startswith(RESERVED):
        hint = "this version of mlrt does not have it"
    else:
        hint = "register it with @mlrt.kernel before loading, or pass --kernels MODULE"
    raise RuleError(f"unknown kernel {name[:200]!r}: {hint}")
