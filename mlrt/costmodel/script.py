"""A program as a rehearsal reads it: its steps, and what each unit would do with given ghosts."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import attrs
import numpy as np

from mlrt.bytecode.registers import Bytecode, Instruction, allocate
from mlrt.costmodel import abstract_values, native_features
from mlrt.costmodel import features as loads
from mlrt.costmodel.abstract_values import UNKNOWN, AbstractValue
from mlrt.costmodel.features import CostFeatures
from mlrt.ir.graph import Function, Module, Op
from mlrt.ir.op_ids import op_ids_of
from mlrt.ir.source_functions import source_functions
from mlrt.passes.rejoin import rejoin
from mlrt.plan import fusion_groups, inline, native_regions
from mlrt.plan.buffer_reuse import owned_parameters, spare_operands
from mlrt.plan.fusion_groups import FusionGroup
from mlrt.plan.specialization import Drafter
from mlrt_ops.core import dtypes, types
from mlrt_ops.core.fusion import Member
from mlrt_ops.core.kernel import Kernel
from mlrt_ops.core.types import RuleError, TensorType, Type
from mlrt_ops.core.work import free
from mlrt_ops.cpu import single_kernel
from mlrt_ops.cpu.assembler import temporary_bytes
from mlrt_ops.lowering.groups import NumpyCost
from mlrt_ops.lowering.views import View, dense_strides

# Gives a ghost for an op's result, from what its type rule said, or the error that it raised.
Guess = Callable[[Op, Type | RuleError, Sequence[AbstractValue]], AbstractValue]


@attrs.frozen
class Plan:
    loads: list[CostFeatures]
    announced_ns: float
    is_view: bool = False
    overwrites: int | None = None  # The input whose memory the result takes.


@attrs.frozen
class Taped:
    drafter: Drafter
    results: Sequence[View | int]
    priced: native_features.PlanFeatures


def _layout(type: Any, strided: bool = False) -> tuple[Any, ...]:
    order = slice(None, None, -1 if strided else 1)
    return type.dtype, type.shape, dense_strides(type.shape[order], type.dtype.itemsize)[order]


class Script:
    def __init__(self, module: Module, name: str, tapes: bool = True) -> None:
        self.module, self.name = module, name
        self.sites = op_ids_of(module, [name])
        self.code: dict[str, tuple[Bytecode, Sequence[FusionGroup | Instruction]]] = {}
        self.shortcuts: dict[str, tuple[Bytecode, list[FusionGroup]]] = {}
        constants = {}
        functions = module.bottom_up([name])
        owned = owned_parameters(functions, [name])
        self._spare: dict[Op, list[int]] = {}
        for function in functions:
            bytecode = allocate(function)
            self._spare |= spare_operands(function, owned.get(function.name, ()))
            self.code[function.name] = bytecode, list(fusion_groups.steps(bytecode))
            if whole := inline.unsplit(module, function):
                self.shortcuts[function.name] = whole
                self._spare |= spare_operands(whole[0].function, owned.get(function.name, ()))
                self.sites |= op_ids_of(Module({function.name: whole[0].function}), [function.name])
            arrays = (value.constant for op in function.ops for value in op.results)
            constants.update({id(a): dtypes.compact(a).nbytes for a in arrays if a is not None})
        taped = (
            native_regions.candidates(functions, source_functions(module, functions, [name]))
            if tapes
            else {}
        )
        self._drafts = native_regions.Drafts(module)
        # A frugal tape holds what its kernels would, one by one, and is rehearsed so.
        self._taped = set() if self._drafts.frugal else {f for f in taped if not owned.get(f)}
        self._tape = functools.cache(self._draft)
        self.constant_bytes = sum(constants.values())
        self.unsplit: Callable[[str], Function] = functools.cache(lambda n: rejoin(module, n))
        self.reach: Callable[[str], list[Function]] = functools.cache(
            lambda name: module.bottom_up([name])
        )
        self.together: Callable[[str], FusionGroup] = functools.cache(
            lambda name: fusion_groups.together(self.shortcuts[name][1])
        )
        self._forms = functools.cache(loads.forms_of)
        self._plans: dict[object, Plan] = {}
        self._scratch: dict[object, int] = {}
        self._inferred: dict[object, Type | RuleError] = {}

    def tape(self, name: str, arguments: Sequence[Any], workers: int) -> Taped | None:
        """How the function would run as a tape, if it would."""
        if name not in self._taped or not all(abstract_values.is_fixed(x.type) for x in arguments):
            return None
        return self._tape(name, workers, *(_layout(x.type) for x in arguments))

    def _draft(self, name: str, workers: int, *layouts: Any) -> Taped | None:
        cells = self._drafts.cells(name)
        held = [_layout(types.type_of(cell.value)) for cell in cells]
        if (found := self._drafts.draft(name, [*layouts, *held], cells)) is None:
            return None
        drafter, results = found

        def describe(origin: int) -> tuple[str, NumpyCost]:
            return drafter.origins[origin][0].name, drafter.efforts.get(origin, NumpyCost())

        priced = native_features.plan_features(
            drafter.commands, workers, describe, self.constant_bytes
        )
        return Taped(drafter, results, priced)

    def scratch(self, unit: FusionGroup, inputs: Sequence[AbstractValue]) -> int:
        """The most bytes that the unit needs besides its result, as a tape or a part of one."""
        if not all(abstract_values.is_fixed(ghost.type) for ghost in inputs):
            return 0
        constants = [value.constant for value in unit.inputs]
        members = [(m.kernel, m.operands, *m.attributes.items()) for m in unit.members]
        expected = tuple(x.run == 1 for x in inputs)
        key = (*members, *(x.type for x in inputs), expected, *(c is None for c in constants))
        if key not in self._scratch:
            most = 0
            # Results follow their operands' layouts, which may be any.
            for strided in {expected, (False,) * len(inputs), (True,) * len(inputs)}:
                layouts = list(map(_layout, (x.type for x in inputs), strided))
                if found := single_kernel.draft_of(unit.members, constants, layouts, alone=False):
                    most = max(most, temporary_bytes(found[0]))
            self._scratch[key] = most
        return self._scratch[key]

    def _as_run(
        self, unit: FusionGroup, known: Sequence[Type], members: list[CostFeatures]
    ) -> list[CostFeatures]:
        """A tape in place of `members`, where the linked code would choose that."""
        least, inputs = unit.least_native_ns(fusion_groups.TUNING_NS), known[: len(unit.inputs)]
        if least is None or sum(load.reference_ns for load in members) < least:
            return members
        constants = [value.constant for value in unit.inputs]
        fixed = all(map(abstract_values.is_fixed, inputs))
        found = (
            single_kernel.draft_of(unit.members, constants, list(map(_layout, inputs)))
            if fixed
            else None
        )
        if found is None:
            return members
        described = unit.members[0].kernel.name, found[1]
        return [
            native_features.plan_features(
                found[0], 1, lambda _: described, self.constant_bytes
            ).by_origin[0]
        ]

    def plan(
        self, unit: FusionGroup, inputs: list[AbstractValue], guess: Guess
    ) -> tuple[AbstractValue, Plan]:
        known = list(inputs)
        for member, instruction in zip(unit.members, unit.instructions, strict=True):
            operands = [known[index] for index in member.operands]
            inferred = self._infer(member, operands)
            failed = isinstance(inferred, RuleError)
            data = UNKNOWN if failed else abstract_values.evaluate(member, operands, inferred)  # type: ignore[arg-type]
            if data is UNKNOWN:
                known.append(guess(instruction.op, inferred, operands))
            elif all(types.is_tensor(ghost.type) for ghost in operands):
                known.append(AbstractValue.of(data))
            else:  # Of a list of blanks, only the length is true.
                is_length = not member.kernel.aliases and np.ndim(data) == 0
                known.append(
                    AbstractValue.of(data) if is_length else AbstractValue.of(data).forgotten()
                )
        shapes = [types.anonymous(ghost.type) for ghost in known]
        run = inputs[0].run if inputs else None
        members = [(m.kernel, m.operands, *m.attributes.items()) for m in unit.members]
        spare = next(iter(self._spare.get(unit.instructions[0].op, ())), None)
        varying = [value.constant is None for value in unit.inputs]
        key = (run, spare, self._forms(unit), *members, *shapes, *varying)
        if key not in self._plans:
            self._plans[key] = self._plan(unit, [ghost.type for ghost in known], run, spare)
        result, plan = known[-1], self._plans[key]
        if plan.is_view and inputs:
            op = unit.instructions[-1].op
            result = attrs.evolve(result, run=abstract_values.view_run(op, inputs[0], result.type))
        return result, plan

    def _infer(self, member: Member, operands: Sequence[AbstractValue]) -> Type | RuleError:
        given = [ghost.type for ghost in operands]
        key = (member.kernel, *member.attributes.items(), *given)
        if key not in self._inferred:
            try:
                (self._inferred[key],) = member.kernel.infer(given, member.attributes)
            except RuleError as error:
                self._inferred[key] = error
        return self._inferred[key]

    def _plan(
        self, unit: FusionGroup, known: list[Type], run: int | None, spare: int | None
    ) -> Plan:
        members = loads.of_members(unit, known, self._forms(unit), self.constant_bytes)
        found, kernel = self._as_run(unit, known, members), unit.members[-1].kernel
        announced = sum(load.reference_ns for load in members)
        # A reshape is free, unless its operand is strided.
        if run is not None and kernel.name == "np.reshape" and isinstance(known[-1], TensorType):
            return Plan([*found, loads.relayout(known[-1], run)], announced)
        if spare is not None and found is members:
            if len(members) == 1 and not loads.is_elementwise(kernel):
                # It changes a part of that operand, and copies none.
                found = [loads.without_copy(members[0])]
            return Plan(found, announced, overwrites=unit.members[0].operands[spare])
        # Indexing with slices alone, for one, has no work to do.
        return Plan(found, announced, _is_view(kernel, known) or (kernel.aliases and not announced))


def _is_view(kernel: Kernel, known: Sequence[Type]) -> bool:
    """A cast to the same type is one, but not a product or a gather that happens to keep it."""
    settings = all(abstract_values.size_of(type) <= types.MAX_KNOWN_VALUES for type in known[1:-1])
    return kernel.aliases and (kernel.work is free or (known[0] == known[-1] and settings))
