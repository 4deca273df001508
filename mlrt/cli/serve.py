"""The `serve` command, which serves programs over HTTP."""

from __future__ import annotations

import json
import re
import sys
from collections.abc import Collection
from pathlib import Path
from typing import Annotated, Any

import typer

from mlrt.api.program import Program, first_entry, module_of
from mlrt.cli import options
from mlrt.cli.options import Kernels, Workers, app
from mlrt.errors import Error, InputError, ProgramError, escape_controls
from mlrt.extras import needs_extra
from mlrt.ir import control, dim_labels
from mlrt_ops.core import types

_MODEL_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]*")  # It is part of a URL's path.
_EXTRA_PACKAGES = ("starlette", "hypercorn", "prometheus_client")  # Those of the `serve` extra.
_MAX_TIMEOUT_S = 86_400


def _repeated_option(metavar: str, help: str) -> Any:
    return typer.Option(metavar=metavar, help=help)


@app.command()
def serve(
    models: Annotated[list[str], typer.Argument(metavar="NAME=FILE...", help="What to serve.")],
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 picks a free one.")] = 8000,
    function: Annotated[
        list[str] | None,
        _repeated_option("NAME=F", "The exported function that a model enters at."),
    ] = None,
    max_batch_size: Annotated[
        int, typer.Option(min=1, help="The most rows in a batch; 1 turns batching off.")
    ] = 32,
    max_delay: Annotated[
        float, typer.Option(min=0, help="Seconds that a request may wait for others, under load.")
    ] = 0.002,
    pad: Annotated[
        list[str] | None,
        _repeated_option(
            "DIMENSION=FILL", "Merge different lengths. FILL is JSON: a value, or one by input."
        ),
    ] = None,
    assume_independent: Annotated[
        list[str] | None,
        _repeated_option(
            "KERNEL", "A kernel of yours that keeps rows apart, or `all` to batch any model."
        ),
    ] = None,
    max_requests: Annotated[
        int, typer.Option(min=1, help="The most requests in flight; others get 503.")
    ] = 256,
    max_request_bytes: Annotated[
        int, typer.Option(min=1, max=2**40, help="The largest body; a larger one gets 413.")
    ] = 64 << 20,
    timeout: Annotated[
        float | None, typer.Option(min=0, help="Seconds until a request gets 504.")
    ] = None,
    drain_timeout: Annotated[
        float, typer.Option(min=0, help="Seconds that requests have to finish after SIGTERM.")
    ] = 25,
    workers: Workers = None,
    kernels: Kernels = None,
) -> None:
    """Serve programs over the Open Inference Protocol (KServe v2)."""
    try:
        from mlrt.serving import server
    except ModuleNotFoundError as error:
        if (error.name or "").partition(".")[0] not in _EXTRA_PACKAGES:
            raise
        raise Error(f"serving {needs_extra('serve')}") from None
    if not all(0 <= seconds <= _MAX_TIMEOUT_S for seconds in (timeout or 0, drain_timeout)):
        raise InputError(f"a timeout must be from 0 to {_MAX_TIMEOUT_S} seconds")
    files, functions = _parse_models(models, function)
    fills = {
        size: _parse_fill(size, text)
        for size, text in _parse_pairs(pad, "--pad DIMENSION=FILL").items()
    }
    programs = {  # The kernel modules are imported once, with the first model.
        name: options.load_program(Path(file), None if index else kernels, functions.get(name))
        for index, (name, file) in enumerate(files.items())
    }
    fills_by_model = _fills_by_model(programs, fills)
    if max_batch_size > 1:
        for name, program in programs.items():
            programs[name] = _with_batching(
                name,
                program,
                max_batch_size,
                max_delay,
                fills_by_model[name],
                assume_independent or [],
            )
    settings = server.Settings(
        host=host,
        port=port,
        workers=workers,
        timeout=timeout,
        max_requests=max_requests,
        max_request_bytes=max_request_bytes,
        drain_timeout=drain_timeout,
    )
    server.serve_until_signalled(
        programs, settings, lambda url: print(f"serving {', '.join(programs)} on {url}", flush=True)
    )


def _parse_models(
    models: list[str], function: list[str] | None
) -> tuple[dict[str, str], dict[str, str]]:
    """Return each model's file, and the entry function of those that `--function` names."""
    files = _parse_pairs(models, "NAME=FILE")
    functions = _parse_pairs(function, "--function NAME=F")
    if invalid := [name for name in files if not _MODEL_NAME.fullmatch(name)]:
        raise InputError(f"a model's name takes letters, digits and _.- only, not {invalid[0]!r}")
    if unknown := functions.keys() - files.keys():
        raise InputError(f"--function: there is no model {min(unknown)!r}")
    return files, functions


def _fills_by_model(
    programs: dict[str, Program], fills: dict[str, Any]
) -> dict[str, dict[str, Any]]:
    """Give each model the `--pad` fills of the dimensions that it has. Each fill must be used."""
    labels_of = {name: _dimension_labels(program) for name, program in programs.items()}
    all_labels = set().union(*labels_of.values())
    if unused := fills.keys() - all_labels:
        raise InputError(
            f"--pad: no input has a dimension {min(unused)!r}; there are {sorted(all_labels)}"
        )
    return {
        name: {label: fill for label, fill in fills.items() if label in labels_of[name]}
        for name in programs
    }


def _parse_pairs(arguments: list[str] | None, syntax: str) -> dict[str, str]:
    """Parse KEY=VALUE `arguments`. `syntax` describes them in error messages."""
    pairs: dict[str, str] = {}
    for text in arguments or ():
        key, _, value = text.partition("=")
        if not (key and value):
            raise InputError(f"expected {syntax}, got {text!r}")
        if key in pairs:
            raise InputError(f"{syntax}: {key!r} is given twice")
        pairs[key] = value
    return pairs


def _parse_fill(size: str, text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"--pad {size}: the fill is not JSON: {error}") from None


def _dimension_labels(program: Program) -> set[str]:
    """Return the labels of the named dimensions of the program's inputs."""
    shapes = (types.shape_of(port.type) for port in first_entry(program).signature.params)
    return {name for shape in shapes for size in shape if (name := dim_labels.label_of(size))}


def _with_batching(
    name: str,
    program: Program,
    max_batch_size: int,
    max_delay: float,
    pad: dict[str, Any],
    independent_kernels: Collection[str],
) -> Program:
    """Return `program` with batching.

    A model that cannot be batched is returned as it is, with a note. If it was to be padded, that
    is an error instead.
    """
    functions = module_of(program).bottom_up([first_entry(program).name])
    try:
        if any(op.definition is control.BATCH for function in functions for op in function.ops):
            raise ProgramError("it batches by itself, with the options that it was saved with")
        return program.batched(
            max_batch_size,
            max_delay,
            pad,
            assume_independent="all" in independent_kernels or independent_kernels,
        )
    except ProgramError as error:
        reason = re.sub(  # Reword the advice, which names a Python argument, for the command line.
            r"assume_independent=(?:True|\['(.*)'\])",
            lambda match: f"--assume-independent {match[1] or 'all'}",
            str(error),
        )
        if pad:
            raise ProgramError(f"{name} cannot be padded: {reason}") from None
        print(escape_controls(f"{name} is served as it is: {reason}"), file=sys.stderr)
        return program
