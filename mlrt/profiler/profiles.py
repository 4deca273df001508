"""Profiles of live calls: taking one, and what can be done with it."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import attrs

from mlrt import json_files
from mlrt.api.program import Program
from mlrt.errors import InputError, printable
from mlrt.ir.graph import Module
from mlrt.ir.op_ids import fingerprint
from mlrt.profiler import json_summary, records, text_reports
from mlrt.runtime import instrumentation
from mlrt.runtime.feedback import with_costs
from mlrt.runtime.instrumentation import Observed, Watcher

MAX_EVENTS = 2_000_000  # Some 400 MB. Calls that begin after so many run unwatched.


class Profile:
    """From `mlrt.profile` or `Profile.load`. Printing it gives the tables of `mlrt profile`."""

    def __init__(self) -> None:
        self._calls: list[Observed] = []
        self._events = self._skipped = 0
        self._open = False
        self._summary: records.Record | None = None
        self._source = "the profile"

    @staticmethod
    def load(path: str | os.PathLike[str]) -> Profile:
        loaded = Profile()
        loaded._summary = json_files.read(Path(path), "profile", records.VERSION, records.Record)
        loaded._source = str(path)
        return loaded

    def save(self, path: str | os.PathLike[str]) -> None:
        json_files.write_text(Path(path), self._document() + "\n")

    def save_trace(self, path: str | os.PathLike[str]) -> None:
        """Write a trace in Chrome's JSON format, which Perfetto opens."""
        from mlrt.profiler import chrome_trace

        json_files.write_text(Path(path), chrome_trace.trace(self._record))

    def save_html(self, path: str | os.PathLike[str]) -> None:
        """Write one page that needs nothing else."""
        from mlrt.profiler import html_report

        json_files.write_text(Path(path), html_report.page(self._record))

    @property
    def measured_s(self) -> float:
        """The median call of the function that took the most time."""
        return self._record.subjects[0].typical.wall / 1e9

    @property
    def predicted_s(self) -> float | None:
        """For that same call. None if it took futures as inputs."""
        predicted = self._record.subjects[0].predicted
        return None if predicted is None else predicted / 1e9

    def to_dict(self) -> dict[str, Any]:
        """The findings that `mlrt profile --json` prints."""
        return json_summary.of_record(self._record)

    def compare(self, later: Profile, *, by_name: bool = False) -> str:
        """Tables of what changed. With `by_name`, the programs may differ."""
        return text_reports.format_comparison(self._comparison(later, by_name))

    def repartition(self, program: Program) -> Program:
        """The same program, split into streams again from the costs that were measured."""
        tuned = Program(self._repartition(program._module))
        tuned._chosen = [tuned._entries[entry.name] for entry in program._chosen]
        tuned._timeout, tuned._engine = program._timeout, program._engine
        return tuned

    def __str__(self) -> str:
        return text_reports.format_profile(self.to_dict())

    def __repr__(self) -> str:
        return str(self) if self._summary or self._calls else "<mlrt.Profile of no calls>"

    @property
    def _record(self) -> records.Record:
        record = self._summary
        if record is None:
            from mlrt.profiler import analysis

            complete = not self._open
            record = records.Record(analysis.subjects(self._calls.copy()), self._skipped)
            if complete:
                self._summary, self._calls = record, []
        if not record.subjects:
            raise InputError("the profile is empty: no call both began and ended inside its block")
        return record

    def _document(self) -> str:
        return json_files.encode("profile", records.VERSION, self._record, self.to_dict())

    def _annotate(self, notes: list[str], unprofiled_ns: float) -> None:
        subjects = self._record.subjects
        first = subjects[0]
        subjects[0] = attrs.evolve(first, notes=first.notes + notes, unprofiled=unprofiled_ns)

    def _watch(self) -> Watcher | None:
        if self._events < MAX_EVENTS:
            return self._keep
        self._skipped += 1
        return None

    def _keep(self, call: Observed) -> None:
        if self._open:
            self._events += len(call.events)
            self._calls.append(call)

    def _of(self, mark: str, other: str) -> list[records.Subject]:
        subjects = self._record.subjects
        if not (found := [subject for subject in subjects if subject.fingerprint == mark]):
            raise InputError(
                printable(f"{self._source} is of another program ({subjects[0].title}){other}")
            )
        return found

    def _repartition(self, module: Module) -> Module:
        subjects = self._of(fingerprint(module), ", or of this one before it was changed")
        kernels = (kernel for subject in reversed(subjects) for kernel in subject.kernels)
        return with_costs(module, {(k.function, k.index): k.each.p50 for k in kernels})

    def _comparison(self, later: Profile, by_name: bool) -> dict[str, Any]:
        before, after = self._record.subjects[0], later._record.subjects[0]
        if not by_name:
            hint = f" than {self._source} ({before.title}); compare them by name (--by-name)"
            found = later._of(before.fingerprint, hint)
            after = max(found, key=lambda subject: subject.function == before.function)
        return json_summary.of_comparison(before, after, by_name)


@contextlib.contextmanager
def profile() -> Iterator[Profile]:
    """Profile every call that begins and ends inside the block, on any thread or runtime."""
    taken = Profile()
    taken._open = True
    instrumentation.profilers.append(watch := taken._watch)
    try:
        yield taken
    finally:
        instrumentation.profilers.remove(watch)
        taken._open = False
