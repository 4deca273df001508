"""Translators for ONNX's operators, by family. Importing them fills the registry."""

from mlrt.frontends.onnx.operators import arithmetic, casts, layout, network, reduction

__all__ = ["arithmetic", "casts", "layout", "network", "reduction"]
