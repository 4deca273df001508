"""Tracers, which replace arrays and numbers while a function is traced, and ways to make them.

IR values are immutable, but NumPy code writes to arrays. So `Tracer.write` points a tracer at
a new value, and tracers that would share a buffer in NumPy share a `Memory`, which counts its
writes. What a write means for the other tracers of that memory depends on how they were made:

    view(base, take, put)       follows writes in both directions
    possible_view(value, base)  NumPy may have copied, so after a write to one the other is an error
    copy(x)                     shares nothing

The result of a kernel that `aliases` is a possible view of its first operand.
"""

from __future__ import annotations

import operator
import sys
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NoReturn

import attrs
import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from mlrt.api.variables import Variable
from mlrt.ir import control, registry
from mlrt.ir.graph import Value
from mlrt.tracing.errors import (
    asked_by_user,
    keywords_of_call,
    trace_error,
    undispatched_numpy_function,
    user_location,
)
from mlrt.tracing.scope import Scope, current, uncatchable_error
from mlrt.values import conversion
from mlrt_ops.core import dims, dtypes, types
from mlrt_ops.core.dims import UNKNOWN, Dim, Shape, Sym
from mlrt_ops.core.dtypes import Array, DType
from mlrt_ops.core.kernel import Kernel
from mlrt_ops.core.types import RuleError, TensorType, Type, UnrankedType

# Values of `Memory.owner`, which say why a buffer is read-only.
ARGUMENT = "an argument"
_OUTSIDE_ARRAY = "an array from outside the trace"

# How a `WeakScalar` of each dtype kind promotes. NumPy treats a Python bool as its own bool.
_WEAK_OPERAND_TYPES: dict[str, Any] = {"i": int, "f": float, "c": complex, "b": dtypes.BOOL}
_KIND_ORDER = "bifc"  # A Python number converts to its own kind of dtype, or to a later one.
_NOT_A_NUMBER = (  # The problem, and what to write instead.
    "this needs a Python number, but a traced value is not known until the program runs",
    "Keep it an array: use `x.astype(...)`, NumPy's functions in place of math's, and "
    "mlrt.while_loop in place of range. To make an array of a traced size, or one to write traced "
    "values to, pass `like=`: np.zeros(n, like=x). To slice a real array, or to pick from a list: "
    "np.asarray(table, like=x)[:n].",
)
_COPY_FIRST = "Work on a copy: `x = x.copy()`. For state that outlives a call, use mlrt.Variable."


@attrs.define(eq=False)
class Memory:
    """The buffer that NumPy would use for an array and its views."""

    scope: Scope  # Only code in this scope may write to it.
    owner: str = ""  # If not empty, the buffer is read-only, and errors describe it in these words.
    write_count: int = 0
    last_write: str = ""  # The location, for errors.
    # Buffers that may be this same one, depending on the branch that the program takes.
    possible_aliases: list[Memory] = attrs.Factory(list)

    def note_write(self) -> None:
        """Count a write to this buffer, and to every buffer that may be the same."""
        location, affected = str(user_location()), [self]
        for memory in affected:
            memory.write_count += 1
            memory.last_write = location
            aliases = dict.fromkeys(memory.possible_aliases)
            affected += [alias for alias in aliases if alias not in affected]


@attrs.define(eq=False)
class _View:
    """How a view is read from its base (`take`) and written back to it (`put`). See `view`."""

    base: Tracer
    take: Callable[[Tracer], Tracer]
    put: Callable[[Tracer, Tracer], Tracer] | None


