"""Batch-axis analysis: proves that a function computes each row of a batch from that row alone."""

from mlrt.batching.batch_axis.analysis import EVERYTHING, SHARED, ResultAxis, infer_result_axes

__all__ = ["EVERYTHING", "SHARED", "ResultAxis", "infer_result_axes"]
