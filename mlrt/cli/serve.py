"""The `serve` command, which serves programs over HTTP and gRPC."""

from __future__ import annotations

import contextlib
import enum
import functools
import gc
import json
import logging
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import typer

from mlrt import extras
from mlrt.api.devices import device_name
from mlrt.cli import options
from mlrt.cli.options import Kernels, Workers, app
from mlrt.errors import InputError

# After each system call the event loop waits this long for the GIL, if a thread that loads a model
# or runs a Python kernel has it. The default of 5 ms adds up to seconds in a burst.
_SWITCH_INTERVAL_S = 0.0005
_log = logging.getLogger("mlrt")


class LogLevel(enum.StrEnum):
    DEBUG = "debug"
    INFO = "info"
    WARNING = "warning"
    ERROR = "error"
    CRITICAL = "critical"


def _repeated_option(metavar: str, help: str) -> Any:
    return typer.Option(metavar=metavar, help=help)


@app.command()
def serve(
    models: Annotated[
        list[str] | None, typer.Argument(metavar="NAME=FILE...", help="What to serve.")
    ] = None,
    repository: Annotated[
        Path | None,
        typer.Option(
            metavar="DIR", help="Serve the newest of each DIR/NAME/VERSION/, and watch it."
        ),
    ] = None,
    poll_interval: Annotated[
        float, typer.Option(min=0.01, help="Seconds between scans of the repository.")
    ] = 0.5,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 picks a free one.")] = 8000,
    grpc_port: Annotated[
        int | None, typer.Option(min=0, max=65535, help="Serve gRPC too. 0 picks a free port.")
    ] = None,
    function: Annotated[
        list[str] | None,
        _repeated_option("NAME=F", "The exported function that a model enters at."),
    ] = None,
    max_batch_size: Annotated[
        int | None,
        typer.Option(min=1, help="The most calls or rows in a batch (32); 1 turns batching off."),
    ] = None,
    max_delay: Annotated[
        float | None,
        typer.Option(min=0, help="Seconds that a request may wait for others (0.002)."),
    ] = None,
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
    warm_up: Annotated[
        list[str] | None,
        _repeated_option("NAME=SIZE", "Compile for a dimension, or an input's shape, up to this."),
    ] = None,
    max_requests: Annotated[
        int, typer.Option(min=1, help="The most requests in flight; others get 503.")
    ] = 256,
    max_request_bytes: Annotated[
        int, typer.Option(min=1, max=2**40, help="The largest body; a larger one gets 413.")
    ] = 64 << 20,
    max_response_bytes: Annotated[
        int, typer.Option(min=1, max=2**40, help="The largest response; a larger one is a 413.")
    ] = 256 << 20,
    timeout: Annotated[
        float | None, typer.Option(min=0, help="Seconds until a request gets 504.")
    ] = None,
    keep_alive: Annotated[
        float, typer.Option(min=1, help="Seconds until an idle connection is closed.")
    ] = 620,  # Longer than cloud load balancers keep theirs, or they would reuse closed ones.
    drain_timeout: Annotated[
        float, typer.Option(min=0, help="Seconds that requests have to finish after SIGTERM.")
    ] = 25,
    log_level: Annotated[
        LogLevel, typer.Option(case_sensitive=False, help="What to log on stderr.")
    ] = LogLevel.WARNING,
    access_log: Annotated[
        bool, typer.Option("--access-log", help="Log a line for each inference request.")
    ] = False,
    device: options.Device = None,
    workers: Workers = None,
    kernels: Kernels = None,
) -> None:
    """Serve programs over the Open Inference Protocol (KServe v2)."""
    if grpc_port is not None:
        extras.require("serve", "serving over gRPC", "grpc", "tritonclient")
    extras.require("serve-http", "serving", "uvicorn", "httptools")
    from mlrt.serving import admission, server
    from mlrt.serving.models import check_name
    from mlrt.serving.preparation import ModelOptions
    from mlrt.serving.repository import Repository
    from mlrt.serving.service import Service

    for seconds in (drain_timeout, keep_alive, poll_interval):
        admission.check_timeout(seconds)
    limits = admission.Limits(
        timeout=timeout,
        max_requests=max_requests,
        max_request_bytes=max_request_bytes,
        max_response_bytes=max_response_bytes,
    )
    settings = server.Settings(
        host=host,
        port=port,
        grpc_port=grpc_port,
        keep_alive=keep_alive,
        drain_timeout=drain_timeout,
    )
    fills = _parse_pairs(pad, "--pad DIMENSION=FILL")
    model_options = ModelOptions(
        functions=_parse_pairs(function, "--function NAME=F"),
        max_batch_size=max_batch_size,
        max_delay=max_delay,
        pad={size: _parse_fill(size, text) for size, text in fills.items()},
        independent_kernels=assume_independent or (),
        warm_up=options.parse_shapes(warm_up),
        device=device and device_name(device),
    )
    files = _parse_pairs(models, "NAME=FILE")
    if not files and repository is None:
        raise InputError("there is nothing to serve: give NAME=FILE, or --repository DIR")
    for name in files:
        check_name(name)

    with _logging_to_stderr(log_level):
        options.import_kernels(kernels)
        service = Service(limits, workers, access_log)
        load = functools.partial(model_options.load, service)
        for name, file in files.items():
            service.catalog.served[name] = load(name, "1", Path(file))
        # What exists by now stays for good, so collections need not stop the server to walk it.
        gc.collect()
        gc.freeze()
        sys.setswitchinterval(_SWITCH_INTERVAL_S)
        watched = Repository(repository, service, load, poll_interval) if repository else None
        try:
            model_options.check_used(service.catalog.models())
        except InputError as error:
            if watched is None:
                raise
            _log.warning("%s", error)  # A model that comes later may use the option.
        names = ", ".join(service.catalog.served) or "no model yet"
        server.serve_until_signalled(
            service, watched, settings, lambda url: print(f"serving {names} on {url}", flush=True)
        )


@contextlib.contextmanager
def _logging_to_stderr(level: LogLevel) -> Iterator[None]:
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
    number = logging.getLevelNamesMapping()[level.name]
    levels = {
        "mlrt": number,
        "mlrt.access": logging.INFO,
        # uvicorn warns of each malformed request, with which any client could fill the log.
        "uvicorn": number if level is LogLevel.DEBUG else max(number, logging.ERROR),
    }
    before = {name: logging.getLogger(name).level for name in levels}
    logging.root.addHandler(handler)
    for name in levels:
        logging.getLogger(name).setLevel(levels[name])
    try:
        yield
    finally:
        logging.root.removeHandler(handler)
        for name in levels:
            logging.getLogger(name).setLevel(before[name])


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