class Tracer(NDArrayOperatorsMixin):
    """The object that replaces an array while a function is traced, and records its ops.

    The module `dispatch` attaches NumPy's protocols and `ndarray`'s methods to this class.
    """

    __slots__ = ("_value", "_scope", "_memory", "_write_count", "_view")

    def __init__(self, value: Value, memory: Memory | None = None) -> None:
        self._value, self._scope = value, current()
        self._memory = memory or Memory(self._scope)
        self._write_count = self._memory.write_count  # `_value` is stale once the two differ.
        self._view: _View | None = None

    @property
    def value(self) -> Value:
        """The array's current contents, as a value of the active scope.

        Raises if the tracer has leaked from its scope, or if a write to an alias has made it stale.
        """
        if self._write_count == self._memory.write_count:
            return current().resolve(self._value, self._scope)
        if self._view is not None:
            return self._view.take(self._view.base).value
        raise trace_error(
            f"this array may share memory with one written to at {self._memory.last_write}",
            "Take a `.copy()` of one of the two before that write.",
        )

    def write(self, new: Tracer) -> None:
        """Replace every element with those of `new`, which has the same dtype and shape.

        Every write goes through here, and one that a program cannot make is an error.
        """
        memory = self._memory
        if memory.owner:
            raise uncatchable_error(
                f"this writes to {memory.owner}, which a program cannot change", _COPY_FIRST
            )
        if memory.scope is not current():
            self.value  # noqa: B018 - raises if this tracer has leaked, the better message.
            raise uncatchable_error(
                "this writes to an array from outside the branch or loop", _COPY_FIRST
            )
        if self._view is None:
            self.value  # noqa: B018 - raises if this tracer is stale.
            self._value = _distinct_value(new)
            memory.note_write()
            self._write_count = memory.write_count
        elif self._view.put is None:
            raise trace_error("this writes to a view that cannot be written to", _COPY_FIRST)
        else:
            self._view.base.write(self._view.put(self._view.base, new))

    def rebind(self, value: Value, scope: Scope) -> tuple[Value, Scope]:
        """Point this tracer at `value`, which has the same elements.

        Returns the previous value and scope.
        """
        previous = self._value, self._scope
        self._value, self._scope, self._write_count = value, scope, self._memory.write_count
        return previous

    @property
    def type(self) -> Type:
        return self._value.type

    @property
    def dtype(self) -> DType:
        if (dtype := types.dtype_of(self.type)) is None:
            raise trace_error(f"this needs an array of a known dtype, not a {self.type}")
        return dtype

    @property
    def dims(self) -> Shape:
        """The shape as the IR has it, with symbols where `shape` has `Size`s."""
        if not isinstance(self.type, TensorType):
            raise trace_error(
                f"this needs an array with a known number of dimensions, not a {self.type}",
                "Reshape it; or give an argument a shape, with None for each size that varies.",
            )
        return self.type.shape

    @property
    def shape(self) -> tuple[int | Size, ...]:
        return tuple(map(size_of, self.dims))

    @property
    def ndim(self) -> int:
        return len(self.dims)

    @property
    def size(self) -> int | Size:
        return size_of(dims.product(self.dims))

    def __len__(self) -> int:
        if not self.dims:
            raise TypeError("len() of unsized object")
        if not isinstance(self.dims[0], int):
            self._raise_uncatchable(
                "the length of this array is not known until the program runs",
                "Use `x.shape[0]` for the size, and mlrt.map to go over the rows.",
            )
        return self.dims[0]

    def __iter__(self) -> Iterator[Tracer]:
        return (self[index] for index in range(len(self)))

    def _raise_uncatchable(self, problem: str, instead: str) -> NoReturn:
        self.value  # noqa: B018 - raises if this tracer has leaked, which is the better message.
        if name := undispatched_numpy_function():
            problem = f"NumPy's {name} needs the value of a traced argument, which is not known yet"
            instead = (
                "NumPy hands a call to mlrt only if its main argument is traced: make that "
                "np.asarray(a, like=x), or pass `like=x` if the function takes it. Join a list of "
                "traced arrays with np.stack. Wrap code that needs real arrays in @mlrt.kernel."
            )
        elif current().trace.has_scalar_inputs and is_scalar(self) and not isinstance(self, Size):
            instead += " If it is an argument that never changes, bind it with functools.partial."
        raise uncatchable_error(problem, instead)

    def __bool__(self) -> NoReturn:
        self._raise_uncatchable(
            "Python cannot branch on a traced value, which is not known until the program runs",
            "Use np.where(c, a, b), mlrt.cond(c, then, otherwise) or mlrt.while_loop; "
            "for `and`, `or` and `not`, use &, | and ~; "
            "for min and max, np.minimum and np.maximum.",
        )

    def _raise_not_a_number(self, *_: object) -> NoReturn:
        self._raise_uncatchable(*_NOT_A_NUMBER)

    __int__ = __float__ = __complex__ = __trunc__ = item = tolist = _raise_not_a_number

    def __index__(self) -> int:
        # np.zeros and np.empty convert their shape before they look at `like=`, and then dispatch
        # with the original shape. So they get a dummy, and the error waits in `unclaimed_sizes`:
        # it fails the trace unless the dispatch takes it back.
        caller = sys._getframe(1)
        if caller.f_code is np.tri.__code__ and caller.f_locals["like"] is not None:
            raise TypeError  # Since NumPy 2.5, np.tri tries this first, and then dispatches.
        if "like" not in keywords_of_call(caller):
            self._raise_not_a_number()
        current().trace.unclaimed_sizes.append(trace_error(*_NOT_A_NUMBER))
        return 0

    def __array__(self, *_: object, **__: object) -> NoReturn:
        self._raise_uncatchable(
            "a traced value cannot become a NumPy array: it is not known until the program runs",
            "Leave out np.asarray, or pass `like=`: np.asarray([a, b], like=a), "
            "np.asarray(table, like=ids)[ids], np.arange(n, like=x). "
            "Wrap code that needs real arrays in @mlrt.kernel.",
        )

    def __format__(self, spec: str) -> str:
        return self._raise_not_a_number() if spec else repr(self)

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        """Makes `isinstance` in the user's code answer as it would without tracing."""
        return self._untraced_class() if asked_by_user() else type(self)

    def _untraced_class(self) -> Any:
        """The class that this object would have if the function were not being traced."""
        return self.dtype.type if is_scalar(self) and self.dtype != dtypes.STRING else np.ndarray

    def __await__(self) -> Generator[Any, None, Tracer]:
        """Lets `async def` code await an async kernel's result, as it does without tracing."""
        yield from ()
        return self

    def __copy__(self) -> Tracer:
        return copy(self)

    def __deepcopy__(self, memo: object) -> Tracer:
        return copy(self)

    def __repr__(self) -> str:
        return f"<traced {self.type}>"

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(np.ndarray, name):
            raise AttributeError(f"a traced array has no attribute {name!r}")
        raise uncatchable_error(
            f"`.{name}` cannot be traced", "Wrap code that needs it in @mlrt.kernel."
        )

    if TYPE_CHECKING:  # The module `dispatch` adds these.

        def __array_ufunc__(self, *args: Any, **kwargs: Any) -> Any: ...
        def __getitem__(self, key: Any) -> Tracer: ...
        def __setitem__(self, key: Any, new: Any) -> None: ...


