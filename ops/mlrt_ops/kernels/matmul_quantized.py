"""Multiplies floats by quantized weights, which native code keeps narrow.

`nn.matmul_quantized(x, codes, scale, zero)` is `x @ W.T`, for the matrix W of `depth` columns that
`QuantizedWeights` describes. A fifth operand may give the block of each of those columns.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from mlrt_ops.core import dims, dtypes, quantized_weights, type_rules
from mlrt_ops.core.attributes import BOOL, Attributes, at_least
from mlrt_ops.core.axis_maps import AxisMap, KernelUse
from mlrt_ops.core.dims import Shape, ceil_div
from mlrt_ops.core.dtypes import F32, Array, DType
from mlrt_ops.core.kernel import KernelKind, Tuned, define, example, tensor_rule
from mlrt_ops.core.quantized_weights import QuantizedWeights
from mlrt_ops.core.threads import Threads
from mlrt_ops.core.types import RuleError, TensorType
from mlrt_ops.core.work import Work, traffic
from mlrt_ops.gradients import matmul as gradients
from mlrt_ops.kernels.matmul import WIDENING_PASSES, matmul, shared_matmul
from mlrt_ops.lowering import matmul as lowering


def _dtype(
    x: DType, codes: DType, scale: DType, zero: DType, *indices: DType, bits: int, **_: Any
) -> DType:
    if bits not in (2, 4, 8):
        raise RuleError(f"bits must be 2, 4 or 8, got {bits}")
    are_bytes = codes == np.uint8 or (codes == np.int8 and bits == 8)
    are_floats = dtypes.is_float(x) and dtypes.is_float(scale)
    are_indices = all(dtype.kind in "iu" for dtype in indices)
    if not (are_bytes and are_floats and are_indices and (zero == codes or dtypes.is_float(zero))):
        raise RuleError(
            "needs floats, ui8 codes (or i8 with 8 bits), float scales, zero points that are "
            "floats or of the codes' type, and any block indices as integers, "
            f"got {type_rules.format_dtypes([x, codes, scale, zero, *indices])}"
        )
    return x


def _shape(
    x: Shape, codes: Shape, *parameters: Shape, depth: int, bits: int, block_size: Any, **_: Any
) -> Shape:
    if not x or dims.differ(x[-1], depth):
        raise RuleError(f"cannot multiply shape {list(x)} by weights of depth {depth}")
    if len(codes) != 2 or (isinstance(codes[1], int) and codes[1] * 8 < depth * bits):
        raise RuleError(f"codes of shape {list(codes)} are not rows of {depth} times {bits} bits")
    expected = (codes[0], ceil_div(depth, block_size or depth))
    for shape in filter(None, parameters[:2]):
        pairs = zip(shape, expected, strict=False)
        if len(shape) != 2 or any(dims.differ(n, 1) and dims.differ(n, m) for n, m in pairs):
            raise RuleError(
                f"a scale or zero point must be a scalar, or a matrix that broadcasts to shape "
                f"{list(expected)}, got shape {list(shape)}"
            )
    if any(len(shape) != 1 or dims.differ(shape[0], depth) for shape in parameters[2:]):
        raise RuleError(f"needs {depth} block indices, got shape {list(parameters[2])}")
    return (*x[:-1], codes[0])


@functools.lru_cache(256)
def _check(*operands: tuple[DType, Shape], **attributes: Any) -> None:
    _dtype(*(dtype for dtype, _ in operands), **attributes)
    _shape(*(shape for _, shape in operands), **attributes)


def _run(
    x: Array,
    *operands: Array,
    multiply: Callable[[Array, Array], Any] = matmul,
    dequantize: Callable[[DType], Array] | None = None,
    **attributes: Any,
) -> Any:
    _check(*[(operand.dtype, operand.shape) for operand in (x, *operands)], **attributes)
    wide = dtypes.widen(x)
    if attributes["round_input"]:
        wide = quantized_weights.round_blocks(wide, attributes["block_size"] or attributes["depth"])
    dequantize = dequantize or functools.partial(_dequantize, operands, attributes)
    return multiply(wide, dequantize(wide.dtype).T).astype(x.dtype, copy=False)


def _dequantize(operands: Sequence[Any], attributes: Attributes, dtype: DType) -> Array:
    codes, scale, zero, *indices = operands
    depth, bits, block_size = (attributes[name] for name in ("depth", "bits", "block_size"))
    weights = QuantizedWeights(codes, scale, zero, bits, block_size or depth)
    return quantized_weights.dequantize(weights, dtype, depth, *indices)


def _tune(constants: Sequence[Array | None], **attributes: Any) -> Tuned:
    """Shares the product among threads, and dequantizes constants once, if it is ever called."""
    dequantize = None
    if all(constant is not None for constant in constants[1:]):
        dequantize = functools.cache(functools.partial(_dequantize, constants[1:], attributes))

    def run(threads: Threads, *operands: Array) -> Any:
        def multiply(a: Array, b: Array) -> Any:
            result = shared_matmul(threads, a, b)
            return matmul(a, b) if result is None else result

        return _run(*operands, multiply=multiply, dequantize=dequantize, **attributes)

    return run


def _work(operands: Sequence[TensorType], result: TensorType, attributes: Attributes) -> Work:
    flops = result.size * attributes["depth"] * (4 if result.dtype.itemsize > F32.itemsize else 2)
    weights = TensorType(F32, (result.shape[-1], attributes["depth"]))
    return Work(flops, traffic(*operands, result, *[weights] * WIDENING_PASSES), "matrix")


def _axis_map(use: KernelUse) -> list[AxisMap]:
    """The rows of `x` stay in place. The other operands are the same for all of them."""
    maps = use.unmapped(0)
    maps[0] = [*range(use.first_operand_rank - 1), None]
    return maps


_CODES = (np.arange(12) * 37).astype(np.uint8).reshape(4, 3)

define(
    "nn.matmul_quantized",
    kind=KernelKind.CONTRACTION,
    run=_run,
    type_rule=tensor_rule(_shape, _dtype),
    arity=(4, 5),
    attributes={
        "depth": at_least(1),
        "bits": at_least(2, default=8),
        "block_size": at_least(1, default=None),
        "round_input": BOOL(False),
    },
    work=_work,
    tune=_tune,
    axis_map=_axis_map,
    lowering=lowering.matmul_quantized,
    gradient=gradients.matmul_quantized,
    examples=[
        example((2, 3), _CODES.view(np.int8), np.float32(0.01), np.int8(3), depth=3),
        example((2, 3, 5), _CODES, (4, 3), (4, 1), depth=5, bits=4, block_size=2),
        example(
            (3,), _CODES, (1, 2), np.uint8(1), np.array([1, 0, 1]), depth=3, bits=2, block_size=2
        ),
    ],
)
