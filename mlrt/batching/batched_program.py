"""Implements `Program.batched`: puts a whole function behind one `mlrt.batch_function` op."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import attrs

from mlrt.batching import batch_axis, weights
from mlrt.batching.batch_axis import EVERYTHING, SHARED
from mlrt.batching.options import Pad, fill_constants
from mlrt.errors import ProgramError
from mlrt.ir import control
from mlrt.ir.builder import Builder
from mlrt.ir.graph import Module, Signature
from mlrt_ops.core import types
from mlrt_ops.core.attributes import Attributes, FunctionRef
from mlrt_ops.core.dims import UNKNOWN, Shape, Sym
from mlrt_ops.core.types import RuleError

_MAX_COST_NS = 2**62  # A cost must fit in 64 bits.


def wrap(module: Module, name: str, attributes: Attributes, pad: Pad) -> Module:
    """Return a copy of `module` in which function `name` is a batched call of its former body.

    `attributes` come from `options.batch_attributes`. The other functions are shared, not copied.
    """
    function = module.functions[name]
    signature, location = function.signature, function.signature.location
    fills = fill_constants(signature.params, pad)
    try:
        axes = _infer_batch_axes(module, signature, attributes)
        control.check_batch_axes(signature, axes)
    except (ProgramError, RuleError) as error:
        if not weights.survey(module, name).total:
            raise location.error(str(error)) if isinstance(error, RuleError) else error from None
        axes = (SHARED,) * len(signature.params)  # Its calls can still share their passes.
    candidates = (f"{name}_batch{number or ''}" for number in itertools.count())
    body_name = next(candidate for candidate in candidates if candidate not in module.functions)
    body = attrs.evolve(function, signature=attrs.evolve(signature, name=body_name, exported=False))
    functions = module.functions | {body_name: body}
    builder = Builder(attrs.evolve(signature, cost_threshold=None), Module(functions).signatures)
    operands = [*builder.params, *(builder.constant(fill, location) for fill in fills)]
    op_attributes = {"callee": FunctionRef(body_name), **attributes}
    if any(axes):  # The default is 0 for every parameter.
        op_attributes["axes"] = axes
    results = builder.emit(control.BATCH, operands, op_attributes, location)
    builder.ops[-1].cost = min(_MAX_COST_NS, 1 + sum(op.cost for op in function.ops))
    functions[name] = builder.finish(results, function.return_location)
    return Module(functions)


def _infer_batch_axes(
    module: Module, signature: Signature, attributes: Attributes
) -> tuple[int, ...]:
    """Return the batch axis of each parameter, or `SHARED` for a parameter that has none.

    The first parameter whose leading size is free names the batch. Another parameter may lead with
    the batch under a different name, so this tries each candidate until the analysis accepts one.
    """
    shapes: list[Shape] = [types.shape_of(port.type) for port in signature.params]
    padded = attributes.get("pad", ())
    free_leading = [
        index
        for index, shape in enumerate(shapes)
        if shape and isinstance(shape[0], Sym) and shape[0].name not in padded
    ]
    if not free_leading:
        ports = ", ".join(f"{port.name!r} is a {port.type}" for port in signature.params)
        raise signature.location.error(
            f"@{signature.name} has no input whose first size is free to hold a batch"
            f"{' (a padded size cannot)' if padded else ''}: {ports or 'it takes none'}"
        )
    unnamed_leading = [index for index, shape in enumerate(shapes) if shape[:1] == (UNKNOWN,)]
    candidates = [
        _batch_axes(shapes, free_leading[0], batched_too)
        for batched_too in (free_leading, unnamed_leading, free_leading[:1])
    ]
    distinct = list(dict.fromkeys(candidates))
    if len(distinct) > 1:
        assumed = set(attributes.get("assume_independent", ())) - {EVERYTHING}
        for axes in distinct:
            try:
                batch_axis.infer_result_axes(module, signature.name, axes, assumed)
            except ProgramError:
                continue
            return axes
    # An input that leads with another name is more likely a table than a part of the batch.
    return candidates[1]


def _batch_axes(shapes: Sequence[Shape], first: int, batched_too: Sequence[int]) -> tuple[int, ...]:
    """Return the batch axis of each shape: the axis that has the name of `shapes[first][0]`.

    A shape without that name gets axis 0 if its index is in `batched_too`, and else `SHARED`.
    """
    batch = shapes[first][0]
    axes = []
    for index, shape in enumerate(shapes):
        if batch is not UNKNOWN and batch in shape:
            axes.append(shape.index(batch))
        else:
            axes.append(0 if index in batched_too else SHARED)
    return tuple(axes)
