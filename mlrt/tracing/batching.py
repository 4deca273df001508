"""`mlrt.batch_function`: a step of traced code that concurrent calls run as one batch.

The step becomes a function of its own, which a `BATCH` op calls. The op's operands are the arrays
that have rows, then the captured values, which all the calls share, then the fills for padding.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import attrs

from mlrt import introspection
from mlrt.api.program import Program
from mlrt.batching.batch_axis import SHARED
from mlrt.batching.options import Pad, batch_attributes, fill_constants
from mlrt.errors import InputError
from mlrt.ir import control
from mlrt.ir.graph import Port, Value
from mlrt.tracing import untraced
from mlrt.tracing.errors import trace_error
from mlrt.tracing.scope import ACTIVE, Scope, current
from mlrt.tracing.traced_list import make_tracer
from mlrt.tracing.tracer import Tracer
from mlrt.tracing.user_functions import invoke_inner, lift
from mlrt.values import pytrees
from mlrt.values.call_sites import use_of_result
from mlrt_ops.core import dims, types
from mlrt_ops.core.dims import Dim, Sym
from mlrt_ops.core.types import TensorType, Type


def batch_function(
    function: Callable[..., Any],
    /,
    *operands: Any,
    max_batch_size: int = 32,
    max_delay: float = 0.002,
    pad: Mapping[str, Any] | None = None,
    assume_independent: bool | Collection[str] = False,
) -> Any:
    """In traced code, run a function once for the rows of several concurrent calls.

    The rest of the traced function still runs for each call alone. Outside a trace this is a plain
    call. The options are those of `Program.batched`, and docs/batching.md has the rules.

    Args:
        function: The step to batch: one that multiplies by constant weights, such as a loaded
            model, or one that computes each row independently of the others.
        *operands: Its arguments, which may nest. The first axis of each array is the batch axis.
        max_batch_size: The most calls that share a pass over the weights, or the most rows that are
            joined into one batch.
        max_delay: The most seconds that a call waits for others, while a batch is running.
        pad: Maps the name of a dimension to its fill, or to a fill for each operand, so that calls
            of different lengths can be joined where they cannot share passes.
        assume_independent: True, or the names of your kernels, to vouch for rows that mlrt cannot
            prove independent.

    Returns:
        `function(*operands)`, for this call's rows.

    Raises:
        InputError: An option is not valid.
        TraceError: No operand has rows, or `pad` does not fit the operands.

    Example:
        >>> row_sums = mlrt.function(lambda x: mlrt.batch_function(lambda rows: rows.sum(1), x))
        >>> row_sums(np.ones((2, 3))).tolist()
        [3.0, 3.0]
    """
    attributes = batch_attributes(max_batch_size, max_delay, pad, assume_independent)
    if ACTIVE.get() is None:
        return untraced.call_branch(use_of_result(), function, operands)
    outer = current()
    scope = outer.inner()
    arguments, inputs = _batched_arguments(scope, function, operands)
    if not inputs:
        raise trace_error("mlrt.batch_function needs an operand with rows, after its function")
    with scope.recording():
        leaves, structure = pytrees.flatten(invoke_inner(function, *arguments))
        leaves = list(map(lift, leaves))
        returns = [leaf.value for leaf in leaves if isinstance(leaf, Tracer)]

    params, ports = [x.param for x in inputs], [x.port for x in inputs]
    labels = _size_labels(ports, pad or {})
    padded_symbols = _symbols_to_pad(labels, pad or {}, [*params, *scope.captures])
    attributes["callee"] = scope.finish(
        function, [*params, *scope.captures.values()], returns, renamed=padded_symbols
    )
    if pad:
        attributes["pad"] = tuple(map(dims.public_name, padded_symbols.values()))
    if scope.captures:
        attributes["axes"] = (0,) * len(params) + (SHARED,) * len(scope.captures)

    fills = _emit_fills(ports, labels, pad)
    op_operands = [*(x.outer_value for x in inputs), *scope.captures, *fills]
    results = iter(outer.emit(control.BATCH, op_operands, attributes))
    return pytrees.build(
        structure, (make_tracer(next(results)) if isinstance(x, Tracer) else x for x in leaves)
    )


@attrs.frozen
class _BatchedInput:
    """An array among the operands that has a batch axis."""

    outer_value: Value  # One call's rows, in the caller's scope.
    param: Value  # The whole batch, in the batched function.
    port: Port  # The operand's name, by which `pad` knows it, and the type of the whole batch.


def _batched_arguments(
    scope: Scope, function: Callable[..., Any], operands: Sequence[Any]
) -> tuple[list[Any], list[_BatchedInput]]:
    """Add a parameter to `scope` for each array in `operands` that has a first axis.

    Returns the operands with tracers of those parameters in place of the arrays, and the arrays.
    """
    batch_size = dims.symbol(f"?{next(scope.trace.numbers)}")  # "?" marks a hidden symbol.
    arguments, inputs = [], []
    for name, operand in zip(_operand_names(function, len(operands)), operands, strict=True):
        leaves, structure = pytrees.flatten(operand)
        leaves = list(map(lift, leaves))
        for index, leaf in enumerate(leaves):
            if isinstance(leaf, Tracer) and isinstance(leaf.type, TensorType) and leaf.type.rank:
                outer_value = leaf.value
                port = Port(name, TensorType(leaf.type.dtype, (batch_size, *leaf.type.shape[1:])))
                with scope.recording():
                    param = scope.builder.parameter(port.type)
                    leaves[index] = make_tracer(param, "an operand of mlrt.batch_function")
                inputs.append(_BatchedInput(outer_value, param, port))
        arguments.append(pytrees.build(structure, iter(leaves)))
    return arguments, inputs


def _operand_names(function: Callable[..., Any], count: int) -> list[str]:
    """The names by which `pad` knows the operands: the parameters' names, or else positions."""
    try:
        input_names = function.input_names if isinstance(function, Program) else ()
        names = input_names or introspection.signature(function).parameters
    except (TypeError, ValueError):
        names = ()
    return [*names, *map(str, range(len(names), count))][:count]


