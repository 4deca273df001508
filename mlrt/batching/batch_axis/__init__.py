"""Proves that a function computes each row of a batch from that row alone."""

from mlrt.batching.batch_axis.walk import EVERYTHING, SHARED, Found, analyse

__all__ = ["EVERYTHING", "SHARED", "Found", "analyse"]
