"""The Typer application, and the options that several commands share, with their parsing."""

from __future__ import annotations

import importlib
import re
import runpy
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, TypeVar

import typer

from mlrt.api.program import Program
from mlrt.cli import tensor_io
from mlrt.errors import Error, InputError, ProgramError
from mlrt.frontends.output_selection import OutputSelection
from mlrt.ir.graph import Module
from mlrt.loading import LoadOptions, compile_file

Setting = TypeVar("Setting")

app = typer.Typer(
    help="Run, inspect, profile and serve models and mlrt programs.",
    context_settings={"help_option_names": ["-h", "--help"]},
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


def _print_version(requested: bool) -> None:
    if requested:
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
    Path,
    typer.Argument(metavar="FILE", help="A .mlrt, .mlir, .onnx or .tflite file, or a SavedModel."),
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
        help="VALUE is JSON, a .npy or .json file, or plain text for one string. "
        "A .npz, .json or .safetensors file alone gives several inputs.",
    ),
]
Function = Annotated[
    str | None,
    typer.Option(metavar="NAME", help="The function or signature to call, if there are several."),
]
Tensors = Annotated[
    list[str] | None,
    typer.Option(
        "--tensor", metavar="NAME", help="Give this tensor of a model, in place of its outputs."
    ),
]
Device = Annotated[
    str | None, typer.Option(metavar="D", help="Where to compute, such as cuda:0. Default: cpu.")
]
Workers = Annotated[
    int | None,
    typer.Option(min=1, metavar="N", help="How many threads compute. Default: one for each CPU."),
]
Timeout = Annotated[
    float | None, typer.Option(min=0, metavar="SECONDS", help="Fail a call that takes longer.")
]
Times = Annotated[
    list[str] | None,
    typer.Option(
        "--time",
        metavar="KERNEL=TIME",
        help="What if it took this long: 5ms, or 0.5x as long as it does. "
        "KERNEL is a kernel's name, a node's, or FILE:LINE; * is a wildcard.",
    ),
]
Trips = Annotated[
    list[str] | None,
    typer.Option(metavar="[BODY=]N", help="The trips of every loop, or of one with this body."),
]
Shapes = Annotated[
    list[str] | None,
    typer.Option(
        "--shape", metavar="NAME=1x128", help="An input's shape, or a named dimension's size."
    ),
]


def parse_assignments(
    option: str, arguments: list[str] | None, parse: Callable[[str], Setting], example: str
) -> dict[str, Setting]:
    """Parse the NAME=VALUE `arguments` of a repeated option. Errors show `example`."""
    values: dict[str, Setting] = {}
    for argument in arguments or ():
        name, _, text = argument.rpartition("=")
        if name in values:
            raise InputError(f"--{option} is given twice for {name!r}")
        try:
            values[name] = parse(text.strip())
        except ValueError:
            name = ""
        if not name:
            raise InputError(f"--{option} {argument[:80]}: expected something like {example}")
    return values


def load_cost_query(
    file: File,
    kernels: Kernels,
    function: Function,
    shapes: Shapes,
    inputs: Inputs,
    times: Times,
    trips: Trips,
) -> tuple[Program, dict[str, Any]]:
    """Return the program, and the keyword arguments that `mlrt.cost` and `explain` share."""
    # Parse first, so that a bad option is reported before a slow load.
    query: dict[str, Any] = {
        "shapes": parse_shapes(shapes),
        "times": parse_times(times),
        "trips": parse_trips(trips),
    }
    program = load_program(file, kernels, function)
    query["inputs"] = tensor_io.read_inputs(inputs or [], program.inputs)
    return program, query


def parse_times(arguments: list[str] | None) -> dict[str, str]:
    return parse_assignments("time", arguments, str, "np.matmul=0.5x")


def parse_trips(arguments: list[str] | None) -> dict[str, int]:
    """Parse `--trips` arguments, by loop body. A count with no name applies to every loop."""
    named = [text if "=" in text else f"*={text}" for text in arguments or ()]
    return parse_assignments("trips", named, int, "step=100")


def parse_shapes(arguments: list[str] | None) -> dict[str, tuple[int, ...]]:
    """Parse `--shape` arguments, such as `x=1x128`, `x=[1,128]` or `batch=8`."""

    def parse(text: str) -> tuple[int, ...]:
        sizes = text.strip("[](),")
        return tuple(map(int, re.split("[xX,\N{MULTIPLICATION SIGN}]", sizes))) if sizes else ()

    return parse_assignments("shape", arguments, parse, "input_ids=1x128")


def load_module(
    file: Path, kernels: list[str] | None, placeholders: bool = False, tensors: Tensors = None
) -> Module:
    """Import the `--kernels` modules, then load and compile `file`.

    With `placeholders`, kernels that are still not registered get placeholders that cannot run.
    """
    import_kernels(kernels)
    outputs = OutputSelection.parse(tensors or None)
    return compile_file(file, LoadOptions(placeholders=placeholders, outputs=outputs))


def import_kernels(modules: list[str] | None) -> None:
    """Import the `--kernels` modules."""
    for name in modules or ():
        _import_kernels(name)


def _import_kernels(name: str) -> None:
    """Run a .py file, or import a module from the working directory or the environment."""
    is_file = name.lower().endswith(".py")
    sys.path.insert(0, str(Path(name).parent.resolve() if is_file else Path.cwd()))
    try:
        if is_file:
            runpy.run_path(name, run_name=Path(name).stem)
        else:
            importlib.import_module(name)
    except Error:
        raise
    except Exception as error:
        where = _failing_line(error)
        raise ProgramError(f"--kernels {name}: {where}{type(error).__name__}: {error}") from error


def _failing_line(error: Exception) -> str:
    """Return "FILE:LINE: " for the statement of the imported module that raised, if one did."""
    for frame in traceback.extract_tb(error.__traceback__):
        if frame.name == "<module>":
            return f"{Path(frame.filename).name}:{frame.lineno}: "
    return ""


def load_program(
    file: Path, kernels: list[str] | None, function: str | None, tensors: Tensors = None
) -> Program:
    """Load `file` as a program that enters at `function`, or else at its default entry point."""
    program = Program(load_module(file, kernels, tensors=tensors))
    return program if function is None else program[function]
