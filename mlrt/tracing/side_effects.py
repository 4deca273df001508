"""Refuses what Python code does once, while it is traced, but means to do at every run."""

from __future__ import annotations

import contextlib
import contextvars
import logging
from collections.abc import Callable, Iterable, Iterator
from types import CodeType
from typing import Any

import numpy as np

from mlrt.api.variables import Variable
from mlrt.errors import TraceError, printable
from mlrt.tracing.captured_state import CapturedState, Key
from mlrt.tracing.errors import defined_at, trace_error
from mlrt.tracing.observation import dependencies
from mlrt.tracing.observation.observer import Observer
from mlrt.tracing.scope import current
from mlrt.tracing.tracer import Tracer

PASS_IT_IN = "Pass it as an argument, or get it from an @mlrt.kernel or an mlrt.Variable."
_USE_A_VARIABLE = "For state that outlives a call, use an mlrt.Variable, with its assign or `+=`."
_STATE = (np.ndarray, np.generic, int, float, Variable)

_log = logging.getLogger("mlrt")


class Watch:
    """Notes the surroundings of a whole function before it runs, and judges what the run did."""

    def __init__(
        self,
        function: Callable[..., Any],
        arguments: Iterable[Any],
        covered: Iterable[CodeType] = (),
    ) -> None:
        self.survey = CapturedState(function, arguments)
        self.observer = Observer(self.survey.is_library_package, covered)
        self._function = function
        self._checksums = self.survey.checksums()
        self._generators = self.survey.generator_states()

    @property
    def may_vary(self) -> bool:
        """Whether another run could give another program, though nothing around it changes."""
        return (
            self.survey.may_vary or self.observer.may_vary or self.observer.hook.has_missed_events
        )

    def context_variables(self) -> list[contextvars.ContextVar[Any]]:
        """Those that the program may depend on."""
        if self.observer.hook.has_missed_events or self.observer.copies_context:
            return [*self.survey.context_variables, *self.observer.context_reads]
        return dependencies.context_variables(self.observer)

    def suspect_functions(self) -> set[CodeType]:
        """Those through which a reading may reach the program, depending on the branches taken."""
        return {code for each in dependencies.frozen_readings(self.observer) for code in each.codes}

    def refuse_frozen_readings(self) -> None:
        """Raises if a reading reaches the program, and warns if one may."""
        found = dependencies.frozen_readings(self.observer)
        if frozen := max(found, key=lambda each: each.is_certain, default=None):
            verb = "is" if frozen.is_certain else "may be"
            message = printable(
                f"{frozen.read}: this reads {frozen.source.value}, which {verb} used at "
                f"{frozen.used}, and the program would keep one value\n{PASS_IT_IN}"
            )
            if frozen.is_certain:
                raise TraceError(message)
            _log.warning("%s", message)

    def changes_that_matter(self) -> list[str]:
        """The names of what the function has changed and also reads. A mere tally is harmless."""
        for _, name in _differing(self._checksums, self.survey.checksums()):
            raise self.refuse(f"the function writes to `{name}`, an array from outside it")
        changes = self.survey.changes()
        for (_, name), (old, new) in changes.items():
            pairs = zip(old, new, strict=True) if len(old) == len(new) else ()
            if any(isinstance(a, _STATE) and isinstance(b, Tracer) for a, b in pairs):
                raise self.refuse(f"the function stores a traced value in `{name}`")
        drawn = _differing(self._generators, self.survey.generator_states())
        return [key[1] for key in (*changes, *drawn) if key in drawn or self.survey.is_read(key[1])]

    def refuse(self, problem: str) -> TraceError:
        return TraceError(printable(f"{defined_at(self._function)}: {problem}\n{_USE_A_VARIABLE}"))


@contextlib.contextmanager
def contained(body: Callable[..., Any], operands: Iterable[Any] = ()) -> Iterator[None]:
    """A branch or a loop's body must leave the Python values of the code around it alone."""
    outside = current().trace.surroundings  # The whole function's `Watch` answers for these.
    survey = CapturedState(body, operands, outside.data if outside else ())
    before = survey.checksums() | survey.generator_states()
    yield
    after = survey.checksums() | survey.generator_states()
    for key in [*survey.changes(), *_differing(before, after)]:
        if outside is None or key not in outside.places:
            raise trace_error(
                f"the function at {defined_at(body)} changes `{key[1]}`, which would happen once, "
                "whether it runs never or many times",
                "Return the new value instead; in a loop, carry it in the state.",
            )


def _differing(before: dict[Key, Any], after: dict[Key, Any]) -> list[Key]:
    return [key for key in before if before[key] != after.get(key, before[key])]
