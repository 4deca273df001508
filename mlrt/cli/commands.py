"""The commands `run`, `compile`, `dis` and `info`."""

from __future__ import annotations

import json
import sys
from pathlib import Path
from typing import Annotated

import typer

from mlrt.api.program import Program
from mlrt.api.runtime import with_engine
from mlrt.cli import options, summary, tensors
from mlrt.cli.options import File, Function, Inputs, Json, Kernels, Shapes, Timeout, Workers, app
from mlrt.errors import InputError, abridge, escape_controls
from mlrt.ir.graph import Module
from mlrt.loading import save_module, unregistered_kernels
from mlrt.runtime.engine import Engine
from mlrt.text.printer import print_module

_MAX_PRINTED_BYTES = 1 << 22  # Past this much in constants, `dis` leaves out the large ones.


@app.command()
def run(
    file: File,
    inputs: Inputs = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="OUT.npz", help="Save the outputs.")
    ] = None,
    function: Function = None,
    workers: Workers = None,
    timeout: Timeout = None,
    kernels: Kernels = None,
    as_json: Json = False,
) -> None:
    """Run a program once."""
    if output is not None and output.suffix.lower() != ".npz":
        raise InputError(f"{output}: outputs are saved as .npz; for JSON, use --json")
    program = options.load_program(file, kernels, function).with_options(timeout=timeout)
    input_values = tensors.read_inputs(inputs or [], program.input_names)
    outputs = with_engine(program, Engine(workers)).run_sync(**input_values)
    if output is not None:
        tensors.write_outputs(outputs, output)
    if as_json:
        print(json.dumps({name: tensors.to_json_value(value) for name, value in outputs.items()}))
    else:
        print(summary.format_outputs(outputs), end="")


@app.command(name="compile")
def compile_(
    file: File,
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="OUT.mlrt", help="The file to write.")
    ],
    profile: Annotated[
        Path | None,
        typer.Option(metavar="PROFILE.json", help="Split into streams by these measured costs."),
    ] = None,
    memory_budget: Annotated[
        str | None,
        typer.Option(
            metavar="SIZE",
            help="Recompute values and limit overlap, to keep a call within this: 500MB, 2GiB.",
        ),
    ] = None,
    shapes: Shapes = None,
    inputs: Inputs = None,
    function: Function = None,
    kernels: Kernels = None,
    as_json: Json = False,
) -> None:
    """Compile a program, and save its bytecode."""
    if output.suffix.lower() == ".mlir" and output.resolve() == file.resolve():
        raise InputError(f"{output}: this would overwrite the source")
    if memory_budget is None and (shapes or inputs or function or as_json):
        raise InputError("--shape, --input, --function and --json go with --memory-budget")
    sizes, module = options.parse_shapes(shapes), options.load_module(file, kernels)
    if profile is not None:
        from mlrt.profiler.profiles import Profile, repartition_module

        module = repartition_module(Profile.load(profile), module)
    if memory_budget is None:
        return save_module(module, output)
    from mlrt.remat.budget import fit_memory

    program = Program(module) if function is None else Program(module)[function]
    input_values = tensors.read_inputs(inputs or [], program.input_names)
    fitted, report = fit_memory(program, memory_budget, shapes=sizes, inputs=input_values)
    fitted.save(output)
    print(json.dumps(report.to_dict()) if as_json else report)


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
    module = _load_for_display(file, kernels)
    is_too_bulky = sys.stdout.isatty() or summary.constant_bytes(module) > _MAX_PRINTED_BYTES
    print(print_module(module, generic, elide=is_too_bulky and not constants), end="")


@app.command()
def info(file: File, kernels: Kernels = None, as_json: Json = False) -> None:
    """Show a program's inputs, outputs and kernels."""
    description = summary.describe_program(_load_for_display(file, kernels))
    print(json.dumps(description) if as_json else summary.format_program(description))


def _load_for_display(file: Path, kernels: list[str] | None) -> Module:
    """Load a module that is only shown, so that users' kernels need not be registered."""
    module = options.load_module(file, kernels, placeholders=True)
    if missing := unregistered_kernels(module):
        note = (
            f"note: running this needs --kernels for {', '.join(missing)}. "
            "Without them it is shown as it is in the file."
        )
        print(abridge(escape_controls(note)), file=sys.stderr)
    return module
