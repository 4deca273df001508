"""Links a planned module: every function becomes Python code in one shared namespace."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from mlrt.codegen.function_writer import GeneratorWriter, InlineWriter
from mlrt.codegen.module_globals import ModuleGlobals
from mlrt.execution.inline_form import InlineForm
from mlrt.execution.region_runner import RegionRunners
from mlrt.plan.execution_plan import ModulePlan
from mlrt.plan.native_mode import NativeMode
from mlrt_scheduler.futures import Frame


class LinkedModule:
    """The code for the functions `roots` of `plan`, by default all its roots, and their callees.

    Attributes:
        generators: By name, each function as a frame for the scheduler.
        inline_forms: By name, the inline form of each function that can run without the scheduler.
        runners: The runner of each native region, which holds its plans.
        checks_numerics: Whether the code checks each kernel's results for NaNs and infinities.
    """

    def __init__(
        self,
        plan: ModulePlan,
        roots: Sequence[str] | None = None,
        unlogged: LinkedModule | None = None,
        checks_numerics: bool = False,
    ) -> None:
        """Generate the code. If `unlogged` is given, it logs its ops: see `with_logging`."""
        self.plan, self.checks_numerics = plan, checks_numerics
        strict = plan.mode is NativeMode.STRICT
        self.runners: RegionRunners = unlogged.runners if unlogged else RegionRunners(strict)
        self.generators: dict[str, Callable[..., Frame]] = {}
        self.inline_forms: dict[str, InlineForm] = {}
        roots = roots or plan.roots
        op_ids = plan.op_ids(roots) if unlogged else None
        module_globals = ModuleGlobals(plan, self.runners, op_ids, checks_numerics)
        for function in plan.module.bottom_up(list(roots)):
            name, function_plan = function.name, plan.functions[function.name]
            if function_plan.inline is not None:
                self.inline_forms[name] = InlineWriter(function_plan, module_globals).write()
            self.generators[name] = GeneratorWriter(function_plan, module_globals).write()

    def with_logging(self, root: str) -> LinkedModule:
        """Link the same plan again, as code that logs each op to its call's `Recording`.

        The result shares this module's native plans, so a profiled call does what any other would.
        """
        return LinkedModule(self.plan, [root], self, self.checks_numerics)
