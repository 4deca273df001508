"""Follows a pure function, for operands of one layout, and drafts the tape that does its work.

Whatever follows from shapes and constants is settled here: sizes, branches, and how often a loop
repeats. Whatever depends on the data in any other way, or would fail, declines the tape.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import attrs
import numpy as np

from mlrt.ir import control
from mlrt.ir.graph import Module, Op, Value
from mlrt.plan.listings import Line, Listing
from mlrt_ops.core import dims, types
from mlrt_ops.core.attributes import with_defaults
from mlrt_ops.core.scalar_expr import Unsupported
from mlrt_ops.core.threads import check_cancelled
from mlrt_ops.core.types import ListType, OptionalType, RuleError, TensorType, Type
from mlrt_ops.cpu.commands import CommandList
from mlrt_ops.cpu.emitter import CpuEmitter
from mlrt_ops.lowering import data_movement, groups
from mlrt_ops.lowering.errors import NotNative
from mlrt_ops.lowering.views import View

MAX_LINES, MAX_DEPTH, MAX_TRIPS = 20_000, 32, 8192
_UNROLLED = 2


@attrs.frozen
class _Items:
    """A tensor list. Each part has some of the items along its first axis."""

    parts: tuple[View, ...]
    carried: int | None = None  # In a loop: the position of the list that `parts` are added to.


class Drafter:
    def __init__(self, module: Module, listing: Callable[[str], Listing], cancel_flag: Any) -> None:
        self._module, self._listing, self._halt = module, listing, cancel_flag
        self.draft = CpuEmitter()
        self.commands = CommandList()  # Set by `draft_of`.
        self.variables: dict[object, View] = {}
        self.origins: list[tuple[Op, int]] = []  # Each line that is followed, and its runs.
        self.efforts: dict[int, groups.NumpyCost] = {}
        self.entries: Counter[str] = Counter()
        self.kernels, self.compute_ns = 0, 0.0  # Without a tape.
        self._depth, self._trips = 0, 1

    def function(self, name: str, arguments: Sequence[Any]) -> list[Any]:
        signature, code = self._module.functions[name].signature, self._listing(name)
        self._depth += 1
        self.entries[name] += self._trips
        if self._depth > MAX_DEPTH or len(self.origins) + len(code.lines) > MAX_LINES:
            raise NotNative("it has too many ops or nested calls")
        sizes: dict[str, Any] = {}
        for argument, port in zip(arguments, signature.params, strict=True):
            _check(argument, port.type, sizes)
        values: dict[Value, Any] = {
            **code.constants,
            **dict(zip(code.params, arguments, strict=True)),
        }
        for line in code.lines:
            check_cancelled(self._halt)
            self.draft.origin = len(self.origins)
            self.origins.append((line.op, self._trips))
            operands = [values[value] for value in line.operands]
            if line.group is None:
                values.update(
                    zip(line.results, self._control(line.op, operands, sizes), strict=True)
                )
            else:
                values[line.results[0]] = self._kernel(line, operands)
        results = [values[value] for value in code.returns]
        for result, port in zip(results, signature.results, strict=True):
            _check(result, port.type, sizes)
        self._depth -= 1
        return results

    def _kernel(self, line: Line, operands: list[Any]) -> Any:
        assert line.group is not None
        self.kernels += len(line.group.members) * self._trips
        if container := _CONTAINERS.get(line.op.name):
            return container(self.draft, *operands, **line.op.attributes)
        if not all(type(x) is View for x in operands):
            raise NotNative(f"{line.op.name} takes a list or an optional")
        result, effort = groups.lower(self.draft, line.group, operands)
        self.compute_ns += effort.ns * self._trips
        self.efforts[self.draft.origin] = effort
        return result

    def _control(self, op: Op, operands: list[Any], sizes: dict[str, Any]) -> list[Any]:
        given = with_defaults(op.attributes, op.definition.attributes)
        if op.definition is control.CAST:
            _check(operands[0], op.results[0].type, sizes)
            return operands
        if op.definition is control.READ_VARIABLE:
            return [self.variables[given["variable"]]]
        if op.definition is control.CALL:
            return self.function(given["callee"].name, operands)
        selector, *rest = operands
        if op.definition is control.COND:
            return self.function(given["then" if _settled(selector, "b") else "else"].name, rest)
        if op.definition is control.CASE:
            if not 0 <= (index := _settled(selector, "iu")) < len(given["branches"]):
                raise NotNative("its branch index is out of range")
            return self.function(given["branches"][index].name, rest)
        body = given["body"].name
        trips = _settled(selector, "b") and _count_trips(self._listing(body), rest)
        if trips > _UNROLLED:
            return self._loop(body, rest, trips)
        for _ in range(trips):
            rest = self.function(body, rest)[:-1]
        return rest

    def _loop(self, body: str, initial: list[Any], trips: int) -> list[Any]:
        """Carried tensors get buffers of their own, and lists grow in place."""
        draft, code = self.draft, self._listing(body)
        if self._trips > 1 or any(x is None for x in initial):
            raise NotNative("it has a nested loop, or one that carries an empty optional")
        carried = list(initial)
        changing = [at for at, param in enumerate(code.params) if code.returns[at] is not param]
        tensors = [at for at in changing if not isinstance(initial[at], _Items)]
        with draft.loop(trips, [initial[at] for at in tensors]) as loop:
            variables = dict(zip(tensors, loop.variables, strict=True))
            for at in changing:
                carried[at] = variables.get(at) or _Items((), at)
            self._trips = trips
            *returned, _ = self.function(body, carried)
            self._trips, draft.origin = 1, len(self.origins) - 1
            for at in changing:
                old, new = carried[at], returned[at]
                if isinstance(old, _Items):
                    if not isinstance(new, _Items) or new.carried != at:
                        raise NotNative("its loop replaces a list")
                    added = [loop.concatenate_trips(_joined(draft, new.parts))] if new.parts else []
                    carried[at] = _Items((*initial[at].parts, *added))
                elif type(new) is View:
                    loop.update(old, new)
                else:
                    raise NotNative("its loop replaces a tensor by a list or an optional")
        return carried


def _check(x: Any, declared: Type, sizes: dict[str, Any]) -> None:
    if isinstance(declared, OptionalType):
        return None if x is None else _check(x, declared.element, {})
    if isinstance(x, _Items) and isinstance(declared, ListType):
        for part in x.parts:
            _check(part.index(0, 0), declared.element, {})
        return
    try:
        if type(x) is View and types.implies(
            TensorType(x.dtype, x.shape), types.public(declared), sizes
        ):
            return
    except RuleError:
        pass
    raise NotNative(f"a value does not fit its declared type, {declared}")


def _settled(x: Any, kinds: str) -> int:
    if type(x) is not View or not x.is_constant or x.size != 1 or x.dtype.kind not in kinds:
        raise NotNative("a branch or a loop depends on the data")
    return int(x.value.item())


def _count_trips(body: Listing, initial: Sequence[Any]) -> int:
    """Runs just the part of the body that its condition depends on, which must be scalars."""
    needed, size = {body.returns[-1]}, 0
    while size < len(needed):
        size = len(needed)
        for line in reversed(body.lines):
            needed.update(() if needed.isdisjoint(line.results) else line.operands)
        needed.update(r for p, r in zip(body.params, body.returns, strict=False) if p in needed)
    lines = [line for line in body.lines if not needed.isdisjoint(line.results)]
    given = {**body.constants, **dict(zip(body.params, initial, strict=True))}
    given = {value: x for value, x in given.items() if value in needed}
    small = all(dims.static_size(getattr(v.type, "shape", (dims.UNKNOWN,))) == 1 for v in needed)
    if not (small and all(line.group and line.group.is_pure for line in lines)):
        raise NotNative("its trip count depends on more than scalars")
    if not all(type(x) is View and x.is_constant for x in given.values()):
        raise NotNative("its trip count depends on the data")
    values = {value: x.value for value, x in given.items()}
    runs = [
        (line, line.group.link_numpy([v.type for v in line.operands]))
        for line in lines
        if line.group
    ]
    updates = [(p, r) for p, r in zip(body.params, body.returns, strict=False) if p in needed]
    try:
        for trips in range(1, MAX_TRIPS + 1):
            for line, run in runs:
                values[line.results[0]] = run(*[values[value] for value in line.operands])
            if not control.selector_value(values[body.returns[-1]], "b"):
                return trips
            values.update([(param, values[returned]) for param, returned in updates])
    except Exception:
        pass
    raise NotNative(f"its loop fails, or has over {MAX_TRIPS} trips")


def _joined(draft: CpuEmitter, parts: Sequence[View]) -> View:
    if len({(x.dtype, x.shape[1:]) for x in parts}) != 1 or not all(x.size for x in parts):
        raise NotNative("its list is empty, or has items of different shapes")
    shape = (sum(x.shape[0] for x in parts), *parts[0].shape[1:])
    return data_movement.concatenate(draft, shape, *parts, axis=0)


def _append(draft: CpuEmitter, items: Any, *added: Any, **_: Any) -> _Items:
    if not isinstance(items, _Items) or not all(type(x) is View for x in added):
        raise NotNative("its list holds more than tensors")
    parts = (x.as_strided((1, *x.shape), (0, *x.strides)) for x in added)
    return _Items((*items.parts, *parts), items.carried)


def _stack(draft: CpuEmitter, items: Any, *empty: Any, axis: int = 0) -> View:
    if not isinstance(items, _Items) or items.carried is not None:
        raise NotNative("it stacks a list inside the loop that builds it")
    whole = _joined(draft, items.parts)
    order = list(range(1, rank := len(whole.shape)))
    if not -rank <= axis < rank:
        raise NotNative("its stacking axis is out of range")
    order.insert(axis % rank, 0)
    return whole.transpose(order)


def _content(draft: CpuEmitter, *choices: Any) -> Any:
    for choice in choices:
        if choice is not None:
            return choice
    raise NotNative("it reads an empty optional")


_CONTAINERS: dict[str, Callable[..., Any]] = {
    "mlrt.list": lambda draft, *items, **_: _append(draft, _Items(()), *items),
    "mlrt.list_append": _append,
    "mlrt.list_stack": _stack,
    "mlrt.optional": lambda draft, content=None, **_: content,
    "mlrt.optional_has": lambda draft, content: View.of(np.bool_(content is not None)),
    "mlrt.optional_get": _content,
}


def draft_of(
    module: Module,
    listing: Callable[[str], Listing],
    name: str,
    operands: Sequence[View],
    cells: Sequence[object],
    cancel_flag: Any,
) -> tuple[Drafter, list[View | int]]:
    """The last operands are the values of `cells`. A result is a view, or an operand's position."""
    drafter, code = Drafter(module, listing, cancel_flag), listing(name)
    count = len(code.params)
    drafter.variables = dict(zip(cells, operands[count:], strict=True))
    results: list[View | int] = []
    try:
        found = drafter.function(name, operands[:count])
        drafter.draft.origin = len(drafter.origins) - 1
        slot = len(operands)
        for value, x in zip(code.returns, found, strict=True):
            if value in code.params:
                results.append(code.params.index(value))
            elif type(x) is View:
                results.append(drafter.draft.output(x, slot))
                slot += 1
            else:
                raise NotNative("it returns a list or an optional")
    except Unsupported as error:
        raise NotNative(error.reason) from None
    drafter.commands = drafter.draft.finish()
    return drafter, results
