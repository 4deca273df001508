"""Reads a model's external data: tensors that it refers to by file, offset and length.

A model is untrusted, so a location must not lead outside the model's folder. Symbolic links are
followed only within the folders that `model_folders` allows.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path, PureWindowsPath
from typing import BinaryIO

from mlrt import files
from mlrt.frontends.model_folders import belongs_to_model, model_folders
from mlrt_ops.core.types import RuleError

# The location that `lazy_parser` gives to data in the model's own file. No path can be this.
MODEL_FILE = "\0"


class ExternalData:
    """Reads byte ranges for one model, as copies or, with `mmap`, as views of mapped files."""

    def __init__(self, model: Path, model_file: BinaryIO, mmap: bool) -> None:
        self._model, self._model_file, self._mmap = model, model_file, mmap
        self._paths: dict[str, Path] = {}
        self._versions: dict[Path, files.Version] = {}
        self._mapped: dict[str, memoryview] = {}

    def read(self, location: str, offset: int, length: int, alignment: int) -> memoryview:
        """Read-only bytes from the file at `location`, at a multiple of `alignment`."""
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
                if not self._mmap or offset % alignment:
                    return files.read_range(file, offset, length)
                if location not in self._mapped:
                    self._mapped[location] = files.map_file(file)
                return self._mapped[location][offset : offset + length]
        except OSError as error:
            reason = error.strerror or error
            raise RuleError(f"cannot read {_describe(location)}: {reason}") from error

    @contextlib.contextmanager
    def _open(self, location: str) -> Iterator[BinaryIO]:
        """Open a data file, and check that it has not changed since it was first read.

        A file is opened anew for each tensor, since a model may have thousands of files.
        """
        if location == MODEL_FILE:
            yield self._model_file
            return
        if location not in self._paths:
            self._paths[location] = _resolve_location(location, self._model)
        path = self._paths[location]
        with files.open_unchanging(path) as file:
            files.check_version(file, self._versions.setdefault(path, files.version_of(file)))
            yield file


def _describe(location: str) -> str:
    return "the model's file" if location == MODEL_FILE else f"external data {location!r}"


def _resolve_location(location: str, model: Path) -> Path:
    """The real path of a data file, which must lie in a folder that belongs to the model.

    Unlike `onnx.load`, this follows symbolic links, because a model cache is made of them.
    """
    relative = PureWindowsPath(location)  # This class splits at both kinds of slash.
    if not location or "\0" in location or relative.anchor or ".." in relative.parts:
        raise RuleError(f"external data {location!r} must be a relative path without '..'")
    for folder in model_folders(model):
        if (path := folder.joinpath(*relative.parts)).is_file():
            path = path.resolve()
            if not belongs_to_model(path, model):
                raise RuleError(f"external data {location!r} leads outside the model's folder")
            return path
    raise RuleError(f"external data {location!r} is missing from the model's folder")
