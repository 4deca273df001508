"""Makes the native plans of one region, and keeps those that were used most recently.

There are two levels. A *template* is the plan for a family of shapes (`plan.shape_families`), as a
program that checks the family's guards and patches in the sizes. Making one takes milliseconds.
Running it gives the plan for one layout of the operands, in microseconds.
"""

from __future__ import annotations

import contextlib
import logging
import os
import threading
from collections.abc import Generator, Sequence
from typing import Any

from mlrt.errors import KernelError
from mlrt.eventlog.events import PATCHING
from mlrt.eventlog.recording import Recording
from mlrt.execution.compiled_region import CompiledRegion
from mlrt.execution.native_problems import NativeProblems
from mlrt.plan import shape_families, sharing
from mlrt.plan.native_region import NativeRegion
from mlrt_ops.core.bounded_cache import LruCache
from mlrt_ops.core.size_program import MISS, SizeProgram
from mlrt_ops.core.symbolic import ShapeEnv, actual
from mlrt_ops.core.threads import NEVER_CANCELLED, KernelCancelled
from mlrt_ops.host import garbage
from mlrt_ops.lowering.errors import NotNative
from mlrt_scheduler.futures import Signal
from mlrt_scheduler.policy import HEAVY_NS
from mlrt_scheduler.trace import SAME_PLAN

_MAX_FAMILIES = 32  # Of one pattern. Their guards are tried in turn.
_MAX_PLAN_BYTES, _MIN_PLANS = 12 << 20, 16
_CANCELLATIONS_BEFORE_DETACHING = 2
_log = logging.getLogger("mlrt")


class Request:
    """The operands that a plan is wanted for, described as `shape_families` does."""

    __slots__ = ("workers", "pattern", "sizes", "family_key", "log")

    def __init__(
        self,
        region: NativeRegion,
        workers: int,
        operands: Sequence[Any],
        log: Recording | None = None,
    ) -> None:
        self.log = log  # That of the call which wants the plan, if it is profiled.
        layouts = [(x.dtype, x.shape, x.strides) for x in operands]
        elements = region.specialized_elements(operands)
        self.pattern, self.sizes = shape_families.describe(region.operand_types, layouts, elements)
        self.workers, self.family_key = workers, (workers, self.pattern)


