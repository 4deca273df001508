"""Defines the `mlrt.*` ops: control flow, streams, futures, batching, queues, items and variables.

These are the *control ops*, which the runtime executes itself, as opposed to kernels. Each has a
type rule, attributes and effects (see `graph.Control`).

A type rule takes the operands' types, the attributes (with defaults filled in) and the module's
signatures. It returns the results' types, or raises RuleError. docs/text.md says what each op
means, and `mlrt.ir.interpreter` is the reference implementation.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias

from mlrt.ir.cells import VARIABLE
from mlrt.ir.graph import Control, Signature
from mlrt.ir.item_structure import item_builder
from mlrt_ops.core import dims, dtypes, types
from mlrt_ops.core.attributes import (
    FLOAT,
    FUNCTION,
    FUNCTIONS,
    INTS,
    STRING,
    STRINGS,
    Attributes,
    FunctionRef,
    at_least,
)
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
_MAX_FUTURES = 1_000_000  # In one op, so that a short file cannot exhaust memory.
MAX_DELAY_S = 86_400  # The longest that a request may wait for a batch to fill: a day.
EMIT_ORDER = "items"  # The ordering key of `mlrt.emit`.


CONTROLS: dict[str, Control] = {}


def _define(name: str, rule: Callable[..., Types], **fields: object) -> Control:
    """Register the op `mlrt.<name>`. `fields` are the other fields of `Control`."""
    control = CONTROLS[f"mlrt.{name}"] = Control(f"mlrt.{name}", rule, **fields)  # type: ignore[arg-type]
    return control


def _check_operands(operands: Types, expected: Sequence[Type | None]) -> None:
    """Check that the operands have the `expected` types, where None is any tensor or list."""
    if len(operands) != len(expected):
        noun = "operand" if len(expected) == 1 else "operands"
        raise RuleError(f"takes {len(expected)} {noun}, got {len(operands)}")
    for index, (operand, type) in enumerate(zip(operands, expected, strict=True)):
        matches = types.is_data(operand) if type is None else operand == type
        if not matches:
            raise RuleError(
                f"operand {index} must be {type or 'a tensor or a list'}, got {operand}"
            )


def _fixed_types_rule(expected: Sequence[Type | None], results: Types = ()) -> Callable[..., Types]:
    """Return the rule of an op with fixed operand and result types."""

    def rule(operands: Types, *_: object) -> Types:
        _check_operands(operands, expected)
        return results

    return rule


def _variadic_rule(expected: Type, results: Types = ()) -> Callable[..., Types]:
    """Return the rule of an op that takes any number of `expected`, with `results` for each."""

    def rule(operands: Types, *_: object) -> Types:
        _check_operands(operands, [expected] * len(operands))
        return [*results] * len(operands)

    return rule


def _check_selector(operands: Types, description: str, kinds: str) -> None:
    """Check that the first operand, which steers the op, is a tensor of a single element.

    That *selector* is a condition, a branch index or a trip count. `description` names it in
    errors, and `kinds` lists the NumPy dtype kinds that it may have.
    """
    if not operands:
        raise RuleError(f"needs {description} as its first operand")
    dtype = types.dtype_of(operands[0])
    sizes = types.shape_of(operands[0])
    if operands[0] != TENSOR and (
        dtype is None or dtype.kind not in kinds or any(dims.differ(size, 1) for size in sizes)
    ):
        raise RuleError(f"needs {description} of one element, got {operands[0]}")


def _signature(callee: FunctionRef, signatures: Signatures) -> Signature:
    if callee.name not in signatures:
        raise RuleError(f"there is no function @{callee.name}")
    return signatures[callee.name]


def check_call(arguments: Types, callee: Signature) -> tuple[bool, list[Type]]:
    """Check a call of `callee` with `arguments`. Raises RuleError if they can never fit.

    Returns whether the arguments are proved to fit, so that no run-time check is needed, and the
    result types in terms of the caller's dimensions.
    """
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


def _branch_results(
    arguments: Types, callees: Sequence[FunctionRef], signatures: Signatures
) -> Types:
    """Return the result types of calling any one of `callees` with `arguments`."""
    if not callees:
        raise RuleError("needs at least one branch")
    branches = [check_call(arguments, _signature(callee, signatures))[1] for callee in callees]
    if len(set(map(len, branches))) > 1:
        raise RuleError("the branches give different numbers of results")
    return [
        functools.reduce(types.join, alternatives) for alternatives in zip(*branches, strict=True)
    ]


def _call_rule(operands: Types, attributes: Attributes, signatures: Signatures) -> Types:
    return _branch_results(operands, [attributes["callee"]], signatures)


def _cond_rule(operands: Types, attributes: Attributes, signatures: Signatures) -> Types:
    _check_selector(operands, "an i1 condition", "b")
    return _branch_results(operands[1:], [attributes["then"], attributes["else"]], signatures)


def _case_rule(operands: Types, attributes: Attributes, signatures: Signatures) -> Types:
    _check_selector(operands, "an integer index", "iu")
    return _branch_results(operands[1:], attributes["branches"], signatures)


def _while_rule(operands: Types, attributes: Attributes, signatures: Signatures) -> Types:
    """Type a `while`, whose operands are the first condition and then the carried values."""
    _check_selector(operands, "an i1 condition", "b")
    body = _signature(attributes["body"], signatures)
    check_call(operands[1:], body)
    if len(body.results) != len(operands):
        raise RuleError(
            f"@{body.name} must return its {len(body.params)} carried values and then a "
            f"condition, but it returns {len(body.results)} values"
        )
    *carried, condition = (types.erase_dim_names(port.type) for port in body.results)
    check_call(carried, body)
    _check_selector([condition], f"@{body.name} to return last an i1 condition", "b")
    # A loop of no trips yields its operands, and any other yields what the body returned.
    return list(map(types.join, map(types.erase_dim_names, operands[1:]), carried))


def _check_resultless_call(arguments: Types, callee: Signature) -> None:
    if check_call(arguments, callee)[1]:
        raise RuleError(f"@{callee.name} must return nothing: pass it promises for its results")


def _async_rule(operands: Types, attributes: Attributes, signatures: Signatures) -> Types:
    _check_resultless_call(operands, _signature(attributes["callee"], signatures))
    return [HANDLE]


def _allocate_rule(operands: Types, attributes: Attributes, signatures: Signatures) -> Types:
    """Type an op that returns `num` promises, and then their futures in the same order."""
    _check_operands(operands, [])
    if attributes["num"] > _MAX_FUTURES:
        raise RuleError(f"allocates {attributes['num']} futures; the limit is {_MAX_FUTURES}")
    return [PROMISE] * attributes["num"] + [FUTURE] * attributes["num"]


def _cast_rule(operands: Types, *_: object) -> Types:
    _check_operands(operands, [None])
    return operands


def _split_loop_operands(operands: Types, carried: int) -> tuple[Types, Types]:
    """Return the carried values and the invariants after a concurrent loop's first operand."""
    if not 0 <= carried < len(operands):
        raise RuleError(f"cannot carry {carried} values with {len(operands)} operands")
    _check_operands(operands[1 : carried + 1], [None] * carried)
    if {PROMISE, HANDLE} & set(operands):
        raise RuleError("a promise or a handle is used once, so it cannot go to every iteration")
    return operands[1 : carried + 1], operands[carried + 1 :]


