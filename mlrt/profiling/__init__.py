"""The cost model and the profiler. docs/architecture.md says how the parts fit."""

from mlrt.profiling.estimate import Estimate, cost
from mlrt.profiling.profiles import Profile, profile

__all__ = ["Estimate", "Profile", "cost", "profile"]
