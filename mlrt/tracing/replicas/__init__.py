"""Data parallelism. `group` is the API; `lowering` turns its traces into ordinary streams."""
