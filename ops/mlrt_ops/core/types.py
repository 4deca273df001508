"""The types of values, and their checking: statically (`implies`) and at run time (`check`)."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable
from typing import TypeAlias

import attrs
import numpy as np

from mlrt_ops.core import dims, dtypes
from mlrt_ops.core.device_tensor import DeviceTensor
from mlrt_ops.core.dims import UNKNOWN, Dim, Shape, Sym
from mlrt_ops.core.dtypes import Array, DType

# Limits, so that a malformed file cannot make the compiler do unbounded work.
MAX_RANK = 32
MAX_ELEMENTS = 2**48
MAX_KNOWN_VALUES = 64  # The most elements in `TensorType.values`.
MAX_LIST_DEPTH = 64
_TENSORS = (np.ndarray, np.generic, DeviceTensor)


class RuleError(ValueError):
    """Operands or attributes break an op's rule. The caller adds the location."""


@attrs.frozen(cache_hash=True)
class TensorType:
    """A tensor of known dtype and rank."""

    dtype: DType
    shape: Shape
    # The elements of a small integer tensor, where known, so that shape arithmetic folds.
    values: Shape | None = None

    def __attrs_post_init__(self) -> None:
        if len(self.shape) > MAX_RANK:
            raise RuleError(f"a tensor has {len(self.shape)} dimensions; the limit is {MAX_RANK}")
        size = 1
        for dim in self.shape:
            if isinstance(dim, int):
                size *= dim or 1
                if not 0 < size <= MAX_ELEMENTS:
                    raise RuleError(
                        f"no tensor can have shape {list(self.shape)}: sizes are "
                        "not negative, and the limit is 2**48 elements"
                    )

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> Dim:
        return dims.product(self.shape)

    def __str__(self) -> str:
        sizes = "".join(f"{dim}x" if isinstance(dim, int) else "?x" for dim in self.shape)
        names = [dims.public_name(dim) or "" for dim in self.shape]
        encoding = f", [{', '.join(map(quote, names))}]" if any(names) else ""
        return f"tensor<{sizes}{_name(self.dtype)}{encoding}>"


@attrs.frozen
class UnrankedType:
    """A tensor of known dtype and unknown rank."""

    dtype: DType

    def __str__(self) -> str:
        return f"tensor<*x{_name(self.dtype)}>"


@attrs.frozen
class ListType:
    """A list of tensors, or of lists. At run time it is a `TensorList`."""

    element: Type

    def __attrs_post_init__(self) -> None:
        depth, inner = 1, self.element
        while isinstance(inner, ListType):
            depth, inner = depth + 1, inner.element
        if depth > MAX_LIST_DEPTH:
            raise RuleError(f"lists nest more than {MAX_LIST_DEPTH} deep")

    def __str__(self) -> str:
        return f"!mlrt.list<{self.element}>"


@attrs.frozen
class OptionalType:
    """A tensor or a list, or else None. A call may leave out an input of this type."""

    element: Type

    def __str__(self) -> str:
        return f"!mlrt.optional<{self.element}>"


@attrs.frozen
class NamedType:
    """A type with no parameters. `NAMED_TYPES` lists them."""

    name: str

    def __str__(self) -> str:
        return f"!mlrt.{self.name}"


Type: TypeAlias = TensorType | UnrankedType | ListType | OptionalType | NamedType

TENSOR = NamedType("tensor")  # A tensor of any dtype and shape.
PROMISE = NamedType("promise")
FUTURE = NamedType("future")
HANDLE = NamedType("async_handle")
NAMED_TYPES = {kind.name: kind for kind in (TENSOR, PROMISE, FUTURE, HANDLE)}


class FreshResults(list[Array]):
    """A list of new C-contiguous arrays, which share no memory, so a caller can keep them."""

    __slots__ = ()


class TensorList:
    """An immutable list whose `append` takes constant time, so that loops stay linear.

    Lists that extend one another share storage; each sees only its first `length` items.
    """

    __slots__ = ("_items", "_length", "_append_token", "checked")

    def __init__(self, items: list[Array]) -> None:
        self._items = items
        self._length = len(items)
        self._append_token = [True]  # Whoever pops the token, atomically, may extend `_items`.
        # (type, count): `check` has verified that the first `count` items have this type.
        self.checked: tuple[Type | None, int] = (None, 0)

    def append(self, item: Array) -> TensorList:
        return self.extend((item,))

    def extend(self, items: Iterable[Array]) -> TensorList:
        try:
            self._append_token.pop()
        except IndexError:
            return TensorList([*self.items(), *items])
        self._items.extend(items)
        longer = TensorList(self._items)
        longer.checked = self.checked
        return longer

    def without_last(self) -> TensorList:
        shorter = TensorList(self._items)
        shorter._length, shorter._append_token = self._length - 1, []
        shorter.checked = (self.checked[0], min(self.checked[1], shorter._length))
        return shorter

    def items(self) -> list[Array]:
        return self._items[: self._length]

    @property
    def nbytes(self) -> int:
        return sum(item.nbytes for item in self.items())

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: int) -> Array:
        if not -self._length <= index < self._length:
            raise IndexError(f"index {index} is out of range for a list of {self._length}")
        return self._items[index % self._length]


