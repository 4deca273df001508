"""Puts a program's function behind `mlrt.batch_function`, and checks the options of one."""

from __future__ import annotations

import itertools

import attrs

from mlrt.batching import batch_axis
from mlrt.batching.batch_axis import EVERYTHING, SHARED
from mlrt.batching.options import Pad, fill_constants
from mlrt.errors import ProgramError
from mlrt.ir import control
from mlrt.ir.builder import Builder
from mlrt.ir.graph import Module, Signature
from mlrt_ops.core.attributes import Attributes, FunctionRef
from mlrt_ops.core.dims import UNKNOWN, Shape, Sym


def wrap(module: Module, name: str, given: Attributes, pad: Pad) -> Module:
    """`module`, in which function `name` batches what it did before. The rest is shared."""
    function = module.functions[name]
    signature, place = function.signature, function.signature.location
    constants = fill_constants(signature.params, pad)
    axes = _batch_axes(module, signature, given)
    names = (f"{name}_batch{number or ''}" for number in itertools.count())
    body = next(each for each in names if each not in module.functions)
    inner = attrs.evolve(function, signature=attrs.evolve(signature, name=body, exported=False))
    functions = module.functions | {body: inner}
    builder = Builder(attrs.evolve(signature, cost_threshold=None), Module(functions).signatures)
    operands = [*builder.params, *(builder.constant(fill, place) for fill in constants)]
    given = {"callee": FunctionRef(body), **given, **({"axes": axes} if any(axes) else {})}
    results = builder.emit(control.BATCH, operands, given, place)
    builder.ops[-1].cost = min(2**62, 1 + sum(op.cost for op in function.ops))
    functions[name] = builder.finish(results, function.return_location)
    return Module(functions)


def _batch_axes(module: Module, signature: Signature, given: Attributes) -> tuple[int, ...]:
    """The first free leading size is the batch's. Another may be it too, under another name."""
    shapes: list[Shape] = [getattr(port.type, "shape", ()) for port in signature.params]
    free = [
        bool(x) and isinstance(x[0], Sym) and x[0].name not in given.get("pad", ()) for x in shapes
    ]
    if not any(free):
        ports = ", ".join(f"{port.name!r} is a {port.type}" for port in signature.params)
        raise signature.location.error(
            f"@{signature.name} has no input whose first size is free to hold a batch: "
            f"{ports or 'it takes none'}"
        )
    batch = shapes[free.index(True)][0]
    named = [x.index(batch) if batch is not UNKNOWN and batch in x else SHARED for x in shapes]
    leading = [0 if at == SHARED and own else at for at, own in zip(named, free, strict=True)]
    # An input that leads with another name is more likely a table than a part of the batch.
    strict = [
        0 if at == SHARED and x[:1] == (UNKNOWN,) else at
        for at, x in zip(named, shapes, strict=True)
    ]
    first = [0 if at == free.index(True) else axis for at, axis in enumerate(named)]
    candidates = list(dict.fromkeys(map(tuple, (leading, strict, first))))
    assumed = set(given.get("assume_independent", ())) - {EVERYTHING}
    for axes in candidates if candidates[1:] else ():
        try:
            batch_axis.analyse(module, signature.name, axes, assumed)
        except ProgramError:
            continue
        return axes
    return tuple(strict)
