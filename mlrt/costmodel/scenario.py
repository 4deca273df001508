"""What a prediction is told (op times and trip counts), and what it has to assume.

`make_scenario` resolves the `times` and `trips` arguments of `mlrt.cost`, whose keys are names or
glob patterns, to the ops of one program.
"""

from __future__ import annotations

import difflib
import fnmatch
import numbers
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import attrs

from mlrt.costmodel.variation import Variation
from mlrt.errors import InputError, escape_controls
from mlrt.ir import control
from mlrt.ir.graph import Op
from mlrt.ir.op_ids import OpId
from mlrt_ops.core.dtypes import Array
from mlrt_ops.core.types import Type

# What is known of one result: its value, or its type with some or all sizes, or nothing.
ResultHint: TypeAlias = Array | Type | None

LOOPS = (control.WHILE, control.MAP_FN, control.ASYNC_WHILE)
_MAX_TRIPS = 10**12
_MAX_SECONDS = 1e9
_NS_PER_UNIT = {"ns": 1, "us": 1e3, "\N{MICRO SIGN}s": 1e3, "ms": 1e6, "s": 1e9}
# A duration such as "5ms", or a factor such as "0.5x".
_TIME = re.compile(rf"((?:\d{{1,9}}(?:\.\d*)?|\.\d+)(?:e-?\d)?) ?(x|{'|'.join(_NS_PER_UNIT)})")


@attrs.frozen
class Assumption:
    """Something that a prediction took to be true of one op, and reports to the user."""

    location: str
    name: str  # The op's name.
    what: str  # The rest of a sentence about the op, such as "makes 10 trips".
    option: str = ""  # The option that overrides the assumption, if there is one.


class TimeOverride(NamedTuple):
    """A given or measured time for an op: `factor` times its predicted time, plus `fixed_ns`."""

    factor: float = 1
    fixed_ns: float = 0

    def of(self, ns: float) -> float:
        return ns * self.factor + self.fixed_ns


@attrs.frozen
class Scenario:
    """What is known of a call from outside its program: the user's what-ifs, or a profile."""

    times: Mapping[OpId, TimeOverride] = attrs.Factory(dict)
    trips: Mapping[OpId, int] = attrs.Factory(dict)
    # How often a real call ran each op, and how often it entered each function, by name.
    measured_counts: Mapping[OpId | str, int] = attrs.Factory(dict)
    # For an op with open results (see `open_results`): each result of each of its runs. If the op
    # is simulated more often than that, the runs are used again.
    results: Mapping[OpId, Sequence[Sequence[ResultHint]]] = attrs.Factory(dict)
    batches: bool = True  # If not, each batched function runs as a plain one.
    measured_times: Mapping[OpId, TimeOverride] = attrs.Factory(dict)  # `times` apply on top.
    variation: Variation | None = None  # If a profile has measured how calls differ.

    def overrides(self, op_id: OpId) -> list[TimeOverride]:
        """Return the changes to an op's predicted time, in the order in which they apply."""
        return [times[op_id] for times in (self.measured_times, self.times) if op_id in times]

    def time(self, op_id: OpId, ns: float) -> float:
        """Return the time in this scenario of an op that is predicted to take `ns`."""
        for override in self.overrides(op_id):
            ns = override.of(ns)
        return ns

    def on_top_of(self, measured: Scenario, op_ids: Iterable[OpId]) -> Scenario:
        """Return this scenario, with what a profile has `measured` wherever it says nothing.

        `op_ids` may be of a batched copy of the program, in which one function has another name.
        """
        namesakes = defaultdict(list)
        for op_id in op_ids:
            namesakes[attrs.evolve(op_id, function="")].append(op_id)

        def renamed(by_op: Mapping[Any, Any]) -> dict[Any, Any]:
            pairs = (
                (namesake, value)
                for op_id, value in by_op.items()
                if isinstance(op_id, OpId)
                for namesake in namesakes[attrs.evolve(op_id, function="")]
            )
            return dict(pairs) | dict(by_op)

        given = {
            op: runs for op, runs in self.results.items() if any(x is not None for x in runs[0])
        }
        return attrs.evolve(
            self,
            measured_times=renamed(measured.measured_times),
            measured_counts=renamed(measured.measured_counts),
            results=renamed(measured.results) | given,
            variation=measured.variation,
        )


