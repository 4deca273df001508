"""The control ops, `mlrt.*`: their operands, results and effects. docs/text.md gives meanings."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias

from mlrt.ir.cells import VARIABLE
from mlrt.ir.graph import Control, Signature
from mlrt_ops.core import dims, dtypes, types
from mlrt_ops.core.attributes import (
    FLOAT,
    FUNCTION,
    FUNCTIONS,
    INTS,
    STRING,
    STRINGS,
    Attributes,
    at_least,
)
from mlrt_ops.core.attributes import FunctionRef as Ref
from mlrt_ops.core.dims import Dim
from mlrt_ops.core.types import (
    FUTURE,
    HANDLE,
    PROMISE,
    TENSOR,
    ListType,
    RuleError,
    TensorType,
    Type,
)

Types: TypeAlias = Sequence[Type]
Signatures: TypeAlias = Mapping[str, Signature]

INDEX = TensorType(dtypes.I64, ())
FLAG = TensorType(dtypes.BOOL, ())
_MAX_FUTURES = 1_000_000
MAX_DELAY_S = 86_400


CONTROLS: dict[str, Control] = {}


def _define(name: str, rule: Callable[..., Types], **facts: object) -> Control:
    control = CONTROLS[f"mlrt.{name}"] = Control(f"mlrt.{name}", rule, **facts)  # type: ignore[arg-type]
    return control


def _expect(operands: Types, wanted: Sequence[Type | None]) -> None:
    """None stands for any tensor or list."""
    if len(operands) != len(wanted):
        raise RuleError(
            f"takes {len(wanted)} operand{'s' * (len(wanted) != 1)}, got {len(operands)}"
        )
    for index, (got, want) in enumerate(zip(operands, wanted, strict=True)):
        if not (types.is_data(got) if want is None else got == want):
            raise RuleError(f"operand {index} must be {want or 'a tensor or a list'}, got {got}")


def _fixed(wanted: Sequence[Type | None], results: Types = ()) -> Callable[..., Types]:
    def rule(operands: Types, *_: object) -> Types:
        _expect(operands, wanted)
        return results

    return rule


def _all(wanted: Type, results: Types = ()) -> Callable[..., Types]:
    return lambda operands, *_: _fixed([wanted] * len(operands), [*results] * len(operands))(
        operands
    )


def _selector(operands: Types, what: str, kinds: str) -> None:
    """The first operand must be a single element, whose dtype is of one of `kinds`."""
    if not operands:
        raise RuleError(f"needs {what} as its first operand")
    dtype = types.dtype_of(operands[0])
    sizes = getattr(operands[0], "shape", ())
    if operands[0] != TENSOR and (
        dtype is None or dtype.kind not in kinds or any(dims.differ(size, 1) for size in sizes)
    ):
        raise RuleError(f"needs {what} of one element, got {operands[0]}")


def _signature(callee: Ref, signatures: Signatures) -> Signature:
    if callee.name not in signatures:
        raise RuleError(f"there is no function @{callee.name}")
    return signatures[callee.name]


def match(arguments: Types, callee: Signature) -> tuple[bool, list[Type]]:
    """Whether the arguments fit `callee` in every run, and its results as the caller sees them."""
    if len(arguments) != len(callee.params):
        raise RuleError(
            f"@{callee.name} takes {len(callee.params)} arguments, got {len(arguments)}"
        )
    sizes: dict[str, Dim] = {}
    proved = True
    for argument, port in zip(arguments, callee.params, strict=True):
        try:
            proved &= types.implies(argument, port.type, sizes)
        except RuleError as error:
            raise RuleError(f"parameter {port.name!r} of @{callee.name}: {error}") from None
    translate = functools.partial(dims.substitute, sizes=sizes)
    return proved, [types.map_dims(port.type, translate) for port in callee.results]


def _one_of(arguments: Types, callees: Sequence[Ref], signatures: Signatures) -> Types:
    if not callees:
        raise RuleError("needs at least one branch")
    branches = [match(arguments, _signature(callee, signatures))[1] for callee in callees]
    if len(set(map(len, branches))) > 1:
        raise RuleError("the branches give different numbers of results")
    return [functools.reduce(types.either, each) for each in zip(*branches, strict=True)]


def _call(operands: Types, given: Attributes, signatures: Signatures) -> Types:
    return _one_of(operands, [given["callee"]], signatures)


def _cond(operands: Types, given: Attributes, signatures: Signatures) -> Types:
    _selector(operands, "an i1 condition", "b")
    return _one_of(operands[1:], [given["then"], given["else"]], signatures)


def _case(operands: Types, given: Attributes, signatures: Signatures) -> Types:
    _selector(operands, "an integer index", "iu")
    return _one_of(operands[1:], given["branches"], signatures)


def _while(operands: Types, given: Attributes, signatures: Signatures) -> Types:
    _selector(operands, "an i1 condition", "b")
    body = _signature(given["body"], signatures)
    match(operands[1:], body)
    if len(body.results) != len(operands):
        raise RuleError(
            f"@{body.name} must return its {len(body.params)} carried values and then a "
            f"condition, but it returns {len(body.results)} values"
        )
    *carried, condition = (types.anonymous(port.type) for port in body.results)
    match(carried, body)
    _selector([condition], f"@{body.name} to return last an i1 condition", "b")
    # A loop of no trips yields its operands, and any other yields what the body returned.
    return list(map(types.either, map(types.anonymous, operands[1:]), carried))


def _resultless(arguments: Types, callee: Signature) -> None:
    if match(arguments, callee)[1]:
        raise RuleError(f"@{callee.name} must return nothing: pass it promises for its results")


def _async(operands: Types, given: Attributes, signatures: Signatures) -> Types:
    _resultless(operands, _signature(given["callee"], signatures))
    return [HANDLE]


def _allocate(operands: Types, given: Attributes, signatures: Signatures) -> Types:
    _expect(operands, [])
    if given["num"] > _MAX_FUTURES:
        raise RuleError(f"allocates {given['num']} futures; the limit is {_MAX_FUTURES}")
    return [PROMISE] * given["num"] + [FUTURE] * given["num"]


def _cast(operands: Types, *_: object) -> Types:
    _expect(operands, [None])
    return operands


def _split(operands: Types, carried: int) -> tuple[Types, Types]:
    """The carried values and the invariants that follow a concurrent loop's first operand."""
    if not 0 <= carried < len(operands):
        raise RuleError(f"cannot carry {carried} values with {len(operands)} operands")
    _expect(operands[1 : carried + 1], [None] * carried)
    if {PROMISE, HANDLE} & set(operands):
        raise RuleError("a promise or a handle is used once, so it cannot go to every iteration")
    return operands[1 : carried + 1], operands[carried + 1 :]


