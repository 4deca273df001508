"""Says whether a use of a kernel can run on a device, and lowers it.

A kernel's record is enough if it reshapes or replicates, or is elementwise with a plain scalar
expression. Any other kernel needs a rule, and without one it stays on the host.
"""

from __future__ import annotations

import importlib
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from mlrt_ops.core import constant_folding, dims, dtypes, types
from mlrt_ops.core.attributes import Attributes
from mlrt_ops.core.dtypes import DType
from mlrt_ops.core.kernel import Kernel, KernelKind
from mlrt_ops.core.types import TensorType, Type
from mlrt_ops.xla import layout, scalar_exprs
from mlrt_ops.xla.rules import RULES, Check, Rule, Traced, Use, convert

for _family in ("contraction", "elementwise", "indexing", "quantization", "reduction"):
    importlib.import_module(f"mlrt_ops.xla.{_family}")  # Registers its rules.

# With an empty first operand, these give a result that no element decides, or they fail.
_KINDS_THAT_FOLD = (KernelKind.REDUCTION, KernelKind.CONTRACTION, KernelKind.WINDOW)
# These check their operands, even if the result is empty.
_KINDS_THAT_CHECK = (KernelKind.GATHER, KernelKind.SCATTER, KernelKind.CHECK)


def why_not_held(type: Type) -> str | None:
    """Return what a value of `type` is, if a device cannot hold it. Otherwise return None."""
    if not types.is_tensor(type):
        return "a list or an optional value"
    if (dtype := types.dtype_of(type)) is None:
        return "a tensor of unknown dtype"
    if dtype == dtypes.STRING:
        return "strings"
    return f"{dtype}" if dtypes.is_extension(dtype) and dtype.itemsize < 2 else None


def _rule_of(kernel: Kernel) -> Rule | None:
    if kernel.reshapes or kernel.replicates:
        return layout.RESHAPE if kernel.reshapes else layout.REPLICATE
    return RULES.get(kernel.name)


def static_operands(kernel: Kernel, operands: Sequence[Type], attributes: Attributes) -> list[int]:
    """Return the positions of the operands whose elements have to be known when compiling."""
    rule = _rule_of(kernel)
    if rule is None or rule.static is None:
        return list(kernel.operands_that_decide_shape(len(operands), attributes))
    data, resolved = kernel.resolve(operands, attributes)
    given = [position for position in rule.static(**resolved) if position < len(data)]
    return [*given, *range(len(data), len(operands))]


def why_not(
    kernel: Kernel, operands: Sequence[Type], attributes: Attributes, result: Type
) -> str | None:
    """Return why this use of a built-in kernel has to run on the host, or None if it need not."""
    if what := next(filter(None, map(why_not_held, (*operands, result))), None):
        return f"{kernel.name} works on {what}, which a device region cannot hold"
    # Such a result is computed while compiling.
    takes_only_sizes = len(static_operands(kernel, operands, attributes)) == len(operands)
    if not kernel.reads_data or (kernel.kind is KernelKind.CREATION and takes_only_sizes):
        return None
    data, resolved = kernel.resolve(operands, attributes)
    data_dtypes: list[Any] = list(map(types.dtype_of, data))
    if (rule := _rule_of(kernel)) is None:
        inputs = list(zip(data_dtypes, (len(types.shape_of(x)) for x in data), strict=True))
        has_form = scalar_exprs.expression_of(kernel, inputs, resolved) is not None
        return None if has_form else f"{kernel.name} has no XLA form"
    if not rule.takes_complex and any(dtype.kind == "c" for dtype in data_dtypes):
        return f"{kernel.name} has no XLA form for complex numbers"
    limit = rule.declines(*data, **resolved) if rule.declines else None
    return limit and f"{kernel.name} has no XLA form {limit}"


def type_of(value: Any) -> TensorType:
    """Return the type of a tracer, or that of a NumPy array with its elements."""
    if isinstance(value, np.ndarray):
        return types.constant_type(value)
    return TensorType(value.dtype, value.shape)


def lower(
    kernel: Kernel, attributes: Attributes, operands: Sequence[Traced], known: Sequence[Any]
) -> tuple[Traced, list[Check]]:
    """Apply a kernel that `why_not` accepts. Returns its result, and what has to be checked.

    `operands` are tracers, or NumPy arrays where they are known. `known` has the elements of each,
    or None. Raises what the kernel would, if its operands' shapes are wrong.
    """
    operand_types = [type_of(x if k is None else k) for x, k in zip(operands, known, strict=True)]
    (result_type,) = kernel.infer(operand_types, attributes)
    assert isinstance(result_type, TensorType)
    data, resolved = kernel.resolve(operand_types, attributes)
    use = Use(result_type.dtype, result_type.shape, known[: len(data)])
    if kernel.kind in _KINDS_THAT_FOLD and not operands[0].size:
        pairs = zip(operand_types, known, strict=True)
        arrays = [constant_folding.placeholder(type) if x is None else x for type, x in pairs]
        return jnp.asarray(kernel.bind(operand_types, attributes)(*arrays)), []
    if dims.static_size(use.shape) == 0 and kernel.kind not in _KINDS_THAT_CHECK:
        return jnp.zeros(use.shape, use.dtype), []
    static = static_operands(kernel, operand_types, attributes)
    arguments = [known[i] if i in static else as_traced(operands[i]) for i in range(len(data))]
    if (rule := _rule_of(kernel)) is not None:
        result = rule.lower(use, *arguments, **resolved)
    else:
        inputs: list[tuple[DType, int]] = [(x.dtype, x.ndim) for x in arguments]
        nodes = scalar_exprs.expression_of(kernel, inputs, resolved)
        assert nodes is not None
        result = scalar_exprs.evaluate(nodes, arguments)
    if dims.static_size(use.shape) is not None and result.shape != use.shape:
        assert kernel.kind is KernelKind.ELEMENTWISE, f"{kernel.name} gave shape {result.shape}"
        result = jnp.broadcast_to(result, use.shape)
    return convert(result, use.dtype), use.checks


def as_traced(value: Any) -> Traced:
    """Return a tracer as it is, and a NumPy array as a constant of the compiled function."""
    if not isinstance(value, np.ndarray):
        return value
    return jnp.broadcast_to(scalar_exprs.literal(dtypes.collapse_broadcast(value)), value.shape)


def first_failure(checks: Sequence[Check]) -> Traced:
    """Return two integers: the position of the first check that has failed or -1, its detail."""
    failed = jnp.stack([check.has_failed for check in checks])
    first = jnp.argmax(failed)
    details = jnp.stack([check.detail for check in checks])
    return jnp.stack([jnp.where(failed.any(), first, -1), details[first]])
