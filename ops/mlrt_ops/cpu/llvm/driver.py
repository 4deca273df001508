"""Generates the driver, which interprets a plan's encoding and shares its tasks, without the GIL.

It has two entry points, which both call `run_task`, which calls `run_tile` and so `run_command`:

    run(encoding, arrays, segment, queue, cancel_flag, times, scratch, rest)    for the owner
    serve(queue, demand, scratch)                                               for a helper

Python calls `run` through the wrapper that `builtin` describes.

The work queue is an array of `QueueSlot`. An owner takes a free slot for its segment, and offers
each parallel phase in it. The owner and the helpers claim tasks by counting `unclaimed` down. The
owner goes on only when all tasks are done, so a helper that has claimed one can trust the slot's
other fields, and the arrays are alive. The owner takes tasks from the front and helpers from the
back, so that from phase to phase each thread tends to meet rows that are in its own cache.

After each of its tasks, the owner checks whether it is to give way. If so, it withdraws the
unclaimed tasks and waits for the helpers. All state is then in the arrays, so the run can go on
later from the `SegmentRecord` that it writes to `rest`. If `rest` is 0, it never gives way.
"""

from __future__ import annotations

import platform
import sys
import time
from collections.abc import Callable
from typing import NamedTuple

from llvmlite import ir

from mlrt_ops.core.threads import GIVE_WAY
from mlrt_ops.cpu.encoding import (
    ABSOLUTE,
    ARENA,
    BAND,
    MAX_ARRAYS,
    NO_CONDITION,
    QUEUE_SLOT_BYTES,
    QUEUE_SLOTS,
    SCRATCH,
    SCRATCH_BYTES,
    WORD_BYTES,
    ArrayRecord,
    Bands,
    CommandRecord,
    LoopNestRecord,
    PhaseRecord,
    QueueSlot,
    RunState,
    SegmentRecord,
    Tiles,
    size_in_bytes,
)
from mlrt_ops.cpu.failure import GAVE_WAY, Status
from mlrt_ops.cpu.llvm import builtin, microkernel_abi, object_layout
from mlrt_ops.cpu.llvm.builder import (
    I8,
    I32,
    I64,
    VOID,
    FunctionBuilder,
    Index,
    Int,
    IntVariable,
    RecordPointer,
    Value,
    raw,
)
from mlrt_ops.host.alignment import CACHE_LINE

_QUEUE_BYTES = QUEUE_SLOTS * QUEUE_SLOT_BYTES
_IDLE_POLLS = 3000  # A helper leaves after this many polls (some 200 µs) of a queue with no owner.
_SPINS_PER_YIELD = 40  # Most waits are over by then. After it, a thread offers its core to others.


class _Timespec(NamedTuple):
    seconds: int
    nanoseconds: int


def generate() -> ir.Module:
    """Returns the driver's LLVM module."""
    module = ir.Module()
    run, run_task = emit_run(module)
    _emit_launch(FunctionBuilder(module, builtin.SYMBOL, parameters=3, result=I64), run)
    _emit_serve(FunctionBuilder(module, "serve", parameters=3), run_task)
    return module


def emit_run(module: ir.Module) -> tuple[FunctionBuilder, FunctionBuilder]:
    """Adds `run` and the functions that it calls to `module`. Returns `run` and `run_task`."""
    run_command = FunctionBuilder(module, "run_command", parameters=8)
    run_tile = FunctionBuilder(module, "run_tile", parameters=7)
    run_task = FunctionBuilder(module, "run_task", parameters=4)
    _emit_run_command(run_command)
    _emit_run_tile(run_tile, run_command)
    _emit_run_task(run_task, run_tile)
    run = FunctionBuilder(module, "run", parameters=8, result=I64)
    _emit_run(run, run_task)
    return run, run_task


def array_address(fn: FunctionBuilder, arrays: Int, position: Int) -> Int:
    """The address from which offsets count, for an array of the Python tuple `arrays`."""
    array = (arrays + object_layout.TUPLE_ITEMS).word(position)
    address = fn.load_word(array + object_layout.ARRAY_DATA)
    return fn.select(position.equals(ARENA), (address + (CACHE_LINE - 1)) & -CACHE_LINE, address)