def make_scenario(
    op_ids: Mapping[Op, OpId], times: Mapping[str, str | float], trips: Mapping[str, int]
) -> Scenario:
    """Resolve the user's what-ifs. Raises InputError for a bad value, or a key with no match."""
    for option, value in (("times", times), ("trips", trips)):
        if not isinstance(value, Mapping):
            raise InputError(
                f'{option} must be a dict, whose key may be "*", not {type(value).__name__}'
            )
    kernels = {op: op_id for op, op_id in op_ids.items() if op_id.kind in ("computes", "waits")}
    loops = {op: op_id for op, op_id in op_ids.items() if op.definition in LOOPS}
    time_overrides = {
        op_id: _parse_time(pattern, time)
        for pattern, time in times.items()
        for op_id in _require_ops(pattern, kernels, "kernel")
    }
    trip_counts = {
        op_id: _check_trips(pattern, count)
        for pattern, count in trips.items()
        for op_id in _require_ops(pattern, loops, "loop")
    }
    return Scenario(time_overrides, trip_counts)


def _parse_time(pattern: str, time: str | float) -> TimeOverride:
    """Parse a number of seconds, or a string that `_TIME` matches."""
    if (
        isinstance(time, numbers.Real)
        and not isinstance(time, bool)
        and 0 <= float(time) < _MAX_SECONDS
    ):
        return TimeOverride(factor=0, fixed_ns=float(time) * 1e9)
    if not (match := _TIME.fullmatch(str(time).strip().lower())):
        raise InputError(
            f"the time for {pattern!r} must be a duration such as 5ms, or a factor such as 0.5x "
            f"(twice as fast), not {time!r}"
        )
    number, unit = float(match[1]), match[2]
    if unit == "x":
        return TimeOverride(factor=number)
    return TimeOverride(factor=0, fixed_ns=number * _NS_PER_UNIT[unit])


def _check_trips(pattern: str, count: int) -> int:
    if not (isinstance(count, numbers.Integral) and 0 <= count <= _MAX_TRIPS):
        raise InputError(f"the trips for {pattern!r} must be from 0 to 10**12, not {count!r}")
    return int(count)


def _names_of(op: Op) -> Iterator[str]:
    """Yield the names by which the user may refer to `op`. Some may be empty."""
    location = op.location
    yield from (op.name, op.name.partition(".")[2], location.node, str(location))
    if location.line:
        yield f"{location.file}:{location.line}"
    for callee in op.callees():
        yield from (callee, f"@{callee}")


def _by_name(candidates: Mapping[Op, OpId]) -> dict[str, set[OpId]]:
    by_name: defaultdict[str, set[OpId]] = defaultdict(set)
    for op, op_id in candidates.items():
        for name in filter(None, (op_id.name, *_names_of(op))):
            by_name[name].add(op_id)
    return by_name


def matching_ops(pattern: str, candidates: Mapping[Op, OpId]) -> set[OpId]:
    """Return the ops that have the name `pattern`, or else a name that it matches as a glob."""
    by_name = _by_name(candidates)
    names = [pattern] if pattern in by_name else fnmatch.filter(by_name, str(pattern))
    return {op_id for name in names for op_id in by_name[name]}


def _require_ops(pattern: str, candidates: Mapping[Op, OpId], noun: str) -> set[OpId]:
    """Return `matching_ops`, or if there are none raise an InputError that calls each a `noun`."""
    if op_ids := matching_ops(pattern, candidates):
        return op_ids
    similar = difflib.get_close_matches(str(pattern), _by_name(candidates), 1)
    hint = f" (did you mean {similar[0]!r}?)" if similar else ""
    problem = f"no {noun} is named {pattern!r}{hint}" if candidates else f"there is no {noun}"
    raise InputError(escape_controls(f"in this program {problem}"))
