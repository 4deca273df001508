"""Runs a tape's waves, and shares their pieces with helper threads, all without the GIL.

A threads's *board* has a few slots. The thread that owns a tape takes a free one and posts each wave
in it; it and any helpers take pieces by counting the slot's LEFT word down. The owner goes on only
when DONE equals the number of pieces, so a helper that holds a piece can trust the slot's other
words, and the arrays are alive. The owner takes pieces from the front and helpers from the back,
so that from wave to wave each tends to meet rows that are in its own cache.
"""

from __future__ import annotations

import platform
import sys
import time

from llvmlite import ir

from mlrt_ops.cpu.encoding import (
    BOARD_WORDS,
    DATA,
    ITEMS,
    LENGTH,
    MAX_ARRAYS,
    SCRATCH,
    ArrayWord,
    CallWord,
    SegmentWord,
    StageWord,
    WaveWord,
)
from mlrt_ops.cpu.failure import Status
from mlrt_ops.cpu.llvm import microkernel_abi
from mlrt_ops.cpu.llvm.builder import (
    I32,
    I64,
    VOID,
    Counter,
    FunctionBuilder,
    Index,
    Int,
    Value,
    raw,
)

_OWNED, _LEFT, _DONE, _BACK, _WAVE, _STATE = range(0, 48, 8)
_SLOT_BYTES = 128
_HALT, _FAILED, _TRIP, _TIMES, _BASES = range(5)  # The words of a run's state.
# A helper waits this many looks at the board (some 200 µs) for the next tape, then sleeps.
_PATIENCE = 300
_SPINS = 40  # Most waits are over by then. After it, the thread offers its core to others.


def _read(code: FunctionBuilder, address: Int) -> Int:
    return Int(code, code.ir.load_atomic(code.pointer(address, I64), "acquire", 8))


def _change(code: FunctionBuilder, how: str, address: Int, value: Index) -> Int:
    return Int(code, code.ir.atomic_rmw(how, code.pointer(address, I64), raw(value), "seq_cst"))


def _swap(code: FunctionBuilder, address: Int, old: Index, new: Index) -> Value:
    result = code.ir.cmpxchg(code.pointer(address, I64), raw(old), raw(new), "seq_cst")
    return code.ir.extract_value(result, 1)


def _pause(code: FunctionBuilder, waited: Counter) -> None:
    if platform.machine().lower() in ("x86_64", "amd64"):
        code.call("llvm.x86.sse2.pause", VOID)
    waited.assign(waited.now + 1)
    if sys.platform != "win32":
        with code.ir.if_then((waited.now % _SPINS).equals(0)):
            code.call("sched_yield", I32)


def _add_time(code: FunctionBuilder, times: Int, index: Int, sign: int) -> None:
    """In a profile, adds the clock's reading to a counter, or takes it away."""
    if hasattr(time, "CLOCK_MONOTONIC"):
        with code.ir.if_then(times > 0, likely=False):
            clock = code.address_of(code.stack(ir.ArrayType(I64, 2)))
            code.call("clock_gettime", I32, I32(time.CLOCK_MONOTONIC), clock.value)
            _change(code, "add", times + index * 8, (clock.word(0) * 10**9 + clock.word(1)) * sign)


