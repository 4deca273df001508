"""Lowers kernels to a few device-neutral operations on strided views.

`fusion_groups.lower` is the entry point. It folds what is constant, and otherwise uses a kernel's
`scalar_expr` or its `lowering` rule. The rules are in the modules named after kernel families.
They call an `emitter_protocol.Emitter`, which a back end such as `mlrt_ops.cpu` implements.

A rule is called as `rule(emitter, result_shape, *operands, **attributes)`, with all shapes known.
Sizes may be symbolic, which `core.symbolic` says how to write for. A rule returns the result's
view, or raises `Unsupported`. Only `data_movement.concatenate` is ever given an empty operand, and
no rule is asked for an empty result.

The glossary in docs/architecture.md defines the project's terms, such as *fusion group*,
*scalar expression* and *hole*.
"""
