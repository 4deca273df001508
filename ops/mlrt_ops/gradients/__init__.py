"""The gradient rules that kernels' records hold, and the terms that they are written in.

A rule is called as `rule(at, g, y, *operands, **attributes)`. From `g`, the gradient of the result
`y`, it builds the gradient of operand `at` out of other kernels. It must be linear in `g`, because
forward mode is its transpose. It gives None for zero. The caller converts the dtype.

The gradient of a complex number is that of its real part plus `1j` times that of the other.
"""
