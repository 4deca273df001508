"""Refuses what Python code does once, while it is traced, but means to do at every run."""

from __future__ import annotations

import contextlib
import contextvars
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from mlrt.api.variables import Variable
from mlrt.errors import TraceError, printable
from mlrt.tracing.observation.dataflow import Dataflow
from mlrt.tracing.observation.observer import Observer
from mlrt.tracing.refusals import defined_at, refuse
from mlrt.tracing.scope import current
from mlrt.tracing.surroundings import Key, Survey
from mlrt.tracing.tracer import Tracer

PASS_IT_IN = "Pass it as an argument, or get it from an @mlrt.kernel or an mlrt.Variable."
_USE_A_VARIABLE = "For state that outlives a call, use an mlrt.Variable, with its assign or `+=`."
_STATE = (np.ndarray, np.generic, int, float, Variable)


class Watch:
    """Notes the surroundings of a whole function before it runs, and judges what the run did."""

    def __init__(self, function: Callable[..., Any], arguments: Iterable[Any]) -> None:
        self.survey = Survey(function, arguments)
        self.observer = Observer(self.survey.is_library_package)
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
        if self.observer.hook.has_missed_events:
            return [*self.survey.context_variables, *self.observer.context_reads]
        return Dataflow(self.observer).context_variables() if self.observer.context_reads else []

    def refuse_frozen_readings(self) -> None:
        if not self.observer.readings:
            return
        flow = Dataflow(self.observer)
        if frozen := flow.frozen_reading():
            source, read, used = frozen
            raise TraceError(
                printable(
                    f"{flow.location(read)}: this reads {source.value}, which is used at "
                    f"{flow.location(used)}, and the program would keep one value\n{PASS_IT_IN}"
                )
            )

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
    survey = Survey(body, operands, outside.data if outside else ())
    before = survey.checksums() | survey.generator_states()
    yield
    after = survey.checksums() | survey.generator_states()
    for key in [*survey.changes(), *_differing(before, after)]:
        if outside is None or key not in outside.places:
            raise refuse(
                f"the function at {defined_at(body)} changes `{key[1]}`, which would happen once, "
                "whether it runs never or many times",
                "Return the new value instead; in a loop, carry it in the state.",
            )


def _differing(before: dict[Key, Any], after: dict[Key, Any]) -> list[Key]:
    return [key for key in before if before[key] != after.get(key, before[key])]
