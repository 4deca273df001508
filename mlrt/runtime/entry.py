"""An entry point: an exported function with its generated code, ready to be called."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from mlrt.codegen.linker import LinkedModule
from mlrt.execution import numerics
from mlrt.execution.region_runner import RegionRunner
from mlrt.ir import cells, control
from mlrt.ir.effects import EffectSummary
from mlrt.ir.graph import Location, Module, Signature
from mlrt.passes.streaming_outputs import with_streaming_outputs
from mlrt.plan.native_mode import NativeMode
from mlrt.plan.native_region import NativeRegion
from mlrt.plan.planner import plan_module
from mlrt.runtime.binding import InputBinder
from mlrt.runtime.inline_call import InlineFormPath, InlinePath
from mlrt.values import maps, ownership
from mlrt_ops.core import types
from mlrt_ops.core.types import FreshResults
from mlrt_ops.host import garbage
from mlrt_scheduler import forks
from mlrt_scheduler.futures import Frame

_MAX_QUICK_LINK_OPS = 32  # Linking takes about 0.25 ms for each.


class Entry(InputBinder):
    """The exported function `name` of `module`, with the code `linked` that runs it.

    Attributes:
        plan: The execution plan of that code.
        inline_form: None if the function has none.
        inline_path: Runs the calls that need no scheduler.
        checks_numerics: Whether a NaN or an infinity fails the call. See `with_checks`.
        source_module: The module before it was placed on devices, if it was.
        placements: Its placed forms, by device and `keep_on_device`. See `mlrt.runtime.variants`.
    """

    _streaming: _StreamingCode
    # `PlacedEntry` describes these.
    is_placed = keeps_outputs = False
    host_reasons: Mapping[tuple[Location, str], str] = {}

    def __init__(
        self, module: Module, name: str, linked: LinkedModule, effects: EffectSummary
    ) -> None:
        super().__init__(module, name)
        self.effects, self.source_module = effects, module
        self.placements: dict[tuple[str, bool], Entry] = {}
        self.outputs = tuple(port.name for port in self.signature.results)
        self._keyed_outputs = [port for port in self.signature.results if port.keys is not None]
        self._use_code(linked, unlogged=None)
        plan = linked.plan.functions[name]
        light_budget_ns = plan.inline.light_budget_ns if plan.inline else 0
        self.inline_path: InlinePath = InlineFormPath(name, light_budget_ns)
        # A function with one output and no effects has nothing left to do once it has that output.
        self.gives_outputs_at_once = plan.whole is not None and len(self.outputs) == 1
        # A fresh result is a new array, and needs no copy. The serial body shows that best, since
        # an await hides where a value came from.
        function = (plan.serial_body or plan.body).bytecode.function
        self._results_are_fresh = (
            ownership.has_fresh_results(function)
            and all(types.is_tensor(value.type) for value in function.returns)
            and not linked.plan.code.appends.ops
        )

    def _use_code(self, linked: LinkedModule, unlogged: Entry | None) -> None:
        self._linked, self.plan = linked, linked.plan
        self.generator = linked.generators[self.name]
        self.inline_form = linked.inline_forms.get(self.name)
        self.checks_numerics = linked.checks_numerics
        if self.checks_numerics:
            self.generator = functools.partial(_check_outputs, self.generator, self.signature)
            self.inline_form = None
        self._streaming = (
            _StreamingCode(self.module, self.name, linked.plan.mode, self.checks_numerics)
            if unlogged is None
            else unlogged._streaming
        )
        self._is_logged = unlogged is not None
        self._logged: Entry | None = None
        self._checked: Entry | None = None

    def relink(self, module: Module) -> Entry:
        """Return an entry for this function in `module`, which has different streams."""
        other = copy.copy(self)
        other.module = other.source_module = module
        plan = plan_module(module, [self.name], self.plan.mode)
        other._use_code(LinkedModule(plan, checks_numerics=self.checks_numerics), unlogged=None)
        if self._streaming.is_linked:
            other.link_streaming_form()
        return other

    def runner_of(self, region: NativeRegion) -> RegionRunner:
        return self._linked.runners.get(region)

    def with_logging(self) -> Entry:
        """Return the entry that runs the same plan and logs its ops. It is linked on first use."""
        if self._logged is None:
            other = copy.copy(self)
            other._use_code(self._linked.with_logging(self.name), unlogged=self)
            self._logged = other
        return self._logged

    def with_checks(self) -> Entry:
        """Return the entry that checks for NaNs and infinities. It is linked on first use."""
        if self._checked is None:
            other = copy.copy(self)
            with garbage.collector_paused:
                linked = LinkedModule(self.plan, [self.name], checks_numerics=True)
            other._use_code(linked, unlogged=None)
            self._checked = other
        return self._checked

    @property
    def streaming_form_is_slow_to_link(self) -> bool:
        """Whether `link_streaming_form` would take too long for an event loop's thread."""
        return not self._streaming.is_linked and self._streaming.op_count > _MAX_QUICK_LINK_OPS

    def link_streaming_form(self) -> Callable[..., Frame]:
        """Return the generator that takes futures, and fulfils a promise for each output."""
        return self._streaming.logged if self._is_logged else self._streaming.unlogged

    @forks.cached_property
    def _host_reads(self) -> list[cells.Cell]:
        ops = (op for function in self.module.bottom_up([self.name]) for op in function.ops)
        readers = (control.READ_VARIABLE, control.UPDATE_VARIABLE)
        return list({op.attributes["variable"] for op in ops if op.definition in readers})

    def variables_to_fetch(self) -> list[Any]:
        """Return the values of the variables that this function reads on the host, to prefetch.

        The list is empty unless downloading them from a device would block the caller for long.
        """
        from mlrt.execution import launches  # It imports JAX.

        if all(cell.resident is None for cell in self._host_reads):
            return []
        values = cells.read_in_place(self._host_reads)
        return [] if launches.is_quick_to_fetch(values) else values

    def export(self, call: Any, position: int, value: Any) -> Frame:
        """Return an output of a call that may still be running, once it is where users get it."""
        yield from ()
        return value

    def named_outputs(self, results: Sequence[Any], arguments: Sequence[Any]) -> dict[str, Any]:
        """Return the outputs by name, in the form that users get."""
        outputs: dict[str, Any]
        if type(results) is FreshResults:
            outputs = dict(zip(self.outputs, results))  # noqa: B905 - strict is slow.
        else:
            outputs = self._detached_outputs(results, arguments)
        for port in self._keyed_outputs:
            outputs[port.name] = maps.to_dicts(outputs[port.name], port)
        return outputs

    def _detached_outputs(self, results: Sequence[Any], arguments: Sequence[Any]) -> dict[str, Any]:
        """Return the outputs by name, as C-contiguous arrays that share no memory."""
        try:
            if not self._results_are_fresh:
                return dict(zip(self.outputs, ownership.detach(results, arguments), strict=True))
            if len(results) == 1:
                return {self.outputs[0]: np.asarray(results[0], None, "C")}
            ordered = [np.asarray(result, None, "C") for result in results]
            return dict(zip(self.outputs, ordered))  # noqa: B905 - strict is slow.
        except MemoryError as error:
            raise self.signature.location.error(
                f"an output does not fit in memory: {error}"
            ) from None