class WeakScalar(Tracer):
    """The tracer for a Python number, which is weakly typed: it takes the other operand's dtype."""

    __slots__ = ()

    def _untraced_class(self) -> Any:
        return type(self.dtype.type().item())

    def write(self, new: Tracer) -> None:
        raise trace_error("this writes to a number, which is not an array")

    # The user's code may compute with a number's digits, so formatting one needs its value.

    def __str__(self) -> str:
        if isinstance(self, Size) or not asked_by_user():
            return repr(self)
        self._raise_not_a_number()

    def __format__(self, spec: str) -> str:
        if isinstance(self, Size) or not asked_by_user():
            return super().__format__(spec)
        self._raise_not_a_number()


class Size(WeakScalar):
    """A size that is known only at run time. Arithmetic on sizes stays symbolic where it can."""

    __slots__ = ("dim",)

    def __init__(self, dim: Sym) -> None:
        super().__init__(Value(TensorType(dtypes.I64, (), (dim,))))
        self.dim = dim

    @property
    def value(self) -> Value:
        """Emits the op that reads the size, so a size that is used only in shapes costs none."""
        scope = current()
        if scope.trace is not self._scope.trace:
            return scope.resolve(self._value, self._scope)  # Raises, as for any leaked tracer.
        return scope.emit_sizes([self.dim], scalar=True)

    def __repr__(self) -> str:
        return f"<traced size {self.dim}>"


class IndexedItem(Tracer):
    """A possible view of `base` that can be stored back in it, as by `base[i] += y`."""

    __slots__ = ("_initial_write_count",)

    def __init__(self, value: Value, base: Tracer) -> None:
        super().__init__(value, base._memory)
        self._initial_write_count = self._write_count

    def _revalidate(self, base: Tracer) -> None:
        """Make `base` usable again, if only writes to this item have made it stale.

        Call this just before the item is stored where it came from. After that store it does not
        matter whether NumPy made a view or a copy.
        """
        while base._view is not None:
            base = base._view.base
        is_current = self._write_count == self._memory.write_count
        if base._write_count == self._initial_write_count and is_current:
            base._write_count = self._write_count


