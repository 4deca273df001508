"""What one `mlrt.batch_function` op keeps between calls, and how it runs one batch."""

from __future__ import annotations

import logging
import warnings
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeAlias

import attrs

from mlrt.batching import padding
from mlrt.batching.layout import Layout, Request
from mlrt.errors import printable
from mlrt.execution.context import CallContext
from mlrt.ir import control
from mlrt.ir.graph import Function, Location, Module, Op
from mlrt_ops.core import attributes
from mlrt_ops.core.attributes import Attributes
from mlrt_ops.core.kernel import Kernel
from mlrt_scheduler import forks
from mlrt_scheduler.futures import Frame

_log = logging.getLogger("mlrt")


@attrs.frozen
class BatchStatistics:
    """Totals since the program was made. A request that ran alone counts as a batch."""

    requests: int = 0
    batches: int = 0
    failed_batches: int = 0  # Their requests ran again, alone.
    padding_differs: bool = False  # If so, only equal lengths merge now.


# The batchers whose statistics add up; or, for one that has gone, its last statistics.
Tally: TypeAlias = "dict[object, Batcher | BatchStatistics]"


class Batcher:
    def __init__(self, module: Module, given: Attributes, location: Location) -> None:
        name = given["callee"].name
        ops = [op for function in module.bottom_up([name]) for op in function.ops]
        if any(op.definition is control.BATCH and name in op.callees() for op in ops):
            raise location.error(f"@{name} cannot be batched from inside itself")
        self.layout, self.location = Layout(module, given, location), location
        self.limit: int = given["max_batch_size"]
        self.delay: float = given["max_delay"]
        self.waits = any(map(_waits, ops))
        self.lock = forks.new_lock()  # A frame that is collected re-enters it from a finalizer.
        self.lanes: dict[Hashable, Any] = {}
        self.trust = padding.Trust()
        self.requests = self.batches = self.failed_batches = 0
        # Tracing a call of a program copies its ops, whose requests count as the program's too.
        self.copies: Tally = {}
        self.counted_in: list[Tally] = []

    def statistics(self) -> BatchStatistics:
        return BatchStatistics(self.requests, self.batches, self.failed_batches, self.trust.lost)

    def frame(
        self, call: CallContext, callee: Callable[..., Frame], requests: Sequence[Request]
    ) -> Frame:
        """Returns each request's results, or None if they must run alone after all."""
        layout = self.layout
        size = sum(getattr(x, "nbytes", 0) for x in requests[0].operands) * len(requests)
        yield size // 16
        results = (yield callee(call, 0, *layout.join(requests))) or ()
        yield sum(value.nbytes for value in results) // 16
        answers = layout.split(results, requests)
        del results
        for at in self.trust.to_check(requests) if layout.pad else ():
            plain = (yield callee(call, 0, *layout.alone(requests[at]))) or ()
            for got, wanted, port in zip(answers[at], plain, layout.signature.results, strict=True):
                if problem := padding.difference(got, wanted):
                    self._distrust(f"{port.name!r} {problem}", requests[at])
                    return None
            self.trust.passed(requests[at], requests)
        # Another batch may have found out meanwhile.
        padded = any(request.lengths != requests[0].lengths for request in requests)
        return None if padded and self.trust.lost else answers

    def _distrust(self, problem: str, request: Request) -> None:
        with self.lock:
            known, self.trust.lost = self.trust.lost, True
        if known:
            return
        sizes = ", ".join(f"{name} = {request.sizes[name]}" for name in self.layout.pad)
        message = printable(
            f"{self.location}: padding changes the answer: for {sizes}, result {problem}. "
            "Check each input's fill, and that the program masks padding out. Answers stay "
            "right, since only requests of equal lengths merge from now on."
        )
        try:
            warnings.warn(message, RuntimeWarning, stacklevel=1)
        except RuntimeWarning:  # As an error, it would have no caller of its own to go to.
            _log.warning("%s", message)


def _waits(op: Op) -> bool:
    definition = op.definition
    return bool(definition.effects.waits_on if isinstance(definition, Kernel) else definition.waits)


# A function is linked again for profiles and for `runtime.start`. All links share what it learns.
_batchers: weakref.WeakKeyDictionary[Function, dict[Hashable, Batcher]] = (
    weakref.WeakKeyDictionary()
)


def batcher_of(module: Module, op: Op) -> Batcher:
    given = attributes.with_defaults(op.attributes, op.definition.attributes)
    known = _batchers.setdefault(module.functions[given["callee"].name], {})
    key = tuple(given.items())
    return known.get(key) or known.setdefault(key, Batcher(module, given, op.location))