def _check_outputs(generator: Callable[..., Frame], signature: Signature, *arguments: Any) -> Frame:
    results = yield generator(*arguments)
    for position, value in enumerate(results or ()):
        numerics.check_output(signature, position, value)
    return results


class _StreamingCode:
    """A function's streaming form, linked when a call first needs it."""

    def __init__(self, module: Module, name: str, mode: NativeMode, checks_numerics: bool) -> None:
        self._module, self._name, self._mode = module, name, mode
        self._checks_numerics = checks_numerics
        self.is_linked = False
        self._place: Callable[[Module, str], Module] | None = None

    def use_source(self, module: Module, place: Callable[[Module, str], Module]) -> None:
        """Derive the form from an unplaced module, so that no launch waits for a needless input."""
        self._module, self._place = module, place

    @property
    def op_count(self) -> int:
        return sum(len(function.ops) for function in self._module.bottom_up([self._name]))

    @forks.cached_property
    def _linked(self) -> tuple[LinkedModule, str]:
        with garbage.collector_paused:
            module, name = with_streaming_outputs(self._module, self._name)
            module = self._place(module, name) if self._place else module
            plan = plan_module(module, [name], self._mode)
            linked = LinkedModule(plan, checks_numerics=self._checks_numerics)
        self.is_linked = True
        return linked, name

    @property
    def unlogged(self) -> Callable[..., Frame]:
        linked, name = self._linked
        return linked.generators[name]

    @forks.cached_property
    def logged(self) -> Callable[..., Frame]:
        linked, name = self._linked
        return linked.with_logging(name).generators[name]
