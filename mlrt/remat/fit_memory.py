"""`mlrt.fit_memory`, and its report."""

from __future__ import annotations

import numbers
import re
from collections.abc import Mapping, Sequence
from fractions import Fraction
from typing import Any

import attrs

from mlrt import formatting
from mlrt.api.program import Program, entries_of, resolve, with_module
from mlrt.api.runtime import Runnable
from mlrt.costmodel import input_shapes
from mlrt.errors import InputError, MemoryBudgetError, escape_controls
from mlrt.passes.rejoin import unsplit
from mlrt.remat import footprints
from mlrt.remat.fitting import Fitter

# A number, a prefix such as "m", an "i" for powers of 1024, and a "b". Only the number is required.
_SIZE = re.compile(r"([0-9]{1,20}(?:\.[0-9]{0,20})?|\.[0-9]{1,20}) ?(?:([kmgt])(i?))?b?")
_MAX_SHOWN_ASSUMPTIONS = 10


@attrs.frozen(repr=False)
class MemoryReport:
    """What `mlrt.fit_memory` changed. Printing the report gives a table.

    A peak is the most memory that one call's tensors can take at once, on any number of workers.
    Its inputs, constants and variables are not counted.

    Attributes:
        function: The name of the function that was fitted.
        budget_bytes: The budget that was asked for.
        peak_before_bytes: The original program's peak.
        peak_after_bytes: The fitted program's peak.
        serial_peak_before_bytes: The original program's peak if none of its steps overlap.
        recomputed_kernels: How many more kernels a call runs.
        work_s: The original program's time on one worker, as the built-in costs predict it.
        added_work_s: The time of the recomputed kernels, predicted in the same way.
        overlap_limited: Whether some streams or loop iterations no longer run at once.
        assumptions: What had to be guessed, such as a loop's trip count. The peaks hold only if
            these do.
    """

    function: str
    budget_bytes: int
    peak_before_bytes: int
    peak_after_bytes: int
    serial_peak_before_bytes: int
    recomputed_kernels: int
    work_s: float
    added_work_s: float
    overlap_limited: bool
    assumptions: tuple[str, ...]

    def to_dict(self) -> dict[str, Any]:
        """Return the report as JSON-compatible data, as `mlrt compile --json` prints it."""
        return attrs.asdict(self) | {"assumptions": list(self.assumptions)}

    def __str__(self) -> str:
        serial_note = work_note = ""
        # One native plan can need less than its kernels would one by one, and overlaps nothing.
        if self.serial_peak_before_bytes < self.peak_before_bytes:
            serial_note = f"{formatting.size(self.serial_peak_before_bytes)} if nothing overlaps"
        if self.added_work_s:
            kernels = formatting.plural(self.recomputed_kernels, "kernel")
            work_note = (
                f"{formatting.share(self.added_work_s, self.work_s)} more, to repeat {kernels}"
            )
        rows = [
            ("peak before", formatting.size(self.peak_before_bytes), serial_note),
            ("peak after", formatting.size(self.peak_after_bytes), ""),
            ("work added", formatting.duration(self.added_work_s * 1e9), work_note),
            ("overlap", "limited" if self.overlap_limited else "kept", ""),
        ]
        lines = formatting.paragraph(
            f"@{self.function} fits in {formatting.size(self.budget_bytes)}"
        )
        lines += formatting.table([], rows, "lrl")
        if self.assumptions:
            body = []
            for assumption in self.assumptions[:_MAX_SHOWN_ASSUMPTIONS]:
                body += formatting.paragraph(assumption, "  ")
            lines += formatting.section(
                "Assumed", body, len(self.assumptions) - _MAX_SHOWN_ASSUMPTIONS
            )
        return "\n".join(lines)

    __repr__ = __str__


def _parse_budget(budget: object) -> int:
    if isinstance(budget, numbers.Real) and not isinstance(budget, bool):
        if 0 <= float(budget) < 2**63:
            return int(budget)  # type: ignore[call-overload, no-any-return]
    elif isinstance(budget, str) and (match := _SIZE.fullmatch(budget.strip().lower())):
        power = "kmgt".index(match[2]) + 1 if match[2] else 0
        return min(2**63 - 1, int(Fraction(match[1]) * (1024 if match[3] else 1000) ** power))
    raise InputError(
        "a memory budget is a number of bytes, or a size such as 500MB or 1.5GiB, "
        f"not {repr(budget)[:80]}"
    )


