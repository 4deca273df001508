"""Rejects what Python code does once, while it is traced, but means to do at every call.

`SideEffectChecker` checks a whole traced function, for changes to its captured state and for reads
of the clock or of random numbers. `forbid_side_effects` checks a branch or a loop's body.
"""

from __future__ import annotations

import contextlib
import contextvars
import logging
from collections.abc import Callable, Iterable, Iterator
from types import CodeType
from typing import Any

import numpy as np

from mlrt.api.variables import Variable
from mlrt.errors import TraceError, escape_controls
from mlrt.tracing.captured_state import CapturedState, StateKey
from mlrt.tracing.errors import defined_at, trace_error
from mlrt.tracing.observation import dependencies
from mlrt.tracing.observation.observer import Observer
from mlrt.tracing.scope import current
from mlrt.tracing.tracer import Tracer

PASS_IT_IN = "Pass it as an argument, or get it from an @mlrt.kernel or an mlrt.Variable."
_USE_A_VARIABLE = "For state that outlives a call, use an mlrt.Variable, with its assign or `+=`."
# Code that stores a tracer over one of these means to keep it for the next call.
_NUMERIC_STATE = (np.ndarray, np.generic, int, float, Variable)

_log = logging.getLogger("mlrt")


class SideEffectChecker:
    """Notes a function's captured state before one run, and judges afterwards what the run did.

    The run must be made through `observer`, which records the branches taken in `covered`.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        arguments: Iterable[Any],
        covered: Iterable[CodeType] = (),
    ) -> None:
        self.captured_state = CapturedState(function, arguments)
        self.observer = Observer(self.captured_state.is_library_package, covered)
        self._function = function
        self._checksums = self.captured_state.checksums()
        self._generator_states = self.captured_state.generator_states()

    @property
    def may_vary(self) -> bool:
        """Whether another run could give another program, even with the same captured state."""
        observer = self.observer
        return self.captured_state.may_vary or observer.may_vary or observer.hook.has_missed_events

    def context_variables(self) -> list[contextvars.ContextVar[Any]]:
        """The context variables that the program may depend on."""
        if self.observer.hook.has_missed_events or self.observer.copies_context:
            return [*self.captured_state.context_variables, *self.observer.context_reads]
        return dependencies.context_variables(self.observer)

    def suspect_functions(self) -> set[CodeType]:
        """The functions through which a nondeterministic value may reach the program.

        Whether it does depends on the branches that they take, which a second run can record.
        """
        return {code for read in dependencies.frozen_reads(self.observer) for code in read.codes}

    def check_nondeterministic_reads(self) -> None:
        """Raise if the time or a random number reaches the program, and warn if one may."""
        reads = dependencies.frozen_reads(self.observer)
        if read := max(reads, key=lambda read: read.is_certain, default=None):
            verb = "is" if read.is_certain else "may be"
            message = escape_controls(
                f"{read.read_at}: this reads {read.source.value}, which {verb} used at "
                f"{read.used_at}, and the program would keep one value\n{PASS_IT_IN}"
            )
            if read.is_certain:
                raise TraceError(message)
            _log.warning("%s", message)

    def changed_state_names(self) -> list[str]:
        """The names of the state that the run changed and that the function also reads.

        A counter that is only incremented is harmless, and is left out. Raises for the changes that
        are never right: a write to a captured array, and a tracer stored in place of a number.
        """
        state = self.captured_state
        if written := _changed_keys(self._checksums, state.checksums()):
            raise self.state_error(
                f"the function writes to `{written[0].name}`, an array from outside it"
            )
        changes = state.changes()
        for key, (old_items, new_items) in changes.items():
            if _replaces_number_with_tracer(old_items, new_items):
                raise self.state_error(f"the function stores a traced value in `{key.name}`")
        advanced = _changed_keys(self._generator_states, state.generator_states())
        keys = (*changes, *advanced)
        return [key.name for key in keys if key in advanced or state.is_read(key.name)]

    def state_error(self, problem: str) -> TraceError:
        """An error at the function's definition, which advises an `mlrt.Variable`."""
        return TraceError(
            escape_controls(f"{defined_at(self._function)}: {problem}\n{_USE_A_VARIABLE}")
        )


@contextlib.contextmanager
def forbid_side_effects(body: Callable[..., Any], operands: Iterable[Any] = ()) -> Iterator[None]:
    """Raise afterwards if the block, which runs `body`, changed what `body` or `operands` reach.

    This is for a branch or a loop's body. State that the whole traced function captures is left to
    that function's `SideEffectChecker`.
    """
    outer_state = current().trace.captured_state
    state = CapturedState(body, operands, outer_state.mutable_ids if outer_state else ())
    before = state.checksums() | state.generator_states()
    yield
    after = state.checksums() | state.generator_states()
    for key in [*state.changes(), *_changed_keys(before, after)]:
        if outer_state is None or key not in outer_state.bindings:
            raise trace_error(
                f"the function at {defined_at(body)} changes `{key.name}`, which would happen "
                "once, whether it runs never or many times",
                "Return the new value instead; in a loop, carry it in the state.",
            )


def _replaces_number_with_tracer(old_items: list[Any], new_items: list[Any]) -> bool:
    return len(old_items) == len(new_items) and any(
        isinstance(old, _NUMERIC_STATE) and isinstance(new, Tracer)
        for old, new in zip(old_items, new_items, strict=True)
    )


def _changed_keys(before: dict[StateKey, Any], after: dict[StateKey, Any]) -> list[StateKey]:
    """The keys that both have, with different values."""
    return [key for key in before if before[key] != after.get(key, before[key])]
