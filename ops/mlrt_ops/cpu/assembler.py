"""Turns a command list into a native plan: schedules it, loads its code and packs its weights."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Generator, Iterator, Sequence
from typing import Any

import attrs
import numpy as np

from mlrt_ops.core.dtypes import Array
from mlrt_ops.core.symbolic import actual, collect, defer, is_symbolic, key_of, pack
from mlrt_ops.core.threads import NEVER_CANCELLED, planning_checkpoint
from mlrt_ops.cpu.allocation import Allocation
from mlrt_ops.cpu.commands import CommandList, Result
from mlrt_ops.cpu.encoder import Encoder
from mlrt_ops.cpu.loop_nest import LoopNest
from mlrt_ops.cpu.memory_plan import plan_arena, plan_per_buffer
from mlrt_ops.cpu.native_plan import Lengthened, MemoryStep, NativePlan, Part, ResultLayout
from mlrt_ops.cpu.scheduling import loop_nests, schedule
from mlrt_ops.cpu.shared_passes import SharedRun
from mlrt_ops.cpu.thread_pool import Segment
from mlrt_ops.host import mapped_pages
from mlrt_ops.lowering.views import Buffer

# Before a plan with this much in packed weights and arena, the compiler's pages are released, so
# that the two do not add up. The next compile then spends a few milliseconds on page faults.
_RELEASE_COMPILER_BYTES = 1 << 23


def assemble(
    commands: CommandList,
    workers: int,
    allocation: Allocation = Allocation.ARENA,
    cancel_flag: Any = NEVER_CANCELLED,
) -> Generator[int, None, NativePlan]:
    """A generator that returns the plan for `commands`, which cannot be used again afterwards.

    The generator yields 0 after each slow step (compiling or packing), so that a scheduler can stop
    it. Raises `KernelCancelled` if `cancel_flag` is set. Check `availability` first. The plan is
    symbolic if any size is. `Allocation.PER_BUFFER` needs those to be pinned.
    """
    scheduled = schedule(commands.steps, workers, allocation, cancel_flag)
    results = {result.view.buffer: _result_layout(result) for result in commands.results}
    memory_steps: list[MemoryStep] = []
    temporary_slots = 0
    # An empty result has no writer, and so no memory step would allocate it.
    if allocation is Allocation.PER_BUFFER and results and all(x.size for x in results):
        first_slot = (commands.results[-1].view.buffer.slot or 0) + 1
        layouts = {buffer: actual(layout) for buffer, layout in results.items()}
        memory_steps, temporary_slots = plan_per_buffer(scheduled, layouts, first_slot)
    arena_offsets, arena_bytes = plan_arena(scheduled)
    linker = _Linker()
    yield from linker.link(list(loop_nests(scheduled)), arena_bytes)
    encoder = Encoder(arena_offsets, linker.addresses, workers)
    for item, memory_step in itertools.zip_longest(scheduled, memory_steps):
        planning_checkpoint(cancel_flag)
        if memory_step is not None:
            encoder.add_memory_step(memory_step)
        encoder.add(item)
    encoding, parts = encoder.finish()
    return defer(
        NativePlan,
        encoding,
        parts,
        arena_bytes,
        collect(results.values()),
        defer(_total_ns, parts, sum(callback.ns for callback in commands.host_callbacks)),
        encoder.counter_origins,
        collect([tuple(linker.keep_alive.values()), *linker.derived_constants]),
        Allocation.PER_BUFFER if memory_steps else Allocation.ARENA,
        temporary_slots,
        commands.has_conditional_loop,
        [
            Lengthened(position, result.lengthens, result.order)
            for position, result in enumerate(commands.results)
            if result.lengthens is not None
        ],
    )


def _total_ns(parts: Sequence[Part], callbacks_ns: float) -> int:
    return int(sum([x.ns for x in parts if isinstance(x, Segment | SharedRun)], callbacks_ns))


def temporary_bytes(commands: CommandList) -> int:
    """The memory that the temporaries need when scheduled for `Allocation.PER_BUFFER`."""
    return actual(plan_arena(schedule(commands.steps, 1, Allocation.PER_BUFFER)).size)


def _result_layout(result: Result) -> ResultLayout:
    """How to allocate a result so that its axes have their memory order."""
    x, order, _ = result
    permutation = None if order == sorted(order) else tuple(np.argsort(order).tolist())
    shape = x.transpose(order).shape
    key = (ResultLayout, x.dtype, permutation, *key_of(shape))
    return defer(ResultLayout, pack(shape), x.dtype, permutation, key=key)


@attrs.frozen(eq=False)
class _PackedWeights:
    """A constant that has been packed into panels, shared by all plans that use it."""

    panels: Array
    address: int
    source: Array  # Kept alive, so that no other array gets the `id` that is in the cache key.


# By `Buffer.pack_key`. An entry lasts as long as some plan uses it.
_packed_weights: weakref.WeakValueDictionary[object, _PackedWeights] = weakref.WeakValueDictionary()


class _Linker:
    """Gives an address to each microkernel and constant of one plan."""

    def __init__(self) -> None:
        self.addresses: dict[object, int] = {}
        self.keep_alive: dict[int, object] = {}  # The owners of those addresses, by `id`.
        self.derived_constants: list[Array] = []  # The symbolic ones, which each shape has anew.

    def link(self, nests: Sequence[LoopNest], arena_bytes: int) -> Iterator[int]:
        """Loads the microkernels and then packs the weights. Yields after each slow step."""
        from mlrt_ops.cpu.llvm import jit, library

        commands = [command for nest in nests for command in nest.commands]
        buffers = (x.buffer for command in commands for x in command.inputs)
        constants = {buffer: buffer.constant for buffer in buffers if buffer.constant is not None}
        packed = [buffer for buffer in constants if buffer.pack]
        is_large = actual(arena_bytes + sum(x.size for x in packed)) >= _RELEASE_COMPILER_BYTES
        if is_large:
            jit.release_compiler()  # Much of what starting LLVM has read is not needed again.
        for microkernel in dict.fromkeys(command.microkernel for command in commands):
            code = library.load_microkernel(microkernel)
            self.addresses[microkernel], self.keep_alive[id(code)] = code.entry, code
            yield 0
        if is_large:
            jit.release_compiler()
        # A weight is resident twice while it is packed, so the largest go while there is most room.
        for buffer in sorted(constants, key=lambda x: -actual(x.size) if x.pack else 0):
            self._link_constant(buffer, constants[buffer])
            if buffer.pack:
                yield 0

    def _link_constant(self, buffer: Buffer, constant: Array) -> None:
        """Records a constant's address. Packs it first, if needed and no other plan has."""
        if is_symbolic(constant):
            self.addresses[buffer] = defer(_address_of, constant, key=(_address_of, id(constant)))
            self.derived_constants.append(constant)
            return
        if buffer.pack is None:
            self.addresses[buffer], self.keep_alive[id(constant)] = _address_of(constant), constant
            return
        packed = _packed_weights.get(buffer.pack_key)
        if packed is None:
            panels = buffer.pack()
            packed = _PackedWeights(panels, _address_of(panels), constant)
            packed = _packed_weights.setdefault(buffer.pack_key, packed)  # Threads may race.
            mapped_pages.release(constant)
        self.addresses[buffer], self.keep_alive[id(packed)] = packed.address, packed


def _address_of(array: Array) -> int:
    return int(array.__array_interface__["data"][0])
