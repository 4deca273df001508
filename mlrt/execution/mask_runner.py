"""Runs a region on just the positions that its masks leave open.

See `mlrt.plan.masks`. The region has no effects, so if anything goes wrong here its own plan runs
from the start, and raises any error in its proper place.
"""

from __future__ import annotations

import contextlib
import functools
import logging
import math
from collections.abc import Callable, Generator, Mapping, Sequence
from typing import Any, Protocol

import numpy as np

from mlrt.eventlog.events import MASKING, PLANNING, MaskApplied, Worked
from mlrt.eventlog.recording import Recording
from mlrt.execution.context import CallContext
from mlrt.execution.native_problems import NativeProblems
from mlrt.ir.graph import Op
from mlrt.ir.op_ids import OpId
from mlrt.plan import shape_families
from mlrt.plan.masks.analysis import MaskPlan, Selection, analyse
from mlrt.plan.masks.body import POSITIONS, ROWS
from mlrt.plan.masks.flat_code import CannotSkip, concrete, holds_vectors, tie_sizes
from mlrt.plan.masks.groups import MIN_LENGTH
from mlrt.plan.native_region import NativeRegion
from mlrt_ops.core.bounded_cache import LruCache
from mlrt_ops.core.types import TensorType
from mlrt_ops.host import garbage
from mlrt_scheduler.policy import BACK_EDGE, HEAVY_NS

_KEPT_PATTERNS = 8
_MAX_GLANCED_ELEMENTS = 1 << 15  # That any thread may read, even an event loop's.
_UNLOGGED = contextlib.nullcontext()
_log = logging.getLogger("mlrt")


class _BodyRunner(Protocol):
    """The `RegionRunner` of a body."""

    op_ids: Mapping[Op, OpId] | None

    def run(self, call: CallContext, *inputs: Any) -> Generator[Any, None, list[Any] | None]: ...

    def plan_now(self, workers: int, inputs: Sequence[Any], *, shares: bool) -> object: ...