def _atomic_load(fn: FunctionBuilder, address: Int) -> Int:
    return Int(fn, fn.ir.load_atomic(fn.pointer(address, I64), "acquire", WORD_BYTES))


def _atomic_update(fn: FunctionBuilder, op: str, address: Int, operand: Index) -> Int:
    """Atomically applies `op` to the word at `address`, and returns its old value."""
    return Int(fn, fn.ir.atomic_rmw(op, fn.pointer(address, I64), raw(operand), "seq_cst"))


def _compare_and_swap(fn: FunctionBuilder, address: Int, old: Index, new: Index) -> Value:
    """Atomically replaces `old` by `new` at `address`, and returns whether it did."""
    result = fn.ir.cmpxchg(fn.pointer(address, I64), raw(old), raw(new), "seq_cst")
    return fn.ir.extract_value(result, 1)


def _spin_once(fn: FunctionBuilder, spins: IntVariable) -> None:
    """Emits one step of a busy wait, which yields the core every `_SPINS_PER_YIELD` steps."""
    if platform.machine().lower() in ("x86_64", "amd64"):
        fn.call("llvm.x86.sse2.pause", VOID)
    spins.assign(spins.current + 1)
    if sys.platform != "win32":
        with fn.ir.if_then((spins.current % _SPINS_PER_YIELD).equals(0)):
            fn.call("sched_yield", I32)


def _add_clock(fn: FunctionBuilder, times: Int, counter: Int, sign: int) -> None:
    """Adds `sign` times the clock to a counter, if profiling: -1 before work, and 1 after."""
    if hasattr(time, "CLOCK_MONOTONIC"):
        with fn.ir.if_then(times > 0, likely=False):
            clock = RecordPointer(_Timespec, fn.stack_words(len(_Timespec._fields)))
            fn.call("clock_gettime", I32, I32(time.CLOCK_MONOTONIC), clock.address.value)
            ns = clock.seconds * 10**9 + clock.nanoseconds
            _atomic_update(fn, "add", times + counter * WORD_BYTES, ns * sign)


def _base_entry(state: RecordPointer, base: Index) -> Int:
    """The address at which a run's state keeps the address for an `ArrayRecord.base`."""
    return state.end + (base - BAND) * WORD_BYTES


def _next_sibling(record: RecordPointer) -> Int:
    """The address after a phase, loop nest or command, with all that it contains."""
    return record.address + record.length * WORD_BYTES


