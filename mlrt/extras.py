"""Tells a user how to install an optional part of mlrt."""

from __future__ import annotations

import importlib.util
import shlex

from mlrt.errors import Error

_SERVE_HTTP = [
    "httptools>=0.6.4",
    "msgspec>=0.19",
    "prometheus_client>=0.20",
    "starlette>=0.47",
    "uvicorn>=0.30",
]
# The packages of each extra, as in pyproject.toml. Messages name these and not the extra,
# because "mlrt" on PyPI is not this project.
REQUIREMENTS = {
    "dask": ["cloudpickle>=3", "dask[array]>=2025.5", "distributed>=2025.5"],
    "saved-model": [
        "cityhash>=0.4.7",
        "cramjam>=2.9",
        "google-crc32c>=1.6",
        "google-re2>=1.1",
        "siphash24>=1.6",
        "tensorboard>=2.18",
    ],
    "serve": [*_SERVE_HTTP, "grpcio>=1.86", "tritonclient[grpc]>=2.73"],
    "serve-http": _SERVE_HTTP,
    "tflite": ["tflite>=2.18"],
    "torch": ["onnxscript>=0.5", "torch>=2.9"],
    "xla": ["jax>=0.10.2"],
}


class MissingExtraError(Error, ImportError):
    """A feature's packages are not installed."""


def needs_extra(extra: str) -> str:
    """Return "needs an extra: pip install ...", to follow a feature's name in a message."""
    return f"needs an extra: pip install {shlex.join(REQUIREMENTS[extra])}"


def require(extra: str, feature: str, *modules: str) -> None:
    """Raise `MissingExtraError`, which names `feature`, unless all of `modules` are installed."""
    if not all(map(importlib.util.find_spec, modules)):
        raise MissingExtraError(f"{feature} {needs_extra(extra)}")
