"""The record that holds every fact about one kernel, and the registry of them."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

import attrs
import numpy as np

from mlrt_ops.core import dims, dtypes, types
from mlrt_ops.core.attributes import Attributes, Kind, with_defaults
from mlrt_ops.core.dims import UNKNOWN, Dim, Shape
from mlrt_ops.core.dtypes import Array, DType
from mlrt_ops.core.types import TENSOR, RuleError, TensorType, Type, UnrankedType
from mlrt_ops.core.work import WorkRule, copies

if TYPE_CHECKING:
    from mlrt_ops.core.gradient_rule import CustomVJP, NotDifferentiable, VJPRule, ZeroGradient
    from mlrt_ops.core.scalar_expr import Expr

TypeRule: TypeAlias = Callable[[Sequence[Type], Attributes], tuple[Type, ...]]
# Takes a threads and the operands. Gives None where the plain implementation is the better one.
Tuned: TypeAlias = Callable[..., Any]


@attrs.frozen
class Effects:
    """What a kernel does besides computing its results."""

    pure: bool = True  # It may be folded, merged or dropped.
    resource: str | None = None  # Kernels that share one keep their order, and never overlap.
    waits_on: Literal["trio", "asyncio", "thread"] | None = None  # Where it waits, if it does.


@attrs.frozen
class Example:
    """Operands (arrays, or shapes of random float32) for the registry-wide tests."""

    operands: tuple[Any, ...]
    attributes: Attributes


def example(*operands: Any, **attributes: Any) -> Example:
    return Example(operands, attributes)


@attrs.frozen(eq=False, kw_only=True)
class Kernel:
    name: str
    run: Callable[..., Any]  # run(*operands, **attributes); never writes to an operand.
    rule: TypeRule
    arity: tuple[int, int | None] = (1, 1)  # Fewest and most operands.
    attributes: Mapping[str, Kind] = attrs.Factory(dict)
    work: WorkRule = copies
    cost: int | None = None  # Nanoseconds, where the cost does not follow from `work`.
    effects: Effects = Effects()
    builtin: bool = True  # A user's kernel runs in its caller's context, and returns a tuple.
    aliases: bool = False  # Whether a result may share memory with an operand or attribute.
    typed: bool = False  # Whether `run` also takes `result`, its result's inferred type.
    reads_data: bool = True  # False if only the operands' shapes matter.
    # The operands that `run` also takes as object arrays of dimensions, to fold shape arithmetic.
    symbolic: slice | None = None
    formula: Callable[..., Expr] | None = None  # Its meaning in fused native code.
    widens: bool = False  # Whether it computes on 16-bit floats in float32, and rounds once.
    # tune(constants, **attributes) makes a faster implementation; None marks a variable operand.
    tune: Callable[..., Tuned] | None = None
    # prepare(*types, **attributes) gives `run` without the work that these types settle, or None.
    prepare: Callable[..., Callable[..., Any] | None] | None = None
    # overwrite(position, *types, **attributes) likewise gives a form that leaves the result in
    # that operand, which has the result's type. The other operands may overlap it.
    overwrite: Callable[..., Callable[..., Any] | None] | None = None
    # forwards(*constants) gives the position of an operand that is the result, if their types
    # are the same; or None. None marks a variable operand.
    forwards: Callable[..., int | None] | None = None
    # See `mlrt_ops.gradients`. A kernel that gives no floats needs none.
    gradient: VJPRule | ZeroGradient | NotDifferentiable | CustomVJP | None = None
    examples: Sequence[Example] = ()

    def dynamic_names(self, count: int, given: Attributes) -> list[str]:
        """The attributes that the last of `count` operands stand in for."""
        low, high = self.arity
        unset = [n for n, kind in self.attributes.items() if kind.dynamic and n not in given]
        most = None if high is None else high + len(unset)
        if count < low or (most is not None and count > most):
            span = f"at least {low}" if most is None else f"{low} to {most}" if most > low else low
            raise RuleError(f"takes {span} operand{'s' * (span != 1)}, got {count}")
        return [] if high is None else unset[: max(0, count - high)]

    def resolve(
        self, operands: Sequence[Type], given: Attributes
    ) -> tuple[Sequence[Type], dict[str, Any]]:
        """The data operands and all attributes, as rules see them."""
        names = self.dynamic_names(len(operands), given)
        split = len(operands) - len(names)
        sizes = {n: _sizes(n, type) for n, type in zip(names, operands[split:], strict=True)}
        return operands[:split], with_defaults({**given, **sizes}, self.attributes)

    def infer(self, operands: Sequence[Type], given: Attributes) -> tuple[Type, ...]:
        data, attributes = self.resolve(operands, given)
        results = self.rule(data, attributes)
        if self.symbolic is not None and isinstance(results[0], TensorType):
            return (self._with_values(results[0], data, attributes),)
        return results

    def bind(self, operands: Sequence[Type], given: Attributes) -> Callable[..., Any]:
        """The implementation as a function of its operands alone."""
        count = len(operands)
        names = self.dynamic_names(count, given)
        fixed = with_defaults({**given, **dict.fromkeys(names)}, self.attributes)
        if self.typed:
            (fixed["result"],) = self.infer(operands, given)
        run, split = self.run, count - len(names)
        if not names:
            return functools.partial(run, **fixed) if fixed else run

        def with_sizes(*operands: Array) -> Any:
            sizes = {n: _read_sizes(n, x) for n, x in zip(names, operands[split:], strict=True)}
            return run(*operands[:split], **(fixed | sizes))

        return with_sizes

    def link(
        self, operands: Sequence[Type], given: Attributes, spare: Sequence[int] = ()
    ) -> Callable[..., Any]:
        """As `bind`, but only for operands of these types. It may write to those in `spare`."""
        return self.specialize(operands, given, spare) or self.bind(operands, given)

    def specialize(
        self, operands: Sequence[Type], given: Attributes, spare: Sequence[int] = ()
    ) -> Callable[..., Any] | None:
        makers = [functools.partial(self.overwrite, at) for at in spare] if self.overwrite else []
        if (makers or self.prepare) and all(isinstance(x, TensorType) for x in operands):
            data, attributes = self.resolve(operands, given)
            for make in filter(None, [*makers, self.prepare] if len(data) == len(operands) else []):
                if (run := make(*operands, **attributes)) is not None:
                    return run
        return None

    def _with_values(
        self, result: TensorType, operands: Sequence[Type], attributes: Attributes
    ) -> TensorType:
        size = dims.static_size(result.shape)
        if result.dtype != dtypes.I64 or size is None or size > types.MAX_KNOWN_VALUES:
            return result
        assert self.symbolic is not None
        loose = range(len(operands))[self.symbolic]
        arrays = []
        for index, operand in enumerate(operands):
            if not isinstance(operand, TensorType) or operand.values is None:
                return result
            if index not in loose and dims.static_size(operand.values) is None:
                return result
            array = np.array(operand.values, object if index in loose else operand.dtype)
            arrays.append(array.reshape(operand.shape))  # type: ignore[arg-type]
        try:
            values = tuple(np.ravel(np.asarray(self.run(*arrays, **attributes), object)))
        except (IndexError, TypeError, ValueError):
            return result  # Symbolic attributes, or an error that the run will report.
        if any(isinstance(value, int) and not -(2**63) <= value < 2**63 for value in values):
            return result
        return attrs.evolve(result, values=values)


# Stands for a list of sizes when even its length is unknown.
_ANY_LENGTH = object()


def _sizes(name: str, type: Type) -> object:
    dtype = types.dtype_of(type)
    ranked = isinstance(type, TensorType)
    if not types.is_tensor(type) or (dtype is not None and not dtypes.is_integer(dtype)):
        raise RuleError(f"{name} must be a tensor of integers, got {type}")
    if not ranked:
        return _ANY_LENGTH
    assert isinstance(type, TensorType)
    length = dims.static_size(type.shape)
    if type.rank > 1 or (length or 0) > types.MAX_RANK:
        raise RuleError(f"{name} must be a list of at most {types.MAX_RANK} integers, got {type}")
    if type.values is not None:
        return type.values
    return _ANY_LENGTH if length is None else (UNKNOWN,) * length


def _read_sizes(name: str, operand: Array) -> tuple[int, ...]:
    if operand.ndim > 1 or operand.dtype.kind not in "iu" or operand.size > types.MAX_RANK:
        raise RuleError(f"{name} must be a short list of integers, got {types.type_of(operand)}")
    return tuple(operand.tolist()) if operand.ndim else (int(operand),)


def first_dtype(*operands: DType, **attributes: Any) -> DType:
    return operands[0]


def tensor_rule(
    shape: Callable[..., Sequence[Dim] | None], dtype: Callable[..., DType] = first_dtype
) -> TypeRule:
    """The rule of a kernel from tensors to one tensor. Each half runs when enough is known.

    `shape` takes the operands' shapes and gives None for an unknown rank; `dtype` takes their
    dtypes. Both also get the attributes, by name.
    """

    def rule(operands: Sequence[Type], attributes: Attributes) -> tuple[Type, ...]:
        known: list[DType] = []
        shapes: list[Shape] = []
        for index, operand in enumerate(operands):
            if not types.is_tensor(operand):
                raise RuleError(f"operand {index} must be a tensor, got {operand}")
            if isinstance(operand, TensorType | UnrankedType):
                known.append(operand.dtype)
            if isinstance(operand, TensorType):
                shapes.append(operand.shape)
        if len(known) < len(operands):
            return (TENSOR,)
        element = dtype(*known, **attributes)
        if len(shapes) < len(operands) or any(v is _ANY_LENGTH for v in attributes.values()):
            return (UnrankedType(element),)
        sizes = shape(*shapes, **attributes)
        return (UnrankedType(element) if sizes is None else TensorType(element, tuple(sizes)),)

    return rule


KERNELS: dict[str, Kernel] = {}


def define(name: str, **facts: Any) -> Kernel:
    KERNELS[name] = Kernel(name=name, **facts)
    return KERNELS[name]
