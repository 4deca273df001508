"""Register allocation for a function, by liveness analysis.

A function is straight-line code, so one backward pass finds each value's last use, and one forward
pass reuses the registers of the values that have died.
"""

from __future__ import annotations

import attrs

from mlrt.ir.graph import Function, Op, Value


@attrs.frozen(eq=False)
class Instruction:
    """An op, with the values that die at it."""

    op: Op
    last_uses: tuple[bool, ...]  # For each operand, whether this is the value's last use.
    released: tuple[Value, ...]  # The operands last used here, and the results that are never used.


@attrs.frozen(eq=False)
class Bytecode:
    """A function with a register assigned to each of its values."""

    function: Function
    # The parameters take the first registers. A result never shares one with its op's operands.
    register: dict[Value, int]
    count: int  # The number of registers.
    instructions: list[Instruction]
    unused_params: list[Value]


def allocate(function: Function) -> Bytecode:
    """Assign registers to the function's values, reusing each after its value's last use."""
    instructions, used = _mark_last_uses(function)
    register = {value: index for index, value in enumerate(function.params)}
    unused_params = [value for value in function.params if value not in used]
    count = len(register)
    free = [register[value] for value in unused_params]
    for instruction in instructions:
        for value in instruction.op.results:
            if free:
                register[value] = free.pop()
            else:
                register[value] = count
                count += 1
        free += [register[value] for value in instruction.released]
    return Bytecode(function, register, count, instructions, unused_params)


def _mark_last_uses(function: Function) -> tuple[list[Instruction], set[Value]]:
    """Return an instruction for each op, and the set of the values that are read or returned."""
    used_later = set(function.returns)
    instructions = []
    for op in reversed(function.ops):
        released = [value for value in op.results if value not in used_later]
        last_uses = []
        for value in reversed(op.operands):  # Of a repeated operand, only the last is a last use.
            is_last_use = value not in used_later
            last_uses.append(is_last_use)
            if is_last_use:
                used_later.add(value)
                released.append(value)
        instructions.append(Instruction(op, tuple(last_uses[::-1]), tuple(released)))
    instructions.reverse()
    return instructions, used_later
