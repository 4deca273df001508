"""From files and text to compiled modules, and back."""

from __future__ import annotations

from pathlib import Path

import attrs

from mlrt import files, passes
from mlrt.bytecode import layout, reader, writer
from mlrt.errors import ProgramError, printable
from mlrt.extras import needs_extra
from mlrt.frontends.input_shapes import InputShapes
from mlrt.frontends.trainable import TrainableWeights
from mlrt.ir import registry
from mlrt.ir.graph import Module
from mlrt.text import parser, printer

_SUFFIXES = (".mlrt", ".mlir", ".onnx", ".tflite")


@attrs.frozen
class LoadOptions:
    weights: TrainableWeights = attrs.Factory(TrainableWeights)
    shapes: InputShapes = attrs.Factory(InputShapes)
    mmap: bool = False
    placeholders: bool = False  # For unregistered kernels, in a module that is only shown.


def compile_text(text: str, file: str = "<text>", placeholders: bool = False) -> Module:
    if not isinstance(text, str):
        raise ProgramError(
            f"parse takes text, not {type(text).__name__}; for a file, use mlrt.load"
        )
    module = parser.parse(text, file, placeholders)
    # The passes would need the effects and costs that only registering a kernel gives.
    return module if placeholders and unregistered_kernels(module) else passes.optimize(module)


def unregistered_kernels(module: Module) -> list[str]:
    names = {op.name for function in module.functions.values() for op in function.ops}
    return sorted(filter(registry.is_unregistered, names))


def compile_file(path: Path, options: LoadOptions) -> Module:
    try:
        module = _compile(path, path.suffix.lower(), options)
    except OSError as error:
        raise _problem(path, f"cannot read it: {error.strerror or error}") from error
    except MemoryError as error:
        raise _problem(path, "it does not fit in memory") from error
    options.weights.check_patterns_matched()
    return module


def _compile(path: Path, suffix: str, options: LoadOptions) -> Module:
    with path.open("rb") as file:
        start = file.read(len(files.LFS_POINTER))
    is_compiled = start.startswith(layout.MAGIC) or suffix in (".mlrt", ".mlir")
    if options.shapes.by_name and is_compiled:
        raise _problem(
            path,
            "its code may rely on the shapes that it declares, so they cannot be replaced; "
            "load the .onnx or .tflite file with `shapes`, and save that",
        )
    if options.weights and is_compiled:
        raise _problem(
            path,
            "compiling has folded its weights, so they cannot become variables; "
            "load the .onnx or .tflite file with `trainable`, and save that",
        )
    if start.startswith(layout.MAGIC):
        return reader.read(path, options.mmap, options.placeholders)
    if suffix not in _SUFFIXES:
        raise _problem(path, f"unknown kind of file; mlrt loads {', '.join(_SUFFIXES)}")
    if not start:
        raise _problem(path, "the file is empty")
    if start == files.LFS_POINTER:
        raise _problem(path, "this is a Git LFS pointer, not the file itself; run `git lfs pull`")
    if suffix == ".mlrt":
        return reader.read(path, options.mmap, options.placeholders)
    if suffix == ".onnx":
        from mlrt.frontends import onnx

        return passes.optimize(onnx.load(path, options.weights, options.shapes, options.mmap))
    if suffix == ".tflite":
        return passes.optimize(_import_tflite(path, options))
    try:
        text = files.decode_text(files.read_bytes(path))
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise _problem(path, f"line {line} is not UTF-8 text") from None
    # Locations are saved with the program, so they hold no folder of this machine.
    return compile_text(text, path.name, options.placeholders)


def _import_tflite(path: Path, options: LoadOptions) -> Module:
    try:
        from mlrt.frontends import tflite
    except ModuleNotFoundError as error:
        if (error.name or "").partition(".")[0] not in ("tflite", "flatbuffers"):
            raise
        raise _problem(path, f"reading TFLite {needs_extra('tflite')}") from None
    return tflite.load(path, options.weights, options.shapes, options.mmap)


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
