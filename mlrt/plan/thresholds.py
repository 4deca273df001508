"""Every threshold by which the planner chooses how code runs.

Work is in nanoseconds on the reference machine, from the kernels' work rules. No threshold
depends on the load, the number of workers or a calibration, so the same inputs always take the
same route and give the same bits.
"""

from __future__ import annotations

from mlrt_scheduler.policy import HEAVY_NS

# Single-kernel regions and tuned NumPy kernels.

MIN_TUNED_NS = 5_000  # Less work than this is left to plain NumPy, and compiles nothing.
MIN_MICROKERNEL_NS = 30_000  # The minimum for GEMM and stencils, which take longer to compile.
MIN_UFUNC_NS = 200_000  # Native code beats one NumPy loop only by using more threads.
# LLVM takes some 20 ms for each distinct fusion group. For each further set of this many in a
# module, a group needs another MIN_TUNED_NS of work to be compiled.
CHEAP_FUSION_GROUPS = 16

# Regions of several kernels.

MIN_REGION_NS = 30_000  # A region that NumPy finishes sooner is left to it, and compiles nothing.
# So many products with constant weights make a model. Models are called often enough to repay
# compiling, so a region of one is never too small.
MIN_MODEL_LAYERS = 2
MIN_LINEAR_MODEL_OPS = 4  # One product among this many ops is a model too, such as a classifier.
DISPATCH_SAVING_NS = 1_000  # What a region saves on each of its kernels, by not calling Python.
HOST_CALLBACK_NS = 8_000  # What a region loses on each kernel that it hands back to NumPy.
# The share of a region's compute that may be in heavy host callbacks. It is small because a region
# runs its callbacks in turn, where streams would overlap them.
MAX_HEAVY_CALLBACK_SHARE = 1 / 8
# The share that may be in any host callbacks, on top of the dispatch time that the region saves.
MAX_CALLBACK_SHARE = 1 / 2
# HOST_CALLBACK_NS for all the callbacks may add up to these shares of the saved dispatch time and
# of the compute, together.
CALLBACK_OVERHEAD_SHARE_OF_SAVING = 1 / 2
CALLBACK_OVERHEAD_SHARE_OF_COMPUTE = 1 / 4
FREE_EXPRESSION_NODES = 3_000  # Scalar expression nodes that any region may compile: some 2 s.
WORK_NS_PER_EXPRESSION_NODE = 1_000  # Each further node has to be justified by this much work.
# A cluster keeps its inputs alive until it ends, for its fallback. If over this many bytes of them
# would otherwise be freed, its kernels run one by one: at that size, dispatch is negligible.
MAX_RETAINED_INPUT_BYTES = 32 << 20
MAX_REGION_OPS = 20_000  # Counting callees and unrolled trips. This bounds the time to plan.
MAX_REGION_DEPTH = 32  # Of nested calls, which lowering follows on Python's stack.
MAX_COUNTED_TRIPS = (
    8_192  # Unless a counter bounds a loop, its condition is run to count its trips.
)
MAX_LOOP_NS = 10**12  # A plan lists a segment for every 20 ms, so it cannot be endless.
# A region that updates a variable runs again if another call writes first, so it has to be short.
MAX_REPEATED_NS = HEAVY_NS
# To change part of a tensor, a region copies it. NumPy may change it in place, which for a larger
# tensor is worth ending the region.
MAX_COPIED_FOR_UPDATE_BYTES = 1 << 18
# Each new count of a loop costs a patch, about as long as NumPy takes for this many small ops.
MIN_COUNTED_LOOP_OPS = 100
# A loop that reads this much of weights in each trip gains more from sharing its trips with other
# calls of a batched function than from being native.
MIN_SHARED_TRIP_BYTES = 4 << 20
ASSUMED_TRIPS = 16  # Of a loop that the data ends, to judge whether native code pays.
MAX_UNROLLED_TRIPS = 2  # A loop with more trips, or a symbolic number, becomes a native loop.


def is_model(op_count: int, layers: int) -> bool:
    """Whether a region is never too small. `layers` of its ops have weights."""
    return layers >= (1 if op_count >= MIN_LINEAR_MODEL_OPS else MIN_MODEL_LAYERS)


def min_region_work_ns(op_count: int, layers: int) -> int:
    """Return the least compute for which a region may pay. `layers` of its ops have weights."""
    return 0 if is_model(op_count, layers) else MIN_REGION_NS - op_count * DISPATCH_SAVING_NS


# Skipping masked positions, which `mlrt.plan.masks` describes.

# The products of a call that skips take at least this long. It is well over BLOCKING_BUDGET_NS, so
# such a call never runs inline, where it would not skip and could round differently.
MIN_MASKED_WORK_NS = 5_000_000
MAX_KEPT_SHARE = 0.95  # Of the work, counting what the groups add.
GROUP_NS = 300_000  # To gather a group's inputs, and to patch its plan.
GROUP_NS_PER_WEIGHT_BYTE = 0.03  # Each group reads the weights again.
PRELUDE_ELEMENT_NS = 1
MAX_PRELUDE_SHARE = 1 / 8  # Of the work. It is wasted if the masks turn out to exclude nothing.


# Runs of kernels, whose work is announced to the scheduler together.
MAX_RUN_KERNELS = 32  # The scheduler can move a stream, or end its time slice, only between runs.

# The inline path. A *serial* body is a function's ops in one sequence, without its streams.
# Streams cost some 75 µs to start and join, which less work than this cannot win back.
MAX_SERIAL_NS = 300_000
MAX_SERIAL_KERNELS = 64  # A serial body is a second copy of the function to plan and link.
# A cheap first test, which also counts constants and the ops that join the function's streams.
MAX_SERIAL_OPS = 8 * MAX_SERIAL_KERNELS
MAX_INLINE_KERNELS = 256  # An inline form doubles a function's code, and so its time to load.
MAX_INLINE_DEPTH = 32  # Inline forms call one another on Python's stack.
LIGHT_BUDGET_NS = HEAVY_NS  # Any thread may run this much work, even an event loop's.
# A blocking call may run this much inline if a worker slot is free. It bounds the work that is
# repeated when a call proves longer, and starts again under the scheduler.
BLOCKING_BUDGET_NS = 3_000_000
# Inline work cannot be cancelled, so a call gives it only a twentieth of its timeout.
INLINE_NS_PER_TIMEOUT_S = 1e9 / 20


def blocking_budget_ns(timeout_s: float | None) -> float:
    """The most inline work that a blocking call with this timeout may do."""
    if timeout_s is None:
        return BLOCKING_BUDGET_NS
    return min(BLOCKING_BUDGET_NS, timeout_s * INLINE_NS_PER_TIMEOUT_S)
