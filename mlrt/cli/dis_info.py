"""The commands that show a program without running it: `mlrt dis` and `mlrt info`."""

from __future__ import annotations

import json
import sys
from pathlib import Path
from typing import Annotated

import typer

from mlrt.cli import options, summary
from mlrt.cli.options import File, Json, Kernels, app
from mlrt.errors import abridge, escape_controls
from mlrt.ir.graph import Module
from mlrt.loading import unregistered_kernels
from mlrt.text.printer import print_module

_MAX_PRINTED_BYTES = 1 << 22  # Past this much in constants, `dis` leaves out the large ones.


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
    """Print a program as compiled. The text shows its streams, fused groups and costs."""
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