def _name(dtype: DType) -> str:
    return dtypes.NAMES.get(dtype) or str(dtype)


def quote(text: str) -> str:
    """`text` as an MLIR string literal, with control characters escaped for safe printing."""
    if text.isprintable():
        return json.dumps(text, ensure_ascii=False)
    data = text.encode("utf-8", "replace")
    body = "".join(chr(b) if 32 <= b < 127 and b not in b'"\\' else f"\\{b:02X}" for b in data)
    return f'"{body}"'


def is_tensor(type: Type) -> bool:
    return isinstance(type, TensorType | UnrankedType) or type == TENSOR


def is_inexact(type: Type) -> bool:
    """Whether `type` holds floats or complex numbers, directly or in lists and optionals."""
    dtype = dtype_of(innermost_type(type))
    return dtype is not None and (dtypes.is_float(dtype) or dtype.kind == "c")


def is_data(type: Type) -> bool:
    """Whether values of this type can be inputs and outputs, and travel through futures."""
    return not isinstance(type, NamedType) or type == TENSOR


def dtype_of(type: Type) -> DType | None:
    return type.dtype if isinstance(type, TensorType | UnrankedType) else None


def shape_of(type: Type) -> Shape:
    """The shape of a ranked tensor type, and `()` for any other type."""
    return type.shape if isinstance(type, TensorType) else ()


def innermost_type(type: Type) -> Type:
    """The type inside any nesting of lists and optionals."""
    return innermost_type(type.element) if isinstance(type, ListType | OptionalType) else type


def type_of(value: object) -> Type:
    """The exact type of a run-time value, for messages and for planning."""
    if isinstance(value, _TENSORS):
        return TensorType(value.dtype, value.shape)
    if isinstance(value, TensorList):
        return ListType(type_of(value[0]) if len(value) else TENSOR)
    return NamedType("no_tensor")


def has_few_elements(size: Dim | None) -> bool:
    """Whether a tensor of `size` elements can have `TensorType.values`: it is fixed and small."""
    return type(size) is int and size <= MAX_KNOWN_VALUES


def constant_type(array: Array) -> TensorType:
    """The type of `array`, with its elements if it is a small integer tensor."""
    small = array.dtype.kind in "iu" and array.size <= MAX_KNOWN_VALUES
    return TensorType(array.dtype, array.shape, tuple(array.ravel().tolist()) if small else None)


def map_dims(type: Type, change: Callable[[Sym], Dim]) -> Type:
    """`type` with each symbolic dimension changed, and known values forgotten."""
    if isinstance(type, TensorType):
        return TensorType(
            type.dtype, tuple(dim if isinstance(dim, int) else change(dim) for dim in type.shape)
        )
    if isinstance(type, ListType | OptionalType):
        return attrs.evolve(type, element=map_dims(type.element, change))
    return type


def forget_values(type: Type) -> Type:
    """`type` with the same dtype and dimensions, but without any known values of its elements."""
    return map_dims(type, lambda dim: dim)


def erase_internal_dims(type: Type) -> Type:
    """`type` with the compiler's own size names replaced by UNKNOWN, as in text and bytecode."""
    return map_dims(type, lambda dim: dim if dims.public_name(dim) else UNKNOWN)


def erase_dim_names(type: Type) -> Type:
    """`type` with every symbolic dimension replaced by UNKNOWN."""
    return map_dims(type, lambda _: UNKNOWN)


