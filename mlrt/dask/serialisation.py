"""Serialises a program for workers: its bytecode, and users' kernels as pickles."""

from __future__ import annotations

import io
import pickle
import pkgutil
import sys
from types import FunctionType
from typing import Any

import attrs
import cloudpickle
import numpy as np

from mlrt import files, loading
from mlrt.api.program import Program, module_of, program_entered_at, unplaced_entries
from mlrt.api.runtime import portable_options
from mlrt.api.variables import Variable, cell_of
from mlrt.bytecode import reader, writer
from mlrt.errors import ProgramError, escape_controls
from mlrt.ir.graph import Module, Op
from mlrt_ops.core.dims import UNKNOWN
from mlrt_ops.core.kernel import Kernel
from mlrt_ops.host import spill

MAX_BYTES = 2**32 - 2**20  # Dask sends a plugin as one msgpack field, whose size has 32 bits.
_WHY_NO_STATE = "each worker would have a copy of its own"


@attrs.frozen(repr=False)
class SerialisedProgram:
    """A program in the form that is sent to workers.

    It holds only plain data, since a worker that cannot unpickle a plugin fails to start.
    """

    bytecode: bytes
    kernels: dict[str, bytes]  # Pickles, by the kernels' names.
    functions: tuple[str, ...]  # The entry function: one name for each of its signatures.
    options: dict[str, Any]  # For `with_options`.


def serialise(program: Program) -> SerialisedProgram:
    """Serialise what the program's entry function can reach, or raise `ProgramError`."""
    names = [entry.name for entry in unplaced_entries(program)]
    module = Module({f.name: f for f in module_of(program).bottom_up(names)})
    kernels: dict[str, Op] = {}
    for op in (op for function in module.functions.values() for op in function.ops):
        _refuse_mutable_state(op)
        is_user_kernel = isinstance(op.definition, Kernel) and not op.definition.builtin
        if is_user_kernel and kernels.setdefault(op.name, op).definition is not op.definition:
            raise op.location.error(f"the program uses two kernels that are both named {op.name}")
    try:
        writer.write(module, file := io.BytesIO())
    except UnicodeEncodeError as error:
        raise ProgramError(f"a string cannot be sent as UTF-8: {error.reason}") from None
    pickled = {name: _pickle_kernel(op) for name, op in kernels.items()}
    if (size := file.tell() + sum(map(len, pickled.values()))) > MAX_BYTES:
        raise ProgramError(f"the program takes {size:,} bytes, and Dask can ship {MAX_BYTES:,}")
    return SerialisedProgram(file.getvalue(), pickled, tuple(names), portable_options(program))


def deserialise(serialised: SerialisedProgram) -> Program:
    kernels = {}
    for name, pickled in serialised.kernels.items():
        try:
            kernels[name] = pickle.loads(pickled)
        except Exception as error:
            raise ProgramError(
                escape_controls(
                    f"a worker cannot load kernel {name}: {type(error).__name__}: {error}"
                )
            ) from error
    module = reader.decode(_aligned_copy(serialised.bytecode), kernels)
    loading.settle_constants(module)
    program = program_entered_at(module, serialised.functions)
    return program.with_options(**serialised.options)


def _refuse_mutable_state(op: Op) -> None:
    if (cell := op.attributes.get("variable")) is not None:
        raise op.location.error(
            f"a program with mutable state cannot be shipped: it uses {cell}, and {_WHY_NO_STATE}. "
            "Pass the value in and out, or if it never changes, give it mutable=False"
        )
    if (queue := op.attributes.get("queue")) is not None:
        raise op.location.error(
            f"a program with mutable state cannot be shipped: it uses queue {queue!r}, "
            f"and {_WHY_NO_STATE}"
        )


def _aligned_copy(data: bytes) -> memoryview:
    """Return a read-only copy, aligned so that the constants in it can be used in place."""
    source = np.frombuffer(data, np.uint8)
    if (spilled := spill.array(source)) is not source:
        return spilled.data
    copy = files.aligned_memory(len(data))
    copy[:] = data
    return copy.toreadonly()


def _pickle_kernel(op: Op) -> bytes:
    try:
        _Pickler(file := io.BytesIO()).dump(op.definition)
    except Exception as error:
        raise op.location.error(
            f"kernel {op.name} cannot be sent to workers: {error}. Define it at the top of a "
            "module that they can import, or let it make what it needs when it runs"
        ) from error
    return file.getvalue()


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Pickles as Dask does, but keeps importable kernels by name and refuses mutable state."""

    def reducer_override(self, value: Any) -> Any:
        if value is UNKNOWN:  # Code tests for this object by identity.
            return pkgutil.resolve_name, ("mlrt_ops.core.dims:UNKNOWN",)
        if isinstance(value, Variable) and value.mutable:
            raise pickle.PicklingError(f"it uses {cell_of(value)}, and {_WHY_NO_STATE}")
        if isinstance(value, FunctionType) and (name := _import_name(value)):
            return pkgutil.resolve_name, (name,)
        return super().reducer_override(value)


def _import_name(function: FunctionType) -> str | None:
    """Return the import name of a function that `@mlrt.kernel` has wrapped, or None.

    The wrapper has taken the function's own name. So cloudpickle would send the function by value,
    with copies of the module's connections, locks and caches.
    """
    module = function.__module__ or ""
    by_value = cloudpickle.list_registry_pickle_by_value()
    if module == "__main__" or any(f"{module}.".startswith(f"{name}.") for name in by_value):
        return None
    wrapper = getattr(sys.modules.get(module), function.__qualname__, None)
    if getattr(wrapper, "__wrapped__", None) is not function:
        return None
    return f"{module}:{function.__qualname__}.__wrapped__"