def _map_fn_rule(operands: Types, attributes: Attributes, signatures: Signatures) -> Types:
    """Type a `map_fn`, whose operands are a trip count, carried values and loop invariants.

    The results are the final carried values, and then a list for each result of the body.
    """
    _check_selector(operands, "an integer count", "iu")
    carried, invariants = _split_loop_operands(operands, attributes["carried"])
    body = _signature(attributes["body"], signatures)
    results = check_call([*[FUTURE, PROMISE] * len(carried), INDEX, *invariants], body)[1]
    if not all(types.is_tensor(result) or isinstance(result, ListType) for result in results):
        raise RuleError(f"@{body.name} may return only tensors and lists")
    return [
        *map(types.erase_dim_names, carried),
        *(ListType(types.erase_dim_names(row)) for row in results),
    ]


def _async_while_rule(operands: Types, attributes: Attributes, signatures: Signatures) -> Types:
    """Type an `async_while`, which returns a future for each carried value.

    The body takes a promise for the next condition, a future and a promise for each carried value,
    and then the loop invariants.
    """
    _check_selector(operands, "an i1 condition", "b")
    carried, invariants = _split_loop_operands(
        operands, len(operands) - 1 - attributes["invariants"]
    )
    body = _signature(attributes["body"], signatures)
    _check_resultless_call([PROMISE, *[FUTURE, PROMISE] * len(carried), *invariants], body)
    return [FUTURE] * len(carried)