def is_scalar(x: Tracer) -> bool:
    """Whether `x` would be an immutable scalar in NumPy, as results of no dimensions are."""
    x_type = x.type
    return isinstance(x_type, TensorType) and not x_type.shape and x._memory.owner != ARGUMENT


def size_of(dim: Dim) -> int | Size:
    """Convert a dimension of the IR to what the user's code sees: an int or a `Size`."""
    if dim is UNKNOWN:
        raise trace_error("this size is too involved to keep track of")
    return dim if isinstance(dim, int) else Size(dim)


def dim_of(size: Any) -> Dim:
    """Convert an integer to a dimension of the IR. A traced one of unknown value is UNKNOWN."""
    if isinstance(size, Tracer):
        values = size.type.values if isinstance(size.type, TensorType) and not size.dims else None
        return values[0] if values else UNKNOWN
    return size if isinstance(size, Sym) else operator.index(size)


def holds_tracers(x: Any) -> bool:
    """Whether `x`, or an item of nested lists and tuples, is known only when the program runs."""
    if isinstance(x, list | tuple):
        return any(map(holds_tracers, x))
    return isinstance(x, Tracer | Sym | Variable)


def asarray(x: Any, dtype: Any = None) -> Tracer:
    """`np.asarray` for traced code: a traced array of that dtype is returned as it is.

    A Python number that does not fit `dtype` is an error.
    """
    if isinstance(x, Sym | Variable):
        x = size_of(x) if isinstance(x, Sym) else x.read()
    if isinstance(x, Tracer):
        if dtype is not None and x.dtype != dtype:
            return copy(emit("np.astype", copy(x), dtype=np.dtype(dtype)))
        return copy(x) if isinstance(x, WeakScalar) else x
    if holds_tracers(x):
        return emit("np.stack", *(asarray(item, dtype) for item in x))
    scope = current()
    try:
        array = conversion.convert(x if dtype is None else np.asarray(x, dtype), types.TENSOR, {})
    except (RuleError, OverflowError) as error:
        raise trace_error(f"this cannot be used as an array: {error}") from None
    if array is not x:
        return Tracer(scope.constant(_read_only_copy(array)))
    return Tracer(scope.constant(scope.trace.snapshot(array)), Memory(scope, _OUTSIDE_ARRAY))


def _read_only_copy(array: Array) -> Array:
    result = np.array(array, order="C")
    result.flags.writeable = False
    return result


def coerce(x: Any, declared: Type) -> Tracer:
    """`x` as a tracer, for a parameter or a variable of the `declared` type.

    Python numbers take the declared dtype. An array keeps its own, which the caller then checks.
    """
    dtype = types.dtype_of(declared)
    if isinstance(x, WeakScalar) and dtype is not None and dtype != dtypes.STRING:
        if (constant := constant_of(x)) is not None:
            return coerce(constant.item(), declared)
        converts = _KIND_ORDER.index(x.dtype.kind) <= _KIND_ORDER.index(_number_kind(dtype))
        return asarray(x, dtype if converts else None)
    if dtype is None or isinstance(x, np.ndarray) or holds_tracers(x):
        return asarray(x)
    try:
        return asarray(conversion.convert(x, UnrankedType(dtype), {}))
    except RuleError as error:
        raise trace_error(str(error)) from None


def _number_kind(dtype: DType) -> str:
    """The letter in `_KIND_ORDER` for `dtype`, which may be unsigned or from `ml_dtypes`."""
    if dtypes.is_float(dtype):
        return "f"
    return "i" if dtypes.is_integer(dtype) else dtype.kind


def operand_type(x: Any) -> Any:
    """The dtype of `x`, or the class of a Python number, as `ufunc.resolve_dtypes` takes them."""
    if type(x) in (int, float, complex):
        return type(x)
    if isinstance(x, WeakScalar):
        return _WEAK_OPERAND_TYPES[x.dtype.kind]
    if isinstance(x, np.ndarray | np.generic) and x.dtype in dtypes.NAMES:
        return x.dtype
    return int if isinstance(x, Sym) else asarray(x).dtype


def result_type(*operands: Any) -> DType:
    """The operands' common dtype, by the rules of NumPy 2."""
    kinds = map(operand_type, operands)
    return np.result_type(*(kind if isinstance(kind, np.dtype) else kind() for kind in kinds))


