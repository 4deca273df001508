"""Batch-axis analysis: proves that a function computes each row of a batch from that row alone."""

from mlrt.batching.batch_axis.analysis import EVERYTHING, SHARED, ResultAxis, analyse

__all__ = ["EVERYTHING", "SHARED", "ResultAxis", "analyse"]
