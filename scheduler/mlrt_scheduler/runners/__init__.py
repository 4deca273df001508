"""Runs the tasks of async and blocking kernels."""