def _map_fn(operands: Types, given: Attributes, signatures: Signatures) -> Types:
    _selector(operands, "an integer count", "iu")
    carried, invariants = _split(operands, given["carried"])
    body = _signature(given["body"], signatures)
    results = match([*[FUTURE, PROMISE] * len(carried), INDEX, *invariants], body)[1]
    if not all(types.is_tensor(result) or isinstance(result, ListType) for result in results):
        raise RuleError(f"@{body.name} may return only tensors and lists")
    return [*map(types.anonymous, carried), *(ListType(types.anonymous(r)) for r in results)]


def _async_while(operands: Types, given: Attributes, signatures: Signatures) -> Types:
    _selector(operands, "an i1 condition", "b")
    carried, invariants = _split(operands, len(operands) - 1 - given["invariants"])
    body = _signature(given["body"], signatures)
    _resultless([PROMISE, *[FUTURE, PROMISE] * len(carried), *invariants], body)
    return [FUTURE] * len(carried)


def _try(operands: Types, given: Attributes, signatures: Signatures) -> Types:
    _expect(operands, [None] * len(operands))
    if given["timeout"] is not None and not given["timeout"] >= 0:
        raise RuleError("the timeout must be zero or more seconds")
    results = _one_of(operands, [given["callee"], given["fallback"]], signatures)
    if not all(map(types.is_data, results)):
        raise RuleError("its functions may return only tensors and lists")
    return results


