"""The registry of operator translators.

A translator takes a `Node`, then the operator's inputs by position (None for an omitted input),
then whichever of the operator's options it needs, as keyword-only parameters with the schema's
names. An input is required unless its annotation includes None.

An operator with a quantized input goes first to its `@quantized` translator, if it has one. That
translator takes `Operand`s, and may return None to fall back to the `@operator` translator.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Literal, TypeAlias, TypeVar

Translator: TypeAlias = Callable[..., Any]
TranslatorT = TypeVar("TranslatorT", bound=Translator)

# How a translator receives its inputs:
# - "floats": quantized inputs are dequantized first, and its results are quantized afterwards.
# - "integers": quantized inputs are passed as their stored integers.
# - "operands": each input is an `Operand`, which has the value and its quantization.
# - "resources": as for "integers", but an input may also be a `Resource`.
InputKind: TypeAlias = Literal["floats", "integers", "operands", "resources"]

OPERATORS: dict[str, tuple[Translator, InputKind]] = {}
QUANTIZED: dict[str, Translator] = {}


def operator(*names: str, takes: InputKind = "floats") -> Callable[[TranslatorT], TranslatorT]:
    """Register the general translator of the named operators."""

    def register(translator: TranslatorT) -> TranslatorT:
        OPERATORS.update(dict.fromkeys(names, (translator, takes)))
        return translator

    return register


def quantized(*names: str) -> Callable[[TranslatorT], TranslatorT]:
    """Register the translator that is tried first when one of the inputs is quantized."""

    def register(translator: TranslatorT) -> TranslatorT:
        QUANTIZED.update(dict.fromkeys(names, translator))
        return translator

    return register