def _emit_call(code: FunctionBuilder) -> None:
    """One call of a stage, on a tile: the routine runs once for each even stretch of rows."""
    call, state, scratch, first, last, column, columns = code.parameters
    count, rank, multiple = map(call.word, (CallWord.ARRAYS, CallWord.RANK, CallWord.MULTIPLE))
    columns = columns.min(call.word(CallWord.COLUMNS) - column)
    rounded = Counter(code, columns)
    with code.ir.if_then(multiple > 1):
        rounded.assign((columns + multiple - 1) // multiple * multiple)
    columns = rounded.now
    sizes = call + 8 * len(CallWord)
    arrays = sizes + rank * 8
    strides = arrays + count * (8 * len(ArrayWord))  # For each axis, the innermost last.
    words, length = strides + (rank - 1) * count * 8, sizes.word(rank - 1)
    addresses = code.address_of(code.stack(ir.ArrayType(I64, MAX_ARRAYS + 1)))
    code.store(addresses + count * 8, (state + 8 * _FAILED).value)
    routine = code.pointer(
        call.word(CallWord.ROUTINE), ir.FunctionType(VOID, [I64] * microkernel_abi.PARAMETERS)
    )
    row = Counter(code, first)
    with code.repeat(lambda: row.now < last):
        rest, position = Counter(code, 0), Counter(code, row.now)
        with code.ir.if_then(rank > 1):
            rest.assign(row.now // length)
            position.assign(row.now % length)
        with code.range(0, count) as at:
            array = arrays + at * (8 * len(ArrayWord))
            slot, down, across = array.word(ArrayWord.SLOT), words.word(at), ArrayWord.COLUMN
            base = code.choose(
                slot.equals(SCRATCH), scratch - first * down, state.word(slot + (_BASES - SCRATCH))
            )
            base = base + array.word(ArrayWord.OFFSET) + column * array.word(across)
            base = base + state.word(_TRIP) * array.word(ArrayWord.TRIP) + position.now * down
            code.store(addresses + at * 8, base.value)
        with code.range(2, rank + 1) as back:
            size, steps = sizes.word(rank - back), strides + (rank - back) * count * 8
            index = rest.now % size
            rest.assign(rest.now // size)
            with code.range(0, count) as at:
                code.store(addresses + at * 8, (addresses.word(at) + index * steps.word(at)).value)
        rows = (length - position.now).min(last - row.now)
        code.ir.call(routine, [x.value for x in (addresses, words, row.now, rows, columns)])
        row.assign(row.now + rows)
    code.ir.ret_void()


def _emit_piece(code: FunctionBuilder, run_call: Value) -> None:
    wave, state, piece, scratch = code.parameters
    found, index = Counter(code, wave + 8 * len(WaveWord)), Counter(code, piece)
    with code.repeat(lambda: index.now > found.now.word(StageWord.PIECES) - 1):
        index.assign(index.now - found.now.word(StageWord.PIECES))
        found.assign(found.now + found.now.word(StageWord.LENGTH) * 8)
    stage, times = found.now, state.word(_TIMES)
    get = {word: stage.word(word) for word in StageWord}
    start, period = index.now * get[StageWord.GRAIN], get[StageWord.PERIOD]
    with code.range(start, (start + get[StageWord.GRAIN]).min(get[StageWord.TILES])) as tile:
        with code.ir.if_then(_read(code, state.word(_HALT)) > 0, likely=False):
            microkernel_abi.report(code, state + 8 * _FAILED, Status.CANCELLED)
        with code.ir.if_then(state.word(_FAILED) > 0, likely=False):
            code.ir.ret_void()
        block, across, down = tile // get[StageWord.ACROSS], StageWord.ACROSS, StageWord.DOWN
        column, origin = tile % get[across] * get[StageWord.WIDTH], block // get[down] * period
        first = origin + block % get[down] * get[StageWord.HEIGHT]
        last = (first + get[StageWord.HEIGHT]).min(origin + period)
        call, end = Counter(code, stage + 8 * len(StageWord)), stage + get[StageWord.LENGTH] * 8
        with code.repeat(lambda: call.now < end):
            tiled = first, last, column, get[StageWord.WIDTH]
            _add_time(code, times, call.now.word(CallWord.COUNTER), -1)
            code.ir.call(run_call, [x.value for x in (call.now, state, scratch, *tiled)])
            _add_time(code, times, call.now.word(CallWord.COUNTER), 1)
            call.assign(call.now + call.now.word(CallWord.LENGTH) * 8)
    code.ir.ret_void()


def _share(
    code: FunctionBuilder, run_piece: Value, slot: Int, wave: Int, state: Int, scratch: Int
) -> None:
    pieces, mine, waited = wave.word(WaveWord.PIECES), Counter(code, 0), Counter(code, 0)
    for word, value in ((_WAVE, wave), (_STATE, state), (_DONE, 0), (_BACK, pieces)):
        code.store(slot + word, raw(value))
    _change(code, "xchg", slot + _LEFT, pieces)
    with code.forever() as after:
        left = _read(code, slot + _LEFT)
        code.leave_if(left < 1, after)
        with code.ir.if_then(_swap(code, slot + _LEFT, left, left - 1)):
            code.ir.call(run_piece, [wave.value, state.value, mine.get(), scratch.value])
            mine.assign(mine.now + 1)
    with code.repeat(lambda: _read(code, slot + _DONE) + mine.now < pieces):
        _pause(code, waited)


def _emit_run(code: FunctionBuilder, run_piece: Value) -> None:
    """Gives nonzero if the tape failed or was halted."""
    words, arrays, segment, board, cancel_flag, times, scratch = code.parameters
    count = (arrays + LENGTH).word(0)
    # It is not on the stack, since nothing bounds the number of arrays.
    state = Int(code, code.call("malloc", I64, ((count + (_BASES - SCRATCH)) * 8).value))
    with code.ir.if_then(state.equals(0), likely=False):
        code.ir.ret(raw(Status.OUT_OF_MEMORY))
    for word, value in ((_HALT, cancel_flag), (_TIMES, times)):
        code.store(state + 8 * word, value.value)
    for word in (_FAILED, _BASES, _BASES + 1):
        code.store(state + 8 * word, I64(0))
    with code.range(0, count) as at:
        data = ((arrays + ITEMS).word(at) + DATA).word(0)
        code.store(state + (at + (_BASES - SCRATCH)) * 8, data.value)
    arena = state + 8 * (_BASES - SCRATCH)
    code.store(arena, ((arena.word(0) + 63) & -64).value)
    slot, each = Counter(code, 0), Counter(code, board)
    with code.ir.if_then(board > 0), code.repeat(lambda: each.now < board + BOARD_WORDS * 8):
        with code.ir.if_then(slot.now.equals(0)), code.ir.if_then(_swap(code, each.now, 0, 1)):
            slot.assign(each.now)
        each.assign(each.now + _SLOT_BYTES)
    first, end, start, stop = (segment.word(word) for word in SegmentWord)
    with code.range(start, stop) as trip:
        code.store(state + 8 * _TRIP, trip.value)
        wave = Counter(code, words + first * 8)
        with code.repeat(lambda: wave.now < words + end * 8):
            pieces, counter = map(wave.now.word, (WaveWord.PIECES, WaveWord.COUNTER))
            _add_time(code, times, counter, -1)
            with code.ir.if_else(
                code.ir.and_(slot.now > 0, wave.now.word(WaveWord.SHARED) > 0)
            ) as (shared, alone):
                with shared:
                    _share(code, run_piece, slot.now, wave.now, state, scratch)
                with alone, code.range(0, pieces) as piece:
                    code.ir.call(run_piece, [wave.get(), state.value, piece.value, scratch.value])
            _add_time(code, times, counter, 1)
            wave.assign(wave.now + wave.now.word(WaveWord.LENGTH) * 8)
    with code.ir.if_then(slot.now > 0):
        _change(code, "xchg", slot.now + _OWNED, 0)
    failed = state.word(_FAILED)
    code.call("free", VOID, state.value)
    code.ir.ret(failed.value)


def _emit_serve(code: FunctionBuilder, run_piece: Value) -> None:
    board, demand, scratch = code.parameters
    waited, since = Counter(code, 0), Counter(code, 0)
    with code.forever() as after:
        code.leave_if(_read(code, demand) > 0, after)
        code.leave_if(waited.now > since.now + _PATIENCE * _SPINS // 4, after)
        with code.range(board, board + BOARD_WORDS * 8, _SLOT_BYTES) as slot:
            left = _read(code, slot + _LEFT)
            with code.ir.if_then(_read(code, slot + _OWNED) > 0):
                since.assign(waited.now)
            with (
                code.ir.if_then(left > 0),
                code.ir.if_then(_swap(code, slot + _LEFT, left, left - 1)),
            ):
                piece = _change(code, "sub", slot + _BACK, 1) - 1
                posted = (_read(code, slot + word).value for word in (_WAVE, _STATE))
                code.ir.call(run_piece, [*posted, piece.value, scratch.value])
                _change(code, "add", slot + _DONE, 1)
        _pause(code, waited)
    code.ir.ret_void()


def driver() -> ir.Module:
    """The module of `run(words, arrays, segment, board, cancel_flag, times, scratch)`, for a tape's
    owner, and of `serve(board, demand, scratch)`, for its helpers."""
    module = ir.Module()
    call, piece = FunctionBuilder(module, "call", 7), FunctionBuilder(module, "piece", 4)
    _emit_call(call)
    _emit_piece(piece, call.function)
    _emit_run(FunctionBuilder(module, "run", 7, I64), piece.function)
    _emit_serve(FunctionBuilder(module, "serve", 3), piece.function)
    return module
