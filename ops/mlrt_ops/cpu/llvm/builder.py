"""A small layer over llvmlite's IR builder: integer operators, variables, loops, records and SIMD.

Addresses are 64-bit integers, and strides are in bytes. Every operation emits its instructions at
the builder's current position, at the time that Python evaluates it.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

from llvmlite import ir

from mlrt_ops.cpu.encoding import WORD_BYTES, size_in_bytes

Value: TypeAlias = Any  # llvmlite has no type annotations.
Index: TypeAlias = "Int | int"

BIT, I8, I32, I64 = ir.IntType(1), ir.IntType(8), ir.IntType(32), ir.IntType(64)
VOID = ir.VoidType()


class Int:
    """A 64-bit integer in the function being built.

    Comparisons are signed, and give LLVM conditions. Division and remainder are unsigned.
    """

    def __init__(self, fn: FunctionBuilder, value: Value) -> None:
        self.fn, self.value = fn, value

    def _binary(self, name: str, other: Index) -> Int:
        return Int(self.fn, getattr(self.fn.ir, name)(self.value, raw(other)))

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
        return self.fn.ir.icmp_signed("<", self.value, raw(other))

    def __gt__(self, other: Index) -> Value:
        return self.fn.ir.icmp_signed(">", self.value, raw(other))

    def equals(self, other: Index) -> Value:
        return self.fn.ir.icmp_signed("==", self.value, raw(other))

    def min(self, other: Index) -> Int:
        return self.fn.select(self < other, self, other)

    def word(self, index: Index) -> Int:
        """Loads an element of the array of words at this address. For a record, use its names."""
        return self.fn.load_word(self + index * WORD_BYTES)

    def set_word(self, index: Index, value: Index) -> None:
        self.fn.store(self + index * WORD_BYTES, raw(value))


def raw(index: Index) -> Value:
    """The llvmlite value of an `Int` or a Python integer."""
    return index.value if isinstance(index, Int) else I64(int(index))


class RecordPointer:
    """The address of a record, as defined in `encoding`. Reading an attribute loads its field."""

    def __init__(self, record: type[NamedTuple], address: Int) -> None:
        self._record, self.address = record, address

    def __getattr__(self, field: str) -> Int:
        return self.address.fn.load_word(self.address_of(field))

    def address_of(self, field: str) -> Int:
        if field not in self._record._fields:
            raise AttributeError(f"{self._record.__name__} has no field {field!r}")
        return self.address + self._record._fields.index(field) * WORD_BYTES

    @property
    def end(self) -> Int:
        """The address of whatever follows the record's own fields."""
        return self.address + size_in_bytes(self._record)

    def load_all(self) -> Any:
        """Loads every field here, and returns the record with an `Int` in each."""
        return self._record._make(getattr(self, field) for field in self._record._fields)

    def store(self, **fields: Index) -> None:
        for field, value in fields.items():
            self.address.fn.store(self.address_of(field), raw(value))


class Variable:
    """A mutable value in a stack slot, which LLVM promotes to a register."""

    def __init__(self, fn: FunctionBuilder, initial: Value) -> None:
        self._fn = fn
        self._slot = fn.stack(initial.type)
        self.set(initial)

    def get(self) -> Value:
        return self._fn.ir.load(self._slot)

    def set(self, value: Value) -> None:
        self._fn.ir.store(value, self._slot)


class IntVariable(Variable):
    """A variable that holds an `Int`."""

    def __init__(self, fn: FunctionBuilder, initial: Index) -> None:
        super().__init__(fn, raw(initial))

    @property
    def current(self) -> Int:
        return Int(self._fn, self.get())

    def assign(self, index: Index) -> None:
        self.set(raw(index))


