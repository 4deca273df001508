"""Serves programs over the Open Inference Protocol, as `mlrt serve` does.

The glossary in docs/architecture.md defines the project's terms, such as *item*.
"""

from mlrt import extras

extras.require("serve-http", "serving", "msgspec", "prometheus_client", "starlette")

from mlrt.serving.app import InferenceApp  # noqa: E402

__all__ = ["InferenceApp"]
