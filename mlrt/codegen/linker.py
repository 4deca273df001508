"""Links a module: every function becomes Python code in one shared namespace."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from mlrt.bytecode.registers import Bytecode, Instruction, allocate
from mlrt.codegen.function_writer import FunctionWriter
from mlrt.codegen.logging_writer import TracedWriter
from mlrt.codegen.source import Source
from mlrt.ir.graph import Function, Module, Signature
from mlrt.ir.op_ids import op_ids_of
from mlrt.ir.source_functions import source_functions
from mlrt.plan import fusion_groups, inline, native_regions
from mlrt.plan.buffer_reuse import owned_parameters
from mlrt.plan.fusion_groups import FusionGroup
from mlrt_ops.core import types
from mlrt_ops.core.kernel import Tuned
from mlrt_scheduler.futures import Frame

# Each distinct group takes LLVM some 20 ms. Past this many, each must save more to be compiled.
_CHEAP_GROUPS = 16


class LinkedModule:
    def __init__(self, module: Module, roots: list[str], traced: bool = False) -> None:
        self.module = module
        functions = module.bottom_up(roots)
        self._numbers = {function.name: number for number, function in enumerate(functions)}
        self._namespace: dict[str, Any] = {}
        self._tuned: dict[object, tuple[Tuned | None, int]] = {}
        family_of = source_functions(module, functions, roots)
        self.owned = owned_parameters(functions, roots)
        bytecodes = [allocate(function) for function in functions]
        steps = [list(fusion_groups.steps(bytecode)) for bytecode in bytecodes]
        groups = {
            s.shape for each in steps for s in each if isinstance(s, FusionGroup) and s.members[1:]
        }
        self._least_ns = fusion_groups.TUNING_NS * max(1, len(groups) // _CHEAP_GROUPS)
        self.generators: dict[str, Callable[..., Frame]] = {}
        self.direct: dict[str, Callable[..., Any] | None] = {}
        self.unsplit: dict[str, Function] = {}  # Short functions, without their streams.
        sites = op_ids_of(module, roots) if traced else {}

        def writer(bytecode: Bytecode, own: Sequence[FusionGroup | Instruction]) -> FunctionWriter:
            source = Source(bytecode, family_of[bytecode.function.name], self._namespace)
            if traced:
                return TracedWriter(source, own, self, sites)
            return FunctionWriter(source, own, self)

        wanted = {*roots, *inline.loop_bodies(functions)}
        sizes, drafts = (
            native_regions.candidates(functions, family_of),
            native_regions.Drafts(module),
        )
        self.taped: dict[str, native_regions.Taped] = {}
        for number, (bytecode, own) in enumerate(zip(bytecodes, steps, strict=True)):
            name, shortcut = bytecode.function.name, None
            whole = inline.unsplit(module, bytecode.function)
            if name in sizes and not self.owned.get(name):
                work = fusion_groups.total_work(whole[1] if whole else own)
                if not native_regions.is_slight(sizes[name], work):
                    self.taped[name] = native_regions.Taped(
                        drafts, bytecode.function, sizes[name], work, sites
                    )
            if whole:
                self.unsplit[name] = whole[0].function
                sites |= op_ids_of(Module({name: whole[0].function}), [name]) if traced else {}
                shortcut = self.direct[name] = writer(*whole).direct(
                    f"direct{number}", inline.UNSPLIT_NS
                )
            elif name in wanted and bytecode.function.returns and inline.only_few_kernels(own):
                self.direct[name] = writer(bytecode, own).direct(f"direct{number}")
            if name in self.taped and name in wanted and self.direct.get(name) is None:
                self.direct[name] = writer(bytecode, own).only_taped(f"direct{number}")
            self.generators[name] = writer(bytecode, own).generator(f"f{number}", shortcut)
        self._tuned.clear()

    def signature(self, function: str) -> Signature:
        return self.module.functions[function].signature

    def entry(self, function: str, checked: bool) -> str:
        name = f"f{self._numbers[function]}"
        if not checked:
            return name
        signature, namespace = self.signature(function), self._namespace

        def check_first(call: Any, depth: int, *arguments: Any) -> Any:
            sizes: dict[str, int] = {}
            for argument, port in zip(arguments, signature.params, strict=True):
                try:
                    types.check(argument, port.type, sizes)
                except types.RuleError as error:
                    raise types.RuleError(
                        f"parameter {port.name!r} of @{function}: {error}"
                    ) from None
            return namespace[name](call, depth, *arguments)

        namespace[f"checked_{name}"] = check_first
        return f"checked_{name}"

    def tuned(self, unit: FusionGroup) -> tuple[Tuned | None, int]:
        """Equal units share their tapes: a model's layers, and both forms of a function."""
        members = ((m.kernel, m.operands, *m.attributes.items()) for m in unit.members)
        given = (id(value.constant) for value in unit.inputs)
        key = (*members, *given, *map(types.anonymous, unit.instructions[0].op.operand_types))
        if key not in self._tuned:
            self._tuned[key] = unit.tuned(self._least_ns)
        return self._tuned[key]
