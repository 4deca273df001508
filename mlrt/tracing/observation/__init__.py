"""Finds the clock reads, random draws and context variables that a trace depends on.

A *nondeterministic read* is a call that may return something else next time: it reads the clock,
or the system's entropy. Running the function twice is not enough to judge one, because two runs can
agree by luck. Forbidding them all is too much, because timing a function for a log is harmless. So
this package finds out where each value goes:

    observer        notes the calls that are made while a function is traced, through `profile_hook`
    coverage        records the branches that some of those functions take
    flowgraph       joins those notes to the functions' `bytecode`
    taint           follows a value through that bytecode
    dependencies    decides which values the program depends on
"""
