"""Imports ONNX models."""

from mlrt.frontends.onnx import operators
from mlrt.frontends.onnx.model import convert, load

__all__ = ["convert", "load", "operators"]
