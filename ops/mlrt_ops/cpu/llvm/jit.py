"""Compiles LLVM modules to object code for the host CPU, and loads that code into the process."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

import llvmlite.binding as llvm

from mlrt_ops.cpu.llvm import COMPILING
from mlrt_ops.cpu.microkernels import vector_unit
from mlrt_ops.host import garbage, mapped_pages

Result = TypeVar("Result")

_MAX_LOADED = 1024  # At some 75 KB each. A plan also keeps alive the code that it uses.
_has_compiled = False  # Since `release_compiler`, which then has heap to give back too.


def memoize(compile: Callable[..., Result]) -> Callable[..., Result]:
    """Caches `compile` under the compiler's lock, so threads that race compile only once."""
    cached = functools.lru_cache(_MAX_LOADED)(compile)

    def locked(*key: Any) -> Result:
        with COMPILING:
            return cached(*key)

    return locked


@functools.cache
def host_features() -> str:
    """The host CPU's features in LLVM's spelling. The first call also initialises LLVM."""
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    try:
        features = str(llvm.get_host_cpu_features().flatten())
    except RuntimeError:  # LLVM cannot tell on some systems; the baseline is always right.
        features = ""
    # LLVM infers ARM's dot products from the CPU's name, so it misses them in an unknown CPU.
    if vector_unit().integer_dot == "sdot":
        features = f"{features},+dotprod".lstrip(",")
    return features


def _new_machine() -> Any:
    features = host_features()
    cpu = llvm.get_host_cpu_name() if features else ""
    target = llvm.Target.from_triple(llvm.get_process_triple())
    return target.create_target_machine(cpu=cpu, features=features, opt=2, jit=True)


_host_machine = functools.cache(_new_machine)


def target() -> str:
    """Everything but its source that compiled code depends on, for the cache key."""
    features = host_features()
    cpu = llvm.get_host_cpu_name() if features else ""
    return f"{llvm.get_process_triple()} {cpu} {features} {llvm.llvm_version_info}"


def check_executable_memory() -> None:
    """Raises OSError where the system forbids it, as systemd's MemoryDenyWriteExecute does."""
    llvm.check_jit_execution()


@functools.cache  # llvmlite never frees a pass manager, so one serves every module.
def _passes() -> Any:
    # The code is vectorised already, so a few clean-up passes do as well as -O2.
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_instruction_combine_pass()
    passes.add_simplify_cfg_pass()
    return passes


def compile(module: Any, machine: Any = None) -> bytes:
    """The module's object code, for the host unless another target machine is given."""
    global _has_compiled
    with COMPILING:
        _has_compiled = True
        machine = machine or _host_machine()
        module.triple, module.data_layout = machine.triple, str(machine.target_data)
        # A context keeps every constant and type that it has seen, so each module gets its own.
        with (
            llvm.create_context() as context,
            llvm.parse_assembly(str(module), context) as parsed,
            llvm.PipelineTuningOptions() as options,
            llvm.create_pass_builder(machine, options) as builder,
        ):
            parsed.verify()
            _passes().run(parsed, builder)
            return bytes(machine.emit_object(parsed))


@functools.cache
def _compiler_code() -> list[range]:
    return mapped_pages.code_ranges("libllvmlite.so")


def release_compiler() -> None:
    """Gives back the pages of LLVM's code and tables, of which compiling brings in about 65 MB."""
    global _has_compiled
    for addresses in _compiler_code():
        mapped_pages.release_code(addresses)
    if _has_compiled:
        _has_compiled = False
        garbage.trim_heap()


_engines: dict[weakref.ref[Library], Any] = {}
_dropped: list[weakref.ref[Library]] = []  # Collected libraries whose engines are still open.


class Library:
    """Native functions, which stay loaded for as long as this object lives.

    Each library has its own MCJIT engine, since that is the unit that LLVM can free. llvmlite's
    other engine, ORC, is experimental, and keeps part of every library for good.
    """

    def __init__(self, code: bytes, *names: str) -> None:
        with COMPILING:
            # Libraries are unloaded here, since a finalizer could not safely wait for the lock.
            while _dropped:
                _engines.pop(_dropped.pop()).close()
            # An engine needs a module to start from, but would spend a millisecond compiling it.
            with llvm.parse_assembly("") as empty:
                engine = llvm.create_mcjit_compiler(empty, _new_machine())
                engine.remove_module(empty)
            engine.add_object_file(llvm.ObjectFileRef.from_data(code))
            engine.finalize_object()
            self.addresses = {name: int(engine.get_function_address(name)) for name in names}
            self.engine = _engines[weakref.ref(self, _dropped.append)] = engine
        self.entry = self.addresses[names[0]]  # The first function's address.
