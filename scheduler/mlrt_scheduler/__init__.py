"""Streams, futures and worker threads for mlrt. Internal: users import only `mlrt`."""
