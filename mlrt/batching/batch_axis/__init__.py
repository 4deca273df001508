"""Batch-axis analysis: proves that a function computes each row of a batch from that row alone.

The glossary in docs/architecture.md defines the project's terms, such as *axis map* and *stream*.
"""

from mlrt.batching.batch_axis.analysis import EVERYTHING, SHARED, ResultAxis, infer_result_axes

__all__ = ["EVERYTHING", "SHARED", "ResultAxis", "infer_result_axes"]
