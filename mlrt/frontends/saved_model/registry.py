"""The registry of operator translators.

A translator takes a `Node`, then the node's inputs by position, then whichever of its attributes
it needs, as keyword-only parameters with TensorFlow's names. It returns one output or several.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import attrs

TranslatorT = TypeVar("TranslatorT", bound=Callable[..., Any])


@attrs.frozen
class Operator:
    translate: Callable[..., Any]
    # It takes its inputs as they are, even handles and lists. Otherwise each becomes a tensor.
    takes_handles: bool
    has_effects: bool  # It runs even if none of its outputs is used.


OPERATORS: dict[str, Operator] = {}


def operator(
    *names: str, handles: bool = False, effects: bool = False
) -> Callable[[TranslatorT], TranslatorT]:
    """Register the translator of the named operators."""

    def register(translator: TranslatorT) -> TranslatorT:
        OPERATORS.update(dict.fromkeys(names, Operator(translator, handles, effects)))
        return translator

    return register