class MaskRunner:
    """Skips the masked positions of one region, which it analyses on demand. It is thread-safe."""

    def __init__(
        self,
        region: NativeRegion,
        problems: NativeProblems,
        new_runner: Callable[[NativeRegion, NativeProblems], _BodyRunner],
    ) -> None:
        self._region, self._problems, self._new_runner = region, problems, new_runner
        self._analyses: LruCache[tuple[MaskPlan | str | None, _BodyRunner | None]] = LruCache()

    def _tie(self, inputs: Sequence[Any]) -> tuple[tuple[TensorType, ...], dict[str, int]]:
        return tie_sizes(self._region.inputs, [(x.dtype, x.shape) for x in inputs])

    def _analysis(self, pattern: tuple[TensorType, ...]) -> tuple[MaskPlan | str | None, Any]:
        """Return what `analyse` does for inputs of these types, and the runner of its body."""
        if (found := self._analyses.get(pattern)) is not None:
            return found
        region = self._region
        try:
            with garbage.collector_paused:
                plan = analyse(region, pattern)
        except Exception as error:
            plan = f"its analysis failed: {error!r}"
            self._problems.report(region.location, f"cannot skip positions: {plan}", error)
        runner = None
        if isinstance(plan, MaskPlan):
            runner = self._new_runner(plan.body.region, self._problems)
        # Calls that race here have to agree, or each would make its own native plans.
        found = self._analyses.get(pattern) or (plan, runner)
        return self._analyses.put(pattern, found, _KEPT_PATTERNS)

    def describe(self, inputs: Sequence[Any]) -> list[int] | str | None:
        """Return the inputs that are masks, or why nothing is skipped, or None if there is no mask.

        Only the dtypes and shapes of `inputs` are read.
        """
        pattern, sizes = self._tie(inputs)
        plan, _ = self._analysis(pattern)
        if not isinstance(plan, MaskPlan):
            return plan
        try:
            plan.check_ordinary_call(sizes)
        except CannotSkip as error:
            return error.reason
        return plan.mask_inputs

    def warm_up(self, workers: int, inputs: Sequence[Any], shares: bool) -> None:
        """Make the plans for groups of every size that inputs of these shapes could have."""
        pattern, sizes = self._tie(inputs)
        plan, runner = self._analysis(pattern)
        if not isinstance(plan, MaskPlan) or isinstance(self.describe(inputs), str):
            return
        rows, length = plan.extent(sizes)
        for count in {1, *shape_families.one_size_of_each_bucket(rows)}:
            for positions in shape_families.one_size_of_each_bucket(length):
                group = sizes | {ROWS: count, POSITIONS: max(positions, MIN_LENGTH)}
                operands = [
                    np.empty(concrete(x.group_shape, group), x.dtype) for _, x in plan.body.inputs
                ]
                runner.plan_now(workers, operands, shares=shares)

    def run(
        self, call: CallContext, inputs: Sequence[Any], op_ids: Mapping[Op, OpId] | None
    ) -> Generator[Any, None, list[Any] | None]:
        """A frame that returns the region's outputs, or None if it is to run whole."""
        if not _may_hold_mask(inputs):
            return None
        pattern, sizes = self._tie(inputs)
        if (found := self._analyses.get(pattern)) is None or found[1] is not None:
            yield HEAVY_NS
        # The first selection also completes the analysis.
        log, work = call.trace, PLANNING if found is None else MASKING
        with _logged(log, work):
            plan, runner = self._analysis(pattern)
        if not isinstance(plan, MaskPlan):
            return None
        try:
            with _logged(log, work):
                selection = plan.select(inputs, sizes)
            if op_ids is not None and log is not None:
                runner.op_ids = {op: op_ids[x] for op, x in plan.body.originals.items()}
            run_body = functools.partial(runner.run, call)
            outputs = yield from _run_groups(plan, selection, sizes, run_body, log)
            if log is not None:
                computed = sum(len(rows) * at.shape[1] for rows, at in selection.groups)
                log.log(MaskApplied(computed, math.prod(plan.extent(sizes))))
            return outputs
        except CannotSkip as error:
            _log.debug("%s: no position is skipped: %s", self._region.location, error.reason)
            return None


def _logged(log: Recording | None, work: Worked) -> contextlib.AbstractContextManager[None]:
    return _UNLOGGED if log is None else log.planning(work)


def _may_hold_mask(inputs: Sequence[Any]) -> bool:
    """A quick test, which spares the steps of a decoder: its caches are not masks."""
    others = (x for x in inputs if x.size > 1 and not holds_vectors(x.dtype, x.shape))
    return any(x.size > _MAX_GLANCED_ELEMENTS or (x != x.flat[0]).any() for x in others)


def _run_groups(
    plan: MaskPlan,
    selection: Selection,
    sizes: Mapping[str, int],
    run_body: Callable[..., Generator[Any, None, list[Any] | None]],
    log: Recording | None,
) -> Generator[Any, None, list[Any]]:
    body, values = plan.body, selection.values
    for value, slicing in body.outputs:
        values[value] = np.zeros(concrete(slicing.whole_shape, sizes), slicing.dtype)
    for rows, positions in selection.groups:
        group = {**sizes, ROWS: len(rows), POSITIONS: positions.shape[1]}
        with _logged(log, MASKING):
            operands = [x.gather(values[value], rows, positions, group) for value, x in body.inputs]
        if (results := (yield from run_body(*operands))) is None:
            raise CannotSkip("a group of its rows did not run natively")
        with _logged(log, MASKING):
            for (value, slicing), result in zip(body.outputs, results, strict=True):
                slicing.scatter(values[value], result, rows, positions, group)
        yield BACK_EDGE
    return [values[x] if plan.code.is_body(x) else values[x].copy() for x in plan.code.outputs]
