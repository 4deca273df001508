"""Runs programs on a Dask cluster. Placement, retries and recovery from lost workers are Dask's.

The glossary in docs/architecture.md defines the project's terms.
"""

from mlrt import extras

extras.require("dask", "mlrt.dask", "dask", "distributed", "cloudpickle")

from mlrt.dask.remote import RemoteProgram, ship  # noqa: E402

__all__ = ["RemoteProgram", "ship"]
