"""Reads the files of a SavedModel's folder: its graph and its assets."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Any, BinaryIO

import attrs
from google.protobuf import text_format
from google.protobuf.message import DecodeError

from mlrt import files
from mlrt.errors import ProgramError, abridge, escape_controls
from mlrt.frontends.model_folders import belongs_to_model
from mlrt.frontends.saved_model import protos

_SERVING_TAG = "serve"


class DamagedFile(ProgramError):
    """The error for a file that is missing or bad. It fails the load, and not just a signature."""


@attrs.frozen
class ModelFolder:
    """The folder around `graph_file`, which is a saved_model.pb or a saved_model.pbtxt."""

    graph_file: Path

    def error(self, name: str, message: str) -> DamagedFile:
        return DamagedFile(abridge(escape_controls(f"{self.graph_file.parent / name}: {message}")))

    @contextlib.contextmanager
    def open(self, name: str) -> Iterator[BinaryIO]:
        """Open a file of the model, by its relative path."""
        path = self.graph_file.parent / name
        try:
            if not path.is_file():  # A pipe would block.
                raise self.error(name, "the file is missing; copy the model's whole folder")
            with files.open_unchanging(path) as file:
                if file.read(len(files.LFS_POINTER)) == files.LFS_POINTER:
                    advice = "this is a Git LFS pointer, not the file itself; run `git lfs pull`"
                    raise self.error(name, advice)
                file.seek(0)
                yield file
        except OSError as error:
            raise self.error(name, f"cannot read it: {error.strerror or error}") from error

    def read(self, name: str) -> bytes:
        with self.open(name) as file:
            return file.read()

    def read_asset(self, name: str) -> bytes:
        """Read an asset. No checksum ties it to the model, so a link could expose any file."""
        with self.open(name) as file:
            if not belongs_to_model(self.graph_file.parent / name, self.graph_file):
                raise self.error(name, "it is a link that leads outside the model's folder")
            return file.read()

    def read_meta_graph(self) -> Any:
        """The `MetaGraphDef` that is tagged for serving on a CPU, or else the only one."""
        name, model = self.graph_file.name, protos.SavedModel()
        if not (data := self.read(name)):
            raise self.error(name, "the file is empty")
        try:
            if name.lower().endswith(".pbtxt"):
                text_format.Parse(files.decode_text(data), model, allow_unknown_field=True)
            else:
                model.ParseFromString(data)
        except (DecodeError, text_format.ParseError, UnicodeDecodeError, RecursionError):
            raise self.error(name, "it is truncated, or is not a SavedModel's graph") from None
        graphs = sorted(model.meta_graphs, key=lambda graph: len(graph.meta_info_def.tags))
        serving = [graph for graph in graphs if _SERVING_TAG in graph.meta_info_def.tags]
        if serving or len(graphs) == 1:
            return (serving or graphs)[0]
        tags = "; ".join(",".join(graph.meta_info_def.tags) for graph in graphs)
        problem = f"no graph is tagged {_SERVING_TAG!r}: it has {tags}"
        raise self.error(name, problem if graphs else "it holds no graph")

    def asset_paths(self, meta_graph: Any) -> dict[str, str]:
        """The path of each asset within the folder, by the name of the tensor that holds it."""
        assets = list(meta_graph.asset_file_def)
        if not assets:  # TensorFlow 1 keeps them in a collection.
            packed = meta_graph.collection_def["saved_model_assets"].any_list.value
            try:
                assets = [protos.AssetFile.FromString(item.value) for item in packed]
            except DecodeError:
                raise self.error(self.graph_file.name, "its list of assets is damaged") from None
        for asset in assets:
            path = PurePosixPath(asset.filename.replace("\\", "/"))
            if path.is_absolute() or ".." in path.parts or "\0" in asset.filename:
                problem = f"the asset {asset.filename!r} is outside the model's folder"
                raise self.error(self.graph_file.name, problem)
        return {asset.tensor_info.name: f"assets/{asset.filename}" for asset in assets}