def batch_axes(body: Signature, given: Attributes) -> tuple[int, ...]:
    """The batch axis of each parameter; -1 for one that the requests of a batch must share."""
    axes: tuple[int, ...] | None = given["axes"]
    return (0,) * len(body.params) if axes is None else axes


def padded_axes(body: Signature, given: Attributes) -> dict[int, dict[int, str]]:
    """For each parameter that takes a fill, its padded axes and their names."""
    found = {}
    for index, (port, rows) in enumerate(zip(body.params, batch_axes(body, given), strict=True)):
        sizes = enumerate(map(dims.public_name, getattr(port.type, "shape", ())))
        if padded := {axis: name for axis, name in sizes if name and name in given["pad"]}:
            if rows < 0 or rows in padded:
                why = "has no batch axis" if rows < 0 else "has its batch there"
                raise RuleError(f"{min(padded.values())!r} cannot be padded: {port.name!r} {why}")
            found[index] = padded
    return found


def _batch(operands: Types, given: Attributes, signatures: Signatures) -> Types:
    body = _signature(given["callee"], signatures)
    axes = batch_axes(body, given)
    if len(axes) != len(body.params) or max(axes, default=-1) < 0:
        raise RuleError(f"needs an axis for each parameter of @{body.name}, and not -1 for all")
    for port, axis in zip(body.params, axes, strict=True):
        shape = getattr(port.type, "shape", ())
        if axis != -1 and not (0 <= axis < len(shape) and isinstance(shape[axis], dims.Sym)):
            raise RuleError(f"axis {axis} of {port.name!r}, a {port.type}, cannot hold a batch")
    sizes = [
        (dims.public_name(size), at == axis)
        for port, axis in zip(body.params, axes, strict=True)
        for at, size in enumerate(getattr(port.type, "shape", ()))
    ]
    for name, is_batch in sizes:
        if name and is_batch and (name, False) in sizes:
            raise RuleError(f"the batch's size, {name!r}, is also that of another axis")
    if not 0 <= given["max_delay"] <= MAX_DELAY_S:
        raise RuleError(f"max_delay must be from 0 to {MAX_DELAY_S} seconds")
    padded = padded_axes(body, given)
    if unused := set(given["pad"]).difference(*(each.values() for each in padded.values())):
        raise RuleError(f"no parameter of @{body.name} has a dimension named {min(unused)!r}")
    fills = [TensorType(types.dtype_of(body.params[index].type), ()) for index in padded]  # type: ignore[arg-type]
    _expect(operands, [None] * (len(axes) + len(fills)))
    for got, wanted in zip(operands[len(axes) :], fills, strict=True):
        if not types.implies(got, wanted):
            raise RuleError(f"a fill must be a {wanted}, got {got}")
    results = match(operands[: len(axes)], body)[1]
    if not all(map(types.is_tensor, results)):
        raise RuleError(f"@{body.name} may return only tensors")
    return results


def _dequeue_or(operands: Types, *_: object) -> Types:
    _expect(operands, [None])
    return [types.anonymous(operands[0]), FLAG]


def _read(operands: Types, given: Attributes, signatures: Signatures) -> Types:
    _expect(operands, [])
    return [given["variable"].type]


def _assign(operands: Types, given: Attributes, signatures: Signatures) -> Types:
    _expect(operands, [None])
    cell = given["variable"]
    if not cell.mutable:
        raise RuleError(f"{cell} is not mutable")
    try:
        types.implies(operands[0], cell.type)
    except RuleError as error:
        raise RuleError(f"{cell}: {error}") from None
    return []


def _update(operands: Types, given: Attributes, signatures: Signatures) -> Types:
    _expect(operands, [None] * len(operands))
    type = given["variable"].type
    results = _one_of([type, *operands], [given["callee"]], signatures)
    if len(results) != 1:
        raise RuleError(f"@{given['callee'].name} must return one tensor, the new value")
    _assign(results, given, signatures)
    return [type]


