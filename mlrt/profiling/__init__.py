"""The cost model and the profiler. docs/architecture.md says how the parts fit."""

from mlrt.profiling.budget import MemoryReport, fit_memory
from mlrt.profiling.estimate import Estimate, cost
from mlrt.profiling.profiles import Profile, profile

__all__ = ["Estimate", "MemoryReport", "Profile", "cost", "fit_memory", "profile"]
