"""Runs operators on narrow floats (float16, bfloat16 and smaller) in float32.

Arithmetic is faster and more exact in float32. Each result is cast back to the model's dtype, but
`Node.narrow` remembers the float32 value, and the next operator reads that one. The passes then
remove the casts that nothing reads, so values are not rounded between operators.

A narrow value is *computed* if it has such a float32 form, and *stored* if it does not, as with
an input or a weight. Stored values are moved in their own dtype, so that gathering a few rows
does not widen a whole table.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from mlrt.frontends.onnx.node import Node, Translator, as_sequence
from mlrt.frontends.onnx.static_info import NeedsStaticShape, dtype, narrow_dtype, rank
from mlrt.ir.graph import Value
from mlrt_ops.core import dtypes, types
from mlrt_ops.core.dtypes import DType


def compute_in_float32(translator: Translator) -> Translator:
    """Wrap a translator so that it sees narrow floats as float32.

    If the first input is a float, the float results are cast to that input's dtype.
    """

    @functools.wraps(translator)
    def translate(node: Node, *inputs: Value | None, **attributes: Any) -> Sequence[Value]:
        assert inputs[0] is not None
        target = dtype(inputs[0])
        results = _translate_in_float32(translator, node, inputs, attributes)
        return _narrow_results(node, results, target) if dtypes.is_float(target) else results

    return translate


def move_without_rounding(translator: Translator) -> Translator:
    """Wrap a translator that moves or selects elements, so that computed ones stay in float32."""

    @functools.wraps(translator)
    def translate(node: Node, *inputs: Value | None, **attributes: Any) -> Value | Sequence[Value]:
        narrow_inputs = {x: element for x in inputs if x and (element := narrow_dtype(x))}
        if not _can_move_in_float32(node, narrow_inputs) or inputs[0] not in narrow_inputs:
            return translator(node, *inputs, **attributes)
        wide_results = _translate_in_float32(translator, node, inputs, attributes)
        all_computed = all(x in node.scope.module.unrounded or rank(x) == 0 for x in narrow_inputs)
        if all_computed and all(types.is_tensor(y.type) for y in wide_results):
            return _narrow_results(node, wide_results, next(iter(narrow_inputs.values())))
        # Both forms are built, and the passes remove the one that nothing reads. So a key-value
        # cache that is only extended and returned is not widened and rounded again.
        narrow_results = as_sequence(translator(node, *inputs, **attributes))
        results = []
        for narrow, wide in zip(narrow_results, wide_results, strict=True):
            if narrow_dtype(narrow):
                node.scope.float32_copies[narrow] = wide
                results.append(narrow)
            else:
                results.append(wide)
        return results

    return translate


def _can_move_in_float32(node: Node, narrow_inputs: dict[Value, DType]) -> bool:
    """Whether the narrow inputs share a dtype, some are computed, and the others can be cast."""
    if len(set(narrow_inputs.values())) != 1:
        return False
    stored = [x for x in narrow_inputs if node.skip_rounding(x) is x]
    # A sequence or an optional cannot be cast.
    return len(stored) < len(narrow_inputs) and all(types.is_tensor(x.type) for x in stored)


def _translate_in_float32(
    translator: Translator, node: Node, inputs: Sequence[Value | None], attributes: dict[str, Any]
) -> Sequence[Value]:
    wide_inputs = [x and node.widen(x) for x in inputs]
    try:
        return as_sequence(translator(node, *wide_inputs, **attributes))
    except NeedsStaticShape as request:
        # The importer can specialise only on the node's own inputs, not on their casts.
        original = dict(zip(wide_inputs, inputs, strict=True)).get(request.value)
        raise NeedsStaticShape(original or request.value, request.axis) from None


def _narrow_results(node: Node, results: Sequence[Value], target: DType) -> Sequence[Value]:
    return [node.narrow(y, target) if dtypes.is_float(dtype(y)) else y for y in results]


# A computed value also enters and leaves a branch or a loop in float32. The functions below
# take, for each value that crosses, its `deferred_dtype`.


def deferred_dtype(sources: Sequence[tuple[Node, Value]]) -> DType | None:
    """The narrow dtype of a value that should cross into or out of a function in float32.

    `sources` are the values that it may come from, such as one result of each branch, each with
    the node that emitted it. Returns None if the value should cross as it is. That includes a
    value with a float32 copy, such as a key-value cache, which is large and mostly stored.
    """
    elements = {narrow_dtype(x) if types.is_tensor(x.type) else None for _, x in sources}
    is_computed = any(x in node.scope.module.unrounded for node, x in sources)
    has_copy = any(x in node.scope.float32_copies for node, x in sources)
    return elements.pop() if len(elements) == 1 and is_computed and not has_copy else None


def widen_deferred(
    node: Node, values: Sequence[Value], deferred: Sequence[DType | None]
) -> list[Value]:
    """Capture `values` in the scope of `node`, widening those that have a deferred dtype."""
    pairs = zip(values, deferred, strict=True)
    return [node.scope.capture(x if element is None else node.widen(x)) for x, element in pairs]


def narrow_deferred(
    node: Node, values: Sequence[Value], deferred: Sequence[DType | None]
) -> list[Value]:
    """Undo `widen_deferred` on the other side, giving each value the model's dtype."""
    pairs = zip(values, deferred, strict=True)
    return [x if element is None else node.narrow(x, element) for x, element in pairs]
