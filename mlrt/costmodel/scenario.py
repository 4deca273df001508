"""The what-ifs of an estimate, and the assumptions that it had to make."""

from __future__ import annotations

import difflib
import fnmatch
import numbers
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping

import attrs

from mlrt.errors import InputError, printable
from mlrt.ir import control
from mlrt.ir.graph import Op
from mlrt.ir.op_ids import OpId

LOOPS = (control.WHILE, control.MAP_FN, control.ASYNC_WHILE)
MOST_TRIPS = 10**12
_UNITS = {"ns": 1, "us": 1e3, "\N{MICRO SIGN}s": 1e3, "ms": 1e6, "s": 1e9}
_TIME = re.compile(rf"(\d{{1,9}}(?:\.\d*)?|\.\d+) ?(x|{'|'.join(_UNITS)})")


@attrs.frozen
class Assumption:
    location: str
    name: str
    what: str
    option: str = ""  # The one that overrides it.


@attrs.frozen
class Scenario:
    times: Mapping[OpId, tuple[float, float]] = attrs.Factory(dict)  # A factor, and nanoseconds.
    trips: Mapping[OpId, int] = attrs.Factory(dict)
    # What a real call did: how often it ran each op, and entered each function.
    seen: Mapping[OpId | str, int] = attrs.Factory(dict)

    def time(self, site: OpId, ns: float) -> float:
        factor, fixed = self.times.get(site, (1, 0))
        return ns * factor + fixed


def make_scenario(
    sites: Mapping[Op, OpId], times: Mapping[str, str | float], trips: Mapping[str, int]
) -> Scenario:
    timed = {op: site for op, site in sites.items() if site.kind in ("computes", "waits")}
    loops = {op: site for op, site in sites.items() if op.definition in LOOPS}
    return Scenario(
        {
            site: _change(n, time)
            for n, time in times.items()
            for site in _named(n, timed, "kernel")
        },
        {site: _count(n, count) for n, count in trips.items() for site in _named(n, loops, "loop")},
    )


def _change(name: str, time: str | float) -> tuple[float, float]:
    if isinstance(time, numbers.Real) and 0 <= float(time) < 1e9:
        return 0, float(time) * 1e9
    if not (found := _TIME.fullmatch(str(time).strip().lower())):
        raise InputError(
            f"the time for {name!r} must be a duration such as 5ms, or a factor such as 0.5x "
            f"(twice as fast), not {time!r}"
        )
    number, unit = float(found[1]), found[2]
    return (number, 0) if unit == "x" else (0, number * _UNITS[unit])


def _count(name: str, count: int) -> int:
    if not (isinstance(count, numbers.Integral) and 0 <= count <= MOST_TRIPS):
        raise InputError(f"the trips for {name!r} must be from 0 to 10**12, not {count!r}")
    return int(count)


def _names(op: Op) -> Iterator[str]:
    place = op.location
    yield from (op.name, op.name.partition(".")[2], place.node, str(place))
    if place.line:
        yield f"{place.file}:{place.line}"
    for callee in op.callees():
        yield from (callee, f"@{callee}")


def _named(pattern: str, sites: Mapping[Op, OpId], what: str) -> set[OpId]:
    by_name: defaultdict[str, set[OpId]] = defaultdict(set)
    for op, site in sites.items():
        for name in filter(None, (site.name, *_names(op))):
            by_name[name].add(site)
    names = [pattern] if pattern in by_name else fnmatch.filter(by_name, str(pattern))
    if not names:
        close = difflib.get_close_matches(str(pattern), by_name, 1)
        hint = f" (did you mean {close[0]!r}?)" if close else ""
        problem = f"no {what} is named {pattern!r}{hint}" if sites else f"there is no {what}"
        raise InputError(printable(f"in this program {problem}"))
    return {site for name in names for site in by_name[name]}
