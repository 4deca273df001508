"""Assigns registers to values, and marks each value's last use."""

from __future__ import annotations

import attrs

from mlrt.ir.graph import Function, Op, Value


@attrs.frozen(eq=False)
class Instruction:
    op: Op
    last_uses: tuple[bool, ...]  # For each operand: nothing reads its register afterwards.
    released: tuple[Value, ...]  # Those operands, and the results that nothing reads.


@attrs.frozen(eq=False)
class Bytecode:
    function: Function
    register: dict[Value, int]  # Parameters come first. A result never takes an operand's.
    count: int
    instructions: list[Instruction]
    unused_params: list[Value]


def allocate(function: Function) -> Bytecode:
    live = set(function.returns)
    instructions = []
    for op in reversed(function.ops):
        released = [value for value in op.results if value not in live]
        flags = []
        for value in reversed(op.operands):
            flags.append(value not in live)
            if flags[-1]:
                live.add(value)
                released.append(value)
        instructions.append(Instruction(op, tuple(flags[::-1]), tuple(released)))
    instructions.reverse()

    register = {value: index for index, value in enumerate(function.params)}
    unused = [value for value in function.params if value not in live]
    count, free = len(register), [register[value] for value in unused]
    for instruction in instructions:
        for value in instruction.op.results:
            register[value] = free.pop() if free else count
            count = max(count, register[value] + 1)
        free += [register[value] for value in instruction.released]
    return Bytecode(function, register, count, instructions, unused)
