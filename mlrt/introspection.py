"""Reads the signatures of users' functions."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable
from typing import Any


def signature(function: Callable[..., Any], follow_wrapped: bool = True) -> inspect.Signature:
    """Like `inspect.signature`, but annotations may use names that only a type checker has."""
    if sys.version_info >= (3, 14):  # Annotations are lazy, and `inspect` would evaluate them.
        from annotationlib import Format

        return inspect.signature(
            function, follow_wrapped=follow_wrapped, annotation_format=Format.FORWARDREF
        )
    return inspect.signature(function, follow_wrapped=follow_wrapped)