def implies(actual: Type, declared: Type, sizes: dict[str, Dim] | None = None) -> bool:
    """Whether every value of type `actual` has type `declared`. Raises `RuleError` if none has.

    False means that a run-time check is needed. With `sizes`, the names in `declared` belong to
    another function, and each is bound in `sizes` where it first occurs.
    """
    if isinstance(declared, OptionalType):
        content = actual.element if isinstance(actual, OptionalType) else actual
        return implies(content, declared.element)
    if isinstance(actual, ListType) and isinstance(declared, ListType):
        return implies(actual.element, declared.element)
    if not (is_tensor(actual) and is_tensor(declared)):
        if actual != declared:
            raise RuleError(f"expected {declared}, got {actual}")
        return True
    actual_dtype, declared_dtype = dtype_of(actual), dtype_of(declared)
    if actual_dtype is None or declared_dtype is None:
        return declared_dtype is None
    if actual_dtype != declared_dtype:
        raise RuleError(f"expected {declared}, got {actual}")
    if not (isinstance(actual, TensorType) and isinstance(declared, TensorType)):
        return not isinstance(declared, TensorType)
    if actual.rank != declared.rank:
        raise RuleError(f"expected {declared}, got {actual}")
    proved = True
    for got, wanted in zip(actual.shape, declared.shape, strict=True):
        if wanted is UNKNOWN:
            continue
        if sizes is not None and (name := dims.public_name(wanted)):
            wanted = sizes.setdefault(name, got)
        if dims.differ(got, wanted):
            raise RuleError(f"expected {declared}, got {actual}")
        proved &= dims.same(got, wanted)
    return proved


def refine(actual: Type, declared: Type) -> Type:
    """The type of a value of type `actual` after it has passed a check against `declared`."""
    if isinstance(actual, TensorType) and isinstance(declared, TensorType):
        pairs = zip(actual.shape, declared.shape, strict=True)
        shape = tuple(got if wanted is UNKNOWN else wanted for got, wanted in pairs)
        return TensorType(actual.dtype, shape)
    return actual if implies(actual, declared) else declared


def join_tensors(a: Type, b: Type) -> Type:
    """The most precise type that includes two tensor types of one dtype."""
    if isinstance(a, TensorType) and isinstance(b, TensorType) and a.rank == b.rank:
        pairs = zip(a.shape, b.shape, strict=True)
        return TensorType(a.dtype, tuple(x if x == y else UNKNOWN for x, y in pairs))
    dtype = dtype_of(a)
    return TENSOR if dtype is None or TENSOR in (a, b) else UnrankedType(dtype)


def join(a: Type, b: Type) -> Type:
    """The type of a value that has type `a` or type `b`. Raises `RuleError` if there is none."""
    if isinstance(a, OptionalType) or isinstance(b, OptionalType):
        contents = (x.element if isinstance(x, OptionalType) else x for x in (a, b))
        return OptionalType(erase_dim_names(join(*contents)))
    if isinstance(a, ListType) and isinstance(b, ListType):
        return ListType(join(a.element, b.element))
    if a == b:
        return a
    known_dtypes = {dtype_of(type) for type in (a, b) if type != TENSOR}
    if not (is_tensor(a) and is_tensor(b)) or len(known_dtypes) > 1:
        raise RuleError(f"one branch gives {a} where another gives {b}")
    return join_tensors(a, b)


def check(value: object, declared: Type, sizes: dict[str, int]) -> None:
    """Raise `RuleError` unless `value` has type `declared`.

    Each named size is bound in `sizes` where it first occurs, and must agree from then on.
    """
    if isinstance(declared, OptionalType):
        return None if value is None else check(value, declared.element, {})
    if isinstance(declared, ListType) and isinstance(value, TensorList):
        element, count = value.checked
        for index in range(count if element == declared.element else 0, len(value)):
            check(value[index], declared.element, {})
        value.checked = (declared.element, len(value))
        return
    if not is_data(declared):
        return
    if isinstance(value, _TENSORS):
        if isinstance(declared, NamedType):
            return
        if not isinstance(declared, ListType) and value.dtype == declared.dtype:
            if isinstance(declared, UnrankedType) or value.shape == declared.shape:
                return
            if value.ndim == declared.rank and _check_sizes(value.shape, declared, sizes):
                return
    raise RuleError(f"expected {declared}, got {type_of(value)}")


def _check_sizes(shape: tuple[int, ...], declared: TensorType, sizes: dict[str, int]) -> bool:
    """Whether `shape` has the fixed sizes of `declared`. Binds and checks its named sizes too."""
    for axis, (got, wanted) in enumerate(zip(shape, declared.shape, strict=True)):
        if isinstance(wanted, int):
            if got != wanted:
                return False
        elif (name := wanted.name) and sizes.setdefault(name, got) != got:
            raise RuleError(
                f"dimension {axis} of shape {list(shape)} is {got}, but it is "
                f"named {quote(name)}, which is {sizes[name]} elsewhere"
            )
    return True
