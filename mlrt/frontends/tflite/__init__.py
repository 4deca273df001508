"""Imports TFLite models. It needs the `tflite` extra, which holds the format's schema."""

from mlrt.frontends.tflite import operators
from mlrt.frontends.tflite.model import load

__all__ = ["load", "operators"]
