"""From files and text to compiled modules, and back."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path

from mlrt import files, passes
from mlrt.bytecode import layout, reader, writer
from mlrt.errors import ProgramError, printable
from mlrt.extras import needs_extra
from mlrt.frontends.shapes import InputShapes
from mlrt.frontends.weights import Weights
from mlrt.ir.graph import Module
from mlrt.text import parser, printer

_SUFFIXES = (".mlrt", ".mlir", ".onnx", ".tflite")


def compile_text(text: str, file: str = "<text>") -> Module:
    if not isinstance(text, str):
        raise ProgramError(
            f"parse takes text, not {type(text).__name__}; for a file, use mlrt.load"
        )
    return passes.optimize(parser.parse(text, file))


def compile_file(
    path: Path,
    trainable: bool | str | Iterable[str] = False,
    shapes: InputShapes | None = None,
    mmap: bool = False,
) -> Module:
    weights = Weights(trainable)
    try:
        module = _compile(path, path.suffix.lower(), weights, shapes or InputShapes(), mmap)
    except OSError as error:
        raise _problem(path, f"cannot read it: {error.strerror or error}") from error
    except MemoryError as error:
        hint = "" if mmap else "; mlrt.load(..., mmap=True) leaves its weights in the file"
        raise _problem(path, f"it does not fit in memory{hint}") from error
    weights.check()
    return module


def _compile(path: Path, suffix: str, weights: Weights, shapes: InputShapes, mmap: bool) -> Module:
    with path.open("rb") as file:
        start = file.read(len(files.LFS_POINTER))
    is_compiled = start.startswith(layout.MAGIC) or suffix in (".mlrt", ".mlir")
    if shapes.given and is_compiled:
        raise _problem(
            path,
            "its code may rely on the shapes that it declares, so they cannot be replaced; "
            "load the .onnx or .tflite file with `shapes`, and save that",
        )
    if weights and is_compiled:
        raise _problem(
            path,
            "compiling has folded its weights, so they cannot become variables; "
            "load the .onnx or .tflite file with `trainable`, and save that",
        )
    if start.startswith(layout.MAGIC):
        return reader.read(path, mmap)
    if suffix not in _SUFFIXES:
        raise _problem(path, f"unknown kind of file; mlrt loads {', '.join(_SUFFIXES)}")
    if not start:
        raise _problem(path, "the file is empty")
    if start == files.LFS_POINTER:
        raise _problem(path, "this is a Git LFS pointer, not the file itself; run `git lfs pull`")
    if suffix == ".mlrt":
        return reader.read(path, mmap)
    if suffix == ".onnx":
        from mlrt.frontends import onnx

        return passes.optimize(onnx.load(path, weights, shapes, mmap))
    if suffix == ".tflite":
        return passes.optimize(_import_tflite(path, weights, shapes, mmap))
    try:
        text = files.decode_text(files.read_bytes(path))
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise _problem(path, f"line {line} is not UTF-8 text") from None
    # Locations are saved with the program, so they hold no folder of this machine.
    return compile_text(text, path.name)


def _import_tflite(path: Path, weights: Weights, shapes: InputShapes, mmap: bool) -> Module:
    try:
        from mlrt.frontends import tflite
    except ModuleNotFoundError as error:
        if (error.name or "").partition(".")[0] not in ("tflite", "flatbuffers"):
            raise
        raise _problem(path, f"reading TFLite {needs_extra('tflite')}") from None
    return tflite.load(path, weights, shapes, mmap)


def save_module(module: Module, path: Path) -> None:
    suffix = path.suffix.lower()
    if suffix in (".onnx", ".tflite"):
        raise _problem(path, "mlrt saves programs as .mlrt, or as .mlir text")
    try:
        with files.atomic_write(path) as file:
            if suffix == ".mlir":
                file.write(printer.print_module(module).encode())
            else:
                writer.write(module, file)
    except OSError as error:
        raise _problem(path, f"cannot write it: {error.strerror or error}") from error
    except UnicodeEncodeError as error:
        raise _problem(path, f"a string cannot be written as UTF-8: {error.reason}") from None


def _problem(path: Path, message: str) -> ProgramError:
    return ProgramError(printable(f"{path}: {message}"))