def _size_labels(ports: Sequence[Port], pad: Collection[str]) -> dict[Sym, str]:
    """Map each named size of the operands to the name by which `pad` refers to it.

    A name comes from the traced function's signature, or from the kernel or program that produced
    the size (see `size_names`). A name in the signature hides the same name from those others.
    """
    inherited_names = current().trace.size_names
    shapes = [types.shape_of(port.type) for port in ports]
    sizes = [size for shape in shapes for size in shape if isinstance(size, Sym)]
    signature_names = {size: name for size in sizes if (name := dims.public_name(size))}
    labels = {}
    for size in sizes:
        names = [signature_names[size]] if size in signature_names else []
        names += sorted(inherited_names.get(size, set()).difference(signature_names.values()))
        if names:
            labels[size] = next((name for name in names if name in pad), names[0])
    return labels


def _symbols_to_pad(
    labels: Mapping[Sym, str], pad: Collection[str], params: Sequence[Value]
) -> dict[Sym, Dim]:
    """A named symbol for each padded size, for the batched function's signature.

    Two calls of one kernel give two sizes with the same label, so a number may be added to it.
    """
    sizes = (size for value in params for size in types.shape_of(value.type))
    used_names = set(map(dims.public_name, sizes))
    symbols: dict[Sym, Dim] = {}
    for size, label in labels.items():
        if label in pad:
            choices = itertools.chain([label], (f"{label}_{n}" for n in itertools.count(1)))
            name = dims.public_name(size) or next(x for x in choices if x not in used_names)
            used_names.add(name)
            symbols[size] = dims.symbol(name)
    return symbols


def _emit_fills(ports: Sequence[Port], labels: Mapping[Sym, str], pad: Pad) -> list[Value]:
    """A constant for each operand that has a padded size."""
    labelled_ports = [Port(port.name, _with_labels(port.type, labels)) for port in ports]
    try:
        return [lift(fill).value for fill in fill_constants(labelled_ports, pad)]
    except InputError as error:
        raise trace_error(str(error)) from None


def _with_labels(type: Type, labels: Mapping[Sym, str]) -> Type:
    return types.map_dims(type, lambda size: dims.symbol(labels[size]) if size in labels else size)
