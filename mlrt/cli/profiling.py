"""The commands that predict and explain latency: `calibrate`, `cost`, `profile` and `compare`.

Each imports what it needs when it runs, so that the other commands start quickly.
"""

from __future__ import annotations

import json
import sys
import time
from pathlib import Path
from typing import Annotated

import typer

from mlrt.cli import options, tensor_io
from mlrt.cli.options import (
    File,
    Function,
    Inputs,
    Json,
    Kernels,
    Shapes,
    Timeout,
    Times,
    Trips,
    Workers,
    app,
)
from mlrt.errors import InputError
from mlrt.runtime.engine import Engine

# Less processor time than this, over wall time, means that other work disturbed the calibration.
# On an idle machine the ratio exceeds 1.
_MIN_CPU_SHARE = 0.85


@app.command()
def calibrate(as_json: Json = False) -> None:
    """Measure this machine, for predictions. Run it while nothing else runs."""
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

    from mlrt.calibration.measure import measure
    from mlrt.costmodel import calibration_file
    from mlrt.profiler import text_reports

    path = calibration_file.prepare_calibration_path()
    columns = ("Calibrating", BarColumn(), TaskProgressColumn(), TextColumn("{task.description}"))
    wall_start, cpu_start = time.monotonic(), time.process_time()
    # No background thread redraws the bar, since that would disturb the timings.
    with Progress(*columns, console=Console(stderr=True), auto_refresh=False) as bar:
        task = bar.add_task("", total=1)
        calibration = measure(
            lambda label, done: bar.update(task, description=label, completed=done, refresh=True)
        )
        bar.update(task, description="", completed=1)
    if (
        share := (time.process_time() - cpu_start) / (time.monotonic() - wall_start)
    ) < _MIN_CPU_SHARE:
        print(
            f"warning: other work left only {share:.0%} of a processor, so predictions will be "
            "too slow. Calibrate again when the machine is idle.",
            file=sys.stderr,
        )
    calibration.save(path)
    summary = calibration.summary() | {"path": str(path)}
    print(json.dumps(summary) if as_json else text_reports.format_calibration(summary))


@app.command()
def cost(
    file: File,
    shapes: Shapes = None,
    inputs: Inputs = None,
    workers: Workers = None,
    times: Times = None,
    trips: Trips = None,
    rate: Annotated[
        float | None,
        typer.Option(
            metavar="REQUESTS_PER_SECOND",
            help="Also simulate this load, and say how many cores it needs.",
        ),
    ] = None,
    max_batch_size: Annotated[
        int | None, typer.Option(min=1, help="For --rate: the most in a batch. Default: 32.")
    ] = None,
    max_delay: Annotated[
        float | None,
        typer.Option(min=0, help="For --rate: seconds to wait for a batch. Default: 0.002."),
    ] = None,
    profile: Annotated[
        Path | None,
        typer.Option(metavar="PROFILE.json", help="Take kernels' times and sizes from this."),
    ] = None,
    function: Function = None,
    kernels: Kernels = None,
    as_json: Json = False,
) -> None:
    """Predict a call's latency and memory, without running it."""
    from mlrt.profiler import cost_estimate
    from mlrt.profiler.profiles import Profile

    given = {"max_batch_size": max_batch_size, "max_delay": max_delay}
    batching = {name: value for name, value in given.items() if value is not None}
    if batching and rate is None:
        raise InputError("--max-batch-size and --max-delay need --rate")
    measured = None if profile is None else Profile.load(profile)
    program, query = options.load_cost_query(file, kernels, function, shapes, inputs, times, trips)
    arguments = query["shapes"], query["inputs"], workers, query["times"], query["trips"]
    result = cost_estimate.estimate(program, batching, rate, measured, *arguments)
    print(json.dumps(result.to_dict()) if as_json else result)


@app.command()
def profile(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="A program, or a saved profile.")],
    inputs: Inputs = None,
    shapes: Shapes = None,
    runs: Annotated[
        int | None,
        typer.Option(min=1, help="How many calls to profile. Default: a second's worth."),
    ] = None,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="PROFILE.json", help="Save the profile."),
    ] = None,
    trace: Annotated[
        Path | None, typer.Option(metavar="T.json", help="Write a trace, for Perfetto.")
    ] = None,
    html: Annotated[Path | None, typer.Option(metavar="R.html", help="Write a page.")] = None,
    device: options.Device = None,
    workers: Workers = None,
    timeout: Timeout = None,
    function: Function = None,
    kernels: Kernels = None,
    as_json: Json = False,
) -> None:
    """Run a program, and explain where its time goes. Inputs not given are generated."""
    from mlrt.profiler.profiles import Profile, to_json
    from mlrt.profiler.repeated_runs import profile_runs

    writers = (Profile.save, output), (Profile.save_trace, trace), (Profile.save_html, html)
    _check_output_paths(file, [path for _, path in writers if path is not None])
    if file.suffix.lower() != ".json":
        sizes = options.parse_shapes(shapes)
        program = options.load_program(file, kernels, function)
        program = program.with_options(timeout=timeout, device=device)
        input_values = tensor_io.read_inputs(inputs or [], program.inputs)
        result = profile_runs(program, Engine(workers), input_values, sizes, runs)
    elif inputs or shapes or runs or workers or device or function or timeout is not None:
        raise InputError(f"{file}: a saved profile is not run again, so it takes no such options")
    else:
        result = Profile.load(file)
    for write, path in writers:
        if path is not None:
            write(result, path)
    print(to_json(result) if as_json else result)


def _check_output_paths(source: Path, targets: list[Path]) -> None:
    """Refuse bad output paths before the runs, so that a typo loses neither time nor a file."""
    paths_in_use = {source.resolve()}
    for path in targets:
        if path.resolve() in paths_in_use:
            raise InputError(f"{path}: it is named twice, and would be overwritten")
        if path.is_dir() or not path.parent.is_dir():
            reason = "it is a folder" if path.is_dir() else "its folder does not exist"
            raise InputError(f"{path}: cannot write it: {reason}")
        paths_in_use.add(path.resolve())


@app.command()
def compare(
    before: Annotated[Path, typer.Argument(metavar="BEFORE.json")],
    after: Annotated[Path, typer.Argument(metavar="AFTER.json")],
    by_name: Annotated[
        bool, typer.Option("--by-name", help="Match kernels by name, so that programs may differ.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Show what changed between two saved profiles."""
    from mlrt.profiler import text_reports
    from mlrt.profiler.profiles import Profile, compare_profiles

    summary = compare_profiles(Profile.load(before), Profile.load(after), by_name)
    print(json.dumps(summary) if as_json else text_reports.format_comparison(summary))
