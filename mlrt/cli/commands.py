"""The commands and their options."""

from __future__ import annotations

import importlib
import json
import runpy
import sys
from pathlib import Path
from typing import Annotated

import typer

from mlrt.api.engine import Engine
from mlrt.api.program import Program
from mlrt.api.sources import compile_file, save_module
from mlrt.cli import summary, tensors
from mlrt.errors import Error, InputError, ProgramError
from mlrt.ir.graph import Module
from mlrt.text.printer import print_module

_PRINTED_BYTES = 1 << 22

app = typer.Typer(
    help="Run, compile and inspect tensor programs.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

File = Annotated[Path, typer.Argument(metavar="FILE", help="A .mlrt, .mlir or .onnx file.")]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]
Kernels = Annotated[
    list[str] | None,
    typer.Option(metavar="MODULE", help="A module, or .py file, that registers kernels."),
]


def _compile(file: Path, kernels: list[str] | None) -> Module:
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
    return compile_file(file)


@app.command()
def run(
    file: File,
    inputs: Annotated[
        list[str] | None,
        typer.Option(
            "--input",
            "-i",
            metavar="NAME=VALUE",
            help="VALUE is JSON, or a .npy or .json file. "
            "A .npz, .json or .safetensors file alone gives several inputs.",
        ),
    ] = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="OUT.npz", help="Save the outputs.")
    ] = None,
    function: Annotated[str | None, typer.Option(help="The exported function to run.")] = None,
    workers: Annotated[int | None, typer.Option(min=1, help="The compute budget.")] = None,
    timeout: Annotated[float | None, typer.Option(min=0, help="Seconds until it fails.")] = None,
    kernels: Kernels = None,
    as_json: Json = False,
) -> None:
    """Run a program once."""
    if output is not None and output.suffix.lower() != ".npz":
        raise InputError(f"{output}: outputs are saved as .npz; for JSON, use --json")
    program = Program(_compile(file, kernels)).with_options(timeout=timeout)
    if function is not None:
        program = program[function]
    given = tensors.read_inputs(inputs or [], program.input_names)
    outputs = Engine(workers).run_sync(program._entry, (), given, program._timeout)
    if output is not None:
        tensors.write_outputs(outputs, output)
    if as_json:
        print(json.dumps({name: tensors.nested(value) for name, value in outputs.items()}))
    else:
        print(summary.of_outputs(outputs), end="")


@app.command(name="compile")
def compile_(
    file: File,
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="OUT.mlrt", help="The file to write.")
    ],
    kernels: Kernels = None,
) -> None:
    """Compile a program, and save its bytecode."""
    if output.suffix.lower() == ".mlir" and output.resolve() == file.resolve():
        raise InputError(f"{output}: this would overwrite the source")
    save_module(_compile(file, kernels), output)


@app.command()
def dis(
    file: File,
    generic: Annotated[bool, typer.Option("--generic", help="Print MLIR's strict form.")] = False,
    constants: Annotated[
        bool,
        typer.Option(
            "--constants", help="Print large constants even to a terminal, or past 4 MiB."
        ),
    ] = False,
    kernels: Kernels = None,
) -> None:
    """Print a compiled program, with its streams, fused groups and costs."""
    module = _compile(file, kernels)
    bulky = sys.stdout.isatty() or summary.constant_bytes(module) > _PRINTED_BYTES
    print(print_module(module, generic, elide=bulky and not constants), end="")


@app.command()
def info(file: File, kernels: Kernels = None, as_json: Json = False) -> None:
    """Show a program's inputs, outputs and kernels."""
    facts = summary.facts(_compile(file, kernels))
    print(json.dumps(facts) if as_json else summary.of_program(facts))
