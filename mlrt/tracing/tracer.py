"""The stand-ins for arrays and numbers, and the ways to make them. The package has the guide."""

from __future__ import annotations

import operator
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NoReturn

import attrs
import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from mlrt.api.variables import Variable
from mlrt.ir import control, registry
from mlrt.ir.graph import Value
from mlrt.tracing.errors import asked_by_user, trace_error, user_location
from mlrt.tracing.scope import Scope, current, uncatchable_error
from mlrt.values import conversion
from mlrt_ops.core import dims, dtypes, types
from mlrt_ops.core.dims import UNKNOWN, Dim, Shape, Sym
from mlrt_ops.core.dtypes import Array, DType
from mlrt_ops.core.kernel import Kernel
from mlrt_ops.core.types import RuleError, TensorType, Type, UnrankedType

_PYTHON_TYPES: dict[str, Any] = {"i": int, "f": float, "c": complex, "b": dtypes.BOOL}
_OUTSIDE = "an array from outside the trace"
_COPY_FIRST = "Work on a copy: `x = x.copy()`. For state that outlives a call, use mlrt.Variable."


@attrs.define(eq=False)
class Memory:
    """What NumPy would hold in one buffer."""

    scope: Scope
    owner: str = ""  # Whose it is, unless it is the traced code's own to write to.
    writes: int = 0
    last_write: str = ""
    maybe_same: list[Memory] = attrs.Factory(list)  # It depends on the branch that is taken.

    def note_write(self) -> None:
        place, reached = str(user_location()), [self]
        for memory in reached:
            memory.writes, memory.last_write = memory.writes + 1, place
            reached += [other for other in dict.fromkeys(memory.maybe_same) if other not in reached]


@attrs.define(eq=False)
class _View:
    base: Tracer
    take: Callable[[Tracer], Tracer]
    put: Callable[[Tracer, Tracer], Tracer] | None


class Tracer(NDArrayOperatorsMixin):
    """Stands for an array while a function is traced."""

    __slots__ = ("_value", "_scope", "_memory", "_seen", "_view")

    def __init__(self, value: Value, memory: Memory | None = None) -> None:
        self._value, self._scope = value, current()
        self._memory = memory or Memory(self._scope)
        self._seen = self._memory.writes
        self._view: _View | None = None

    @property
    def value(self) -> Value:
        """What it holds now, as a value of the function that is being recorded."""
        if self._seen == self._memory.writes:
            return current().resolve(self._value, self._scope)
        if self._view is not None:
            return self._view.take(self._view.base).value
        raise trace_error(
            f"this array may share memory with one written to at {self._memory.last_write}",
            "Take a `.copy()` of one of the two before that write.",
        )

    def write(self, new: Tracer) -> None:
        """Replace every element. `new` has the same dtype and shape."""
        memory = self._memory
        if memory.owner:
            raise uncatchable_error(
                f"this writes to {memory.owner}, which a program cannot change", _COPY_FIRST
            )
        if memory.scope is not current():
            self.value  # noqa: B018 - it may have leaked, which is the better message.
            raise uncatchable_error(
                "this writes to an array from outside the branch or loop", _COPY_FIRST
            )
        if self._view is None:
            self.value  # noqa: B018 - it must not be stale.
            self._value = _own_value(new)
            memory.note_write()
            self._seen = memory.writes
        elif self._view.put is None:
            raise trace_error("this writes to a view that cannot be written to", _COPY_FIRST)
        else:
            self._view.base.write(self._view.put(self._view.base, new))

    def rebind(self, value: Value, scope: Scope) -> tuple[Value, Scope]:
        """Stand for an equal value from now on. Gives what it stood for."""
        before = self._value, self._scope
        self._value, self._scope, self._seen = value, scope, self._memory.writes
        return before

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
            self._refuse(
                "the length of this array is not known until the program runs",
                "Use `x.shape[0]` for the size, and mlrt.map to go over the rows.",
            )
        return self.dims[0]

    def __iter__(self) -> Iterator[Tracer]:
        return (self[index] for index in range(len(self)))

    def _refuse(self, problem: str, instead: str) -> NoReturn:
        self.value  # noqa: B018 - it may have leaked, which is the better message.
        raise uncatchable_error(problem, instead)

    def __bool__(self) -> NoReturn:
        self._refuse(
            "Python cannot branch on a traced value, which is not known until the program runs",
            "Use np.where(c, a, b), mlrt.cond(c, then, otherwise) or mlrt.while_loop; "
            "for `and`, `or` and `not`, use &, | and ~.",
        )

    def _as_number(self, *_: object) -> NoReturn:
        self._refuse(
            "this needs a Python number, but a traced value is not known until the program runs",
            "Keep it an array: use `x.astype(...)`, NumPy's functions in place of math's, and "
            "mlrt.while_loop in place of range. To make an array of a traced size, or one to "
            "write traced values to, pass `like=`: np.zeros(n, like=x).",
        )

    __int__ = __index__ = __float__ = __complex__ = item = tolist = _as_number

    def __array__(self, *_: object, **__: object) -> NoReturn:
        self._refuse(
            "a traced value cannot become a NumPy array: it is not known until the program runs",
            "Leave out np.asarray, or pass `like=`: np.asarray([a, b], like=a), "
            "np.asarray(table, like=ids)[ids], np.zeros(n, like=x). "
            "Wrap code that needs real arrays in @mlrt.kernel.",
        )

    def __format__(self, spec: str) -> str:
        return self._as_number() if spec else repr(self)

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        """To the user's code it is what it stands for, so that `isinstance` branches the same."""
        return self._stands_for() if asked_by_user() else type(self)

    def _stands_for(self) -> Any:
        return self.dtype.type if is_scalar(self) and self.dtype != dtypes.STRING else np.ndarray

    def __await__(self) -> Generator[Any, None, Tracer]:
        """So that `async def` code can await an async kernel, as it does when it is not traced."""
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

    if TYPE_CHECKING:  # The table adds these.

        def __array_ufunc__(self, *args: Any, **kwargs: Any) -> Any: ...
        def __getitem__(self, key: Any) -> Tracer: ...
        def __setitem__(self, key: Any, new: Any) -> None: ...


