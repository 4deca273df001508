"""The application, and the options that several of its commands share."""

from __future__ import annotations

import importlib
import re
import runpy
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, TypeVar

import typer

from mlrt.api.program import Program
from mlrt.errors import Error, InputError, ProgramError
from mlrt.ir.graph import Module
from mlrt.loading import LoadOptions, compile_file

Setting = TypeVar("Setting")

app = typer.Typer(
    help="Run, compile, inspect and profile tensor programs.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib import metadata  # Slow to import, and no command needs it.

        print(f"mlrt {metadata.version('mlrt')}")
        raise typer.Exit


@app.callback()
def _global_options(
    version: Annotated[
        bool,
        typer.Option(
            "--version", callback=_print_version, is_eager=True, help="Show the version and exit."
        ),
    ] = False,
) -> None:
    pass


File = Annotated[
    Path, typer.Argument(metavar="FILE", help="A .mlrt, .mlir, .onnx or .tflite file.")
]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]
Kernels = Annotated[
    list[str] | None,
    typer.Option(metavar="MODULE", help="A module, or .py file, that registers kernels."),
]
Inputs = Annotated[
    list[str] | None,
    typer.Option(
        "--input",
        "-i",
        metavar="NAME=VALUE",
        help="VALUE is JSON, or a .npy or .json file. "
        "A .npz, .json or .safetensors file alone gives several inputs.",
    ),
]
Function = Annotated[str | None, typer.Option(help="The exported function to enter.")]
Workers = Annotated[int | None, typer.Option(min=1, help="The compute budget.")]
Timeout = Annotated[float | None, typer.Option(min=0, help="Seconds until a call fails.")]
Shapes = Annotated[
    list[str] | None,
    typer.Option(
        "--shape", metavar="NAME=1x128", help="An input's shape, or a named dimension's size."
    ),
]


def parse_assignments(
    option: str, given: list[str] | None, parse: Callable[[str], Setting], example: str
) -> dict[str, Setting]:
    found: dict[str, Setting] = {}
    for argument in given or ():
        name, _, text = argument.rpartition("=")
        if name in found:
            raise InputError(f"--{option} is given twice for {name!r}")
        try:
            found[name] = parse(text.strip())
        except ValueError:
            name = ""
        if not name:
            raise InputError(f"--{option} {argument[:80]}: expected something like {example}")
    return found


def parse_shapes(given: list[str] | None) -> dict[str, tuple[int, ...]]:
    def parse(text: str) -> tuple[int, ...]:
        sizes = text.strip("[](),")
        return tuple(map(int, re.split("[xX,\N{MULTIPLICATION SIGN}]", sizes))) if sizes else ()

    return parse_assignments("shape", given, parse, "input_ids=1x128")


def load_module(file: Path, kernels: list[str] | None, placeholders: bool = False) -> Module:
    for module in kernels or ():
        is_file = module.lower().endswith(".py")
        sys.path.insert(0, str(Path(module).parent.resolve() if is_file else Path.cwd()))
        try:
            if is_file:
                runpy.run_path(module, run_name=Path(module).stem)
            else:
                importlib.import_module(module)
        except Error:
            raise
        except Exception as error:
            raise ProgramError(f"--kernels {module}: {type(error).__name__}: {error}") from error
    return compile_file(file, LoadOptions(placeholders=placeholders))


def load_program(file: Path, kernels: list[str] | None, function: str | None) -> Program:
    program = Program(load_module(file, kernels))
    return program if function is None else program[function]