def _try_rule(operands: Types, attributes: Attributes, signatures: Signatures) -> Types:
    _check_operands(operands, [None] * len(operands))
    if attributes["timeout"] is not None and not attributes["timeout"] >= 0:
        raise RuleError("the timeout must be zero or more seconds")
    results = _branch_results(operands, [attributes["callee"], attributes["fallback"]], signatures)
    if not all(map(types.is_data, results)):
        raise RuleError("its functions may return only tensors and lists")
    return results


def batch_axes(body: Signature, attributes: Attributes) -> tuple[int, ...]:
    """Return the batch axis of each parameter of a `batch_function`'s callee.

    -1 marks a parameter that is not batched, whose value all the requests in a batch must share.
    """
    axes: tuple[int, ...] | None = attributes["axes"]
    return (0,) * len(body.params) if axes is None else axes


def padded_axes(body: Signature, attributes: Attributes) -> dict[int, dict[int, str]]:
    """Return {parameter index: {axis: dimension name}} for the axes that `batch_function` pads."""
    by_parameter = {}
    axes = batch_axes(body, attributes)
    for index, (port, batch_axis) in enumerate(zip(body.params, axes, strict=True)):
        names = enumerate(map(dims.public_name, types.shape_of(port.type)))
        padded = {axis: name for axis, name in names if name and name in attributes["pad"]}
        if not padded:
            continue
        if batch_axis < 0 or batch_axis in padded:
            reason = "has no batch axis" if batch_axis < 0 else "has its batch there"
            raise RuleError(f"{min(padded.values())!r} cannot be padded: {port.name!r} {reason}")
        by_parameter[index] = padded
    return by_parameter


def check_batch_axes(body: Signature, axes: Sequence[int]) -> None:
    """Check that each batch axis has a variable size, which no other kind of axis shares."""
    if len(axes) != len(body.params):
        raise RuleError(f"needs an axis for each parameter of @{body.name}")
    batch_names: list[str | None] = []
    other_names: list[str | None] = []
    for port, batch_axis in zip(body.params, axes, strict=True):
        shape = types.shape_of(port.type)
        is_variable = 0 <= batch_axis < len(shape) and isinstance(shape[batch_axis], dims.Sym)
        if batch_axis != -1 and not is_variable:
            raise RuleError(
                f"axis {batch_axis} of {port.name!r}, a {port.type}, cannot hold a batch"
            )
        for axis, size in enumerate(shape):
            (batch_names if axis == batch_axis else other_names).append(dims.public_name(size))
    for name in batch_names:
        if name and name in other_names:
            raise RuleError(f"the batch's size, {name!r}, is also that of another axis")