def promote(*operands: Any) -> list[Tracer]:
    """The operands, cast to their common dtype."""
    dtype = result_type(*operands)
    return [asarray(x, dtype) for x in operands]


def copy(x: Tracer) -> Tracer:
    """A tracer with the same elements and a `Memory` of its own. It costs nothing at run time."""
    return Tracer(_distinct_value(x))


def _distinct_value(x: Tracer) -> Value:
    """The value for another array that has the elements of `x`.

    A `GradientTape` tells arrays apart by their values, so under one this adds an identity cast.
    """
    value, scope = x.value, current()
    if scope.trace.open_tapes and value.constant is None and types.is_inexact(value.type):
        return scope.emit(control.CAST, [value], {})[0]
    return value


def view(
    base: Tracer,
    take: Callable[[Tracer], Tracer],
    put: Callable[[Tracer, Tracer], Tracer] | None = None,
) -> Tracer:
    """`take(base)` as a view, which is computed again after a write to `base`.

    `put(base, new)` returns the contents of `base` after `new` is written to the view. Without
    `put`, the view is read-only.
    """
    result = Tracer(take(base).value, base._memory)
    result._view = _View(base, take, put)
    return result


def possible_view(value: Value, base: Tracer) -> Tracer:
    """A tracer for `value`, which in NumPy may be either a view of `base` or a copy."""
    return Tracer(value, None if isinstance(base, WeakScalar) else base._memory)


def mark_possible_aliases(results: Sequence[Any], candidates: Sequence[Any]) -> None:
    """Note that in NumPy each result could be the same array as its candidate.

    A write to either then makes the other stale.
    """
    for pair in zip(results, candidates, strict=True):
        if all(isinstance(x, Tracer) and not is_scalar(x) for x in pair):
            first, second = (x._memory for x in pair)
            first.possible_aliases.append(second)
            second.possible_aliases.append(first)


def emit(kernel: str | Kernel, /, *operands: Any, **attributes: Any) -> Tracer:
    """Add a kernel that has one result at the user's line.

    An attribute of None is left out. A dynamic attribute, such as a shape, may hold `Size`s,
    symbols or traced integers, and then becomes an extra operand.
    """
    definition = registry.lookup(kernel) if isinstance(kernel, str) else kernel
    assert isinstance(definition, Kernel)
    arrays = list(map(asarray, operands))
    inputs = [x.value for x in arrays]
    static_attributes = {}
    # The extra operands must be in the order in which the kernel declares its attributes.
    for name in sorted(attributes, key=[*definition.attributes, *attributes].index):
        setting = attributes[name]
        if not holds_tracers(setting):
            if setting is not None:
                static_attributes[name] = _static_attribute(setting)
        elif name in definition.attributes and definition.attributes[name].dynamic:
            inputs.append(_dynamic_attribute(setting))
        else:
            raise trace_error(f"`{name}` of {definition.name} must be known while tracing")
    (result,) = current().emit(definition, inputs, static_attributes)
    return possible_view(result, arrays[0]) if definition.aliases and arrays else Tracer(result)


def _static_attribute(setting: Any) -> Any:
    """`setting` with tuples for sequences, and Python numbers for NumPy's scalars."""
    if isinstance(setting, list | tuple | range):
        return tuple(map(_static_attribute, setting))
    return setting.item() if isinstance(setting, np.generic) else setting


def _dynamic_attribute(setting: Sequence[Any] | Tracer | Sym) -> Value:
    """The integer operand that holds `setting`. Sizes stay symbolic if all of them can."""
    if not isinstance(setting, list | tuple):
        return asarray(setting).value
    sizes = [dim_of(size) for size in setting]
    if any(dim is UNKNOWN for dim in sizes):
        for size in setting:
            if isinstance(size, Tracer) and not dtypes.is_integer(size.dtype):
                raise trace_error(f"a size or an index must be an integer, not {size.dtype}")
        return asarray(setting, dtypes.I64).value
    if any(isinstance(dim, Sym) for dim in sizes):
        return current().emit_sizes(sizes)
    return current().constant(_read_only_copy(np.array(sizes, dtypes.I64)))


def constant_of(x: Tracer) -> Array | None:
    """The elements of `x`, if it is an array or a number from outside the trace. Else None."""
    return x.value.constant
