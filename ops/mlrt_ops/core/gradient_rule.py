"""What a kernel's `gradient` field may hold, and the `Term`s that VJP rules are written in.

A VJP rule is called as `rule(position, g, y, *operands, **attributes)`, where `y` is the kernel's
result and `g` is the cotangent of `y`. The rule builds the cotangent of the operand at `position`
from other kernels, or returns None for zero. The caller converts that to the operand's dtype.

A rule must be linear in `g`, because forward mode is computed as its transpose. The cotangent of a
complex number is the gradient by its real part plus `1j` times the gradient by its imaginary part.

Rules reach the program only through an `Emitter`, so kernels need not import the IR.
"""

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
    """Adds ops to the program that is being built."""

    def emit(self, name: str, operands: Sequence[Term], attributes: Mapping[str, Any]) -> Term:
        """Call the kernel of this name. Attributes that are None are left out.

        An attribute that lists sizes may be a term, or may contain terms and symbols.
        """

    def constant(self, array: Array) -> Term: ...

    def cast(self, term: Term, type: Type) -> Term:
        """Return `term`, asserted to have the dtype, the rank and the fixed sizes of `type`."""

    def sizes(self, shape: Sequence[Dim], scalar: bool = False) -> Term:
        """The run-time values of these sizes as an int64 vector, or of one size as a `scalar`."""


@attrs.frozen
class SparseCotangent:
    """A cotangent that is mostly zeros, as a function that adds it to a dense total.

    A loop that reads one row in each trip then does not pay for all rows in each trip.
    """

    add_to: Callable[[Term], Term]


@attrs.frozen
class CompositeVJP:
    """A rule's request to differentiate an equivalent of the kernel, made of simpler kernels.

    The caller computes the VJP of `function` at `operand`, applied to `cotangent`.
    """

    function: Callable[[Term], Term]
    operand: Term
    cotangent: Term


RuleResult: TypeAlias = "Term | SparseCotangent | CompositeVJP | None"
VJPRule: TypeAlias = Callable[..., RuleResult]


@attrs.frozen
class LinearRule:
    """The VJP rule of a kernel that is linear in its float operands, and so is its own JVP."""

    rule: VJPRule
    # The positions of the float operands, if there are others such as indices.
    linear_operands: Container[int] | None = None

    def __call__(self, position: int, /, *terms: Term, **attributes: Any) -> RuleResult:
        return self.rule(position, *terms, **attributes)


@attrs.frozen
class ZeroGradient:
    """Marks a kernel whose derivative is zero wherever it exists, so that it needs no rule."""

    reason: str


@attrs.frozen
class NotDifferentiable:
    """Marks a kernel that it is an error to differentiate through, whatever its dtype."""

    reason: str
    unless: VJPRule | None = None  # A rule for some cases, which raises for the others.


@attrs.frozen
class CustomVJP:
    """A user's VJP, written in NumPy, which returns the cotangents of all operands at once."""

    function: Callable[..., Any]


PIECEWISE_CONSTANT = ZeroGradient("it is constant between its steps")
SHAPE_ONLY = ZeroGradient("it reads only shapes")


def axis_index(axis: int, index: Any) -> tuple[Any, ...]:
    """The index expression that applies `index` to one axis, whatever the rank."""
    if axis < 0:
        return (..., index, *[slice(None)] * (-1 - axis))
    return (*[slice(None)] * axis, index)


def _operator(name: str, reflected: bool = False) -> Callable[[Term, Any], Term]:
    return lambda a, b: call_kernel(name, b, a) if reflected else call_kernel(name, a, b)


