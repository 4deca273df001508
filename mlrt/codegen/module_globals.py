"""The namespace of globals that one module's generated Python functions share.

Function number N has up to two *forms* there: its generator `fN`, and its inline form `inlineN`.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any

from mlrt.execution import numerics
from mlrt.execution.region_runner import RegionRunner, RegionRunners
from mlrt.ir.graph import Op, Signature
from mlrt.ir.op_ids import OpId
from mlrt.plan.execution_plan import ModulePlan
from mlrt.plan.native_region import NativeRegion
from mlrt_ops.core import types


class ModuleGlobals:
    """Holds the namespace of a module's generated code, and names the functions in it."""

    def __init__(
        self,
        plan: ModulePlan,
        runners: RegionRunners,
        op_ids: Mapping[Op, OpId] | None,
        checks_numerics: bool,
    ) -> None:
        self.plan = plan
        self.checked_ops = numerics.CheckedOps(plan.module) if checks_numerics else None
        self.op_ids = op_ids  # None unless the code is to log its ops.
        self.namespace: dict[str, Any] = {}
        self._runners = runners
        self._numbers = {name: number for number, name in enumerate(plan.functions)}

    def signature(self, function: str) -> Signature:
        return self.plan.module.functions[function].signature

    def runner(self, region: NativeRegion) -> RegionRunner:
        """Return the runner of `region`, and give it the op ids if the code is to log its ops."""
        runner = self._runners.get(region)
        if self.op_ids is not None:
            runner.op_ids = self.op_ids
        return runner

    def function_name(self, function: str, inline: bool) -> str:
        """Return the name of the global for the inline form of `function`, or for its generator."""
        return f"{'inline' if inline else 'f'}{self._numbers[function]}"

    def define_checked(self, function: str, inline: bool) -> str:
        """Define a global that checks its arguments and then calls `function`. Returns its name."""
        name = self.function_name(function, inline)
        # A recursive function is not defined yet, so it is looked up at each call.
        lookup = functools.partial(self.namespace.__getitem__, name)
        self.namespace[f"checked_{name}"] = _with_argument_checks(self.signature(function), lookup)
        return f"checked_{name}"


def _with_argument_checks(
    signature: Signature, lookup: Callable[[], Callable[..., Any]]
) -> Callable[..., Any]:
    """Wrap the function that `lookup` returns in a run-time check of its arguments' types.

    The wrapper serves both forms, and passes on their second parameter untouched: a generator's
    nesting depth, or an inline form's budget of nanoseconds.
    """

    def check_and_call(call: Any, depth_or_budget: float, *arguments: Any) -> Any:
        sizes: dict[str, int] = {}
        for argument, port in zip(arguments, signature.params, strict=True):
            try:
                types.check(argument, port.type, sizes)
            except types.RuleError as error:
                message = f"parameter {port.name!r} of @{signature.name}: {error}"
                raise types.RuleError(message) from None
        return lookup()(call, depth_or_budget, *arguments)

    return check_and_call
