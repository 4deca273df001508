"""`mlrt.profile` and `mlrt.Profile`: records live calls, then reports, saves or compares them.

The functions after `profile` are for mlrt's own commands, and are not public.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import attrs

from mlrt import json_files
from mlrt.api.program import Program, module_of, resolve, with_module
from mlrt.api.runtime import Runnable
from mlrt.errors import InputError, escape_controls
from mlrt.ir.graph import Module
from mlrt.ir.op_ids import fingerprint
from mlrt.profiler import json_summary, records, text_reports
from mlrt.runtime import call_log
from mlrt.runtime.call_log import CallLog, Watcher
from mlrt.runtime.feedback import with_costs

MAX_EVENTS = 2_000_000  # About 400 MB. Calls that begin after this many are not recorded.


class Profile:
    """The measurements of some calls, from `mlrt.profile` or `Profile.load`.

    Printing a profile gives the tables of `mlrt profile`. Reading one that has no calls raises
    `InputError`. See docs/profiling.md.

    Example:
        >>> program = mlrt.trace(np.sort, np.zeros(1000))
        >>> with mlrt.profile() as profile:
        ...     outputs = program.run_sync(np.ones(1000))
        >>> [kernel["name"] for kernel in profile.to_dict()["kernels"]]
        ['np.sort']
    """

    def __init__(self) -> None:
        self._calls: list[CallLog] = []  # Dropped once they are analysed for the last time.
        self._event_count = self._skipped = 0
        self._is_recording = False
        self._cached_record: records.Record | None = None
        self._source = "the profile"  # How messages refer to it.

    @staticmethod
    def load(path: str | os.PathLike[str]) -> Profile:
        """Read a profile that `save` or `mlrt profile -o` wrote.

        Args:
            path: The JSON file.

        Returns:
            The profile.

        Raises:
            InputError: If the file cannot be read, is not a profile, is damaged or is too new.
        """
        loaded = Profile()
        loaded._cached_record = json_files.read(
            Path(path), "profile", records.VERSION, records.Record, records.MIGRATIONS
        )
        loaded._source = str(path)
        return loaded

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the profile as JSON, for `Profile.load` and the `mlrt` commands.

        Args:
            path: The file to create or replace.

        Raises:
            InputError: If the file cannot be written.
        """
        json_files.write_text(Path(path), to_json(self) + "\n")

    def save_trace(self, path: str | os.PathLike[str]) -> None:
        """Write the median and slowest calls in Chrome's trace format, which Perfetto opens.

        Args:
            path: The JSON file to create or replace.

        Raises:
            InputError: If the file cannot be written.
        """
        from mlrt.profiler import chrome_trace

        json_files.write_text(Path(path), chrome_trace.render(self._record))

    def save_html(self, path: str | os.PathLike[str]) -> None:
        """Write a self-contained page with the findings, the timeline, memory use and the kernels.

        Args:
            path: The HTML file to create or replace.

        Raises:
            InputError: If the file cannot be written.
        """
        from mlrt.profiler import html_report

        json_files.write_text(Path(path), html_report.render(self._record))

    @property
    def measured_s(self) -> float:
        """The seconds of the median call of the function that took the most time."""
        return self._record.subjects[0].typical.wall / 1e9

    @property
    def predicted_s(self) -> float | None:
        """The cost model's prediction of `measured_s`. None if that call's inputs were futures."""
        predicted = self._record.subjects[0].predicted
        return None if predicted is None else predicted / 1e9

    def to_dict(self) -> dict[str, Any]:
        """Return the report as JSON-compatible data, as `mlrt profile --json` prints it."""
        return json_summary.summarise_record(self._record)

    def compare(self, later: Profile, *, by_name: bool = False) -> str:
        """Describe what changed between this profile and a later one.

        Args:
            later: A profile of the same program, though its weights, costs and streams may differ.
            by_name: Match kernels by their names alone, so that the programs may differ.

        Returns:
            The tables that `mlrt compare` prints.

        Raises:
            InputError: If the profiles are of different programs, and `by_name` is false.
        """
        summary = compare_profiles(self, check_profile("later", later), by_name)
        return text_reports.format_comparison(summary)

    def repartition(self, program: Runnable) -> Program:
        """Split a program into streams again, by the costs that this profile measured.

        Args:
            program: The program or the decorated function that was profiled. It is not changed.

        Returns:
            A `Program`, even for a function, with the same results and options.

        Raises:
            InputError: If the profile is of another program.
        """
        resolution = resolve(program)
        # A function has a program for each signature, and the profile may have met only some.
        fingerprints = {subject.fingerprint for subject in self._record.subjects}
        profiled = [x for x in resolution.programs if fingerprint(module_of(x)) in fingerprints]
        repartitioned = {
            original: with_module(original, repartition_module(self, module_of(original)))
            for original in profiled or resolution.programs[:1]  # The latter raises the error.
        }
        return resolution.combine([repartitioned.get(x, x) for x in resolution.programs])

    def __str__(self) -> str:
        return text_reports.format_profile(self.to_dict())

    def __repr__(self) -> str:
        return str(self) if self._cached_record or self._calls else "<mlrt.Profile of no calls>"

    @property
    def _record(self) -> records.Record:
        """The analysed calls. While recording goes on, each read analyses them again."""
        record = self._cached_record
        if record is None:
            from mlrt.profiler import analysis

            is_complete = not self._is_recording
            record = records.Record(analysis.analyse_calls(self._calls.copy()), self._skipped)
            if is_complete:
                self._cached_record, self._calls = record, []
        if not record.subjects:
            raise InputError("the profile is empty: no call both began and ended inside its block")
        return record

    def _watch(self) -> Watcher | None:
        """Return the callback for the end of a call that is beginning, or None to skip the call."""
        if self._event_count < MAX_EVENTS:
            return self._add_call
        self._skipped += 1
        return None

    def _add_call(self, call: CallLog) -> None:
        if self._is_recording:
            self._event_count += call.size
            self._calls.append(call)

    def _subjects_with(self, program_fingerprint: str, hint: str) -> list[records.Subject]:
        """Return the subjects of one program, or raise an InputError that ends with `hint`."""
        subjects = self._record.subjects
        matching = [subject for subject in subjects if subject.fingerprint == program_fingerprint]
        if not matching:
            message = f"{self._source} is of another program ({subjects[0].title}){hint}"
            raise InputError(escape_controls(message))
        return matching