class Term:
    """A value of the program that is being built. Its operators and methods emit ops.

    Attributes:
        emitter: Where operations on this term are emitted.
        handle: The emitter's own reference to the value.
        type: The value's type.
        constant: The value's contents, if they are known while tracing.
        unbroadcast: The term that `broadcast_like` made this one from, or else this term. Rules
            use it to keep a uniform cotangent small for as long as they can.
    """

    __slots__ = ("emitter", "handle", "type", "constant", "unbroadcast")

    def __init__(
        self, emitter: Emitter, handle: Any, type: Type, constant: Array | None = None
    ) -> None:
        self.emitter, self.handle, self.type, self.constant = emitter, handle, type, constant
        self.unbroadcast = self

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
    def is_broadcast(self) -> bool:
        return self.unbroadcast is not self

    @property
    def is_uniform(self) -> bool:
        """Whether this is known to be a scalar, or a broadcast of one."""
        return self.unbroadcast.is_ranked and self.unbroadcast.rank == 0

    @property
    def shape(self) -> Shape:
        if not isinstance(self.type, TensorType):
            raise RuleError(f"its gradient needs to know how many dimensions a {self.type} has")
        return self.type.shape

    @property
    def rank(self) -> int:
        return len(self.shape)

    def shape_attribute(self) -> Shape | Term:
        """The shape, to pass as an attribute. If the rank is unknown, it is read at run time."""
        return self.shape if self.is_ranked else xp.shape(self)

    def dim_value(self, dim: Dim | Term) -> Any:
        """Turn a symbolic size into a scalar term. An int or a term is returned as it is."""
        return self.emitter.sizes([dim], scalar=True) if isinstance(dim, Sym) else dim

    def length(self, axis: int) -> Any:
        """The size of an axis: an int if it is fixed, and otherwise a scalar term."""
        return self.dim_value(self.shape[axis]) if self.is_ranked else xp.shape(self)[axis]

    def size(self) -> Any:
        """The number of elements: an int if it is fixed, and otherwise a scalar term."""
        size = dims.product(self.shape) if self.is_ranked else dims.UNKNOWN
        return xp.prod(xp.shape(self)) if size is dims.UNKNOWN else self.dim_value(size)

    def coerce(self, value: Any, dtype: DType | None = None) -> Term:
        """Convert a number, an array or a term to a term of `dtype`, by default this term's."""
        dtype = self.dtype if dtype is None else dtype
        if isinstance(value, Term):
            return value.astype(dtype)
        return self.emitter.constant(np.array(value, dtype))

    def astype(self, dtype: DType) -> Term:
        current = types.dtype_of(self.type)
        if current is not None and current == dtype:  # To NumPy, None equals float64.
            return self
        return xp.astype(self, dtype=dtype)

    def reshape(self, shape: Sequence[Dim | Term] | Term) -> Term:
        if isinstance(shape, Term):
            return xp.reshape(self, shape=shape)
        if self.is_ranked:
            return self if tuple(shape) == self.shape else xp.reshape(self, shape=shape)
        ranked = TensorType(self.dtype, (dims.UNKNOWN,) * len(shape))
        return self.emitter.cast(xp.reshape(self, shape=shape), ranked)

    def ravel(self) -> Term:
        return self.reshape([self.size()])

    def broadcast_like(self, other: Term) -> Term:
        """Broadcast this term to the shape of `other`. `unbroadcast` keeps the original."""
        if self.is_ranked and other.is_ranked and self.shape == other.shape:
            return self
        result = xp.broadcast_to(self.unbroadcast, shape=other.shape_attribute())
        result.unbroadcast = self.unbroadcast
        return result

    def conj(self) -> Term:
        return xp.conjugate(self) if self.is_complex else self

    def moveaxis(self, source: int, target: int) -> Term:
        order = list(range(self.rank))
        order.insert(target % self.rank, order.pop(source))
        return self if order == sorted(order) else xp.transpose(self, axes=order)

    @property
    def T(self) -> Term:
        """The matrix transpose, which swaps the last two axes."""
        return self.moveaxis(-1, -2)

    @property
    def H(self) -> Term:
        """The conjugate transpose."""
        return self.T.conj()

    def __getitem__(self, key: Any) -> Term:
        """Basic indexing. The bounds of a slice may be symbols or terms."""
        operands = []

        def static_bound(bound: Any) -> Any:
            """Move a bound that is known only at run time to the operands."""
            if not isinstance(bound, Sym | Term):
                return bound
            operands.append(self.dim_value(bound))
            return index_expr.HOLE

        parts = []
        for part in key if isinstance(key, tuple) else (key,):
            if isinstance(part, slice):
                part = slice(*map(static_bound, (part.start, part.stop, part.step)))
            parts.append(part)
        return xp.getitem(self, *operands, key=index_expr.format_key(parts))

    def slice_axis(self, axis: int, start: Any = None, stop: Any = None, step: Any = None) -> Term:
        return self[axis_index(axis, slice(start, stop, step))]

    def pad_axis(self, axis: int, before: Any, after: Any) -> Term:
        """Pad one axis with zeros."""
        all_before, all_after = [0] * self.rank, [0] * self.rank
        all_before[axis], all_after[axis] = before, after
        return xp.pad(self, 0, before=all_before, after=all_after)

    def __neg__(self) -> Term:
        return xp.negative(self)

    def __invert__(self) -> Term:
        return xp.logical_not(self)

    __add__, __radd__ = _operator("np.add"), _operator("np.add", reflected=True)
    __sub__, __rsub__ = _operator("np.subtract"), _operator("np.subtract", reflected=True)
    __mul__, __rmul__ = _operator("np.multiply"), _operator("np.multiply", reflected=True)
    __truediv__, __rtruediv__ = _operator("np.divide"), _operator("np.divide", reflected=True)
    __floordiv__, __mod__ = _operator("np.floor_divide"), _operator("np.remainder")
    __lt__, __le__ = _operator("np.less"), _operator("np.less_equal")
    __gt__, __ge__ = _operator("np.greater"), _operator("np.greater_equal")
    __and__, __or__ = _operator("np.logical_and"), _operator("np.logical_or")
    __matmul__ = _operator("np.matmul")


def call_kernel(name: str, /, *operands: Any, **attributes: Any) -> Term:
    """Emit a kernel on terms, arrays and numbers, of which at least one must be a term.

    Python numbers take the dtype of the first term that is not boolean.
    """
    terms = [x for x in operands if isinstance(x, Term)]
    reference = next((x for x in terms if types.dtype_of(x.type) != dtypes.BOOL), terms[0])

    def as_term(x: Any) -> Term:
        if isinstance(x, np.ndarray | np.generic):
            return reference.emitter.constant(np.asarray(x))
        return x if isinstance(x, Term) else reference.coerce(x)

    return reference.emitter.emit(name, list(map(as_term, operands)), attributes)


@attrs.frozen
class _KernelNamespace:
    """Kernels as functions of terms: `xp.linalg.inv(a)` emits `np.linalg.inv`."""

    prefix: str

    def __getattr__(self, name: str) -> _KernelNamespace:
        return _KernelNamespace(f"{self.prefix}.{name}")

    def __call__(self, /, *operands: Any, **attributes: Any) -> Term:
        return call_kernel(self.prefix, *operands, **attributes)


xp, nn, rt = _KernelNamespace("np"), _KernelNamespace("nn"), _KernelNamespace("mlrt")
