"""Serves programs over the Open Inference Protocol: `InferenceApp`, and the parts of `mlrt serve`.

The glossary in docs/architecture.md defines the project's terms, such as *item*.
"""

from mlrt.errors import Error
from mlrt.extras import needs_extra

try:
    from mlrt.serving.app import InferenceApp
except ModuleNotFoundError as missing:
    if (missing.name or "").partition(".")[0] not in ("msgspec", "prometheus_client", "starlette"):
        raise

    class _MissingExtra(Error, ImportError):
        pass

    raise _MissingExtra(f"serving {needs_extra('serve')}") from None

__all__ = ["InferenceApp"]