@contextlib.contextmanager
def profile() -> Iterator[Profile]:
    """Profile every call that begins and ends inside the block, on any thread or runtime.

    Outside such a block, no profiling code runs.

    Yields:
        The `Profile`, which is complete when the block ends.

    Example:
        >>> program = mlrt.trace(np.sort, np.zeros(1000))
        >>> with mlrt.profile() as profile:
        ...     for _ in range(3):
        ...         outputs = program.run_sync(np.ones(1000))
        >>> profile.to_dict()["calls"]
        3
    """
    result = Profile()
    result._is_recording = True
    try:
        with call_log.profiling(result._watch):
            yield result
    finally:
        result._is_recording = False


def recorded_calls(profile: Profile) -> list[CallLog]:
    """Return the raw calls of a profile that has not been read yet."""
    return profile._calls


def to_json(profile: Profile) -> str:
    """Return the text of the profile's file."""
    return json_files.encode("profile", records.VERSION, profile._record, profile.to_dict())


def annotate(profile: Profile, notes: list[str], unprofiled_ns: float) -> None:
    """Add notes, and the median time without profiling, to the profile's first subject."""
    subjects = profile._record.subjects
    first = subjects[0]
    subjects[0] = attrs.evolve(first, notes=first.notes + notes, unprofiled=unprofiled_ns)


def subjects_of(profile: Profile, program_fingerprint: str) -> list[records.Subject]:
    """Return the subjects of one program, or raise InputError."""
    return profile._subjects_with(program_fingerprint, ", or of this one before it was changed")


def check_profile(name: str, value: object) -> Profile:
    """Return the argument `name`, or raise InputError if it is no profile."""
    if not isinstance(value, Profile):
        raise InputError(
            f"{name} must be an mlrt.Profile, from `mlrt.profile` or `mlrt.Profile.load`, "
            f"not {type(value).__name__}"
        )
    return value


def repartition_module(profile: Profile, module: Module) -> Module:
    """Return `module` split into streams by the median time of each kernel in `profile`."""
    subjects = subjects_of(profile, fingerprint(module))
    # Reversed, so that the subject that took the most time decides a kernel that several have.
    kernels = (kernel for subject in reversed(subjects) for kernel in subject.kernels)
    costs = {(kernel.function, kernel.index): kernel.each.p50 for kernel in kernels}
    return with_costs(module, costs)


def compare_profiles(earlier: Profile, later: Profile, by_name: bool) -> dict[str, Any]:
    """Return the data that `mlrt compare --json` prints."""
    before, after = earlier._record.subjects[0], later._record.subjects[0]
    if not by_name:
        hint = f" than {earlier._source} ({before.title}); compare them by name (--by-name)"
        candidates = later._subjects_with(before.fingerprint, hint)
        after = max(candidates, key=lambda subject: subject.function == before.function)
    return json_summary.summarise_comparison(before, after, by_name)
