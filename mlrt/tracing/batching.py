"""A step of traced code that concurrent calls take together."""

from __future__ import annotations

import inspect
import itertools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from mlrt.batching.batch_axis import SHARED
from mlrt.batching.options import Assumed, Pad, batch_attributes, fill_constants
from mlrt.errors import InputError
from mlrt.ir import control
from mlrt.ir.graph import Port, Value
from mlrt.tracing.errors import trace_error
from mlrt.tracing.lists import make_tracer
from mlrt.tracing.scope import ACTIVE, current
from mlrt.tracing.tracer import Tracer
from mlrt.tracing.user_functions import invoke_inner, lift
from mlrt.values import pytrees
from mlrt_ops.core import dims, types
from mlrt_ops.core.dims import Dim, Sym
from mlrt_ops.core.types import TensorType, Type


def batch_function(
    function: Callable[..., Any],
    /,
    *operands: Any,
    max_batch_size: int = 32,
    max_delay: float = 0.002,
    pad: Pad = None,
    assume_independent: Assumed = False,
) -> Any:
    """`function(*operands)`, computed once for the rows of concurrent calls.

    The operands' first axes are the batch. The options are those of `Program.batched`.
    Outside a trace it is a plain call.
    """
    given = batch_attributes(max_batch_size, max_delay, pad, assume_independent)
    if ACTIVE.get() is None:
        return function(*operands)
    outer = current()
    scope, rows = outer.inner(), dims.symbol(f"?{next(outer.trace.numbers)}")
    values, params, ports, arguments = [], [], [], []
    for name, operand in zip(_names(function, len(operands)), operands, strict=True):
        leaves, structure = pytrees.flatten(operand)
        leaves = list(map(lift, leaves))
        for at, leaf in enumerate(leaves):
            if isinstance(leaf, Tracer) and isinstance(leaf.type, TensorType) and leaf.type.rank:
                values.append(leaf.value)
                ports.append(Port(name, TensorType(leaf.type.dtype, (rows, *leaf.type.shape[1:]))))
                with scope.recording():
                    params.append(scope.builder.parameter(ports[-1].type))
                    leaves[at] = make_tracer(params[-1], "an operand of mlrt.batch_function")
        arguments.append(pytrees.build(structure, iter(leaves)))
    if not params:
        raise trace_error("mlrt.batch_function needs an operand with rows, after its function")
    with scope.recording():
        leaves, structure = pytrees.flatten(invoke_inner(function, *arguments))
        leaves = list(map(lift, leaves))
        returns = [leaf.value for leaf in leaves if isinstance(leaf, Tracer)]
    labels = _labels(ports, pad or {})
    renamed = _symbols_to_pad(labels, pad or {}, [*params, *scope.captures])
    given["callee"] = scope.finish(
        function, [*params, *scope.captures.values()], returns, renamed=renamed
    )
    if pad:
        given["pad"] = tuple(dims.public_name(symbol) for symbol in renamed.values())
    if scope.captures:
        given["axes"] = (0,) * len(params) + (SHARED,) * len(scope.captures)
    try:
        labelled = [Port(port.name, _labelled(port.type, labels)) for port in ports]
        fills = [lift(fill).value for fill in fill_constants(labelled, pad)]
    except InputError as error:
        raise trace_error(str(error)) from None
    results = iter(outer.emit(control.BATCH, [*values, *scope.captures, *fills], given))
    return pytrees.build(
        structure, (make_tracer(next(results)) if isinstance(x, Tracer) else x for x in leaves)
    )


def _labels(ports: Sequence[Port], pad: Collection[str]) -> dict[Sym, str]:
    """What `pad` calls each named size of the operands.

    A name in the traced function's own signature hides a kernel's or a program's use of it.
    """
    size_names = current().trace.size_names
    shapes = [getattr(port.type, "shape", ()) for port in ports]
    sizes = [size for shape in shapes for size in shape if isinstance(size, Sym)]
    own = {size: name for size in sizes if (name := dims.public_name(size))}
    labels = {}
    for size in sizes:
        names = [own[size]] if size in own else []
        names += sorted(size_names.get(size, set()).difference(own.values()))
        if names:
            labels[size] = next((name for name in names if name in pad), names[0])
    return labels


def _symbols_to_pad(
    labels: Mapping[Sym, str], pad: Collection[str], params: Sequence[Value]
) -> dict[Sym, Dim]:
    """A symbol for each padded size. Two calls of one kernel give two sizes of the same name."""
    sizes = (size for value in params for size in getattr(value.type, "shape", ()))
    taken = set(map(dims.public_name, sizes))
    symbols: dict[Sym, Dim] = {}
    for size, label in labels.items():
        if label in pad:
            choices = itertools.chain([label], (f"{label}_{n}" for n in itertools.count(1)))
            name = dims.public_name(size) or next(x for x in choices if x not in taken)
            taken.add(name)
            symbols[size] = dims.symbol(name)
    return symbols


def _labelled(type: Type, labels: Mapping[Sym, str]) -> Type:
    return types.map_dims(type, lambda size: dims.symbol(labels[size]) if size in labels else size)


def _names(function: Callable[..., Any], count: int) -> list[str]:
    """What `pad` calls each operand."""
    try:
        names = getattr(function, "input_names", None) or inspect.signature(function).parameters
    except (TypeError, ValueError):
        names = ()
    return [*names, *map(str, range(len(names), count))][:count]
