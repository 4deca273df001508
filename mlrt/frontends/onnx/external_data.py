"""Finds and reads the tensor data that a parsed model refers to."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path, PureWindowsPath
from typing import BinaryIO

from mlrt import files
from mlrt_ops.core.types import RuleError

# The location of data in the model's own file. No path can hold this character.
MODEL_FILE = "\0"
_HUB_STORE_MARKER = ".huggingface-shared-blobs"


class ExternalData:
    def __init__(self, model: Path, model_file: BinaryIO, mmap: bool) -> None:
        self._model, self._model_file, self._mmap = model, model_file, mmap
        self._paths: dict[str, Path] = {}
        self._versions: dict[Path, files.Version] = {}
        self._mapped: dict[str, memoryview] = {}

    def read(self, location: str, offset: int, length: int) -> memoryview:
        """Read-only bytes. Only mapped ones may be misaligned."""
        try:
            with self._open(location) as file:
                size = os.fstat(file.fileno()).st_size
                if min(offset, length) < 0 or offset + length > size:
                    problem = (
                        "a Git LFS pointer; run `git lfs pull`"
                        if file.read(len(files.LFS_POINTER)) == files.LFS_POINTER
                        else f"truncated: it has only {size} bytes"
                    )
                    raise RuleError(f"{_describe(location)} is {problem}")
                if not self._mmap:
                    return files.read_range(file, offset, length)
                if location not in self._mapped:
                    self._mapped[location] = files.map_file(file)
                return self._mapped[location][offset : offset + length]
        except OSError as error:
            reason = error.strerror or error
            raise RuleError(f"cannot read {_describe(location)}: {reason}") from error

    @contextlib.contextmanager
    def _open(self, location: str) -> Iterator[BinaryIO]:
        """Opens a file anew for each tensor, since a model may have thousands of files."""
        if location == MODEL_FILE:
            yield self._model_file
            return
        if location not in self._paths:
            self._paths[location] = _find(location, self._model)
        path = self._paths[location]
        with files.open_unchanging(path) as file:
            files.check_version(file, self._versions.setdefault(path, files.version_of(file)))
            yield file


def _describe(location: str) -> str:
    return "the model's file" if location == MODEL_FILE else f"external data {location!r}"


def _find(location: str, model: Path) -> Path:
    """The real path of `location`. `onnx.load` refuses links, which a model cache is made of."""
    pure = PureWindowsPath(location)  # It splits at both kinds of slash.
    if not location or "\0" in location or pure.anchor or ".." in pure.parts:
        raise RuleError(f"external data {location!r} must be a relative path without '..'")
    folders = _folders(model)
    allowed = [*folders, *(store for folder in folders for store in _hub_stores(folder))]
    for folder in folders:
        if (path := folder.joinpath(*pure.parts)).is_file():
            if not any(map((path := path.resolve()).is_relative_to, allowed)):
                raise RuleError(f"external data {location!r} leads outside the model's folder")
            return path
    raise RuleError(f"external data {location!r} is missing from the model's folder")


def _folders(model: Path) -> list[Path]:
    """The model's folder, and that of each link on the way to its file."""
    folders = [model.parent.resolve()]
    while model.is_symlink():  # The model has been opened, so its links do not loop.
        model = folders[-1] / model.readlink()
        folders.append(model.parent.resolve())
    return folders


def _hub_stores(folder: Path) -> Iterator[Path]:
    """Where a Hugging Face cache keeps the contents of its files, if `folder` is in one.

    CACHE/REPO/snapshots/REVISION/NAME links to REPO/blobs, and that may link on to CACHE/blobs.
    The stores are not resolved, so one that is itself a link to elsewhere admits nothing.
    """
    for parent in folder.parents:
        if parent.name == "snapshots" and "--" in parent.parent.name:
            yield parent.parent / "blobs"
            if ((shared := parent.parent.parent / "blobs") / _HUB_STORE_MARKER).is_file():
                yield shared
