"""Writes the lines that check each kernel's results, for calls with `check_numerics=True`.

Only a second link of a program has them, so other calls pay nothing. That link runs the plan's
kernels one by one, since a region of several would hide their results.
"""

from __future__ import annotations

import functools

from mlrt.codegen.module_globals import ModuleGlobals
from mlrt.codegen.python_source import Source
from mlrt.execution import numerics
from mlrt.ir.graph import Op


class CheckWriter:
    """Writes the checks of one function, if the module's code is to have them."""

    def __init__(self, source: Source, module_globals: ModuleGlobals) -> None:
        checked_ops = module_globals.checked_ops
        self._source, self.is_on = source, checked_ops is not None
        self._checked = checked_ops.of(source.bytecode.function) if checked_ops else ()

    def applies_to(self, op: Op) -> bool:
        return op in self._checked

    def check(self, op: Op, results: str) -> None:
        """Write a check of the sequence `results`. The op's operands must still be in place."""
        if self.applies_to(op):
            check = self._source.refer(functools.partial(numerics.check_results, op))
            self._source.line(f"{check}({results}, {self._source.names(op.operands)})")

    def assign(self, op: Op, results: str) -> None:
        """Write the assignment of the sequence `results` to the op's results, once it is checked.

        A result may take the register of an operand, which the check still needs.
        """
        if self.applies_to(op):
            self._source.line(f"t = {results}")
            self.check(op, "t")
            results = "t; t = None"
        self._source.assign(op.results, results)

    def check_item(self, op: Op) -> None:
        if self.is_on:
            source = self._source
            source.line(f"{source.refer(numerics.check_item)}({source.names(op.operands)})")
