"""The table of translators, by operator name and opset.

A translator is a function that emits the IR for one ONNX operator. It takes a `Node`, then the
node's inputs by position (None for an omitted one), then the node's attributes by name. Its
signature therefore says what it supports, and the importer refuses anything else.
An operator with no translator is expanded from its function body in the standard.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from typing import TypeVar

from mlrt.frontends.onnx.narrow_floats import compute_in_float32, move_without_rounding
from mlrt.frontends.onnx.node import Translator

# The range of ONNX's opsets that can be imported.
OLDEST_OPSET = 7
NEWEST_OPSET = 29
CONTRIB_DOMAIN = "com.microsoft"  # onnxruntime's own operators.

TranslatorT = TypeVar("TranslatorT", bound=Translator)

# By operator name, and then by the first opset that the translator serves.
_TRANSLATORS: defaultdict[str, dict[int, Translator]] = defaultdict(dict)


def operator(
    name: str, since: int = 1, float32: bool = False, moves_data: bool = False
) -> Callable[[TranslatorT], TranslatorT]:
    """A decorator that registers a translator, from opset `since` until a later one takes over.

    With `float32`, the translator sees narrow floats as float32. `moves_data` is for an operator
    that only moves or selects elements: it sees float32 only where its input was computed in
    float32. See `narrow_floats`. The decorated function itself is returned unwrapped.
    """

    def register(translator: TranslatorT) -> TranslatorT:
        if float32:
            _TRANSLATORS[name][since] = compute_in_float32(translator)
        elif moves_data:
            _TRANSLATORS[name][since] = move_without_rounding(translator)
        else:
            _TRANSLATORS[name][since] = translator
        return translator

    return register


def contrib_operator(name: str, float32: bool = False) -> Callable[[TranslatorT], TranslatorT]:
    """`operator`, for the `com.microsoft` domain."""
    return operator(f"{CONTRIB_DOMAIN}.{name}", float32=float32)


def operator_names() -> list[str]:
    """The operators that have a translator. Outside the standard domain, that is `domain.name`."""
    return sorted(_TRANSLATORS)


def translator_for(name: str, opset: int) -> Translator | None:
    """Return the newest translator of an operator that is not newer than `opset`, or None."""
    versions = [since for since in _TRANSLATORS.get(name, ()) if since <= opset]
    return _TRANSLATORS[name][max(versions)] if versions else None
