"""Tensors that outlive calls."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from mlrt.api.specs import TensorSpec, type_of_spec
from mlrt.errors import InputError, printable
from mlrt.ir.cells import Cell
from mlrt.values import conversion
from mlrt.values.active_trace import RECORDER, refuse_in_trace
from mlrt_ops.core import types
from mlrt_ops.core.dtypes import Array, DType
from mlrt_ops.core.types import RuleError, UnrankedType

_AS_GIVEN: Any = object()


def _forwarded(function: Any) -> Callable[..., Any]:
    return lambda self, *args: function(self.read(), *args)


def _in_place(ufunc: np.ufunc) -> Callable[..., Any]:
    def apply(self: Variable, other: Any) -> Variable:
        self._combine(ufunc, other)
        return self

    return apply


def current_values(given: Any) -> Any:
    """`given` with each variable in it read."""
    if type(given) in (list, tuple):
        return type(given)(map(current_values, given))
    return given.read() if isinstance(given, Variable) else given


class Variable(NDArrayOperatorsMixin):
    """A tensor that outlives calls. NumPy code, traced or not, uses it as its current value.

    It keeps the dtype and shape of its first value, unless `shape` has None for sizes that may
    change. One that is not `mutable` is a constant. docs/state.md has the rules of order.
    """

    __slots__ = ("_cell",)

    def __init__(
        self,
        value: Any,
        dtype: Any = None,
        *,
        name: str = "",
        shape: tuple[int | None, ...] | None = _AS_GIVEN,
        mutable: bool = True,
    ) -> None:
        refuse_in_trace("making a variable", "Make it outside the traced function.")
        if not isinstance(name, str):
            raise InputError(f"a variable's name must be a string, not {name!r}")
        try:
            wanted = types.TENSOR if dtype is None else UnrankedType(TensorSpec(None, dtype).dtype)
            if dtype is not None and isinstance(value, np.ndarray):
                value = value.astype(types.dtype_of(wanted))
            array = np.array(conversion.convert(value, wanted, {}), order="C")
            spec = TensorSpec(array.shape if shape is _AS_GIVEN else shape, array.dtype)
            self._cell = Cell(name, type_of_spec(spec), array, bool(mutable))
        except RuleError as error:
            raise InputError(printable(f"cannot make a variable: {error}")) from None

    @classmethod
    def _of(cls, cell: Cell) -> Variable:
        variable = object.__new__(cls)
        variable._cell = cell
        return variable

    @property
    def name(self) -> str:
        return self._cell.name

    @property
    def mutable(self) -> bool:
        return self._cell.mutable

    @property
    def dtype(self) -> DType:
        return self._cell.value.dtype

    def read(self) -> Any:
        """The value now, as a read-only array that later writes leave as it is."""
        recorder = RECORDER.get()
        if recorder:
            return recorder.read_variable(self._cell)
        value = np.asarray(self._cell.value, order="C")  # A program stores it in any layout.
        value.flags.writeable = False
        return value.view()

    def assign(self, value: Any) -> None:
        """Replace the value with a copy of `value`."""
        if recorder := RECORDER.get():
            recorder.assign_variable(self._cell, value)
        else:
            self._cell.swap(self._admit(value))

    def update(self, change: Callable[[Any], Any]) -> Any:
        """Replace the value with `change(value)`, atomically, and return the new value.

        `change` runs again if another call writes first, so it must do nothing but compute.
        """
        cell = self._cell
        if recorder := RECORDER.get():
            return recorder.update_variable(cell, change)
        while True:
            old = cell.value
            new = self._admit(change(old.view()))
            if cell.swap(new, unless=lambda: cell.value is not old):  # noqa: B023
                return new.view()

    def assign_add(self, delta: Any) -> Any:
        """As `+=`: add atomically. Returns the new value."""
        return self._combine(np.add, delta)

    def assign_sub(self, delta: Any) -> Any:
        """As `-=`: subtract atomically. Returns the new value."""
        return self._combine(np.subtract, delta)

    def __setitem__(self, key: Any, value: Any) -> None:
        key, value = current_values((key, value))

        def change(old: Any) -> Any:
            new = old.copy()
            new[key] = value
            return new

        self.update(change)

    def _combine(self, ufunc: np.ufunc, other: Any) -> Any:
        other = current_values(other)

        def change(old: Any) -> Any:
            new = ufunc(old, other)
            if not np.can_cast(new.dtype, old.dtype, "same_kind"):
                problem = f"{self._cell} holds {old.dtype}, and cannot take a result of {new.dtype}"
                raise self._error(problem)
            return new if new.dtype == old.dtype else new.astype(old.dtype)

        return self.update(change)

    def _admit(self, value: Any) -> Array:
        cell = self._cell
        if not cell.mutable:
            raise self._error(f"{cell} is not mutable")
        try:
            array = conversion.convert(value, cell.type, {})
        except RuleError as error:
            raise self._error(f"{cell}: {error}") from None
        return cell.admit(np.array(array, order="C"))

    @staticmethod
    def _error(problem: str) -> Exception:
        recorder = RECORDER.get()
        return recorder.refuse(problem) if recorder else InputError(printable(problem))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.asarray(self.read(), dtype, copy=copy)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any, **kwargs: Any) -> Any:
        written = args[:1] if method == "at" else kwargs.get("out", ())
        if any(isinstance(x, Variable) for x in written):
            raise self._error("NumPy cannot write to a variable: use its assign or update")
        return self.__array_function__(getattr(ufunc, method), (), args, kwargs)

    def __array_function__(self, function: Any, kinds: Any, args: Any, kwargs: Any) -> Any:
        return function(*current_values(args), **{k: current_values(v) for k, v in kwargs.items()})

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(np.ndarray, name):
            raise AttributeError(f"a variable has no attribute {name!r}")
        return getattr(self.read(), name)

    def __getitem__(self, key: Any) -> Any:
        return self.read()[current_values(key)]

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy, or a pickle, is a variable of its own."""
        cell = self._cell
        return _restored, (cell.name, getattr(cell.type, "shape", None), cell.value, cell.mutable)

    def __repr__(self) -> str:
        name = f" {self.name!r}" * bool(self.name)
        return printable(f"<mlrt.Variable{name}: {self._cell.value!r}>")

    __bool__, __int__, __float__, __complex__, __index__, __len__, __iter__, __format__ = map(
        _forwarded, (bool, int, float, complex, operator.index, len, iter, format)
    )
    __iadd__, __isub__, __imul__, __itruediv__, __ifloordiv__, __imod__, __ipow__ = map(
        _in_place,
        (np.add, np.subtract, np.multiply, np.divide, np.floor_divide, np.remainder, np.power),
    )
    __iand__, __ior__, __ixor__, __ilshift__, __irshift__ = map(
        _in_place, (np.bitwise_and, np.bitwise_or, np.bitwise_xor, np.left_shift, np.right_shift)
    )


def _restored(name: str, shape: Any, value: Array, mutable: bool) -> Variable:
    sizes = shape and tuple(size if isinstance(size, int) else None for size in shape)
    return Variable(value, name=name, shape=sizes, mutable=mutable)
