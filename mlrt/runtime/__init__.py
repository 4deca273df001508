"""Admits calls, binds their inputs, starts them and returns their outputs."""
