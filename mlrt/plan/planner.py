"""Plans a module: the one entry point of the planner.

For each function, the planner tries the largest regions first, and gives each something smaller
to fall back on:

1. the whole function, with its streams and its callees, if it has no hard boundary;
2. each cluster of ops between boundaries (`clustering`);
3. the parts of a cluster between its weak boundaries;
4. each fusion group by itself;
5. NumPy.

`boundaries` says what a boundary is. Each region decides from its operands' shapes, at run time,
whether native code pays (`native_region`).
"""

from __future__ import annotations

from collections.abc import Sequence

from mlrt.bytecode.registers import allocate
from mlrt.ir.effects import EffectAnalysis
from mlrt.ir.graph import Function, Module
from mlrt.ir.source_functions import source_functions
from mlrt.passes.rejoin import rejoin
from mlrt.plan import clustering, fusion_groups, inline_plans, thresholds
from mlrt.plan.boundaries import Boundaries, BoundaryFinder, Strength
from mlrt.plan.buffer_reuse import owned_parameters
from mlrt.plan.execution_plan import FunctionPlan, InlinePlan, ModulePlan, RegionAttempt
from mlrt.plan.fusion_groups import FusionGroup, Item
from mlrt.plan.kernel_choices import KernelChoices
from mlrt.plan.linear_code import ModuleCode
from mlrt.plan.native_mode import NativeMode
from mlrt.plan.native_region import NativeRegion
from mlrt.plan.step_cutter import Clusters, StepCutter, region_attempt
from mlrt_ops.core import types
from mlrt_ops.kernels.creation import CONST

_NATIVE_OFF = "native code is turned off, by MLRT_NATIVE=0"


def plan_module(
    module: Module, roots: Sequence[str], mode: NativeMode | None = None, keep_ops: bool = False
) -> ModulePlan:
    """Plan the functions `roots` and all that they call.

    `mode` defaults to `MLRT_NATIVE`. With `keep_ops`, no function is split into streams again, so
    the plan refers to the `Op` objects of `module`, even where its streams cut a cluster in two.
    """
    mode = mode or NativeMode.from_environment()
    planner = _Planner(module, list(roots), mode)
    if not keep_ops and (clustered := planner.with_contiguous_clusters()) is not module:
        planner = _Planner(clustered, list(roots), mode)
    return ModulePlan(
        planner.code.module, module, roots, planner.plan_functions(), mode, planner.code
    )


