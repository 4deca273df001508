"""`mlrt.fit_memory`, and its report."""

from __future__ import annotations

import numbers
import re
from collections.abc import Mapping, Sequence
from fractions import Fraction
from typing import Any

import attrs

from mlrt import formatting
from mlrt.api.program import Program
from mlrt.costmodel import input_shapes as shaping
from mlrt.errors import InputError, MemoryBudgetError, printable
from mlrt.passes.rejoin import unsplit
from mlrt.remat import footprints
from mlrt.remat.fitting import Fitter

_SIZE = re.compile(r"([0-9]{1,20}(?:\.[0-9]{0,20})?|\.[0-9]{1,20}) ?(?:([kmgt])(i?))?b?")
_SHOWN = 10


@attrs.frozen(repr=False)
class MemoryReport:
    """From `mlrt.fit_memory`. A peak is the most that a call holds, on any number of workers."""

    function: str
    budget_bytes: int
    peak_before_bytes: int
    peak_after_bytes: int
    serial_peak_before_bytes: int  # Had the compiler given the function no streams.
    recomputed_kernels: int
    work_s: float  # Of the program as it was, on one worker of the reference machine.
    added_work_s: float
    overlap_limited: bool
    assumptions: tuple[str, ...]

    def to_dict(self) -> dict[str, Any]:
        """What `mlrt compile --json` prints."""
        return attrs.asdict(self) | {"assumptions": list(self.assumptions)}

    def __str__(self) -> str:
        repeats = formatting.plural(self.recomputed_kernels, "kernel")
        added = f"{formatting.share(self.added_work_s, self.work_s)} more, to repeat {repeats}"
        serial = f"{formatting.size(self.serial_peak_before_bytes)} if nothing overlaps"
        differs = self.serial_peak_before_bytes != self.peak_before_bytes
        rows = [
            ("peak before", formatting.size(self.peak_before_bytes), serial * differs),
            ("peak after", formatting.size(self.peak_after_bytes), ""),
            (
                "work added",
                formatting.duration(self.added_work_s * 1e9),
                added * bool(self.added_work_s),
            ),
            ("overlap", "limited" if self.overlap_limited else "kept", ""),
        ]
        lines = formatting.paragraph(
            f"@{self.function} fits in {formatting.size(self.budget_bytes)}"
        )
        lines += formatting.table([], rows, "lrl")
        if self.assumptions:
            shown = [
                x for each in self.assumptions[:_SHOWN] for x in formatting.paragraph(each, "  ")
            ]
            lines += formatting.section("Assumed", shown, len(self.assumptions) - _SHOWN)
        return "\n".join(lines)

    __repr__ = __str__


def _bytes(budget: object) -> int:
    if isinstance(budget, numbers.Real) and not isinstance(budget, bool):
        if 0 <= float(budget) < 2**63:
            return int(budget)  # type: ignore[call-overload, no-any-return]
    elif isinstance(budget, str) and (found := _SIZE.fullmatch(budget.strip().lower())):
        power = "kmgt".index(found[2]) + 1 if found[2] else 0
        return min(2**63 - 1, int(Fraction(found[1]) * (1024 if found[3] else 1000) ** power))
    raise InputError(
        "a memory budget is a number of bytes, or a size such as 500MB or 1.5GiB, "
        f"not {repr(budget)[:80]}"
    )


def fit_memory(
    program: Program,
    budget: int | str,
    *,
    shapes: Mapping[str, Sequence[int] | int] = {},
    inputs: Mapping[str, Any] = {},
) -> tuple[Program, MemoryReport]:
    """A program with the same results, whose live tensors never take more than `budget`.

    It computes some values again in place of keeping them, and overlaps only where there is room.
    `shapes` and `inputs` describe the largest call, as for `mlrt.cost`. If the budget cannot be
    met, `MemoryBudgetError` gives the lowest that can.
    """
    if not isinstance(program, Program):
        raise InputError(
            f"fit_memory takes a Program, not a {type(program).__name__}; "
            "for a decorated function, pass function.program(*examples)"
        )
    limit = _bytes(budget)
    entry, (ghosts, unsized) = shaping.fit(program, inputs, shapes)
    if unsized:
        raise InputError(
            printable(f"memory depends on sizes that {', '.join(map(repr, unsized))} can vary in: ")
            + "give the largest, with `shapes` or --shape"
        )
    whole = unsplit(entry._module)
    measured = footprints.measure(whole, entry.name, ghosts)
    sizes, fitter = measured.sizes, Fitter(whole, entry.name, measured.sizes)
    split = (
        Fitter(whole, entry.name, attrs.evolve(sizes, unsplit=frozenset()))
        if sizes.unsplit
        else fitter
    )
    before, serial = measured.tape_bytes or split.peak, fitter.serial_peak
    assumed = [f"{guess.name} at {guess.location} {guess.what}" for guess in measured.guesses]
    assumed += [f"@{name} recurses, and one level is counted" for name in set(fitter.recursive)]
    as_it_is = MemoryReport(
        entry.name, limit, before, before, serial, 0, fitter.work_ns / 1e9, 0.0, False, (*assumed,)
    )
    if measured.tape_bytes and max(before, split.peak) <= limit:
        return program, as_it_is  # A tape is quicker with its arena than on a plan.
    fitter.fit(limit)
    if fitter.peak > limit > 0 and len(sizes.runs) > 1:
        # How functions share a budget depends on it. The lowest peak must not, to be asked for.
        fitter = Fitter(whole, entry.name, sizes)
        fitter.fit(0)
    if fitter.peak > limit:
        raise MemoryBudgetError(
            printable(
                f"@{entry.name} does not fit in {formatting.size(limit)}: the lowest peak that was "
                f"reached is {formatting.size(fitter.peak)} ({fitter.peak} bytes), from "
                f"{formatting.size(before)}, for "
                f"{formatting.share(fitter.added_ns, fitter.work_ns)} more work"
            ),
            fitter.peak,
        )
    report = attrs.evolve(
        as_it_is,
        peak_after_bytes=fitter.peak,
        recomputed_kernels=fitter.repeats,
        added_work_s=fitter.added_ns / 1e9,
        overlap_limited=fitter.limited,
    )
    fitted = Program(fitter.module())
    fitted._chosen = [fitted._entries[each.name] for each in program._chosen]
    fitted._timeout, fitted._engine = program._timeout, program._engine
    return fitted, report
