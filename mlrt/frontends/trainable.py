"""The `trainable` option of `mlrt.load`, which turns some of a model's weights into variables."""

from __future__ import annotations

import fnmatch
from collections.abc import Hashable, Iterable

from mlrt.errors import InputError, escape_controls
from mlrt.ir.cells import Cell
from mlrt_ops.core import dtypes
from mlrt_ops.core.dtypes import Array
from mlrt_ops.host import mapped_pages

_NAMES_IN_MESSAGE = 12  # Enough to show how a model names its weights.


class TrainableWeights:
    """Selects the float constants that become variables during one import, and makes their cells.

    `trainable=True` selects every non-empty array of floats that is neither a scalar nor a
    hyperparameter. A name pattern, with the wildcards `*` and `?`, selects any float constant
    that it matches. An instance is false if nothing was asked for.
    """

    def __init__(self, trainable: bool | str | Iterable[str] = False) -> None:
        self._select_all = trainable is True
        patterns = [trainable] if isinstance(trainable, str) else trainable
        if not isinstance(patterns, bool | Iterable):
            raise InputError(f"trainable is True, or patterns of names, not {trainable!r}")
        self._patterns = [] if isinstance(patterns, bool) else list(patterns)
        if not all(isinstance(pattern, str) for pattern in self._patterns):
            raise InputError(f"trainable is True, or patterns of names, not {trainable!r}")
        self._matched_patterns: set[str] = set()
        self._float_names: dict[str, None] = {}  # An ordered set, for the error message.
        self._cells: dict[Hashable, Cell] = {}

    def __bool__(self) -> bool:
        return self._select_all or bool(self._patterns)

    def cell_for(
        self, key: Hashable, name: str, array: Array, is_hyperparameter: bool = False
    ) -> Cell | None:
        """The cell of the variable that replaces a constant, or None if it is not selected.

        Constants with the same `key` share one cell. A hyperparameter, such as a bound or a
        running statistic, is selected only by a pattern.
        """
        if not self or not dtypes.is_float(array.dtype):
            return None
        self._float_names[name] = None
        matches = {pattern for pattern in self._patterns if _name_matches(name, pattern)}
        self._matched_patterns |= matches
        is_weight = array.ndim > 0 and array.size > 0 and not is_hyperparameter
        if not matches and not (self._select_all and is_weight):
            return None
        if key not in self._cells:
            self._cells[key] = Cell.of(name, array.copy())
            mapped_pages.release(array)
        return self._cells[key]

    def check_patterns_matched(self) -> None:
        """Raise `InputError` if a pattern matched no constant. Call this after the import."""
        for pattern in self._patterns:
            if pattern not in self._matched_patterns:
                names = list(self._float_names)
                name_list = ", ".join(map(repr, names[:_NAMES_IN_MESSAGE])) or "none"
                if len(names) > _NAMES_IN_MESSAGE:
                    name_list += f" and {len(names) - _NAMES_IN_MESSAGE} more"
                message = f"no float weight is named {pattern!r}: the model has {name_list}"
                raise InputError(escape_controls(message))


def _name_matches(name: str, pattern: str) -> bool:
    # Many weights have brackets in their names, so a bracket does not open a character class.
    return fnmatch.fnmatchcase(name, pattern.replace("[", "[[]"))