def fit_memory(
    program: Runnable,
    budget: int | str,
    *,
    shapes: Mapping[str, Sequence[int] | int] = {},
    inputs: Mapping[str, Any] = {},
) -> tuple[Program, MemoryReport]:
    """Return a program with the same results, whose live tensors stay within `budget`.

    The new program reorders pure work, overlaps streams only where there is room and, if that is
    not enough, recomputes values instead of keeping them. See docs/memory.md.

    Args:
        program: The program or the decorated function to fit. It is not changed.
        budget: A number of bytes, or a size such as "500MB" or "1.5GiB".
        shapes: The largest shapes of inputs, or sizes of named dimensions, by name.
        inputs: Values of inputs, by name, where they steer loops and branches.

    Returns:
        The fitted `Program`, even for a function, and a `MemoryReport`.

    Raises:
        InputError: If `budget` is malformed, a size that can vary is not given, or the program is
            placed on a device.
        MemoryBudgetError: If the budget cannot be met. The error gives the lowest that can.

    Example:
        >>> def column_maxima(x):
        ...     sums = [np.cumsum(x + n, axis=0) for n in range(8)]
        ...     return [total.max(axis=0) for total in sums]
        >>> program = mlrt.trace(column_maxima, mlrt.TensorSpec((4096, 64), "float32"))
        >>> fitted, report = mlrt.fit_memory(program, "4MB")
        >>> report.peak_after_bytes <= 4_000_000 < report.peak_before_bytes
        True
    """
    budget_bytes = _parse_budget(budget)
    resolution = resolve(program, shapes, inputs)
    original = resolution.program()
    entry, abstract_inputs, unsized = input_shapes.match_signature(
        entries_of(original), resolution.inputs, resolution.shapes
    )
    if entry.is_placed:
        raise InputError("a memory budget is for the CPU: on a device, XLA plans the memory")
    if unsized:
        raise InputError(
            escape_controls(
                f"memory depends on sizes that {', '.join(map(repr, unsized))} can vary in: "
            )
            + "give the largest, with `shapes` or --shape"
        )
    rejoined = unsplit(entry.module)
    measured = footprints.measure(rejoined, entry.name, abstract_inputs)
    sizes, fitter = measured.sizes, Fitter(rejoined, entry.name, measured.sizes)
    # The original program has streams even in the functions that could run as native plans.
    with_streams = fitter
    if sizes.unsplit:
        with_streams = Fitter(rejoined, entry.name, attrs.evolve(sizes, unsplit=frozenset()))
    peak_before = measured.native_peak_bytes or with_streams.peak
    assumptions = [f"{guess.name} at {guess.location} {guess.what}" for guess in measured.guesses]
    assumptions += [f"@{name} recurses, and one level is counted" for name in set(fitter.recursive)]
    unchanged_report = MemoryReport(
        function=entry.name,
        budget_bytes=budget_bytes,
        peak_before_bytes=peak_before,
        peak_after_bytes=peak_before,
        serial_peak_before_bytes=fitter.serial_peak,
        recomputed_kernels=0,
        work_s=fitter.work_ns / 1e9,
        added_work_s=0.0,
        overlap_limited=False,
        assumptions=tuple(assumptions),
    )
    if measured.native_peak_bytes and max(peak_before, with_streams.peak) <= budget_bytes:
        # A native plan is quicker with its own arena than in an order that was planned here.
        return original, unchanged_report
    fitter.fit(budget_bytes)
    if fitter.peak > budget_bytes > 0 and len(sizes.runs) > 1:
        # The way that functions share a budget depends on the budget. Start again from zero, so
        # that the lowest peak in the error is one that the user can then ask for.
        fitter = Fitter(rejoined, entry.name, sizes)
        fitter.fit(0)
    if fitter.peak > budget_bytes:
        raise MemoryBudgetError(
            escape_controls(
                f"@{entry.name} does not fit in {formatting.size(budget_bytes)}: "
                f"the lowest peak that was reached is {formatting.size(fitter.peak)} "
                f"({fitter.peak} bytes), from {formatting.size(peak_before)}, for "
                f"{formatting.share(fitter.added_ns, fitter.work_ns)} more work"
            ),
            fitter.peak,
        )
    report = attrs.evolve(
        unchanged_report,
        peak_after_bytes=fitter.peak,
        recomputed_kernels=fitter.repeats,
        added_work_s=fitter.added_ns / 1e9,
        overlap_limited=fitter.overlap_limited,
    )
    return with_module(original, fitter.module()), report