class PlanCache:
    """The native plans of one region. It is thread-safe. A plan of None means "declined".

    Attributes:
        plans: By a key that the caller makes from the operands' layouts.
        patch_ns: About how long `patch` takes, or 0 before there is any template.
        failures: By the same keys, why there is no plan where there should have been one.
    """

    def __init__(self, region: NativeRegion, problems: NativeProblems, shares: bool) -> None:
        """With `shares`, the plans let concurrent calls share their passes over weights."""
        self._region, self._problems, self._shares = region, problems, shares
        self.plans: LruCache[CompiledRegion | None] = LruCache()
        self._templates: LruCache[list[SizeProgram]] = LruCache()  # The last one used is first.
        self.patch_ns: float = 0
        self.failures: LruCache[str] = LruCache()
        self._in_progress: dict[object, Signal] = {}
        self._cancellations: LruCache[int] = LruCache()  # Of attempts to plan, by the same keys.

    def patch(self, key: object, request: Request) -> CompiledRegion | None:
        """Make the plan from a template, and store it as `key`. Returns MISS if none fits."""
        if request.log is None:
            return self._patch(key, request)
        with request.log.planning(PATCHING):
            return self._patch(key, request)

    def _patch(self, key: object, request: Request) -> CompiledRegion | None:
        templates = self._templates.get(request.family_key, ())
        for template in templates:
            try:
                compiled = template.run(request.sizes)
            except (OverflowError, MemoryError):  # Planning afresh says what is too large.
                break
            if compiled is not MISS:
                if template is not templates[0]:
                    self._remember(request, template)
                return self._store(key, compiled)
        return MISS  # type: ignore[no-any-return]

    def obtain(
        self, key: object, request: Request, cancel_flag: Any, rank: int | None
    ) -> Generator[Any, None, CompiledRegion | None]:
        """A frame that returns the plan. It patches a template, or makes one in a worker slot.

        It waits for a call of the same `Urgency.rank` that is making a template for the same
        pattern. A less urgent one may have given way for long. With no `rank`, it never waits.
        """
        # With the process's id, so that the child of a fork waits for no thread of its parent.
        family = (os.getpid(), request.family_key)
        claim = (family, rank)
        while True:
            if self.patch_ns:
                yield self.patch_ns
                if (compiled := self.patch(key, request)) is not MISS:
                    return compiled
            yield HEAVY_NS
            done = Signal(SAME_PLAN)
            other = self._in_progress.setdefault(claim, done)
            if other is done or rank is None:
                break
            yield other
        count, log = 0, request.log
        try:
            if (compiled := self.patch(key, request)) is MISS:
                planning = self._plan(key, request, cancel_flag)
                compiled = yield from (log.planning_frame(planning) if log else planning)
            return compiled
        except (KernelCancelled, GeneratorExit):
            self._cancellations.put(family, count := self._cancellations.get(family, 0) + 1)
            raise
        finally:
            if other is done:
                del self._in_progress[claim]
                done.set()
            if count == _CANCELLATIONS_BEFORE_DETACHING:
                self._plan_on_a_thread(key, request)

    def _plan_on_a_thread(self, key: object, request: Request) -> None:
        """Make a plan for no call. If every deadline is shorter than that takes, none could."""

        request.log = None

        def plan() -> None:
            with contextlib.suppress(KernelError):  # The next call meets the error too.
                for _ in self.obtain(key, request, NEVER_CANCELLED, rank=None):
                    pass
            self._cancellations.put((os.getpid(), request.family_key), 0)

        with contextlib.suppress(RuntimeError):  # The interpreter is exiting.
            threading.Thread(target=plan, name="mlrt-planner").start()

    def _plan(
        self, key: object, request: Request, cancel_flag: Any
    ) -> Generator[int, None, CompiledRegion | None]:
        """Make the template for the family of `request`, and its plan. Store both."""
        with garbage.collector_paused:
            return self._store(key, (yield from self._make_template(key, request, cancel_flag)))

    def _make_template(
        self, key: object, request: Request, cancel_flag: Any
    ) -> Generator[int, None, CompiledRegion | None]:
        env = ShapeEnv()
        try:
            compiled = yield from self._compile(key, request, env, cancel_flag)
            self._remember(request, template := SizeProgram(env, compiled))
            self.patch_ns = max(self.patch_ns, template.ns, 1)
            return actual(compiled)
        finally:
            env.close()

    def _compile(
        self, key: object, request: Request, env: ShapeEnv, cancel_flag: Any
    ) -> Generator[int, None, CompiledRegion | None]:
        region = self._region
        try:
            lowered = region.lower(request.pattern, request.sizes, env, cancel_flag)
            if self._shares:
                sharing.prepare_for_sharing(region, lowered.commands)
            yield 0
            if self._problems.is_available(region.location):
                return (
                    yield from CompiledRegion.assemble(
                        region, lowered, request.workers, cancel_flag
                    )
                )
        except NotNative as declined:
            _log.debug("%s: no native plan for these shapes: %s", region.location, declined.reason)
        except (KernelCancelled, KernelError):
            raise
        except Exception as error:
            self._problems.report(
                region.location, problem := f"failed to compile: {error!r}", error
            )
            self.failures.put(key, problem)
            env.pin_inputs()  # No guard says which other shapes would fail too.
        return None

    def _store(self, key: object, compiled: CompiledRegion | None) -> CompiledRegion | None:
        """Keep a plan. Each step of a decoder has a new and large one, so few of those are kept."""
        size = compiled.plan.encoding.nbytes if compiled else 0
        return self.plans.put(key, compiled, max(_MIN_PLANS, _MAX_PLAN_BYTES // (size or 1)))

    def _remember(self, request: Request, template: SizeProgram) -> None:
        """Put `template` first among those of its pattern. A list is never changed once shared."""
        others = [x for x in self._templates.get(request.family_key, ()) if x is not template]
        self._templates.put(request.family_key, [template, *others[: _MAX_FAMILIES - 1]])
