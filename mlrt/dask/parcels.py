"""A program as it travels: bytecode, and users' kernels pickled as Dask pickles functions."""

from __future__ import annotations

import io
import pickle
import pkgutil
import sys
from types import FunctionType
from typing import Any

import attrs
import cloudpickle

from mlrt import files
from mlrt.api.program import Program
from mlrt.api.variables import Variable
from mlrt.bytecode import reader, writer
from mlrt.errors import ProgramError, printable
from mlrt.ir.graph import Module, Op
from mlrt_ops.core.dims import UNKNOWN
from mlrt_ops.core.kernel import Kernel

MAX_BYTES = 2**32 - 2**20  # Dask sends a plugin as one msgpack field, whose size has 32 bits.
_COPIES = "each worker would have a copy of its own"


@attrs.frozen(repr=False)
class Parcel:
    """Only plain data, since a worker that cannot unpickle a plugin fails to start."""

    bytecode: bytes
    kernels: dict[str, bytes]
    functions: tuple[str, ...]  # The signatures of the function that calls enter.
    timeout: float | None


def pack(program: Program) -> Parcel:
    """Only what the program's chosen function can reach goes in."""
    names = [entry.name for entry in program._chosen or [program._entry]]
    module = Module({f.name: f for f in program._module.bottom_up(names)})
    kernels: dict[str, Op] = {}
    for op in (op for function in module.functions.values() for op in function.ops):
        _refuse_state(op)
        is_users = isinstance(op.definition, Kernel) and not op.definition.builtin
        if is_users and kernels.setdefault(op.name, op).definition is not op.definition:
            raise op.location.error(f"the program uses two kernels that are both named {op.name}")
    try:
        writer.write(module, file := io.BytesIO())
    except UnicodeEncodeError as error:
        raise ProgramError(f"a string cannot be sent as UTF-8: {error.reason}") from None
    pickled = {name: _pickled(op) for name, op in kernels.items()}
    if (size := file.tell() + sum(map(len, pickled.values()))) > MAX_BYTES:
        raise ProgramError(f"the program takes {size:,} bytes, and Dask can ship {MAX_BYTES:,}")
    return Parcel(file.getvalue(), pickled, tuple(names), program._timeout)


def unpack(parcel: Parcel) -> Program:
    kernels = {}
    for name, pickled in parcel.kernels.items():
        try:
            kernels[name] = pickle.loads(pickled)
        except Exception as error:
            raise ProgramError(
                printable(f"a worker cannot load kernel {name}: {type(error).__name__}: {error}")
            ) from error
    program = Program(reader.decode(_aligned(parcel.bytecode), kernels))
    program._chosen = [program._entries[name] for name in parcel.functions]
    return program.with_options(timeout=parcel.timeout)


def _refuse_state(op: Op) -> None:
    if (cell := op.attributes.get("variable")) is not None:
        raise op.location.error(
            f"a program with mutable state cannot be shipped: it uses {cell}, and {_COPIES}. "
            "Pass the value in and out, or if it never changes, give it mutable=False"
        )
    if (queue := op.attributes.get("queue")) is not None:
        raise op.location.error(
            f"a program with mutable state cannot be shipped: it uses queue {queue!r}, "
            f"and {_COPIES}"
        )


def _aligned(data: bytes) -> memoryview:
    copy = files.aligned_memory(len(data))
    copy[:] = data
    return copy.toreadonly()


def _pickled(op: Op) -> bytes:
    try:
        _Pickler(file := io.BytesIO()).dump(op.definition)
    except Exception as error:
        raise op.location.error(
            f"kernel {op.name} cannot be sent to workers: {error}. Define it at the top of a "
            "module that they can import, or let it make what it needs when it runs"
        ) from error
    return file.getvalue()


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: Any) -> Any:
        if value is UNKNOWN:  # It is known by its identity.
            return pkgutil.resolve_name, ("mlrt_ops.core.dims:UNKNOWN",)
        if isinstance(value, Variable) and value._cell.mutable:
            raise pickle.PicklingError(f"it uses {value._cell}, and {_COPIES}")
        if isinstance(value, FunctionType) and (name := _decorated_name(value)):
            return pkgutil.resolve_name, (name,)
        return super().reducer_override(value)


def _decorated_name(function: FunctionType) -> str | None:
    """Where a worker can import `function`, whose own name `@mlrt.kernel` has taken.

    Else it would go by value, with copies of the module's connections, locks and caches.
    """
    module = function.__module__ or ""
    by_value = cloudpickle.list_registry_pickle_by_value()
    if module == "__main__" or any(f"{module}.".startswith(f"{name}.") for name in by_value):
        return None
    found = getattr(sys.modules.get(module), function.__qualname__, None)
    if getattr(found, "__wrapped__", None) is not function:
        return None
    return f"{module}:{function.__qualname__}.__wrapped__"
