"""The command `mlrt compile`."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Annotated

import attrs
import typer

from mlrt.api.program import Program
from mlrt.cli import options, tensor_io
from mlrt.cli.options import File, Function, Inputs, Json, Kernels, Shapes, Tensors, app
from mlrt.errors import InputError
from mlrt.loading import save_module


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
    tensors: Tensors = None,
    kernels: Kernels = None,
    as_json: Json = False,
) -> None:
    """Compile a program, and save its bytecode."""
    # An output named .mlir gets the program as text, so it could replace a .mlir source.
    if output.suffix.lower() == ".mlir" and output.resolve() == file.resolve():
        raise InputError(f"{output}: this would overwrite the source")
    if memory_budget is None and (shapes or inputs or function or as_json):
        raise InputError("--shape, --input, --function and --json go with --memory-budget")
    sizes = options.parse_shapes(shapes)
    module = options.load_module(file, kernels, tensors=tensors)
    if profile is not None:
        from mlrt.profiler.profiles import Profile, repartition_module

        repartitioned = repartition_module(Profile.load(profile), module)
        module = attrs.evolve(repartitioned, omitted=module.omitted)
    if memory_budget is None:
        return save_module(module, output)
    from mlrt.remat.fit_memory import fit_memory

    program = Program(module) if function is None else Program(module)[function]
    input_values = tensor_io.read_inputs(inputs or [], program.inputs)
    fitted, report = fit_memory(program, memory_budget, shapes=sizes, inputs=input_values)
    fitted.save(output)
    print(json.dumps(report.to_dict()) if as_json else report)
