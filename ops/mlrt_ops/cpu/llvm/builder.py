"""A small builder over llvmlite: integers with operators, variables, loops and vector memory.

Addresses are 64-bit integers, and strides are in bytes.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

from llvmlite import ir

Value: TypeAlias = Any  # llvmlite has no type annotations.
Index: TypeAlias = "Int | int"

BIT, I32, I64 = ir.IntType(1), ir.IntType(32), ir.IntType(64)
VOID = ir.VoidType()


class Int:
    """A 64-bit integer in the function being built. Comparisons give LLVM conditions."""

    def __init__(self, code: FunctionBuilder, value: Value) -> None:
        self.code, self.value = code, value

    def _binary(self, name: str, other: Index) -> Int:
        return Int(self.code, getattr(self.code.ir, name)(self.value, raw(other)))

    def __add__(self, other: Index) -> Int:
        return self._binary("add", other)

    def __sub__(self, other: Index) -> Int:
        return self._binary("sub", other)

    def __mul__(self, other: Index) -> Int:
        return self._binary("mul", other)

    def __floordiv__(self, other: Index) -> Int:
        return self._binary("udiv", other)

    def __mod__(self, other: Index) -> Int:
        return self._binary("urem", other)

    def __and__(self, other: Index) -> Int:
        return self._binary("and_", other)

    def __lt__(self, other: Index) -> Value:
        return self.code.ir.icmp_signed("<", self.value, raw(other))

    def __gt__(self, other: Index) -> Value:
        return self.code.ir.icmp_signed(">", self.value, raw(other))

    def equals(self, other: Index) -> Value:
        return self.code.ir.icmp_signed("==", self.value, raw(other))

    def min(self, other: Index) -> Int:
        return self.code.choose(self < other, self, other)

    def word(self, index: Index) -> Int:
        """The 64-bit word at `index` from this address."""
        return Int(self.code, self.code.load(self + index * 8, I64))


def raw(index: Index) -> Value:
    return index.value if isinstance(index, Int) else I64(int(index))


class Variable:
    def __init__(self, code: FunctionBuilder, initial: Value) -> None:
        self._code = code
        self._slot = code.stack(initial.type)
        self.set(initial)

    def get(self) -> Value:
        return self._code.ir.load(self._slot)

    def set(self, value: Value) -> None:
        self._code.ir.store(value, self._slot)


class Counter(Variable):
    """A variable that holds an `Int`."""

    def __init__(self, code: FunctionBuilder, initial: Index) -> None:
        super().__init__(code, raw(initial))

    @property
    def now(self) -> Int:
        return Int(self._code, self.get())

    def assign(self, index: Index) -> None:
        self.set(raw(index))


class FunctionBuilder:
    """One function of 64-bit integer parameters."""

    def __init__(self, module: Value, name: str, parameters: int, result: Value = VOID) -> None:
        self.function = ir.Function(module, ir.FunctionType(result, [I64] * parameters), name)
        self.function.attributes.add("nounwind")
        self._entry = ir.IRBuilder(self.function.append_basic_block())
        self.ir = ir.IRBuilder(self.function.append_basic_block())
        self._entry.position_before(self._entry.branch(self.ir.block))
        self.parameters = [Int(self, argument) for argument in self.function.args]

    def stack(self, type: Value) -> Value:
        slot = self._entry.alloca(type)
        slot.align = 64
        return slot

    def address_of(self, pointer: Value) -> Int:
        return Int(self, self.ir.ptrtoint(pointer, I64))

    def pointer(self, address: Int, type: Value) -> Value:
        return self.ir.inttoptr(address.value, type.as_pointer())

    @contextlib.contextmanager
    def forever(self) -> Iterator[Value]:
        """Repeats the body, which gets the block that follows the loop, for `leave_if`."""
        top, after = self.ir.append_basic_block(), self.ir.append_basic_block()
        self.ir.branch(top)
        self.ir.position_at_end(top)
        yield after
        self.ir.branch(top)
        self.ir.position_at_end(after)

    def leave_if(self, condition: Value, after: Value) -> None:
        stay = self.ir.append_basic_block()
        self.ir.cbranch(condition, after, stay)
        self.ir.position_at_end(stay)

    @contextlib.contextmanager
    def repeat(self, condition: Callable[[], Value]) -> Iterator[None]:
        """While `condition()` holds. It is tested at the bottom, so a trip takes one branch."""
        top, after = self.ir.append_basic_block(), self.ir.append_basic_block()
        self.ir.cbranch(condition(), top, after)
        self.ir.position_at_end(top)
        yield
        self.ir.cbranch(condition(), top, after)
        self.ir.position_at_end(after)

    @contextlib.contextmanager
    def range(self, start: Index, stop: Index, step: Index = 1) -> Iterator[Int]:
        counter = Counter(self, start)
        with self.repeat(lambda: counter.now < stop):
            yield (index := counter.now)
            counter.assign(index + step)

    def choose(self, condition: Value, yes: Index, no: Index) -> Int:
        return Int(self, self.ir.select(condition, raw(yes), raw(no)))

    def call(self, name: str, result: Value, *args: Value) -> Value:
        """Call an intrinsic or a C function."""
        module = self.function.module
        function = module.globals.get(name) or ir.Function(
            module, ir.FunctionType(result, [arg.type for arg in args]), name
        )
        return self.ir.call(function, args)

    def intrinsic(self, name: str, *args: Value) -> Value:
        return self.call(f"llvm.{name}.{suffix(args[0].type)}", args[0].type, *args)

    def splat(self, scalar: Value, lanes: int) -> Value:
        vector = self.ir.insert_element(ir.VectorType(scalar.type, lanes)(None), scalar, I32(0))
        return self.shuffle(vector, [0] * lanes)

    def shuffle(self, vector: Value, lanes: Sequence[int]) -> Value:
        return self.ir.shuffle_vector(vector, vector, ir.VectorType(I32, len(lanes))(list(lanes)))

    def across_lanes(self, vector: Value, combine: Callable[[Value, Value], Value]) -> Value:
        while (half := vector.type.count // 2) > 0:
            vector = combine(*(self.shuffle(vector, range(at, at + half)) for at in (0, half)))
        return self.ir.extract_element(vector, I32(0))

    def first_lanes(self, count: Int, lanes: int) -> Value:
        """A mask of the lanes below `count`."""
        limit = self.splat(self.ir.trunc(count.value, I32), lanes)
        return self.ir.icmp_signed("<", ir.VectorType(I32, lanes)(list(range(lanes))), limit)

    def load(self, address: Int, type: Value, mask: Value = None) -> Value:
        """Needs no alignment. Lanes outside `mask` read as zero, and touch no memory."""
        pointer = self.pointer(address, type)
        if mask is None:
            return self.ir.load(pointer, align=1)
        name = f"llvm.masked.load.{suffix(type)}.p0"
        return self.call(name, type, pointer, I32(1), mask, type(None))

    def load_at(self, base: Int, index: Int, skip: int, type: Value) -> Value:
        """From the sum of the three, kept apart so that one instruction can add them."""
        pointer = self.ir.gep(self.pointer(base, ir.IntType(8)), [index.value])
        pointer = self.ir.bitcast(self.ir.gep(pointer, [I64(skip)]), type.as_pointer())
        return self.ir.load(pointer, align=1)

    def store(self, address: Int, value: Value, mask: Value = None) -> None:
        pointer = self.pointer(address, value.type)
        if mask is None:
            self.ir.store(value, pointer, align=1)
        else:
            self.call(
                f"llvm.masked.store.{suffix(value.type)}.p0", VOID, value, pointer, I32(1), mask
            )


def suffix(type: Value) -> str:
    """How intrinsics' names spell `type`."""
    if isinstance(type, ir.VectorType):
        return f"v{type.count}{type.element.intrinsic_name}"
    return str(type.intrinsic_name)
