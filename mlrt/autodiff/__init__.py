"""Automatic differentiation, as a transformation of the ops that a trace has recorded.

A *primal* is a value of the original computation. Forward mode (JVP) gives a primal a *tangent*,
and reverse mode (VJP) gives it a *cotangent*. *Residuals* are the primals that the backward pass
reads. A value is *active* if it depends on a *source*, which is an input to differentiate by.

| module | job |
|---|---|
| `grad`, `jvp_vjp`, `gradient_tape` | the public API |
| `boundary`, `op_span` | convert the user's tracers to IR values, and delimit the recorded ops |
| `activity`, `dependency_nodes`, `call_like_ops` | activity analysis: what depends on what |
| `forward_mode` | JVP; a kernel's JVP is the transpose of its VJP rule |
| `reverse_mode`, `cotangents` | VJP: the backward sweep, and the sums that it accumulates |
| `kernel_vjp`, `control_flow_vjp`, `residuals` | the VJP of one op |
| `loop_lowering`, `stream_splitting` | rewrite concurrent code into forms that the sweeps handle |
| `scope_emitter`, `no_gradient` | shared by all of these |

Invariant: no primal is computed twice, so effects happen once. A control op is instead given new
callees, which also return tangents or residuals.

A *sweep* is one pass over the recorded ops, forwards or backwards. A *segment* is a part of a
stream that `stream_splitting` has cut. The glossary in docs/architecture.md defines the project's
terms, such as *stream* and *cell*.
"""
