"""Runs a Python function on tracers in place of its arrays, and records the ops that it asks for.

The way from a user's function to a program:

    function              `mlrt.trace`, `@mlrt.function` and `mlrt.export`
    polymorphic_function  `mlrt.Function`, which the decorator gives
    trace_selection       chooses the trace for a call, by its arguments or by `signatures`
    trace_cache           keeps the compiled traces
    guards                checks that a cached trace's `captured_state` is unchanged
    arguments             decides which arguments become inputs of the program
    record                runs the function, and turns what it did into a module
    scope                 holds the IR function that is being recorded
    side_effects          rejects what would happen only while tracing (helped by `observation`)

Traced code reaches the recorder through `dispatch` (NumPy), `calls` (programs, users' kernels and
variables), `control_flow`, `streams`, `traced_list`, `batching` and `replicas`.

Those modules know no NumPy function. The package `mlrt.tracing.numpy`, which is imported before
the first trace, registers the implementations. It builds on three modules.

`tracer` has the traced values, and the ways to make them:

    Tracer                  .dtype .ndim .shape .size as an array's; .dims holds raw dimensions
    WeakScalar              a Tracer that promotes as a Python number does (its .dtype is 64-bit)
    Size                    a WeakScalar that `.shape` gives for a size known only at run time
    emit("np.sum", x, axis=[0])      adds a kernel at the user's line
    asarray(x, dtype=None)           a Tracer from a Tracer, array, number or nested list of them
    operand_type(x)                  a dtype, or int, float or complex for a Python number
    result_type(*xs), promote(*xs)   NumPy 2's common dtype, and the operands cast to it
    size_of(dim), dim_of(x)          from a raw dimension to an int or Size, and back
    copy(x), view(base, take, put)   results that share no memory, or that follow writes

`dispatch` has the decorators that register implementations: `function(np.sum, ...)`,
`ufunc(np.add, ..., method="__call__")`, `method("sum", "__getitem__", ...)` and
`attribute("T", ...)`.

`errors.trace_error(problem, instead)` makes an error that names the user's line and what to write.

Here an *owner* is not a call's owner: it is the scope, object or code that something belongs to, or
the reason why a buffer is read-only. The glossary in docs/architecture.md defines the project's
terms, such as *stream* and *cell*.
"""
