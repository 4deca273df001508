"""Runs programs on a Dask cluster. Placement, retries and recovery from lost workers are Dask's.

The glossary in docs/architecture.md defines the project's terms.
"""

from mlrt.errors import Error
from mlrt.extras import needs_extra

try:
    from mlrt.dask.remote import RemoteProgram, ship
except ModuleNotFoundError as missing:
    if (missing.name or "").partition(".")[0] not in ("dask", "distributed", "cloudpickle"):
        raise

    class _MissingExtra(Error, ImportError):
        pass

    raise _MissingExtra(f"mlrt.dask {needs_extra('dask')}") from None

__all__ = ["RemoteProgram", "ship"]
