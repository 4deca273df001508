"""Tells a user how to install an optional part of mlrt."""

from __future__ import annotations

import shlex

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
    "serve": [
        "grpcio>=1.86",
        "httptools>=0.6.4",
        "msgspec>=0.19",
        "prometheus_client>=0.20",
        "starlette>=0.47",
        "tritonclient[grpc]>=2.73",
        "uvicorn>=0.30",
    ],
    "tflite": ["tflite>=2.18"],
    "torch": ["onnxscript>=0.5", "torch>=2.9"],
    "xla": ["jax>=0.10.2"],
}


def needs_extra(extra: str) -> str:
    """Return "needs an extra: pip install ...", to follow a feature's name in a message."""
    return f"needs an extra: pip install {shlex.join(REQUIREMENTS[extra])}"
