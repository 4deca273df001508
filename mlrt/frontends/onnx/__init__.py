"""Imports ONNX models."""

from mlrt.frontends.onnx import operators
from mlrt.frontends.onnx.model import load

__all__ = ["load", "operators"]