class WeakScalar(Tracer):
    """Stands for a Python number, which takes the dtype of the array that it meets."""

    __slots__ = ()

    def _stands_for(self) -> Any:
        return type(self.dtype.type().item())

    def write(self, new: Tracer) -> None:
        raise trace_error("this writes to a number, which is not an array")

    def _refuse(self, problem: str, instead: str) -> NoReturn:
        fix = " If it is an argument that never changes, bind it with functools.partial."
        super()._refuse(problem, instead + fix * (not isinstance(self, Size)))

    def __str__(self) -> str:
        return repr(self) if isinstance(self, Size) or not asked_by_user() else self._as_number()

    def __format__(self, spec: str) -> str:
        plain = isinstance(self, Size) or not asked_by_user()
        return super().__format__(spec) if plain else self._as_number()


class Size(WeakScalar):
    """A size that is known only at run time. Arithmetic on sizes keeps track of which they are."""

    __slots__ = ("dim",)

    def __init__(self, dim: Sym) -> None:
        super().__init__(Value(TensorType(dtypes.I64, (), (dim,))))
        self.dim = dim

    @property
    def value(self) -> Value:
        scope = current()
        if scope.trace is not self._scope.trace:
            return scope.resolve(self._value, self._scope)  # Which refuses.
        return scope.sizes([self.dim], scalar=True)

    def __repr__(self) -> str:
        return f"<traced size {self.dim}>"


def is_scalar(x: Tracer) -> bool:
    """Whether `x` stands for an immutable scalar, as NumPy's results of no dimensions are."""
    return getattr(x.type, "shape", None) == () and x._memory.owner != "an argument"


def size_of(dim: Dim) -> int | Size:
    if dim is UNKNOWN:
        raise trace_error("this size is too involved to keep track of")
    return dim if isinstance(dim, int) else Size(dim)


def dim_of(size: Any) -> Dim:
    """The dimension that an integer stands for: UNKNOWN if only its run can tell."""
    if isinstance(size, Tracer):
        known = size.type.values if isinstance(size.type, TensorType) and not size.dims else None
        return known[0] if known else UNKNOWN
    return size if isinstance(size, Sym) else operator.index(size)


def holds_tracers(x: Any) -> bool:
    if isinstance(x, list | tuple):
        return any(map(holds_tracers, x))
    return isinstance(x, Tracer | Sym | Variable)


def asarray(x: Any, dtype: Any = None) -> Tracer:
    """`x` itself, if it is a traced array of that dtype. A number that does not fit is refused."""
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
        return Tracer(scope.constant(_frozen(array)))
    return Tracer(scope.constant(scope.trace.snapshot(array)), Memory(scope, _OUTSIDE))


def _frozen(array: Array) -> Array:
    result = np.array(array, order="C")
    result.flags.writeable = False
    return result