def _batch_rule(operands: Types, attributes: Attributes, signatures: Signatures) -> Types:
    """Type a `batch_function`, which has the results of its callee.

    The operands are the callee's arguments, then a scalar fill for each padded parameter.
    """
    body = _signature(attributes["callee"], signatures)
    axes = batch_axes(body, attributes)
    check_batch_axes(body, axes)
    if not 0 <= attributes["max_delay"] <= MAX_DELAY_S:
        raise RuleError(f"max_delay must be from 0 to {MAX_DELAY_S} seconds")
    padded = padded_axes(body, attributes)
    padded_names = {name for names in padded.values() for name in names.values()}
    if unused := set(attributes["pad"]) - padded_names:
        raise RuleError(f"no parameter of @{body.name} has a dimension named {min(unused)!r}")
    fill_types = [TensorType(types.dtype_of(body.params[index].type), ()) for index in padded]  # type: ignore[arg-type]
    _check_operands(operands, [None] * (len(axes) + len(fill_types)))
    for fill, fill_type in zip(operands[len(axes) :], fill_types, strict=True):
        if not types.implies(fill, fill_type):
            raise RuleError(f"a fill must be a {fill_type}, got {fill}")
    _, results = check_call(operands[: len(axes)], body)
    if not all(map(types.is_tensor, results)):
        raise RuleError(f"@{body.name} may return only tensors")
    return results


def _dequeue_or_rule(operands: Types, *_: object) -> Types:
    """Type a `dequeue_or`, which returns an item or its default, and whether it got an item."""
    _check_operands(operands, [None])
    return [types.erase_dim_names(operands[0]), FLAG]


def _emit_rule(operands: Types, attributes: Attributes, signatures: Signatures) -> Types:
    _check_operands(operands, [None] * len(operands))
    item_builder(attributes["structure"], len(operands))
    return []


def _read_variable_rule(operands: Types, attributes: Attributes, signatures: Signatures) -> Types:
    _check_operands(operands, [])
    return [attributes["variable"].type]


def _assign_variable_rule(operands: Types, attributes: Attributes, signatures: Signatures) -> Types:
    _check_operands(operands, [None])
    cell = attributes["variable"]
    if not cell.mutable:
        raise RuleError(f"{cell} is not mutable")
    try:
        types.implies(operands[0], cell.type)
    except RuleError as error:
        raise RuleError(f"{cell}: {error}") from None
    return []


def _update_variable_rule(operands: Types, attributes: Attributes, signatures: Signatures) -> Types:
    """Type an atomic update, whose callee maps the old value and the operands to the new value."""
    _check_operands(operands, [None] * len(operands))
    type = attributes["variable"].type
    results = _branch_results([type, *operands], [attributes["callee"]], signatures)
    if len(results) != 1:
        raise RuleError(f"@{attributes['callee'].name} must return one tensor, the new value")
    _assign_variable_rule(results, attributes, signatures)
    return [type]


# Calling an attribute's kind with a `default` makes the attribute optional.
# A concurrent loop's `limit` is the most iterations in flight.
_ALLOCATE_ATTRIBUTES = {"num": at_least(0)}
_LOOP_ATTRIBUTES = {"body": FUNCTION, "limit": at_least(1)(default=32)}
_QUEUE_FIELDS = {
    "attributes": {"queue": STRING, "capacity": at_least(1)(default=None)},
    "order": "queues",
}

