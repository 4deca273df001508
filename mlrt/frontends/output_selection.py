"""The `outputs` option of `mlrt.load`, which replaces a model's outputs with any of its tensors."""

from __future__ import annotations

import difflib
import reprlib
from collections.abc import Collection, Iterable, Mapping

import attrs

from mlrt.errors import InputError, abridge, escape_controls

_NAMES_IN_MESSAGE = 8  # Enough to show how a model names its tensors.
_MATCHES_IN_MESSAGE = 5
_COMPARED_CHARACTERS = 200  # difflib takes quadratic time in the length of a name.


@attrs.frozen
class OutputSelection:
    """The tensors that a user wants as a model's outputs. It is false if there are none."""

    names: tuple[str, ...] = ()

    @classmethod
    def parse(cls, outputs: str | Iterable[str] | None) -> OutputSelection:
        """Convert the user's option: None, a name, or several. Raises `InputError` otherwise."""
        if outputs is None:
            return cls()
        is_list = isinstance(outputs, Iterable) and not isinstance(outputs, str)
        names = list(outputs) if is_list else [outputs]
        if not names or not all(isinstance(name, str) for name in names):
            raise selection_error(f"expected one or more names, not {reprlib.repr(outputs)}")
        return cls(tuple(dict.fromkeys(map(str, names))))

    def __bool__(self) -> bool:
        return bool(self.names)

    def check_names(self, tensors: Collection[str], hints: Mapping[str, str] = {}) -> None:
        """Raise `InputError`, with close matches, if a selected name is not in `tensors`.

        `hints` explains names that the model has but that cannot be selected, such as a node's.
        """
        for name in self.names:
            if name not in tensors:
                advice = hints.get(name) or _suggest(name, tensors)
                raise selection_error(f"unknown tensor {name!r}: {advice}")


def selection_error(message: str) -> InputError:
    return InputError(abridge(escape_controls(f"outputs: {message}")))


def _suggest(name: str, tensors: Collection[str]) -> str:
    """Offer the names that contain `name` or resemble it, or else the model's last few."""
    wanted = name.casefold()
    # Exporters join scopes into long names, of which people tend to give only a part.
    containing = sorted((x for x in tensors if wanted and wanted in x.casefold()), key=len)
    by_ending = {x[-_COMPARED_CHARACTERS:]: x for x in tensors}
    similar = difflib.get_close_matches(name[-_COMPARED_CHARACTERS:], by_ending)
    if matches := list(dict.fromkeys([*containing, *(by_ending[x] for x in similar)])):
        return f"did you mean {' or '.join(map(repr, matches[:_MATCHES_IN_MESSAGE]))}?"
    last = list(tensors)[-_NAMES_IN_MESSAGE:]
    more = f" and {len(tensors) - len(last)} more" if len(tensors) > len(last) else ""
    return f"the model has {', '.join(map(repr, last)) or 'no named tensors'}{more}"
