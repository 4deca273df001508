"""Data parallelism: one function, run at once on several parts of the data.

group               `mlrt.Replicas`, which traces the function once for each replica
parallel_tensor     `mlrt.ParallelTensor`, which has a component for each replica
collectives         the placeholder kernels for `all_reduce` and `all_gather`, and their gradients
lowering            turns those traces into ordinary streams, promises and futures

The glossary in docs/architecture.md defines the project's terms, such as *stream* and *promise*.
"""
