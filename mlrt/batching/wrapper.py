"""Puts a program's function behind `mlrt.batch_function`, and checks the options of one."""

from __future__ import annotations

import itertools
import numbers
import weakref
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import attrs

from mlrt.batching import batch_axis
from mlrt.batching.batch_axis import EVERYTHING, SHARED
from mlrt.batching.batcher import Batcher, BatchStatistics, Tally, batcher_of
from mlrt.errors import InputError, ProgramError, printable
from mlrt.ir import control
from mlrt.ir.builder import Builder
from mlrt.ir.graph import Module, Port, Signature
from mlrt.runtime.engine import check_count
from mlrt.values import conversion
from mlrt_ops.core import dims
from mlrt_ops.core.attributes import Attributes, FunctionRef
from mlrt_ops.core.dims import UNKNOWN, Shape, Sym
from mlrt_ops.core.dtypes import Array
from mlrt_ops.core.types import RuleError, TensorType

__all__ = ["BatchStatistics"]  # Defined elsewhere, and given out here.

Pad: TypeAlias = Mapping[str, Any] | None
Assumed: TypeAlias = bool | Collection[str]


def settings(max_batch_size: int, max_delay: float, pad: Pad, assumed: Assumed) -> dict[str, Any]:
    """The op's attributes."""
    if not (isinstance(max_delay, numbers.Real) and 0 <= max_delay <= control.MAX_DELAY_S):
        raise InputError(
            f"max_delay must be from 0 to {control.MAX_DELAY_S} seconds, not {max_delay!r}"
        )
    if pad is not None and not (isinstance(pad, Mapping) and all(type(k) is str for k in pad)):
        raise InputError(f"pad must map the names of dimensions to their fills, not {pad!r}")
    names = [EVERYTHING] * assumed if isinstance(assumed, bool) else assumed
    if not isinstance(names, list | tuple | set | frozenset) or not all(
        isinstance(name, str) for name in names
    ):
        raise InputError(
            f"assume_independent must be True, False or a list of kernels' names, not {assumed!r}"
        )
    lists = {"pad": tuple(pad or ()), "assume_independent": tuple(sorted(names))}
    return {
        "max_batch_size": check_count("max_batch_size", max_batch_size, 1),
        "max_delay": float(max_delay),
        **{name: items for name, items in lists.items() if items},
    }


def fills(ports: Sequence[Port], pad: Pad) -> list[Array]:
    """One for each input that has a padded dimension."""
    found: dict[int, Array] = {}
    named = [set(map(dims.public_name, getattr(port.type, "shape", ()))) for port in ports]
    for size, fill in (pad or {}).items():
        having = {at: port for at, port in enumerate(ports) if size in named[at]}
        if not having:
            known = sorted({name for each in named for name in each if name and name[0] != "#"})
            raise InputError(
                printable(f"no input has a dimension named {size!r} to pad; there are {known}")
            )
        wanted = sorted({port.name for port in having.values()})
        if isinstance(fill, Mapping) and set(fill) != set(wanted):
            raise InputError(
                printable(f"padding {size!r} needs a fill for each of {wanted}, not {list(fill)}")
            )
        for at, port in having.items():
            given = fill[port.name] if isinstance(fill, Mapping) else fill
            try:
                array = conversion.convert(given, TensorType(port.type.dtype, ()), {})  # type: ignore[union-attr]
            except RuleError as error:
                raise InputError(printable(f"the fill for {port.name!r}: {error}")) from None
            if repr(found.setdefault(at, array.copy())) != repr(array):
                raise InputError(printable(f"input {port.name!r} cannot have two fills"))
    return [found[at] for at in sorted(found)]


def wrap(module: Module, name: str, given: Attributes, pad: Pad) -> Module:
    """`module`, in which function `name` batches what it did before. The rest is shared."""
    function = module.functions[name]
    signature, place = function.signature, function.signature.location
    constants = fills(signature.params, pad)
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


def statistics(module: Module, names: list[str]) -> BatchStatistics:
    batchers = _batchers(module, names)
    copies = [copy for batcher in batchers for copy in batcher.copies.copy().values()]
    return total([*batchers, *copies])


def total(parts: Iterable[Batcher | BatchStatistics]) -> BatchStatistics:
    each = [part.statistics() if isinstance(part, Batcher) else part for part in parts]
    return BatchStatistics(
        sum(x.requests for x in each),
        sum(x.batches for x in each),
        sum(x.failed_batches for x in each),
        any(x.padding_differs for x in each),
    )


def share_statistics(module: Module, originals: Mapping[str, Batcher], *tallies: Tally) -> None:
    """Count the requests of a traced module in `tallies`, and in the programs that it calls.

    `originals` has the batcher that each copied op came from, by the name of the op's callee.
    """
    for batcher, callee in _batchers(module, module.exports).items():
        if original := originals.get(callee):
            batcher.counted_in = [original.copies, *original.counted_in]
        key, counting = object(), [*batcher.counted_in, *tallies]
        for tally in counting:
            tally[key] = batcher
        if counting:
            weakref.finalize(module.functions[callee], _retire, batcher, key, counting)


def _retire(batcher: Batcher, key: object, tallies: Iterable[Tally]) -> None:
    last = batcher.statistics()
    for tally in tallies:
        tally[key] = last


def _batchers(module: Module, names: list[str]) -> dict[Batcher, str]:
    """Those that these functions reach, each with the name of its callee."""
    return {
        batcher_of(module, op): op.attributes["callee"].name
        for function in module.bottom_up(names)
        for op in function.ops
        if op.definition is control.BATCH
    }
