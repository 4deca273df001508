"""Runs programs on a Dask cluster. Placement, retries and recovery from lost workers are Dask's."""

from mlrt.errors import Error

try:
    from mlrt.dask.remote import RemoteProgram, ship
except ModuleNotFoundError as missing:
    if (missing.name or "").partition(".")[0] not in ("dask", "distributed", "cloudpickle"):
        raise

    class _MissingExtra(Error, ImportError):
        pass

    raise _MissingExtra("mlrt.dask needs an extra: pip install 'mlrt[dask]'") from None

__all__ = ["RemoteProgram", "ship"]