def _emit_run_command(fn: FunctionBuilder) -> None:
    """Runs one command on one tile.

    A microkernel takes evenly spaced rows, so it is called once for each part of the tile that
    lies within one line of the innermost row axis.
    """
    command_address, state_address, scratch, image, *bounds = fn.parameters
    first_row, end_row, column, max_columns = bounds
    command = RecordPointer(CommandRecord, command_address)
    state = RecordPointer(RunState, state_address)
    array_count, rank, multiple = command.arrays, command.rank, command.column_multiple
    tile_columns = IntVariable(fn, max_columns.min(command.columns - column))
    with fn.ir.if_then(multiple > 1):
        tile_columns.assign((tile_columns.current + multiple - 1) // multiple * multiple)
    row_sizes = command.end
    arrays = row_sizes + rank * WORD_BYTES
    row_strides = arrays + array_count * size_in_bytes(ArrayRecord)

    def strides_of_axis(axis: Int) -> Int:
        return row_strides + axis * array_count * WORD_BYTES

    inner_strides, inner_size = strides_of_axis(rank - 1), row_sizes.word(rank - 1)
    addresses = fn.stack_words(MAX_ARRAYS + 2)
    addresses.set_word(array_count, state.address_of("status"))
    addresses.set_word(array_count + 1, scratch)
    microkernel = fn.pointer(command.microkernel, microkernel_abi.FUNCTION_TYPE)
    row = IntVariable(fn, first_row)
    with fn.while_loop(lambda: row.current < end_row):
        outer_index, inner_index = IntVariable(fn, 0), IntVariable(fn, row.current)
        with fn.ir.if_then(rank > 1):
            outer_index.assign(row.current // inner_size)
            inner_index.assign(row.current % inner_size)
        with fn.range(0, array_count) as i:
            array = RecordPointer(ArrayRecord, arrays + i * size_in_bytes(ArrayRecord))
            base, stride = array.base, inner_strides.word(i)
            # A scratch tile holds the tile's first row at its start.
            address = fn.select(
                base.equals(SCRATCH),
                scratch - first_row * stride,
                fn.select(base.equals(BAND), image, fn.load_word(_base_entry(state, base))),
            )
            address = address + array.offset + column * array.column_stride
            address = address + state.trip * array.trip_stride + inner_index.current * stride
            addresses.set_word(i, address)
        with fn.range(2, rank + 1) as from_end:  # The outer row axes, innermost first.
            size, strides = row_sizes.word(rank - from_end), strides_of_axis(rank - from_end)
            index = outer_index.current % size
            outer_index.assign(outer_index.current // size)
            with fn.range(0, array_count) as i:
                addresses.set_word(i, addresses.word(i) + index * strides.word(i))
        rows = (inner_size - inner_index.current).min(end_row - row.current)
        fn.invoke(microkernel, addresses, inner_strides, row.current, rows, tile_columns.current)
        row.assign(row.current + rows)
    fn.ir.ret_void()


def _find_loop_nest(fn: FunctionBuilder, phase: Int, task: Int) -> tuple[RecordPointer, Int]:
    """The loop nest that has a phase's task, and the task's number within that nest."""
    cursor, index = IntVariable(fn, RecordPointer(PhaseRecord, phase).end), IntVariable(fn, task)

    def nest() -> RecordPointer:
        return RecordPointer(LoopNestRecord, cursor.current)

    def tasks() -> Int:
        return RecordPointer(Tiles, nest().end).tasks

    with fn.while_loop(lambda: index.current > tasks() - 1):
        index.assign(index.current - tasks())
        cursor.assign(_next_sibling(nest()))
    return nest(), index.current


def _emit_run_tile(fn: FunctionBuilder, run_command: FunctionBuilder) -> None:
    """Takes one tile through the commands of its loop nest, unless the run has failed."""
    nest_address, state_address, scratch, image, *bounds = fn.parameters
    nest, state = (
        RecordPointer(LoopNestRecord, nest_address),
        RecordPointer(RunState, state_address),
    )
    with fn.ir.if_then(_atomic_load(fn, state.cancel_flag) > 0, likely=False):
        microkernel_abi.report_failure(fn, state.address_of("status"), Status.CANCELLED)
    with fn.ir.if_then(state.status > Status.OK, likely=False):
        fn.ir.ret_void()
    tiles, times = RecordPointer(Tiles, nest.end), state.times
    cursor, end = IntVariable(fn, tiles.end), nest_address + nest.commands_end * WORD_BYTES
    arguments = state_address, scratch, image, *bounds, tiles.tile_columns
    with fn.while_loop(lambda: cursor.current < end):
        command = RecordPointer(CommandRecord, cursor.current)
        _add_clock(fn, times, command.counter, -1)
        fn.invoke(run_command.function, command.address, *arguments)
        _add_clock(fn, times, command.counter, 1)
        cursor.assign(_next_sibling(command))
    fn.ir.ret_void()


def _emit_run_task(fn: FunctionBuilder, run_tile: FunctionBuilder) -> None:
    """Runs each tile of one task. It stops if the run has failed."""
    phase, state_address, task, scratch = fn.parameters
    record, task_in_nest = _find_loop_nest(fn, phase, task)
    with fn.ir.if_then(record.commands_end < record.length):
        _emit_band(fn, run_tile, record, task_in_nest)
        fn.ir.ret_void()
    nest, state = (
        RecordPointer(Tiles, record.end).load_all(),
        RecordPointer(RunState, state_address),
    )
    first_tile = task_in_nest * nest.tiles_per_task
    with fn.range(first_tile, (first_tile + nest.tiles_per_task).min(nest.tiles)) as tile:
        with fn.ir.if_then(state.status > Status.OK, likely=False):
            fn.ir.ret_void()
        row_tile, column = tile // nest.column_tiles, tile % nest.column_tiles * nest.tile_columns
        period_start = row_tile // nest.row_tiles * nest.period
        first_row = period_start + row_tile % nest.row_tiles * nest.tile_rows
        end_row = (first_row + nest.tile_rows).min(period_start + nest.period)
        no_image, bounds = scratch, (first_row, end_row, column)
        fn.invoke(run_tile.function, record.address, state_address, scratch, no_image, *bounds)
    fn.ir.ret_void()


def _emit_band(
    fn: FunctionBuilder, run_tile: FunctionBuilder, nest: RecordPointer, task: Int
) -> None:
    """Runs a nest's producer on the lines that one band reads, and then the nest on the band."""
    _, state_address, _, scratch = fn.parameters
    record = RecordPointer(Bands, nest.address + nest.commands_end * WORD_BYTES)
    bands, producer = record.load_all(), RecordPointer(LoopNestRecord, record.end)
    image, top = task // bands.per_image, task % bands.per_image * bands.lines
    bottom = (top + bands.lines).min(bands.result_height)

    def groups_to(line: Int, rounding: Index) -> Int:
        inside = fn.select(line < 0, 0, line.min(bands.height))
        return (inside + rounding) // record.group_lines

    first = groups_to(top * bands.stride - bands.before, 0)
    end = groups_to((bottom - 1) * bands.stride - bands.before + bands.span, bands.group_lines - 1)
    earlier_groups = image * groups_to(bands.height, bands.group_lines - 1)
    # Where the whole batch of images would start, for the band's first line to be in its place.
    first_line = image * bands.height + first * bands.group_lines
    origin = scratch + SCRATCH_BYTES - first_line * bands.line_bytes

    def run_rows(member: RecordPointer, first_row: Int, end_row: Int) -> None:
        tiles = RecordPointer(Tiles, member.end).load_all()
        with (
            fn.range(first_row, end_row, tiles.tile_rows) as row,
            fn.range(0, tiles.column_tiles) as i,
        ):
            bounds = row, (row + tiles.tile_rows).min(end_row), i * tiles.tile_columns
            fn.invoke(run_tile.function, member.address, state_address, scratch, origin, *bounds)

    run_rows(producer, *((earlier_groups + group) * bands.group_rows for group in (first, end)))
    earlier_lines = image * bands.result_height
    run_rows(nest, *((earlier_lines + line) * bands.result_width for line in (top, bottom)))


def _new_run_state(fn: FunctionBuilder, arrays: Int, cancel_flag: Int, times: Int) -> RecordPointer:
    """Allocates the state, with the address of each array of the Python tuple `arrays`."""
    count = fn.load_word(arrays + object_layout.TUPLE_LENGTH)
    # The state is not on the stack, since nothing bounds the number of arrays.
    size = (count + (ARENA - BAND)) * WORD_BYTES + size_in_bytes(RunState)
    state = RecordPointer(RunState, Int(fn, fn.call("malloc", I64, size.value)))
    with fn.ir.if_then(state.address.equals(0), likely=False):
        fn.ir.ret(raw(Status.OUT_OF_MEMORY))
    state.store(cancel_flag=cancel_flag, times=times, status=Status.OK)
    for base in (BAND, SCRATCH, ABSOLUTE):
        fn.store(_base_entry(state, base), raw(0))
    with fn.range(0, count) as position:
        fn.store(_base_entry(state, position), array_address(fn, arrays, position).value)
    return state


def _acquire_slot(fn: FunctionBuilder, queue: Int) -> RecordPointer:
    """Takes a free slot of the work queue. Its address is 0 if there is no queue or free slot."""
    acquired = IntVariable(fn, 0)
    with fn.ir.if_then(queue > 0), fn.range(queue, queue + _QUEUE_BYTES, QUEUE_SLOT_BYTES) as slot:
        is_owned = RecordPointer(QueueSlot, slot).address_of("is_owned")
        with (
            fn.ir.if_then(acquired.current.equals(0)),
            fn.ir.if_then(_compare_and_swap(fn, is_owned, 0, 1)),
        ):
            acquired.assign(slot)
    return RecordPointer(QueueSlot, acquired.current)


class _TaskRange(NamedTuple):
    """The tasks of the current phase that are left."""

    first: IntVariable
    end: IntVariable


def _run_with_helpers(
    fn: FunctionBuilder,
    slot: RecordPointer,
    phase: Int,
    state: Int,
    left: _TaskRange,
    run_first: Callable[[], Value],
) -> None:
    """The owner's side of a parallel phase: offers it, works on it, and waits for the helpers.

    `run_first` emits a run of the first task that is left, and returns whether to give way.
    """
    end, withdrawn, spins = left.end.current, IntVariable(fn, 0), IntVariable(fn, 0)
    slot.store(phase=phase, state=state, helpers_done=0, helpers_next=end)
    unclaimed = slot.address_of("unclaimed")
    _atomic_update(fn, "xchg", unclaimed, end - left.first.current)  # It publishes the others.
    with fn.endless_loop() as after_loop:
        remaining = _atomic_load(fn, unclaimed)
        fn.break_if(remaining < 1, after_loop)
        with (
            fn.ir.if_then(_compare_and_swap(fn, unclaimed, remaining, remaining - 1)),
            fn.ir.if_then(run_first(), likely=False),
        ):
            withdrawn.assign(_atomic_update(fn, "xchg", unclaimed, 0))
    left.end.assign(left.first.current + withdrawn.current)
    helpers_done = slot.address_of("helpers_done")
    with fn.while_loop(lambda: _atomic_load(fn, helpers_done) < end - left.end.current):
        _spin_once(fn, spins)


def _emit_run(fn: FunctionBuilder, run_task: FunctionBuilder) -> None:
    """Runs a segment's phases for each of its trips.

    The result is `GAVE_WAY`, or else what `IntraOpPool.launch` describes.
    """
    encoding, arrays, segment_address, queue, cancel_flag, times, scratch, rest = fn.parameters
    state, slot = _new_run_state(fn, arrays, cancel_flag, times), _acquire_slot(fn, queue)
    segment = RecordPointer(SegmentRecord, segment_address).load_all()
    trip, arena = IntVariable(fn, segment.first_trip), fn.load_word(_base_entry(state, ARENA))
    left = _TaskRange(IntVariable(fn, segment.first_task), IntVariable(fn, segment.end_task))
    position, gives_way = IntVariable(fn, segment.resumed_phase), IntVariable(fn, 0)

    def run_first() -> Value:
        phase = encoding + position.current * WORD_BYTES
        fn.invoke(run_task.function, phase, state.address, left.first.current, scratch)
        left.first.assign(left.first.current + 1)
        request = _atomic_load(fn, cancel_flag + GIVE_WAY * WORD_BYTES)
        gives_way.assign(fn.select(rest > 0, request, 0))
        return gives_way.current > 0

    with fn.endless_loop() as after_trips:
        fn.break_if(trip.current.equals(segment.end_trip), after_trips)
        fn.break_if(state.status > Status.OK, after_trips)
        with fn.ir.if_then(left.first.current.equals(0)):  # Otherwise this trip has begun already.
            position.assign(segment.first_phase)
            with fn.ir.if_then(segment.condition > NO_CONDITION):
                goes_on = fn.load(arena + segment.condition, I8)
                fn.break_if(fn.ir.icmp_unsigned("==", goes_on, I8(0)), after_trips)
        state.store(trip=trip.current)
        with fn.while_loop(lambda: position.current < segment.end_phase):
            phase = RecordPointer(PhaseRecord, encoding + position.current * WORD_BYTES)
            left.end.assign(fn.select(left.first.current > 0, left.end.current, phase.tasks))
            _add_clock(fn, times, phase.counter, -1)
            has_helpers = fn.ir.and_(slot.address > 0, phase.is_parallel > 0)
            with fn.ir.if_else(has_helpers) as (parallel, serial):
                with parallel:
                    _run_with_helpers(fn, slot, phase.address, state.address, left, run_first)
                with serial, fn.endless_loop() as after_tasks:
                    fn.break_if(left.first.current.equals(left.end.current), after_tasks)
                    fn.break_if(run_first(), after_tasks)
            _add_clock(fn, times, phase.counter, 1)
            fn.break_if(gives_way.current > 0, after_trips)
            position.assign(position.current + phase.length)
            left.first.assign(0)
        trip.assign(trip.current + 1)
    with fn.ir.if_then(slot.address > 0):
        _atomic_update(fn, "xchg", slot.address_of("is_owned"), 0)
    status = state.status
    fn.call("free", VOID, state.address.value)
    with fn.ir.if_then(status > Status.OK):
        fn.ir.ret(status.value)
    with fn.ir.if_then(gives_way.current > 0):
        remainder = segment._replace(
            first_trip=trip.current,
            resumed_phase=position.current,
            first_task=left.first.current,
            end_task=left.end.current,
        )
        RecordPointer(SegmentRecord, rest).store(**remainder._asdict())
        fn.ir.ret(raw(GAVE_WAY))
    fn.ir.ret(fn.select(trip.current < segment.end_trip, trip.current * -1 - 1, Status.OK).value)


def _emit_launch(fn: FunctionBuilder, run: FunctionBuilder) -> None:
    """Unwraps the Python arguments of `run`, and calls it without the GIL unless it is short."""
    table_object, objects, _ = fn.parameters
    table = table_object + object_layout.BYTES_DATA
    none = table.word(len(builtin.HELPERS))

    def call_python(name: str, *arguments: Index) -> Int:
        signature = ir.FunctionType(I64, [I64] * len(arguments))
        function = fn.pointer(table.word(builtin.HELPERS.index(name)), signature)
        return Int(fn, fn.ir.call(function, list(map(raw, arguments))))

    def memory_of(array: Int) -> Int:
        address = IntVariable(fn, 0)
        with fn.ir.if_then(fn.ir.not_(array.equals(none))):
            address.assign(fn.load_word(array + object_layout.ARRAY_DATA))
        return address.current

    encoding, arrays, segment, *others = (objects.word(index) for index in range(7))
    encoding, segment = memory_of(encoding), segment + object_layout.BYTES_DATA
    rest = fn.stack_words(len(SegmentRecord._fields))
    arguments = [encoding, arrays, segment, *map(memory_of, others), rest]
    releases, thread_state = (
        RecordPointer(SegmentRecord, segment).releases_gil > 0,
        IntVariable(fn, 0),
    )
    with fn.ir.if_then(releases):
        thread_state.assign(call_python("PyEval_SaveThread", none))  # It ignores the argument.
    status = Int(fn, fn.ir.call(run.function, [argument.value for argument in arguments]))
    with fn.ir.if_then(releases):
        call_python("PyEval_RestoreThread", thread_state.current)
    with fn.ir.if_then(status.equals(GAVE_WAY), likely=False):
        record = call_python("PyBytes_FromStringAndSize", rest, size_in_bytes(SegmentRecord))
        fn.ir.ret(record.value)
    fn.ir.ret(call_python("PyLong_FromLongLong", status).value)


def _emit_serve(fn: FunctionBuilder, run_task: FunctionBuilder) -> None:
    """Takes tasks from any slot, until other work wants this worker or the queue stays idle."""
    queue, demand, scratch = fn.parameters
    polls, last_owned = IntVariable(fn, 0), IntVariable(fn, 0)
    with fn.endless_loop() as after_loop:
        fn.break_if(_atomic_load(fn, demand) > 0, after_loop)
        fn.break_if(polls.current > last_owned.current + _IDLE_POLLS, after_loop)
        with fn.range(queue, queue + _QUEUE_BYTES, QUEUE_SLOT_BYTES) as slot_address:
            field = RecordPointer(QueueSlot, slot_address).address_of
            remaining = _atomic_load(fn, field("unclaimed"))
            with fn.ir.if_then(_atomic_load(fn, field("is_owned")) > 0):
                last_owned.assign(polls.current)
            with (
                fn.ir.if_then(remaining > 0),
                fn.ir.if_then(_compare_and_swap(fn, field("unclaimed"), remaining, remaining - 1)),
            ):
                task = _atomic_update(fn, "sub", field("helpers_next"), 1) - 1
                phase, state = _atomic_load(fn, field("phase")), _atomic_load(fn, field("state"))
                fn.invoke(run_task.function, phase, state, task, scratch)
                _atomic_update(fn, "add", field("helpers_done"), 1)
        _spin_once(fn, polls)
    fn.ir.ret_void()
