"""The command `mlrt explain`."""

from __future__ import annotations

import json

from mlrt.cli import options, tensor_io
from mlrt.cli.options import (
    File,
    Function,
    Inputs,
    Json,
    Kernels,
    Shapes,
    Times,
    Trips,
    Workers,
    app,
)


@app.command()
def explain(
    file: File,
    shapes: Shapes = None,
    inputs: Inputs = None,
    workers: Workers = None,
    times: Times = None,
    trips: Trips = None,
    function: Function = None,
    kernels: Kernels = None,
    as_json: Json = False,
) -> None:
    """Show which parts of a call run as native code, and why the others do not."""
    sizes = options.parse_shapes(shapes)
    new_times, trip_counts = options.parse_times(times), options.parse_trips(trips)
    program = options.load_program(file, kernels, function)
    values = tensor_io.read_inputs(inputs or [], program.input_names)
    explanation = program.explain(
        shapes=sizes, inputs=values, workers=workers, times=new_times, trips=trip_counts
    )
    print(json.dumps(explanation.to_dict()) if as_json else explanation)
