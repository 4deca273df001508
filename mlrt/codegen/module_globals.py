"""The names by which the generated functions of one module refer to one another."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any

from mlrt.execution.region_runner import RegionRunner, RegionRunners
from mlrt.ir.graph import Op, Signature
from mlrt.ir.op_ids import OpId
from mlrt.plan.execution_plan import ModulePlan
from mlrt.plan.native_region import NativeRegion
from mlrt_ops.core import types


class SymbolTable:
    """The globals of one module's generated code."""

    def __init__(
        self,
        plan: ModulePlan,
        runners: RegionRunners,
        op_ids: Mapping[Op, OpId] | None,
    ) -> None:
        self.plan = plan
        self.op_ids = op_ids  # None unless the code is to log its ops.
        self.namespace: dict[str, Any] = {}
        self._runners = runners
        self._numbers = {name: number for number, name in enumerate(plan.functions)}

    def signature(self, function: str) -> Signature:
        return self.plan.module.functions[function].signature

    def runner(self, region: NativeRegion) -> RegionRunner:
        runner = self._runners.get(region)
        if self.op_ids is not None:
            runner.op_ids = self.op_ids
        return runner

    def name(self, function: str, inline: bool, checked: bool = False) -> str:
        """The global that holds a form of `function`, behind a check of its arguments if asked."""
        name = f"{'inline' if inline else 'f'}{self._numbers[function]}"
        if not checked:
            return name
        # A recursive function is not defined yet, so it is looked up at each call.
        lookup = functools.partial(self.namespace.__getitem__, name)
        self.namespace[f"checked_{name}"] = _checking_arguments(self.signature(function), lookup)
        return f"checked_{name}"


def _checking_arguments(
    signature: Signature, lookup: Callable[[], Callable[..., Any]]
) -> Callable[..., Any]:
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
