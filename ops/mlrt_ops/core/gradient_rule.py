"""Terms stand for values of a program that is being built. An `Emitter` does the building."""

from __future__ import annotations

from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any, Protocol, TypeAlias

import attrs
import numpy as np

from mlrt_ops.core import dims, dtypes, index_expr, types
from mlrt_ops.core.dims import Dim, Shape, Sym
from mlrt_ops.core.dtypes import Array, DType
from mlrt_ops.core.types import RuleError, TensorType, Type


class Emitter(Protocol):
    def emit(self, name: str, operands: Sequence[Term], given: Mapping[str, Any]) -> Term:
        """A list of sizes may be a term, or hold terms and symbols. None is left out."""

    def constant(self, array: Array) -> Term: ...

    def cast(self, term: Term, type: Type) -> Term: ...

    def sizes(self, wanted: Sequence[Dim], scalar: bool = False) -> Term: ...

    def pull(
        self, function: Callable[[Term], Term], x: Term, g: Term
    ) -> Term | SparseCotangent | None:
        """The gradient of `x`, if `g` is that of `function(x)`."""


@attrs.frozen
class SparseCotangent:
    """A gradient that is mostly zeros, as the way to add it to a total. So a loop that reads one
    row in each trip does not pay for all rows in each."""

    add_to: Callable[[Term], Term]


VJPRule: TypeAlias = Callable[..., "Term | SparseCotangent | None"]


@attrs.frozen
class LinearRule:
    """The rule of a kernel that is linear in its floats, so that it is its own forward mode."""

    rule: VJPRule
    summands: Container[int] | None = None  # The operands that are no indices, if some are.

    def __call__(self, at: int, /, *terms: Term, **given: Any) -> Term | SparseCotangent | None:
        return self.rule(at, *terms, **given)


@attrs.frozen
class ZeroGradient:
    """In place of a rule: the gradient is truly zero, wherever there is one."""

    reason: str


@attrs.frozen
class NotDifferentiable:
    """In place of a rule: asking for the gradient is an error, whatever the result's dtype."""

    reason: str
    unless: VJPRule | None = None  # A rule for some cases, which raises for the others.


@attrs.frozen
class CustomVJP:
    """In place of a rule: a user's NumPy function, which gives all the operands' gradients."""

    function: Callable[..., Any]


PIECEWISE_CONSTANT = ZeroGradient("it is constant between its steps")
SHAPE_ONLY = ZeroGradient("it reads only shapes")


def along(axis: int, index: Any) -> tuple[Any, ...]:
    """The key that indexes one axis, whatever the rank."""
    whole = [slice(None)] * (-1 - axis if axis < 0 else axis)
    return (..., index, *whole) if axis < 0 else (*whole, index)


def _binary(name: str, swapped: bool = False) -> Callable[[Term, Any], Term]:
    return lambda a, b: call(name, b, a) if swapped else call(name, a, b)


