"""Compiles LLVM modules for the host."""

from __future__ import annotations

import functools
import os
import threading
from collections.abc import Callable
from typing import Any, TypeVar

import llvmlite.binding as llvm

Result = TypeVar("Result")

_KEPT = 1024
_lock = threading.RLock()  # A target machine serves one compilation at a time.


def once(compile: Callable[..., Result]) -> Callable[..., Result]:
    """Remember what `compile` gave, so that threads that need the same code compile it once."""
    cached = functools.lru_cache(_KEPT)(compile)

    def locked(*key: Any) -> Result:
        with _lock:
            return cached(*key)

    return locked


@functools.cache
def host_features() -> str:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    try:
        return str(llvm.get_host_cpu_features().flatten())
    except RuntimeError:  # LLVM cannot tell on some systems; the baseline is always right.
        return ""


@functools.cache
def _engine() -> tuple[Any, Any]:
    features = host_features()
    cpu = llvm.get_host_cpu_name() if features else ""

    def machine() -> Any:
        target = llvm.Target.from_triple(llvm.get_process_triple())
        return target.create_target_machine(cpu=cpu, features=features, opt=2, jit=True)

    return machine(), llvm.create_lljit_compiler(machine(), use_jit_link=False)


def target() -> str:
    """All that compiled code depends on, but for its source."""
    features = host_features()
    cpu = llvm.get_host_cpu_name() if features else ""
    return f"{llvm.get_process_triple()} {cpu} {features} {llvm.llvm_version_info}"


def compile(module: Any, machine: Any = None) -> bytes:
    """Object code, for the host unless another machine is given."""
    with _lock:
        machine = machine or _engine()[0]
        module.triple, module.data_layout = machine.triple, str(machine.target_data)
        parsed = llvm.parse_assembly(str(module))
        parsed.verify()
        # The code is vectorised already, so a few clean-up passes do as well as -O2.
        passes = llvm.create_new_module_pass_manager()
        passes.add_sroa_pass()
        passes.add_instruction_combine_pass()
        passes.add_simplify_cfg_pass()
        passes.run(parsed, llvm.create_pass_builder(machine, llvm.PipelineTuningOptions()))
        return bytes(machine.emit_object(parsed))


class Library:
    """Native functions, which stay loaded for as long as this object lives."""

    _count = 0

    def __init__(self, code: bytes, *names: str) -> None:
        with _lock:
            builder = llvm.JITLibraryBuilder().add_object_img(code)
            builder.add_current_process()
            for name in names:
                builder.export_symbol(name)
            Library._count += 1
            self._tracker = builder.link(_engine()[1], f"mlrt{Library._count}")
        self.entry = self.address(names[0])

    def address(self, name: str) -> int:
        return int(self._tracker[name])


if hasattr(os, "register_at_fork"):
    # The forking thread keeps its identity in the child, so it can release the lock there too.
    os.register_at_fork(
        before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
    )
