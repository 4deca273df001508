"""The VJP rules of the built-in kernels, in one module for each family of kernels.

`mlrt_ops.core.gradient_rule` defines the contract of a rule. Throughout this package `y` is the
kernel's result, `g` is the cotangent of `y`, and `position` selects the operand whose cotangent is
wanted. A *partial* is the rule for one operand, which takes no `position`.

`combinators` builds rules from partials, and `term_helpers` has the operations that rules share.

The glossary in docs/architecture.md defines the project's terms, such as *hole*.
"""