class Term:
    __slots__ = ("emitter", "handle", "type", "constant", "core")

    def __init__(
        self, emitter: Emitter, handle: Any, type: Type, constant: Array | None = None
    ) -> None:
        self.emitter, self.handle, self.type, self.constant = emitter, handle, type, constant
        self.core = self  # What it was broadcast from.

    @property
    def dtype(self) -> DType:
        if (dtype := types.dtype_of(self.type)) is None:
            raise RuleError(f"its gradient needs to know the dtype of a {self.type}")
        return dtype

    @property
    def is_ranked(self) -> bool:
        return isinstance(self.type, TensorType)

    @property
    def is_complex(self) -> bool:
        return self.dtype.kind == "c"

    @property
    def shape(self) -> Shape:
        if not isinstance(self.type, TensorType):
            raise RuleError(f"its gradient needs to know how many dimensions a {self.type} has")
        return self.type.shape

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def extent(self) -> Shape | Term:
        """Its shape, for an attribute, even if its rank is not known."""
        return self.shape if self.is_ranked else xp.shape(self)

    def number(self, dim: Dim | Term) -> Any:
        """An int, or else a term."""
        return self.emitter.sizes([dim], scalar=True) if isinstance(dim, Sym) else dim

    def length(self, axis: int) -> Any:
        return self.number(self.shape[axis]) if self.is_ranked else xp.shape(self)[axis]

    def count(self) -> Any:
        """The number of elements."""
        size = dims.product(self.shape) if self.is_ranked else dims.UNKNOWN
        return xp.prod(xp.shape(self)) if size is dims.UNKNOWN else self.number(size)

    def like(self, value: Any, dtype: DType | None = None) -> Term:
        """A number or a term, in this one's dtype unless another is given."""
        dtype = self.dtype if dtype is None else dtype
        if isinstance(value, Term):
            return value.astype(dtype)
        return self.emitter.constant(np.array(value, dtype))

    def astype(self, dtype: DType) -> Term:
        own = types.dtype_of(self.type)  # To NumPy, None equals float64.
        return self if own is not None and own == dtype else xp.astype(self, dtype=dtype)

    def reshape(self, shape: Sequence[Dim | Term] | Term) -> Term:
        if isinstance(shape, Term):
            return xp.reshape(self, shape=shape)
        if self.is_ranked:
            return self if tuple(shape) == self.shape else xp.reshape(self, shape=shape)
        ranked = TensorType(self.dtype, (dims.UNKNOWN,) * len(shape))
        return self.emitter.cast(xp.reshape(self, shape=shape), ranked)

    def flat(self) -> Term:
        return self.reshape([self.count()])

    def broadcast_like(self, other: Term) -> Term:
        if self.is_ranked and other.is_ranked and self.shape == other.shape:
            return self
        wide = xp.broadcast_to(self.core, shape=other.extent)
        wide.core = self.core
        return wide

    def conj(self) -> Term:
        return xp.conjugate(self) if self.is_complex else self

    def moveaxis(self, source: int, target: int) -> Term:
        order = list(range(self.rank))
        order.insert(target % self.rank, order.pop(source))
        return self if order == sorted(order) else xp.transpose(self, axes=order)

    @property
    def T(self) -> Term:
        """With its last two axes swapped."""
        return self.moveaxis(-1, -2)

    @property
    def H(self) -> Term:
        return self.T.conj()

    def __getitem__(self, key: Any) -> Term:
        """Basic indexing. The bounds of a slice may be symbols or terms."""
        operands = []

        def bound(number: Any) -> Any:
            if not isinstance(number, Sym | Term):
                return number
            operands.append(self.number(number))
            return index_expr.HOLE

        parts = [
            slice(bound(p.start), bound(p.stop), bound(p.step)) if isinstance(p, slice) else p
            for p in (key if isinstance(key, tuple) else (key,))
        ]
        return xp.getitem(self, *operands, key=index_expr.spell(parts))

    def part(self, axis: int, start: Any = None, stop: Any = None, step: Any = None) -> Term:
        return self[along(axis, slice(start, stop, step))]

    def padded(self, axis: int, before: Any, after: Any) -> Term:
        """With zeros added along one axis."""
        widths = [[0] * self.rank, [0] * self.rank]
        widths[0][axis], widths[1][axis] = before, after
        return xp.pad(self, 0, before=widths[0], after=widths[1])

    def __neg__(self) -> Term:
        return xp.negative(self)

    def __invert__(self) -> Term:
        return xp.logical_not(self)

    __add__, __radd__ = _binary("np.add"), _binary("np.add", True)
    __sub__, __rsub__ = _binary("np.subtract"), _binary("np.subtract", True)
    __mul__, __rmul__ = _binary("np.multiply"), _binary("np.multiply", True)
    __truediv__, __rtruediv__ = _binary("np.divide"), _binary("np.divide", True)
    __floordiv__, __mod__ = _binary("np.floor_divide"), _binary("np.remainder")
    __lt__, __le__ = _binary("np.less"), _binary("np.less_equal")
    __gt__, __ge__ = _binary("np.greater"), _binary("np.greater_equal")
    __and__, __or__ = _binary("np.logical_and"), _binary("np.logical_or")
    __matmul__ = _binary("np.matmul")


def call(name: str, /, *operands: Any, **given: Any) -> Term:
    """Python's numbers take the dtype of the first term that is not boolean."""
    terms = [x for x in operands if isinstance(x, Term)]
    model = next((x for x in terms if types.dtype_of(x.type) != dtypes.BOOL), terms[0])

    def term(x: Any) -> Term:
        if isinstance(x, np.ndarray | np.generic):
            return model.emitter.constant(np.asarray(x))
        return x if isinstance(x, Term) else model.like(x)

    return model.emitter.emit(name, list(map(term, operands)), given)


@attrs.frozen
class _Kernels:
    """Kernels as functions of terms: `xp.linalg.inv(a)` emits `np.linalg.inv`."""

    prefix: str

    def __getattr__(self, name: str) -> _Kernels:
        return _Kernels(f"{self.prefix}.{name}")

    def __call__(self, /, *operands: Any, **given: Any) -> Term:
        return call(self.prefix, *operands, **given)


xp, nn, rt = _Kernels("np"), _Kernels("nn"), _Kernels("mlrt")
