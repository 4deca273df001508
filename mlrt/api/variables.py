"""`Variable`: a tensor that outlives calls. It is the user's handle on a `Cell` of the IR."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin
from numpy.typing import NDArray

from mlrt.api.specs import TensorSpec, type_of_spec
from mlrt.errors import InputError, escape_controls
from mlrt.ir.cells import Cell
from mlrt.values import conversion
from mlrt.values.active_trace import RECORDER, refuse_in_trace
from mlrt_ops.core import types
from mlrt_ops.core.dtypes import Array
from mlrt_ops.core.types import RuleError

_SHAPE_OF_VALUE: Any = object()


def _method_on_value(function: Any) -> Callable[..., Any]:
    """Return a special method that applies `function` to the variable's current value."""
    return lambda self, *args: function(self.read(), *args)


def _in_place_method(ufunc: np.ufunc) -> Callable[..., Any]:
    """Return a special method such as `__iadd__`, which updates the variable atomically."""

    def apply(self: Variable, other: Any) -> Variable:
        self._combine(ufunc, other)
        return self

    return apply


def current_values(tree: Any) -> Any:
    """Return `tree` with each variable replaced by its value, inside lists and tuples too."""
    if type(tree) in (list, tuple):
        return type(tree)(map(current_values, tree))
    return tree.read() if isinstance(tree, Variable) else tree


