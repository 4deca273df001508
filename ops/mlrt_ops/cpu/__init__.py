"""The CPU back end: compiles a lowered region into a native plan, and runs it without the GIL.

1. `emitter` implements lowering's `Emitter`. Through `elementwise`, `matmul`, `conv`, `pooling`,
   `reduction`, `gather` and `copy`, it turns each operation into `commands`. A command applies one
   of the `microkernels` to rows and columns of some arrays. `loop_builder` makes native loops.
2. `scheduling` fuses commands into each `loop_nest` and groups those into phases, and `tiling` cuts
   each loop nest into tiles that stay in cache.
3. `memory_plan` finds the liveness of the temporaries, and places them in an `arena`.
4. `assembler` loads the microkernels and packs the weights, and has `encoder` write the commands
   in the format of `encoding`. The outcome is a `native_plan`, cut into `segments`. A
   `conditional_loop` makes its segments as it runs.
5. The driver in `llvm` interprets that encoding, with the help of the `thread_pool`.

Only the last two steps need LLVM. Steps 1 to 4 run once for a family of shapes, on symbolic sizes
(`core.symbolic`). What they `derive` or `defer`, such as tiles and segments, runs for each shape.

A *segment* is the part of a native plan that one call of the driver runs, and its *owner* is the
thread that makes that call. The glossary in docs/architecture.md defines the project's terms, such
as *arena*, *loop nest* and *phase*.
"""