def coerce(x: Any, declared: Type) -> Tracer:
    """`x` for a place of this type. Python numbers take its dtype; an array keeps its own."""
    dtype = types.dtype_of(declared)
    if isinstance(x, WeakScalar) and dtype is not None and dtype != dtypes.STRING:
        kinds = ["b", "i", "f", "c"]
        wanted = "f" if dtypes.is_float(dtype) else "i" if dtypes.is_integer(dtype) else dtype.kind
        if (known := constant_of(x)) is not None:
            return coerce(known.item(), declared)
        return asarray(x, dtype if kinds.index(x.dtype.kind) <= kinds.index(wanted) else None)
    if dtype is None or isinstance(x, np.ndarray) or holds_tracers(x):
        return asarray(x)
    try:
        return asarray(conversion.convert(x, UnrankedType(dtype), {}))
    except RuleError as error:
        raise trace_error(str(error)) from None


def operand_type(x: Any) -> Any:
    if type(x) in (int, float, complex):
        return type(x)
    if isinstance(x, WeakScalar):
        return _PYTHON_TYPES[x.dtype.kind]
    if isinstance(x, np.ndarray | np.generic) and x.dtype in dtypes.NAMES:
        return x.dtype
    return int if isinstance(x, Sym) else asarray(x).dtype


def result_type(*operands: Any) -> DType:
    kinds = map(operand_type, operands)
    return np.result_type(*(kind if isinstance(kind, np.dtype) else kind() for kind in kinds))


def promote(*operands: Any) -> list[Tracer]:
    dtype = result_type(*operands)
    return [asarray(x, dtype) for x in operands]


def copy(x: Tracer) -> Tracer:
    """The same elements, in memory of their own. It costs nothing when the program runs."""
    return Tracer(_own_value(x))


def _own_value(x: Tracer) -> Value:
    """For another array with the elements of `x`. A tape tells arrays apart by their values."""
    value, scope = x.value, current()
    if scope.trace.open_tapes and value.constant is None and types.is_inexact(value.type):
        return scope.emit(control.CAST, [value], {})[0]
    return value


def view(
    base: Tracer,
    take: Callable[[Tracer], Tracer],
    put: Callable[[Tracer, Tracer], Tracer] | None = None,
) -> Tracer:
    """`take(base)`, which follows writes to `base`.

    `put(base, new)` gives `base` as it is once the view holds `new`; without it, the view is
    read-only.
    """
    result = Tracer(take(base).value, base._memory)
    result._view = _View(base, take, put)
    return result


def possible_view(value: Value, base: Tracer) -> Tracer:
    return Tracer(value, None if isinstance(base, WeakScalar) else base._memory)


def mark_possible_aliases(results: Sequence[Any], candidates: Sequence[Any]) -> None:
    """In NumPy each result could be its candidate, so a write to one makes the other stale."""
    for pair in zip(results, candidates, strict=True):
        if all(isinstance(x, Tracer) and not is_scalar(x) for x in pair):
            first, second = (x._memory for x in pair)
            first.maybe_same.append(second)
            second.maybe_same.append(first)


def emit(kernel: str | Kernel, /, *operands: Any, **given: Any) -> Tracer:
    definition = registry.lookup(kernel) if isinstance(kernel, str) else kernel
    assert isinstance(definition, Kernel)
    arrays = list(map(asarray, operands))
    inputs = [x.value for x in arrays]
    fixed = {}
    for name in sorted(given, key=[*definition.attributes, *given].index):
        setting = given[name]
        if not holds_tracers(setting):
            if setting is not None:
                fixed[name] = _plain(setting)
        elif name in definition.attributes and definition.attributes[name].dynamic:
            inputs.append(_sizes(setting))
        else:
            raise trace_error(f"`{name}` of {definition.name} must be known while tracing")
    (result,) = current().emit(definition, inputs, fixed)
    return possible_view(result, arrays[0]) if definition.aliases and arrays else Tracer(result)


def _plain(setting: Any) -> Any:
    if isinstance(setting, list | tuple | range):
        return tuple(map(_plain, setting))
    return setting.item() if isinstance(setting, np.generic) else setting


def _sizes(setting: Sequence[Any] | Tracer | Sym) -> Value:
    if not isinstance(setting, list | tuple):
        return asarray(setting).value
    known = [dim_of(size) for size in setting]
    if any(dim is UNKNOWN for dim in known):
        for size in setting:
            if isinstance(size, Tracer) and not dtypes.is_integer(size.dtype):
                raise trace_error(f"a size or an index must be an integer, not {size.dtype}")
        return asarray(setting, dtypes.I64).value
    if any(isinstance(dim, Sym) for dim in known):
        return current().sizes(known)
    return current().constant(_frozen(np.array(known, dtypes.I64)))


def constant_of(x: Tracer) -> Array | None:
    """The elements, if they are those of an array or a number from outside the trace."""
    return x.value.constant
