"""The command `mlrt explain`."""

from __future__ import annotations

import json

from mlrt.cli import options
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
    device: options.Device = None,
    workers: Workers = None,
    times: Times = None,
    trips: Trips = None,
    function: Function = None,
    kernels: Kernels = None,
    as_json: Json = False,
) -> None:
    """Show which parts of a call run as native code. Each other part has a reason."""
    program, query = options.load_cost_query(file, kernels, function, shapes, inputs, times, trips)
    explanation = program.with_options(device=device).explain(workers=workers, **query)
    print(json.dumps(explanation.to_dict()) if as_json else explanation)