class Variable(NDArrayOperatorsMixin):
    """A tensor that outlives calls. NumPy code, traced or not, uses it as its current value.

    In-place operators such as `+=`, and assignments to its items, are atomic. docs/state.md says in
    which order calls see its reads and writes.

    Args:
        value: The first value, which is copied.
        dtype: Its dtype, which never changes. The default is that of `value`.
        name: Its name in `Program.variables`, in checkpoints and in messages.
        shape: The shapes that it may take, with None for a size that may change, or None alone for
            any rank. By default it keeps the shape of `value`.
        mutable: If false, the variable is a constant.

    Raises:
        InputError: `value` is not a tensor of that dtype and shape.
        TraceError: It is made in traced code.

    Example:
        >>> total = mlrt.Variable(0.0, name="total")
        >>> add = mlrt.function(lambda x: total.assign_add(x))
        >>> float(add(2.0)), float(add(3.0)), float(total)
        (2.0, 5.0, 5.0)
    """

    __slots__ = ("_cell",)

    def __init__(
        self,
        value: Any,
        dtype: Any = None,
        *,
        name: str = "",
        shape: tuple[int | None, ...] | None = _SHAPE_OF_VALUE,
        mutable: bool = True,
    ) -> None:
        refuse_in_trace("making a variable", "Make it outside the traced function.")
        if not isinstance(name, str):
            raise InputError(f"a variable's name must be a string, not {name!r}")
        try:
            declared = type_of_spec(TensorSpec(None, dtype))
            if dtype is not None and isinstance(value, np.ndarray):
                value = value.astype(types.dtype_of(declared))
            array = np.array(conversion.convert(value, declared, {}), order="C")
            spec = TensorSpec(array.shape if shape is _SHAPE_OF_VALUE else shape, array.dtype)
            self._cell = Cell(name, type_of_spec(spec), array, bool(mutable))
        except RuleError as error:
            raise InputError(escape_controls(f"cannot make a variable: {error}")) from None

    @property
    def name(self) -> str:
        """The name that the variable was given, or an empty string."""
        return self._cell.name

    @property
    def mutable(self) -> bool:
        """Whether the value may change."""
        return self._cell.mutable

    @property
    def dtype(self) -> np.dtype[Any]:
        """The dtype of every value that the variable holds."""
        return self._cell.in_place().dtype

    def read(self) -> Any:
        """Return the current value, as a read-only array that later writes do not change.

        If a device wrote it last, this thread waits for its transfer. To spare an event loop that,
        read it in a function: `await mlrt.function(variable.read).run()`.
        """
        recorder = RECORDER.get()
        if recorder:
            return recorder.read_variable(self._cell)
        value = np.asarray(self._cell.value, order="C")  # A program stores it in any layout.
        value.flags.writeable = False
        return value.view()

    def assign(self, value: Any) -> None:
        """Replace the value.

        Args:
            value: The new value, which is copied.

        Raises:
            InputError: The variable is not mutable, or `value` does not fit its dtype and shape.
        """
        if recorder := RECORDER.get():
            recorder.assign_variable(self._cell, value)
        else:
            self._cell.swap(self._checked_copy(value))

    def update(self, change: Callable[[Any], Any]) -> Any:
        """Replace the value with `change(value)`, atomically.

        Args:
            change: Computes the new value from the old. It runs again if another call writes
                first, so it must have no effects.

        Returns:
            The new value.

        Raises:
            InputError: The variable is not mutable, or the result does not fit its dtype and shape.

        Example:
            >>> peak = mlrt.Variable([1, 5])
            >>> peak.update(lambda old: np.maximum(old, 3)).tolist()
            [3, 5]
        """
        cell = self._cell
        if recorder := RECORDER.get():
            return recorder.update_variable(cell, change)
        while True:
            old = cell.value
            new = self._checked_copy(change(old.view()))
            if cell.swap(new, unless=lambda: not cell.holds(old)):  # noqa: B023
                return new.view()

    def assign_add(self, delta: Any) -> Any:
        """Add `delta` atomically, as `+=` does, and return the new value. See `update`."""
        return self._combine(np.add, delta)

    def assign_sub(self, delta: Any) -> Any:
        """Subtract `delta` atomically, as `-=` does, and return the new value. See `update`."""
        return self._combine(np.subtract, delta)

    def __setitem__(self, key: Any, value: Any) -> None:
        key, value = current_values((key, value))

        def change(old: Any) -> Any:
            new = old.copy()
            new[key] = value
            return new

        self.update(change)

    def _combine(self, ufunc: np.ufunc, other: Any) -> Any:
        """Replace the value with `ufunc(value, other)`, cast as NumPy's in-place operators cast."""
        other = current_values(other)

        def change(old: Any) -> Any:
            new = ufunc(old, other)
            if not np.can_cast(new.dtype, old.dtype, "same_kind"):
                problem = f"{self._cell} holds {old.dtype}, and cannot take a result of {new.dtype}"
                raise self._error(problem)
            return new if new.dtype == old.dtype else new.astype(old.dtype)

        return self.update(change)

    def _checked_copy(self, value: Any) -> Array:
        """Return a copy of `value` for the cell to hold. Raises if the cell cannot take it."""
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
        """Return a `TraceError` in traced code, and an `InputError` elsewhere."""
        recorder = RECORDER.get()
        return recorder.refuse(problem) if recorder else InputError(escape_controls(problem))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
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
        if name in ("shape", "ndim", "size", "nbytes") and not RECORDER.get():
            return getattr(self._cell.in_place(), name)  # With no transfer from a device.
        return getattr(self.read(), name)

    def __getitem__(self, key: Any) -> Any:
        return self.read()[current_values(key)]

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle the variable by value, so that a copy is independent of the original."""
        cell = self._cell
        shape = cell.type.shape if isinstance(cell.type, types.TensorType) else None
        return _restored, (cell.name, shape, cell.value, cell.mutable)

    def __repr__(self) -> str:
        name = f" {self.name!r}" if self.name else ""
        return escape_controls(f"<mlrt.Variable{name}: {self._cell.value!r}>")

    __bool__, __int__, __float__, __complex__, __index__, __len__, __iter__, __format__ = map(
        _method_on_value, (bool, int, float, complex, operator.index, len, iter, format)
    )
    __iadd__, __isub__, __imul__, __itruediv__, __ifloordiv__, __imod__, __ipow__ = map(
        _in_place_method,
        (np.add, np.subtract, np.multiply, np.divide, np.floor_divide, np.remainder, np.power),
    )
    __iand__, __ior__, __ixor__, __ilshift__, __irshift__ = map(
        _in_place_method,
        (np.bitwise_and, np.bitwise_or, np.bitwise_xor, np.left_shift, np.right_shift),
    )


# Returns a variable's cell. `attrgetter` is faster than a `def`, and calls use this per argument.
cell_of: Callable[[Variable], Cell] = operator.attrgetter("_cell")


def variable_of(cell: Cell) -> Variable:
    """Return a handle on an existing cell."""
    variable = object.__new__(Variable)
    variable._cell = cell
    return variable


def _restored(name: str, shape: Any, value: Array, mutable: bool) -> Variable:
    """Unpickle a variable. Existing pickles refer to this function by name."""
    sizes = shape and tuple(size if isinstance(size, int) else None for size in shape)
    return Variable(value, name=name, shape=sizes, mutable=mutable)
