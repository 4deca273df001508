"""The folders that a model's other files may be read from.

A model is untrusted, so it must not make mlrt read an unrelated file. Symbolic links cannot simply
be refused, because a model cache is made of them.
"""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

_HUB_STORE_MARKER = ".huggingface-shared-blobs"  # Marks a blob folder that repositories share.


def belongs_to_model(path: Path, model: Path) -> bool:
    """Whether `path`, with its links followed, is in a folder of the model file `model`."""
    folders = model_folders(model)
    blobs = (blob for folder in folders for blob in _hugging_face_blob_folders(folder))
    return any(map(path.resolve().is_relative_to, [*folders, *blobs]))


def model_folders(model: Path) -> list[Path]:
    """The model's folder and, if the model is a symbolic link, the folder of each link target."""
    folders = [model.parent.resolve()]
    while model.is_symlink():  # The model has been opened, so its links do not loop.
        model = folders[-1] / model.readlink()
        folders.append(model.parent.resolve())
    return folders


def _hugging_face_blob_folders(folder: Path) -> Iterator[Path]:
    """The folders that hold the files' contents, if `folder` is inside a Hugging Face cache.

    CACHE/REPO/snapshots/REVISION/NAME links to REPO/blobs, and that may link on to CACHE/blobs.
    These folders are not resolved, so one that is itself a link to elsewhere allows nothing.
    """
    for parent in folder.parents:
        if parent.name == "snapshots" and "--" in parent.parent.name:
            yield parent.parent / "blobs"
            shared = parent.parent.parent / "blobs"
            if (shared / _HUB_STORE_MARKER).is_file():
                yield shared
