"""The `mlrt` command.

The glossary in docs/architecture.md defines the project's terms, such as *stream* and *region*.
"""

from __future__ import annotations

import io
import sys

# Importing a module registers its commands, and `mlrt --help` lists them in that order.
from mlrt.cli import run, compile, dis_info, explain, profiling, serve  # noqa: F401  # isort: skip
from mlrt.cli.options import app
from mlrt.errors import Error, escape_controls


def main() -> None:
    """Run the command line. An mlrt error becomes one message on stderr, and exit status 1."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # Names may not fit the locale.
    try:
        app(prog_name="mlrt")
    except Error as error:
        print(f"error: {escape_controls(str(error))}", file=sys.stderr)
        raise SystemExit(1) from None
