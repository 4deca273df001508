"""SIMD arithmetic on narrow numbers: conversions to float32, and exact integer dot products."""

from __future__ import annotations

from llvmlite import ir

from mlrt_ops.core.dtypes import F32, DType
from mlrt_ops.cpu.llvm.builder import I8, I32, FunctionBuilder, Int, Value
from mlrt_ops.cpu.microkernels import IntegerDot, VectorUnit

I16, FLOAT = ir.IntType(16), ir.FloatType()
# The names of x86's intrinsics, by the number of 32-bit lanes.
_PMADDWD = {8: "llvm.x86.avx2.pmadd.wd", 16: "llvm.x86.avx512.pmaddw.d.512"}
_PMADDUBSW = {8: "llvm.x86.avx2.pmadd.ub.sw", 16: "llvm.x86.avx512.pmaddubs.w.512"}
_VPDPBUSD = "llvm.x86.avx512.vpdpbusd.512"
_X86 = ("vnni", "pmadd")


def filled(type: Value, value: float) -> Value:
    """A constant vector with `value` in every lane."""
    return type([value] * type.count)


def load_as_floats(fn: FunctionBuilder, address: Int, dtype: DType, unit: VectorUnit) -> Value:
    """Loads a vector of float32, float16, bfloat16 or uint8, and converts it to float32."""
    builder = fn.ir
    floats, words = ir.VectorType(FLOAT, unit.lanes), ir.VectorType(I32, unit.lanes)
    if dtype == F32:
        return fn.load(address, floats)
    if dtype.kind == "f" and unit.converts_float16:
        return builder.fpext(fn.load(address, ir.VectorType(ir.HalfType(), unit.lanes)), floats)
    stored = fn.load(address, ir.VectorType(ir.IntType(8 * dtype.itemsize), unit.lanes))
    bits = builder.zext(stored, words)
    if dtype.kind == "u":
        return builder.sitofp(bits, floats)
    high_bits = builder.shl(bits, filled(words, 16))
    return builder.bitcast(_from_float16(fn, high_bits) if dtype.kind == "f" else high_bits, floats)


def _from_float16(fn: FunctionBuilder, high_bits: Value) -> Value:
    """The bits of the float32 that equals the float16 in the high half of each lane."""
    builder, words = fn.ir, high_bits.type
    floats = ir.VectorType(FLOAT, words.count)
    aligned = builder.and_(builder.ashr(high_bits, filled(words, 3)), filled(words, 0x8FFFE000))
    # The product corrects the exponent's bias, and normalises a subnormal number.
    finite = builder.fmul(builder.bitcast(aligned, floats), filled(floats, 2.0**112))
    top_exponent = filled(words, 0x1F << 23)
    is_finite = builder.icmp_unsigned("!=", builder.and_(aligned, top_exponent), top_exponent)
    not_finite = builder.or_(aligned, filled(words, 0xFF << 23))
    return builder.select(is_finite, builder.bitcast(finite, words), not_finite)


def as_lanes(fn: FunctionBuilder, vector: Value, element: Value) -> Value:
    """The same bits, as a vector of the integer type `element`."""
    bits = vector.type.count * getattr(vector.type.element, "width", 32)
    return fn.ir.bitcast(vector, ir.VectorType(element, bits // element.width))


def _add_neighbours(fn: FunctionBuilder, vector: Value) -> Value:
    count = vector.type.count
    return fn.ir.add(*(fn.shuffle(vector, range(first, count, 2)) for first in (0, 1)))


def dot_int16_pairs(fn: FunctionBuilder, a: Value, b: Value, how: IntegerDot) -> Value:
    """The int32 dot product of the two int16 in each 32-bit lane."""
    a, b = as_lanes(fn, a, I16), as_lanes(fn, b, I16)
    lanes = a.type.count // 2
    if how in _X86:
        return fn.call(_PMADDWD[lanes], ir.VectorType(I32, lanes), a, b)
    wide = ir.VectorType(I32, 2 * lanes)
    return _add_neighbours(fn, fn.ir.mul(fn.ir.sext(a, wide), fn.ir.sext(b, wide)))


def dot_byte_pairs(fn: FunctionBuilder, unsigned: Value, signed: Value, how: IntegerDot) -> Value:
    """The int16 dot product of the two bytes in each 16-bit lane. It must fit an int16."""
    if how not in _X86:
        (a, b), (c, d) = _split_bytes(fn, unsigned, False), _split_bytes(fn, signed, True)
        return fn.ir.add(fn.ir.mul(a, c), fn.ir.mul(b, d))
    unsigned, signed = as_lanes(fn, unsigned, I8), as_lanes(fn, signed, I8)
    count = unsigned.type.count
    return fn.call(_PMADDUBSW[count // 4], ir.VectorType(I16, count // 2), unsigned, signed)


def add_byte_quads(
    fn: FunctionBuilder, total: Value, unsigned: Value, signed: Value, how: IntegerDot
) -> Value:
    """Adds the dot product of the four bytes in each 32-bit lane to that lane of `total`."""
    if how == "vnni":
        operands = (as_lanes(fn, x, I32) for x in (unsigned, signed))
        return fn.call(_VPDPBUSD, total.type, total, *operands)
    for a, b in zip(_split_bytes(fn, unsigned, False), _split_bytes(fn, signed, True), strict=True):
        total = fn.ir.add(total, dot_int16_pairs(fn, a, b, how))
    return total


def add_signed_quads(fn: FunctionBuilder, total: Value, a: Value, b: Value) -> Value:
    """As `add_byte_quads`, for bytes that are all signed. It needs ARM's `sdot`."""
    operands = (as_lanes(fn, x, I8) for x in (a, b))
    return fn.call("llvm.aarch64.neon.sdot.v4i32.v16i8", total.type, total, *operands)


def _split_bytes(fn: FunctionBuilder, vector: Value, is_signed: bool) -> tuple[Value, Value]:
    """The even bytes and the odd bytes, each widened to the int16 that they shared."""
    pairs = as_lanes(fn, vector, I16)
    eight, shift_down = filled(pairs.type, 8), fn.ir.ashr if is_signed else fn.ir.lshr
    return shift_down(fn.ir.shl(pairs, eight), eight), shift_down(pairs, eight)
