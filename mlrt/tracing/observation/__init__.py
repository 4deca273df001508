"""Finds the clock readings, random draws and context variables that a trace depends on.

A *reading* is the result of a call that may give something else next time. Two runs can agree on
one by chance, and timing a function for a log is harmless. So `observer` notes the calls that are
made while a function is traced, `taint` follows each reading through the bytecode of the functions
that ran, and `readings` judges where it got to.
"""
