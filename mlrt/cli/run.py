"""The command `mlrt run`."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Annotated, Any

import typer

from mlrt.api.program import entries_of
from mlrt.api.runtime import with_engine
from mlrt.cli import options, summary, tensor_io
from mlrt.cli.options import File, Function, Inputs, Json, Kernels, Tensors, Timeout, Workers, app
from mlrt.errors import InputError
from mlrt.runtime.engine import Engine


@app.command()
def run(
    file: File,
    inputs: Inputs = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="OUT.npz", help="Save the outputs.")
    ] = None,
    function: Function = None,
    tensors: Tensors = None,
    check_numerics: Annotated[
        bool, typer.Option("--check-numerics", help="Fail at the first NaN or infinity.")
    ] = False,
    device: options.Device = None,
    workers: Workers = None,
    timeout: Timeout = None,
    kernels: Kernels = None,
    as_json: Json = False,
) -> None:
    """Run a program once. What it emits is printed as it comes, before the outputs."""
    if output is not None and output.suffix.lower() != ".npz":
        raise InputError(f"{output}: outputs are saved as .npz; for JSON, use --json")
    program = options.load_program(file, kernels, function, tensors)
    program = program.with_options(timeout=timeout, check_numerics=check_numerics, device=device)
    input_values = tensor_io.read_inputs(inputs or [], program.inputs)
    program = with_engine(program, Engine(workers))
    if any(entry.effects.emits for entry in entries_of(program)):
        with program.stream_sync(**input_values) as items:
            for index, item in enumerate(items):
                _print_item(index, item, as_json)
            outputs = items.result()
    else:
        outputs = program.run_sync(**input_values)
    if output is not None:
        tensor_io.write_outputs(outputs, output)
    if as_json:
        print(json.dumps({name: tensor_io.to_json_value(value) for name, value in outputs.items()}))
    else:
        print(summary.format_outputs(outputs), end="")


def _print_item(index: int, item: Any, as_json: bool) -> None:
    if as_json:
        print(json.dumps({"item": tensor_io.to_json_value(item)}), flush=True)
    else:
        print(summary.format_item(f"item {index}", item), end="", flush=True)
