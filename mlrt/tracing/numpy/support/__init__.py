"""Helpers for the implementations of NumPy's functions. Nothing here registers a function."""
