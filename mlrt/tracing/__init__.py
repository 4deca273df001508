"""Runs a Python function on stand-ins for its arrays, and records the kernels that it asks for.

The core knows no NumPy function: the package `mlrt.tracing.numpy`, which is imported before the
first trace, registers them. It builds on three modules.

`tracer` has the values, and the ways to make them:

    Tracer                  .dtype .ndim .shape .size as an array's; .dims holds raw dimensions
    Weak                    a Tracer that promotes as a Python number does (its .dtype is 64-bit)
    Size                    a Weak integer that `.shape` gives for a size known only at run time
    emit("np.sum", x, axis=[0])   add a kernel at the user's line; attributes of None are left out;
                            a SIZES attribute may hold Sizes, raw dimensions or traced integers
    asarray(x, dtype=None)  a Tracer from a Tracer, array, number or nested list of them
    operand_type(x)         a dtype, or int, float or complex if weak: for `ufunc.resolve_dtypes`
    result_type(*xs), promote(*xs)   NumPy 2's common dtype, and the operands cast to it
    size_of(dim), dim_of(x)          from a raw dimension to an int or Size, and back

A Tracer can be written to, as an array can. `x.write(new)` is the one way, and it refuses what a
program cannot do, such as changing an argument. The result of a kernel that `aliases` counts as
*perhaps* a view of its first operand: after a write to either, using the other is an error. Where
NumPy promises more, say so: `copy(x)` shares nothing, and `view(base, take, put)` follows writes
in both directions.

`table` has the decorators that register implementations: `function(np.sum, ...)`,
`ufunc(np.add, ..., method="__call__")`, `method("sum", "__getitem__", ...)` and
`attribute("T", ...)`. An implementation gets the user's arguments, and names only those that it
supports: any other is refused. The table deals with `out=` and `like=`, and operators (in place
too) go to the ufuncs. A TypeError, ValueError, IndexError or OverflowError that an implementation
raises is reported at the user's line.

`refusals.refuse(problem, instead)` makes the error that names that line and what to write.
"""