class _Planner:
    """Finds the clusters of a module's functions, and then plans each function."""

    def __init__(self, module: Module, roots: list[str], mode: NativeMode) -> None:
        self._module, self._roots, self._mode = module, roots, mode
        self.code = ModuleCode(module)
        self._functions = module.bottom_up(roots)
        self._sources = source_functions(module, self._functions, roots)
        self._owned = owned_parameters(self._functions, roots, self.code.appends.ops)
        self._finder = BoundaryFinder(self.code)
        self._streams: dict[str, list[str]] = {}  # The streams split from each source function.
        self._clusters: dict[str, Clusters] = {}  # A stream shares its source function's.
        for function in self._functions:
            if not function.signature.is_stream or function.name in roots:
                self._analyse(function)
        for function in self._functions:  # A file can hold a stream that no function launches.
            if function.name not in self._clusters:
                self._analyse(function)

    def _analyse(self, function: Function) -> None:
        streams = self._streams[function.name] = clustering.stream_names(self._module, function)
        clusters = self._form_clusters(function, self._finder.add(function))
        self._clusters.update(dict.fromkeys((function.name, *streams), clusters))

    def _can_be_one_region(self, function: Function, boundaries: Boundaries) -> bool:
        """Whether the function may run as one region."""
        ports = (*function.params, *function.returns)
        return (
            self._mode is not NativeMode.OFF
            and not (function.signature.is_stream or boundaries.any_hard or boundaries.refusal)
            and 1 < boundaries.op_count <= thresholds.MAX_REGION_OPS
            and bool(function.returns)
            and all(types.is_tensor(value.type) for value in ports)
            and not self._owned.get(function.name)  # A region would copy what it updates in place.
        )

    def _form_clusters(self, function: Function, boundaries: Boundaries) -> Clusters:
        """Return the function's clusters, or the reason why it gets none."""
        if self._mode is NativeMode.OFF:
            return Clusters(function, boundaries, reason=_NATIVE_OFF)
        if boundaries.refusal:
            return Clusters(function, boundaries, reason=boundaries.refusal)
        can_be_one_region = self._can_be_one_region(function, boundaries)
        # A cluster of every op would only repeat the whole function's region.
        if can_be_one_region and not boundaries.by_op:
            return Clusters(function, boundaries)
        only_weak = all(
            boundary.strength is Strength.WEAK for boundary in boundaries.by_op.values()
        )
        weakest = Strength.WEAK if can_be_one_region and only_weak else Strength.MEDIUM
        return Clusters(
            function,
            boundaries,
            clustering.form_blocks(self.code, function, boundaries.by_op, weakest),
        )

    def with_contiguous_clusters(self) -> Module:
        """Return the module, splitting again each function whose streams cut a cluster."""
        functions = self._module.functions
        scattered = [
            name
            for name, streams in self._streams.items()
            if not functions[name].signature.is_stream
            if not clustering.are_contiguous(
                self._clusters[name].blocks, [functions[part] for part in (name, *streams)]
            )
        ]
        if not scattered or self.code.has_memory_budget:  # A budget has fixed the ops' order.
            return self._module
        old_streams = {stream for name in scattered for stream in self._streams[name]}
        module = Module({name: f for name, f in functions.items() if name not in old_streams})
        effects, signatures = EffectAnalysis(self._module), module.signatures
        for name in scattered:
            function = rejoin(self._module, name)
            blocks = self._form_clusters(function, self._finder.analyse(function)).blocks
            started = self._sources[name].started
            parts = clustering.split_by_blocks(function, blocks, effects, signatures, started)
            module.functions.update((part.name, part) for part in parts)
        return module

    def plan_functions(self) -> dict[str, FunctionPlan]:
        bytecodes = [allocate(function) for function in self._functions]
        items = [fusion_groups.items_of(bytecode) for bytecode in bytecodes]
        groups = (item for body in items for item in body if isinstance(item, FusionGroup))
        self._choices = KernelChoices(self.code, groups, self._mode is not NativeMode.OFF)
        plans = {}
        for bytecode, body_items in zip(bytecodes, items, strict=True):
            function, name = bytecode.function, bytecode.function.name
            owned = self._owned.get(name, ())
            cutter = StepCutter(self.code, self._choices, self._clusters[name])
            serial, serial_items = self._serial_plan(function)
            # Prefer the serial items: streams name their sizes apart, so their work has no sum.
            whole = self._whole_region(function, serial_items or body_items)
            body = cutter.cut(bytecode, body_items, owned)
            plans[name] = FunctionPlan(self._sources[name], whole, serial, body, owned)
        writers = {name for name, clusters in self._clusters.items() if clusters.boundaries.writes}
        return inline_plans.with_inline_plans(plans, self._roots, writers)

    def _whole_region(self, function: Function, items: Sequence[Item]) -> RegionAttempt | None:
        """Return the attempt to run all of `function`, made of `items`, as one region; or None."""
        boundaries = self._clusters[function.name].boundaries
        if not self._can_be_one_region(function, boundaries):
            return None
        counts = boundaries.dependence.counts
        positions = [position for position, param in enumerate(function.params) if param in counts]
        region = NativeRegion.of_function(self.code, function, boundaries.op_count, positions)
        return region_attempt(region, fusion_groups.total_work_ps(items), boundaries.dependence)

    def _serial_plan(self, function: Function) -> tuple[InlinePlan | None, Sequence[Item]]:
        """Plan a short function of built-in kernels without its streams.

        Returns the inline plan, if there is one, and the fusion groups of the unsplit function.
        """
        name, streams = function.name, self._streams.get(function.name, ())
        op_count = sum(len(self._module.functions[part].ops) for part in (name, *streams))
        if not streams or not function.returns or op_count > thresholds.MAX_SERIAL_OPS:
            return None, ()
        unsplit = rejoin(self._module, name)
        kernels = [op for op in unsplit.ops if op.definition is not CONST]
        is_short = len(kernels) <= thresholds.MAX_SERIAL_KERNELS
        if not is_short or not all(map(fusion_groups.builtin_kernel, kernels)):
            return None, ()
        appends = self.code.appends.ops  # The ops of `unsplit` are copies, which it lacks.
        origins = {op.origin for op in self.code.program_order(function)[0] if op in appends}
        appends.update(op for op in kernels if op.origin in origins)
        clusters = self._form_clusters(unsplit, self._finder.analyse(unsplit))
        if clusters.blocks and not self.code.has_memory_budget:
            unsplit = clustering.in_block_order(unsplit, clusters.blocks)
        bytecode = allocate(unsplit)
        items, owned = fusion_groups.items_of(bytecode), self._owned.get(name, ())
        body = StepCutter(self.code, self._choices, clusters).cut(bytecode, items, owned)
        return inline_plans.serial_plan(body), items