class FunctionBuilder:
    """Builds one function, whose parameters are 64-bit integers. `ir` is llvmlite's builder."""

    def __init__(self, module: Value, name: str, parameters: int, result: Value = VOID) -> None:
        self.function = ir.Function(module, ir.FunctionType(result, [I64] * parameters), name)
        self.function.attributes.add("nounwind")
        self._entry = ir.IRBuilder(self.function.append_basic_block())
        self.ir = ir.IRBuilder(self.function.append_basic_block())
        self._entry.position_before(self._entry.branch(self.ir.block))
        self.parameters = [Int(self, argument) for argument in self.function.args]

    def stack(self, type: Value) -> Value:
        """A pointer to a new stack slot. It is in the entry block, so a loop does not repeat it."""
        slot = self._entry.alloca(type)
        slot.align = 64
        return slot

    def stack_words(self, count: int) -> Int:
        """The address of a new array of words on the stack."""
        return self.address_of(self.stack(ir.ArrayType(I64, count)))

    def address_of(self, pointer: Value) -> Int:
        return Int(self, self.ir.ptrtoint(pointer, I64))

    def pointer(self, address: Int, type: Value) -> Value:
        return self.ir.inttoptr(address.value, type.as_pointer())

    @contextlib.contextmanager
    def endless_loop(self) -> Iterator[Value]:
        """Repeats the body. It yields the block after the loop, to be passed to `break_if`."""
        top, after = self.ir.append_basic_block(), self.ir.append_basic_block()
        self.ir.branch(top)
        self.ir.position_at_end(top)
        yield after
        self.ir.branch(top)
        self.ir.position_at_end(after)

    def break_if(self, condition: Value, after: Value) -> None:
        stay = self.ir.append_basic_block()
        self.ir.cbranch(condition, after, stay)
        self.ir.position_at_end(stay)

    @contextlib.contextmanager
    def while_loop(self, condition: Callable[[], Value]) -> Iterator[None]:
        """Repeats the body while `condition()` holds. It is rotated, so a trip has one branch."""
        top, after = self.ir.append_basic_block(), self.ir.append_basic_block()
        self.ir.cbranch(condition(), top, after)
        self.ir.position_at_end(top)
        yield
        self.ir.cbranch(condition(), top, after)
        self.ir.position_at_end(after)

    @contextlib.contextmanager
    def range(self, start: Index, stop: Index, step: Index = 1) -> Iterator[Int]:
        counter = IntVariable(self, start)
        with self.while_loop(lambda: counter.current < stop):
            yield (index := counter.current)
            counter.assign(index + step)

    def select(self, condition: Value, yes: Index, no: Index) -> Int:
        return Int(self, self.ir.select(condition, raw(yes), raw(no)))

    def call(self, name: str, result: Value, *args: Value) -> Value:
        """Calls an intrinsic or a C function by its name, and declares it if need be."""
        module = self.function.module
        function = module.globals.get(name) or ir.Function(
            module, ir.FunctionType(result, [arg.type for arg in args]), name
        )
        return self.ir.call(function, args)

    def invoke(self, function: Value, *args: Int) -> None:
        """Calls a generated function."""
        self.ir.call(function, [arg.value for arg in args])

    def intrinsic(self, name: str, *args: Value) -> Value:
        """Calls an LLVM intrinsic that is overloaded on, and returns, its first argument's type."""
        return self.call(f"llvm.{name}.{_intrinsic_suffix(args[0].type)}", args[0].type, *args)

    def splat(self, scalar: Value, lanes: int) -> Value:
        vector = self.ir.insert_element(ir.VectorType(scalar.type, lanes)(None), scalar, I32(0))
        return self.shuffle(vector, [0] * lanes)

    def shuffle(self, vector: Value, lanes: Sequence[int]) -> Value:
        return self.ir.shuffle_vector(vector, vector, ir.VectorType(I32, len(lanes))(list(lanes)))

    def reduce_lanes(self, vector: Value, combine: Callable[[Value, Value], Value]) -> Value:
        """Reduces a vector to a scalar by combining its halves, in the same order on every CPU."""
        while (half := vector.type.count // 2) > 0:
            vector = combine(
                *(self.shuffle(vector, range(start, start + half)) for start in (0, half))
            )
        return self.ir.extract_element(vector, I32(0))

    def mask_below(self, count: Int, lanes: int) -> Value:
        """A mask of the lanes below `count`."""
        limit = self.splat(self.ir.trunc(count.value, I32), lanes)
        return self.ir.icmp_signed("<", ir.VectorType(I32, lanes)(list(range(lanes))), limit)

    def load(self, address: Int, type: Value, mask: Value = None) -> Value:
        """Loads with no alignment. Lanes outside `mask` read as zero, and touch no memory."""
        pointer = self.pointer(address, type)
        if mask is None:
            return self.ir.load(pointer, align=1)
        name = f"llvm.masked.load.{_intrinsic_suffix(type)}.p0"
        return self.call(name, type, pointer, I32(1), mask, type(None))

    def load_word(self, address: Int) -> Int:
        return Int(self, self.load(address, I64))

    def load_indexed(self, base: Int, index: Int, offset: int, type: Value) -> Value:
        """Loads from `base + index + offset`, in a form that maps to one x86 addressing mode."""
        pointer = self.ir.gep(self.pointer(base, ir.IntType(8)), [index.value])
        pointer = self.ir.bitcast(self.ir.gep(pointer, [I64(offset)]), type.as_pointer())
        return self.ir.load(pointer, align=1)

    def prefetch(self, address: Int) -> None:
        """Starts to load a cache line into L2. Any address will do."""
        for_reading, to_l2, as_data = I32(0), I32(2), I32(1)
        self.call("llvm.prefetch.p0", VOID, self.pointer(address, I8), for_reading, to_l2, as_data)

    def store(self, address: Int, value: Value, mask: Value = None) -> None:
        pointer = self.pointer(address, value.type)
        if mask is None:
            self.ir.store(value, pointer, align=1)
        else:
            self.call(
                f"llvm.masked.store.{_intrinsic_suffix(value.type)}.p0",
                VOID,
                value,
                pointer,
                I32(1),
                mask,
            )


def _intrinsic_suffix(type: Value) -> str:
    """How intrinsics' names spell `type`."""
    if isinstance(type, ir.VectorType):
        return f"v{type.count}{type.element.intrinsic_name}"
    return str(type.intrinsic_name)
