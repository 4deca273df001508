import numpy as np
import pytest

from mlrt.execution.plan_cache import PlanCache
from mlrt.plan import thresholds
from mlrt_ops.core.bounded_cache import LruCache
from mlrt_ops.cpu import native_plan
from mlrt_ops.cpu.allocation import Allocation
from mlrt_ops.cpu.arena import ArenaCache
from mlrt_ops.cpu.native_plan import NativePlan
from mlrt_ops.cpu.thread_pool import IntraOpPool
from mlrt_ops.host import growth
from mlrt_scheduler.pool import Pool
from tests.ops.cpu.common import fenced


@pytest.fixture
def threads():
    pool = Pool(3)
    yield IntraOpPool(pool)
    pool.close()


def fence_native_plans(monkeypatch):
    """Makes every region native, with memory that is full of NaN and between guard pages.

    Returns a list that gets the plan of each run.
    """
    allocate, plans_run = NativePlan.allocate, []

    def guarded(self, threads, operands):
        plans_run.append(self)
        arrays = list(allocate(self, threads, operands))
        for position, x in enumerate(arrays):
            if growth.is_grown(x):  # It has to stay in its store.
                continue
            if not 1 <= position <= len(operands):
                x.reshape(-1).view(np.uint8).fill(255)
            if x.flags.c_contiguous and x.size:
                arrays[position] = fenced(x, at_start=len(plans_run) % 4 == 0)
        return tuple(arrays) if self.allocation is Allocation.ARENA else arrays

    monkeypatch.setattr(NativePlan, "allocate", guarded)
    monkeypatch.setattr(native_plan, "TINY_NS", 0)
    monkeypatch.setattr(ArenaCache, "give_back", lambda self, arena: None)
    monkeypatch.setattr(thresholds, "MIN_REGION_NS", 0)
    monkeypatch.setattr(thresholds, "HOST_CALLBACK_NS", 0)
    return plans_run


@pytest.fixture
def native_plans(monkeypatch):
    return fence_native_plans(monkeypatch)


def spy_on_regions(monkeypatch):
    """Returns a list that gets a region each time that its native plan has run to its end."""
    regions, store, collect = [], PlanCache.__init__, NativePlan.collect_results
    region_of = {}

    class Plans(LruCache):
        def put(self, key, compiled, capacity):
            if compiled is not None:
                region_of[compiled.plan] = self.region
            return super().put(key, compiled, capacity)

    def created(self, region, problems, shares):
        store(self, region, problems, shares)
        self.plans = Plans()
        self.plans.region = region

    def collected(self, *arguments):
        if self in region_of:
            regions.append(region_of[self])
        return collect(self, *arguments)

    monkeypatch.setattr(PlanCache, "__init__", created)
    monkeypatch.setattr(NativePlan, "collect_results", collected)
    monkeypatch.setattr(native_plan, "TINY_NS", 0)
    return regions


@pytest.fixture
def region_runs(monkeypatch):
    return spy_on_regions(monkeypatch)


@pytest.fixture
def templates(monkeypatch):
    """A list that gets a region each time that it is planned for a new family of shapes."""
    regions, plan = [], PlanCache._plan

    def planned(self, *arguments):
        regions.append(self._region)
        return plan(self, *arguments)

    monkeypatch.setattr(PlanCache, "_plan", planned)
    return regions
