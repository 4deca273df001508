"""Differentiation, as a transformation of the ops that a trace has recorded.

`flows` finds what depends on what. `reverse` and `forward` each sweep over a run of ops and add
those of its derivative, from the rules in the kernels' records, which `emitter` serves. A control
op is given new functions that compute more; nothing is computed twice, so effects happen once.
`functions` and `tape` are the public faces.
"""