CALL = _define("call", _call_rule, attributes={"callee": FUNCTION})
COND = _define("cond", _cond_rule, attributes={"then": FUNCTION, "else": FUNCTION})
CASE = _define("case", _case_rule, attributes={"branches": FUNCTIONS})
WHILE = _define("while", _while_rule, attributes={"body": FUNCTION})
# A cast narrows a value's static type, with a run-time check. It never converts elements.
CAST = _define("cast", _cast_rule, checks_results=True)
ASYNC = _define("async", _async_rule, attributes={"callee": FUNCTION})
AWAIT_HANDLE = _define("await_handle", _fixed_types_rule([HANDLE]), barrier=True)
AWAIT_ALL_HANDLE = _define("await_all_handle", _variadic_rule(HANDLE), barrier=True)
ALLOCATE = _define("allocate_futures", _allocate_rule, attributes=_ALLOCATE_ATTRIBUTES)
SET_PROMISE = _define("promise", _fixed_types_rule([PROMISE, None]))
PROMISE_FUTURE = _define("promise_future", _fixed_types_rule([PROMISE, FUTURE]))
AWAIT = _define("await", _fixed_types_rule([FUTURE], [TENSOR]), checks_results=True)
AWAIT_ALL = _define("await_all", _variadic_rule(FUTURE, [TENSOR]), checks_results=True)
# A control future carries no value. It only orders the effects of two streams.
ALLOCATE_CONTROL = _define(
    "allocate_control_futures", _allocate_rule, attributes=_ALLOCATE_ATTRIBUTES
)
PROMISE_CONTROL = _define("promise_control", _fixed_types_rule([PROMISE]), barrier=True)
AWAIT_CONTROL = _define("await_control", _fixed_types_rule([FUTURE]), barrier=True)
AWAIT_ALL_CONTROL = _define("await_all_control", _variadic_rule(FUTURE), barrier=True)
MAP_FN = _define(
    "map_fn", _map_fn_rule, attributes={**_LOOP_ATTRIBUTES, "carried": at_least(0)(default=0)}
)
ASYNC_WHILE = _define(
    "async_while",
    _async_while_rule,
    attributes={**_LOOP_ATTRIBUTES, "invariants": at_least(0)(default=0)},
)
TRY = _define(
    "try_call",
    _try_rule,
    attributes={"callee": FUNCTION, "fallback": FUNCTION, "timeout": FLOAT(default=None)},
    waits=True,
)
BATCH = _define(
    "batch_function",
    _batch_rule,
    attributes={
        "callee": FUNCTION,
        "max_batch_size": at_least(1)(default=32),
        "max_delay": FLOAT(default=0.002),
        "axes": INTS(default=None),
        "pad": STRINGS(default=()),
        "assume_independent": STRINGS(default=()),
    },
    waits=True,
)
ENQUEUE = _define("enqueue", _fixed_types_rule([None]), waits=True, **_QUEUE_FIELDS)
DEQUEUE = _define(
    "dequeue", _fixed_types_rule([], [TENSOR]), checks_results=True, waits=True, **_QUEUE_FIELDS
)
DEQUEUE_OR = _define("dequeue_or", _dequeue_or_rule, waits=True, **_QUEUE_FIELDS)
CLOSE_QUEUE = _define("close_queue", _fixed_types_rule([]), **_QUEUE_FIELDS)
# An emit waits only for a caller who is behind, so it is not one that `waits`. That would give it
# a stream of its own, in which an error of a later op could overtake its item.
EMIT = _define("emit", _emit_rule, attributes={"structure": STRING(default=None)}, order=EMIT_ORDER)
READ_VARIABLE = _define("read_variable", _read_variable_rule, attributes={"variable": VARIABLE})
ASSIGN_VARIABLE = _define(
    "assign_variable", _assign_variable_rule, attributes={"variable": VARIABLE}
)
UPDATE_VARIABLE = _define(
    "update_variable", _update_variable_rule, attributes={"variable": VARIABLE, "callee": FUNCTION}
)
WRITES = (ASSIGN_VARIABLE, UPDATE_VARIABLE)


def selector_value(value: object, kinds: str) -> int:
    """Return the run-time value of a condition (`kinds` is "b"), an index or a count ("iu")."""
    if getattr(value, "size", 0) != 1 or value.dtype.kind not in kinds:  # type: ignore[attr-defined]
        description = "an i1 condition" if kinds == "b" else "an integer"
        raise RuleError(f"needs {description} of one element, got {types.type_of(value)}")
    return int(value.item())  # type: ignore[attr-defined]


def branch_index(value: object, count: int) -> int:
    """Return the run-time index of an `mlrt.case` that has `count` branches."""
    index = selector_value(value, "iu")
    if not 0 <= index < count:
        raise IndexError(f"index {index} is out of range for {count} branches")
    return index