_NUM = {"num": at_least(0)}
_LOOP = {"body": FUNCTION, "limit": at_least(1)(32)}
_QUEUE = {"attributes": {"queue": STRING, "capacity": at_least(1)(None)}, "order": "queues"}

CALL = _define("call", _call, attributes={"callee": FUNCTION})
COND = _define("cond", _cond, attributes={"then": FUNCTION, "else": FUNCTION})
CASE = _define("case", _case, attributes={"branches": FUNCTIONS})
WHILE = _define("while", _while, attributes={"body": FUNCTION})
CAST = _define("cast", _cast, receives=True)
ASYNC = _define("async", _async, attributes={"callee": FUNCTION})
AWAIT_HANDLE = _define("await_handle", _fixed([HANDLE]), barrier=True)
AWAIT_ALL_HANDLE = _define("await_all_handle", _all(HANDLE), barrier=True)
ALLOCATE = _define("allocate_futures", _allocate, attributes=_NUM)
SET_PROMISE = _define("promise", _fixed([PROMISE, None]))
PROMISE_FUTURE = _define("promise_future", _fixed([PROMISE, FUTURE]))
AWAIT = _define("await", _fixed([FUTURE], [TENSOR]), receives=True)
AWAIT_ALL = _define("await_all", _all(FUTURE, [TENSOR]), receives=True)
ALLOCATE_CONTROL = _define("allocate_control_futures", _allocate, attributes=_NUM)
PROMISE_CONTROL = _define("promise_control", _fixed([PROMISE]), barrier=True)
AWAIT_CONTROL = _define("await_control", _fixed([FUTURE]), barrier=True)
AWAIT_ALL_CONTROL = _define("await_all_control", _all(FUTURE), barrier=True)
MAP_FN = _define("map_fn", _map_fn, attributes={**_LOOP, "carried": at_least(0)(0)})
ASYNC_WHILE = _define(
    "async_while", _async_while, attributes={**_LOOP, "invariants": at_least(0)(0)}
)
TRY = _define(
    "try_call",
    _try,
    attributes={"callee": FUNCTION, "fallback": FUNCTION, "timeout": FLOAT(None)},
    waits=True,
)
BATCH = _define(
    "batch_function",
    _batch,
    attributes={
        "callee": FUNCTION,
        "max_batch_size": at_least(1)(32),
        "max_delay": FLOAT(0.002),
        "axes": INTS(None),
        "pad": STRINGS(()),
        "assume_independent": STRINGS(()),
    },
    waits=True,
)
ENQUEUE = _define("enqueue", _fixed([None]), waits=True, **_QUEUE)
DEQUEUE = _define("dequeue", _fixed([], [TENSOR]), receives=True, waits=True, **_QUEUE)
DEQUEUE_OR = _define("dequeue_or", _dequeue_or, waits=True, **_QUEUE)
CLOSE_QUEUE = _define("close_queue", _fixed([]), **_QUEUE)
READ_VARIABLE = _define("read_variable", _read, attributes={"variable": VARIABLE})
ASSIGN_VARIABLE = _define("assign_variable", _assign, attributes={"variable": VARIABLE})
UPDATE_VARIABLE = _define(
    "update_variable", _update, attributes={"variable": VARIABLE, "callee": FUNCTION}
)
WRITES = (ASSIGN_VARIABLE, UPDATE_VARIABLE)


def selector_value(value: object, kinds: str) -> int:
    """The run-time value of a condition (`kinds` is "b") or of an index or a count ("iu")."""
    if getattr(value, "size", 0) != 1 or value.dtype.kind not in kinds:  # type: ignore[attr-defined]
        what = "an i1 condition" if kinds == "b" else "an integer"
        raise RuleError(f"needs {what} of one element, got {types.type_of(value)}")
    return int(value.item())  # type: ignore[attr-defined]


def branch_index(value: object, count: int) -> int:
    index = selector_value(value, "iu")
    if not 0 <= index < count:
        raise IndexError(f"index {index} is out of range for {count} branches")
    return index
