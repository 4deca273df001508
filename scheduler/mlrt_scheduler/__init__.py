"""Streams, futures and worker threads for mlrt. Internal: users import only `mlrt`.

A *stream* is a part of a function that runs concurrently with the rest. A call's *owner* is the
task or thread that made it. The glossary in docs/architecture.md defines the project's terms, such
as *frame*, *job*, *worker slot* and *heavy*.
"""
