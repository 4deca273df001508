"""Measures this machine for the cost model, as `mlrt calibrate` does."""
