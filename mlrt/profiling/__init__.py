"""The cost model and the profiler. docs/profiling.md explains both."""
