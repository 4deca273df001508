"""Chooses the weights of a model that become variables, so that they can be trained."""

from __future__ import annotations

import fnmatch
from collections.abc import Hashable, Iterable

from mlrt.errors import InputError, printable
from mlrt.ir.cells import Cell
from mlrt_ops.core import dtypes
from mlrt_ops.core.dtypes import Array


class TrainableWeights:
    def __init__(self, trainable: bool | str | Iterable[str] = False) -> None:
        """True takes every array of floats. A pattern has `*` and `?`, and takes scalars too."""
        self._all = trainable is True
        named = [trainable] if isinstance(trainable, str) else trainable
        if not isinstance(named, bool | Iterable):
            raise InputError(f"trainable is True, or patterns of names, not {trainable!r}")
        self._patterns = [] if isinstance(named, bool) else list(named)
        if not all(isinstance(pattern, str) for pattern in self._patterns):
            raise InputError(f"trainable is True, or patterns of names, not {trainable!r}")
        self._matched: set[str] = set()
        self._names: dict[str, None] = {}
        self._cells: dict[Hashable, Cell] = {}

    def __bool__(self) -> bool:
        return self._all or bool(self._patterns)

    def cell_for(
        self, key: Hashable, name: str, array: Array, is_setting: bool = False
    ) -> Cell | None:
        """The variable for this constant, if it is chosen. A setting must be asked for by name."""
        if not self or not dtypes.is_float(array.dtype):
            return None
        self._names[name] = None
        # Brackets are part of many names.
        matched = {p for p in self._patterns if fnmatch.fnmatchcase(name, p.replace("[", "[[]"))}
        self._matched |= matched
        if not matched and not (self._all and array.ndim and array.size and not is_setting):
            return None
        if key not in self._cells:
            self._cells[key] = Cell.of(name, array.copy())
        return self._cells[key]

    def check_patterns_matched(self) -> None:
        """After the import."""
        for pattern in self._patterns:
            if pattern not in self._matched:
                some = ", ".join(map(repr, list(self._names)[:12])) or "none"
                more = f" and {len(self._names) - 12} more" * (len(self._names) > 12)
                message = f"no float weight is named {pattern!r}: the model has {some}{more}"
                raise InputError(printable(message))
