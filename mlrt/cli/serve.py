"""The command that serves programs over HTTP."""

from __future__ import annotations

import json
import re
import sys
from collections.abc import Collection
from pathlib import Path
from typing import Annotated, Any

import typer

from mlrt.api.program import Program
from mlrt.cli import options
from mlrt.cli.options import Kernels, Workers, app
from mlrt.errors import Error, InputError, ProgramError, printable
from mlrt.extras import needs_extra
from mlrt.ir import control, labels

_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]*")
_EXTRA = ("starlette", "hypercorn", "prometheus_client")
_DAY_S = 86_400


def _list(metavar: str, help: str) -> Any:
    return typer.Option(metavar=metavar, help=help)


@app.command()
def serve(
    models: Annotated[list[str], typer.Argument(metavar="NAME=FILE...", help="What to serve.")],
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 picks a free one.")] = 8000,
    function: Annotated[
        list[str] | None, _list("NAME=F", "The exported function that a model enters at.")
    ] = None,
    max_batch_size: Annotated[
        int, typer.Option(min=1, help="The most rows in a batch; 1 turns batching off.")
    ] = 32,
    max_delay: Annotated[
        float, typer.Option(min=0, help="Seconds that a request may wait for others, under load.")
    ] = 0.002,
    pad: Annotated[
        list[str] | None,
        _list("DIMENSION=FILL", "Merge different lengths. FILL is JSON: a value, or one by input."),
    ] = None,
    assume_independent: Annotated[
        list[str] | None,
        _list("KERNEL", "A kernel of yours that keeps rows apart, or `all` to batch any model."),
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
        if (error.name or "").partition(".")[0] not in _EXTRA:
            raise
        raise Error(f"serving {needs_extra('serve')}") from None
    if not all(0 <= seconds <= _DAY_S for seconds in (timeout or 0, drain_timeout)):
        raise InputError(f"a timeout must be from 0 to {_DAY_S} seconds")
    files, functions = _pairs(models, "NAME=FILE"), _pairs(function, "--function NAME=F")
    if wrong := [name for name in files if not _NAME.fullmatch(name)]:
        raise InputError(f"a model's name takes letters, digits and _.- only, not {wrong[0]!r}")
    if unknown := functions.keys() - files.keys():
        raise InputError(f"--function: there is no model {min(unknown)!r}")
    fills = {size: _fill(size, text) for size, text in _pairs(pad, "--pad DIMENSION=FILL").items()}
    programs = {
        name: options.load_program(Path(file), None if index else kernels, functions.get(name))
        for index, (name, file) in enumerate(files.items())
    }
    sizes = {name: _sizes(program) for name, program in programs.items()}
    if unused := set(fills).difference(*sizes.values()):
        known = sorted(set().union(*sizes.values()))
        raise InputError(f"--pad: no input has a dimension {min(unused)!r}; there are {known}")
    for name, program in programs.items() if max_batch_size > 1 else ():
        own = {size: fill for size, fill in fills.items() if size in sizes[name]}
        programs[name] = _batched(
            name, program, max_batch_size, max_delay, own, assume_independent or []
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


def _pairs(given: list[str] | None, form: str) -> dict[str, str]:
    pairs: dict[str, str] = {}
    for text in given or ():
        key, _, value = text.partition("=")
        if not (key and value):
            raise InputError(f"expected {form}, got {text!r}")
        if key in pairs:
            raise InputError(f"{form}: {key!r} is given twice")
        pairs[key] = value
    return pairs


def _fill(size: str, text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"--pad {size}: the fill is not JSON: {error}") from None


def _sizes(program: Program) -> set[str]:
    shapes = (getattr(port.type, "shape", ()) for port in program._entry.signature.params)
    return {name for shape in shapes for size in shape if (name := labels.label_of(size))}


def _batched(
    name: str, program: Program, size: int, delay: float, pad: dict[str, Any], sure: Collection[str]
) -> Program:
    """A model that cannot be batched is served as it is, unless it was to be padded."""
    functions = program._module.bottom_up([program._entry.name])
    try:
        if any(op.definition is control.BATCH for each in functions for op in each.ops):
            raise ProgramError("it batches by itself, with the options that it was saved with")
        return program.batched(size, delay, pad, assume_independent="all" in sure or sure)
    except ProgramError as error:
        reason = re.sub(
            r"assume_independent=(?:True|\['(.*)'\])",
            lambda found: f"--assume-independent {found[1] or 'all'}",
            str(error),
        )
        if pad:
            raise ProgramError(f"{name} cannot be padded: {reason}") from None
        print(printable(f"{name} is served as it is: {reason}"), file=sys.stderr)
        return program
