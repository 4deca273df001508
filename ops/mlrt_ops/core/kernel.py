"""The record that holds every fact about one kernel, and the registry of built-in kernels.

A kernel's operands are its data operands, followed by any integer tensors that supply the values
of dynamic attributes (see `Kernel.dynamic_names`). Rules see only the data operands as operands.
"""

from __future__ import annotations

import enum
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, ParamSpec, TypeAlias

import attrs
import numpy as np

from mlrt_ops.core import dims, dtypes, types
from mlrt_ops.core.attributes import Attributes, Kind, with_defaults
from mlrt_ops.core.axis_maps import AxisMapRule, ConstantKeyRule
from mlrt_ops.core.dims import UNKNOWN, Dim, Shape
from mlrt_ops.core.dtypes import Array, DType
from mlrt_ops.core.gradient_rule import CustomVJP, NotDifferentiable, VJPRule, ZeroGradient
from mlrt_ops.core.scalar_expr import Expr
from mlrt_ops.core.types import TENSOR, RuleError, TensorType, Type, UnrankedType
from mlrt_ops.core.work import Sweep, WorkRule, copies

TypeRule: TypeAlias = Callable[[Sequence[Type], Attributes], tuple[Type, ...]]
Gradient: TypeAlias = VJPRule | ZeroGradient | NotDifferentiable | CustomVJP
# Returns a specialised version of a kernel's `run`, or None if it has none for these arguments.
Specializer: TypeAlias = Callable[..., Callable[..., Any] | None]
# Takes a `Threads` and the operands. Returns the result, or None if `run` suits them better.
Tuned: TypeAlias = Callable[..., Any]


class KernelKind(enum.Enum):
    """How a kernel's result depends on its operands."""

    ELEMENTWISE = enum.auto()  # Each element from the same element of the broadcast operands.
    VIEW = enum.auto()  # The first operand's memory in another shape, order or dtype.
    COPY = enum.auto()  # Elements moved by a fixed pattern: joined, padded or repeated.
    GATHER = enum.auto()  # Elements of the first operand, chosen by the others.
    SCATTER = enum.auto()  # The first operand, with some elements replaced.
    REDUCTION = enum.auto()  # One value for each slice, or for each bin.
    NORMALIZATION = enum.auto()  # Each element scaled by a reduction of its slice.
    SCAN = enum.auto()  # A running total along an axis.
    WINDOW = enum.auto()  # A sliding window: convolution and pooling.
    CONTRACTION = enum.auto()  # Sums of products: matmul and einsum.
    RESAMPLING = enum.auto()  # Interpolation between elements.
    SEARCH = enum.auto()  # Sorting, searching and selecting by value.
    LINEAR_ALGEBRA = enum.auto()  # Matrix decompositions and Fourier transforms.
    CODING = enum.auto()  # Bytes, bits or text, packed or unpacked.
    CREATION = enum.auto()  # A tensor made from attributes and scalars.
    SHAPE = enum.auto()  # The sizes of the operands.
    RANDOM = enum.auto()
    CHECK = enum.auto()  # Fails unless its last operand is true everywhere.
    LIST = enum.auto()  # Makes, changes or reads a tensor list.
    WHOLE_VALUE = enum.auto()  # Takes a tensor, a list or an optional as a whole.
    OPAQUE = enum.auto()  # Nothing is known, as of a user's kernel. No built-in kernel is opaque.


@attrs.frozen
class Effects:
    """What a kernel does besides computing its results."""

    pure: bool = True  # The kernel may be folded, merged or dropped.
    resource: str | None = None  # Kernels that share a resource keep their order and never overlap.
    # Where a kernel that blocks does its waiting. None if the kernel only computes.
    waits_on: Literal["trio", "asyncio", "thread"] | None = None


@attrs.frozen
class Example:
    """A valid call, for the registry-wide tests and for calibration.

    An operand is an array, a tensor list, or a tuple: the shape of a random float32 array.
    """

    operands: tuple[Any, ...]
    attributes: Attributes


def example(*operands: Any, **attributes: Any) -> Example:
    return Example(operands, attributes)


@attrs.frozen(eq=False)
class Kernel:
    """Everything that the compiler and the runtime know about one kernel."""

    name: str

    # What the kernel computes.
    run: Callable[..., Any]  # run(*operands, **attributes), in NumPy. Never writes to an operand.
    type_rule: TypeRule  # Raises `RuleError` for invalid operands or attributes.
    kind: KernelKind = KernelKind.OPAQUE
    arity: tuple[int, int | None] = (1, 1)  # The fewest and the most data operands.
    attributes: Mapping[str, Kind] = attrs.Factory(dict)
    effects: Effects = Effects()
    builtin: bool = True  # A user's kernel runs in its caller's context, and returns a tuple.
    aliases: bool = False  # Whether a result may share memory with an operand or attribute.
    takes_result_type: bool = False  # Whether `run` also takes the inferred type, as `result`.
    # See `mlrt_ops.gradients`. A kernel whose result is never a float needs no gradient.
    gradient: Gradient | None = None
    examples: Sequence[Example] = ()

    # Shapes.
    reads_data: bool = True  # False if only the operands' shapes matter.
    # For a user's kernel: its results' types, with the names that it gives to their sizes.
    declared_results: Sequence[Type] = ()
    # The data operands whose elements, and not only their shapes, may decide the result's shape.
    shape_operands: slice | None = None
    # The operands that `run` also takes as object arrays of dimensions, to fold shape arithmetic.
    symbolic_operands: slice | None = None

    # Axes. Batch-axis analysis rejects a kernel that sets none of these fields.
    axis_map: AxisMapRule | None = None
    reshapes: bool = False  # The result has the first operand's elements, in the same order.
    replicates: bool = False  # The result is the first operand, repeated along some axes.
    # Every element of the result is an element of the first operand. Leaving this out is safe.
    copies_elements: bool = False
    # The attribute that lists a size, a bound or a repeat count for axes of the result. It refers
    # to those in `axes` if the kernel declares that attribute, and otherwise to the last ones.
    size_attribute: str | None = None
    # Gives the key for which a use of the kernel is `x[key]` on its first operand, or None.
    constant_key: ConstantKeyRule | None = None
    # `run` fails for some integer elements, such as a divisor of 0, so no row may be skipped.
    rejects_some_integers: bool = False

    # Cost.
    work: WorkRule = copies
    cost: int | None = None  # Nanoseconds, where the cost does not follow from `work`.
    sweep: Sweep | None = None  # Calibration times the kernel on this grid, besides its examples.

    # Faster implementations. Each must give the same result as `run`, up to rounding.
    # scalar_expr(*exprs, **attributes) builds the expression that fused native code computes.
    scalar_expr: Callable[..., Expr] | None = None
    # lowering(emitter, result_shape, *views, **attributes) emits the kernel as native operations,
    # where `scalar_expr` does not apply. See `mlrt_ops.lowering`.
    lowering: Callable[..., Any] | None = None
    widens_float16: bool = False  # `run` computes on 16-bit floats in float32, and rounds once.
    # tune(constants, **attributes) makes an implementation that uses the intra-op pool.
    # `constants` has the value of each operand, or None if it is not constant.
    tune: Callable[..., Tuned] | None = None
    # prepare(*types, **attributes) makes `run` without the checks that these types make needless.
    prepare: Specializer | None = None
    # in_place(position, *types, **attributes) makes a `run` that writes the result to the operand
    # at `position`, which has the result's type. The other operands may overlap that one.
    in_place: Specializer | None = None
    # identity_operand(*constants) gives the position of an operand that equals the result
    # whenever their types are the same, or None.
    identity_operand: Callable[..., int | None] | None = None

    def dynamic_names(self, count: int, attributes: Attributes) -> list[str]:
        """The names of the attributes that the last of `count` operands supply, in order.

        Operands beyond the maximum of `arity` supply the dynamic attributes that are not
        in `attributes`. Raises `RuleError` if the kernel cannot take `count` operands.
        """
        fewest, most_data = self.arity
        unset = [n for n, kind in self.attributes.items() if kind.dynamic and n not in attributes]
        most = None if most_data is None else most_data + len(unset)
        if count < fewest or (most is not None and count > most):
            raise RuleError(f"takes {_describe_arity(fewest, most)}, got {count}")
        return [] if most_data is None else unset[: max(0, count - most_data)]

    def operands_that_decide_shape(self, count: int, attributes: Attributes) -> Sequence[int]:
        """The positions, among `count` operands, of those whose elements may decide the shape.

        These are `shape_operands` and the operands that supply attributes. The result's
        shape follows from their elements and the shapes of the rest. A listed operand may not
        matter in a particular use: an index of `np.getitem` does not, unless it is a mask or the
        bound of a slice. Then `infer` gives a static shape from static operand shapes.
        """
        data_count = count - len(self.dynamic_names(count, attributes))
        return [*range(data_count)[self.shape_operands or slice(0)], *range(data_count, count)]

    def resolve(
        self, operands: Sequence[Type], attributes: Attributes
    ) -> tuple[Sequence[Type], dict[str, Any]]:
        """The data operands and every attribute, as rules see them.

        An attribute that an operand supplies becomes a tuple of dimensions.
        """
        names = self.dynamic_names(len(operands), attributes)
        data_count = len(operands) - len(names)
        attribute_operands = zip(names, operands[data_count:], strict=True)
        sizes = {name: _sizes_from_type(name, type) for name, type in attribute_operands}
        return operands[:data_count], with_defaults({**attributes, **sizes}, self.attributes)

    @property
    def updates_part(self) -> bool:
        """Whether the result is the first operand with some elements changed, as by a scatter."""
        return self.in_place is not None and not isinstance(self.run, np.ufunc)

    def infer(self, operands: Sequence[Type], attributes: Attributes) -> tuple[Type, ...]:
        """The types of the results. Raises `RuleError` if the call is invalid."""
        data, resolved = self.resolve(operands, attributes)
        results = self.type_rule(data, resolved)
        if self.symbolic_operands is not None and isinstance(results[0], TensorType):
            return (self._fold_values(results[0], data, resolved),)
        return results

    def bind(self, operands: Sequence[Type], attributes: Attributes) -> Callable[..., Any]:
        """Return `run` with its attributes bound, as a function of the operands alone."""
        count = len(operands)
        names = self.dynamic_names(count, attributes)
        fixed = with_defaults({**attributes, **dict.fromkeys(names)}, self.attributes)
        if self.takes_result_type:
            (fixed["result"],) = self.infer(operands, attributes)
        run, data_count = self.run, count - len(names)
        if not names:
            return functools.partial(run, **fixed) if fixed else run

        dynamic = list(enumerate(names, data_count))

        def run_with_sizes(*operands: Array) -> Any:
            resolved = fixed.copy()
            for position, name in dynamic:
                resolved[name] = _sizes_from_array(name, operands[position])
            return run(*operands[:data_count], **resolved)

        return run_with_sizes

    def link(
        self, operands: Sequence[Type], attributes: Attributes, overwritable: Sequence[int] = ()
    ) -> Callable[..., Any]:
        """Return the fastest NumPy implementation that is valid for operands of these types.

        The returned function takes only the operands, and may overwrite those whose positions are
        in `overwritable`.
        """
        return self.specialize(operands, attributes, overwritable) or self.bind(
            operands, attributes
        )

    def specialize(
        self, operands: Sequence[Type], attributes: Attributes, overwritable: Sequence[int] = ()
    ) -> Callable[..., Any] | None:
        """Return the `in_place` implementation if any, else that of `prepare`, else None."""
        specializers: list[Specializer] = []
        if self.in_place is not None:
            specializers += [
                functools.partial(self.in_place, position) for position in overwritable
            ]
        if self.prepare is not None:
            specializers.append(self.prepare)
        if not specializers or not all(isinstance(x, TensorType) for x in operands):
            return None
        data, resolved = self.resolve(operands, attributes)
        if len(data) < len(operands):
            return None
        for specializer in specializers:
            if (run := specializer(*operands, **resolved)) is not None:
                return run
        return None

    def _fold_values(
        self, result: TensorType, operands: Sequence[Type], attributes: Attributes
    ) -> TensorType:
        """`result` with its elements, if it is a small int64 tensor and the operands' are known."""
        size = dims.static_size(result.shape)
        if result.dtype != dtypes.I64 or not types.has_few_elements(size):
            return result
        assert self.symbolic_operands is not None
        symbolic = range(len(operands))[self.symbolic_operands]
        arrays = []
        for index, operand in enumerate(operands):
            if not isinstance(operand, TensorType) or operand.values is None:
                return result
            if index not in symbolic and dims.static_size(operand.values) is None:
                return result
            array = np.array(operand.values, object if index in symbolic else operand.dtype)
            arrays.append(array.reshape(operand.shape))  # type: ignore[arg-type]
        try:
            values = tuple(np.ravel(np.asarray(self.run(*arrays, **attributes), object)))
        except (IndexError, TypeError, ValueError):
            return result  # Symbolic attributes, or an error that the run will report.
        if any(isinstance(value, int) and not -(2**63) <= value < 2**63 for value in values):
            return result
        return attrs.evolve(result, values=values)


def _describe_arity(fewest: int, most: int | None) -> str:
    if most is None:
        return f"at least {fewest} operands"
    if most > fewest:
        return f"{fewest} to {most} operands"
    return "1 operand" if fewest == 1 else f"{fewest} operands"


# The value of a list of sizes whose length is unknown too.
_ANY_LENGTH = object()


def _sizes_from_type(name: str, type: Type) -> object:
    """The value of attribute `name`, from its operand's type: dimensions, or _ANY_LENGTH."""
    dtype = types.dtype_of(type)
    if not types.is_tensor(type) or (dtype is not None and not dtypes.is_integer(dtype)):
        raise RuleError(f"{name} must be a tensor of integers, got {type}")
    if not isinstance(type, TensorType):
        return _ANY_LENGTH
    length = dims.static_size(type.shape)
    if type.rank > 1 or (length or 0) > types.MAX_RANK:
        raise RuleError(f"{name} must be a list of at most {types.MAX_RANK} integers, got {type}")
    if type.values is not None:
        return type.values
    return _ANY_LENGTH if length is None else (UNKNOWN,) * length


def _sizes_from_array(name: str, operand: Array) -> tuple[int, ...]:
    """The value of attribute `name`, from the operand that supplies it at run time."""
    if operand.ndim > 1 or operand.dtype.kind not in "iu" or operand.size > types.MAX_RANK:
        raise RuleError(f"{name} must be a short list of integers, got {types.type_of(operand)}")
    return tuple(operand.tolist()) if operand.ndim else (int(operand),)


def first_dtype(*operands: DType, **attributes: Any) -> DType:
    return operands[0]


def tensor_rule(
    shape: Callable[..., Sequence[Dim] | None], dtype: Callable[..., DType] = first_dtype
) -> TypeRule:
    """The type rule of a kernel from tensors to one tensor.

    `dtype` takes the operands' dtypes, and runs only if all are known. `shape` takes their shapes,
    runs only if all ranks are known, and returns None if the result's rank is not. Both also get
    the attributes, by name.
    """

    def rule(operands: Sequence[Type], attributes: Attributes) -> tuple[Type, ...]:
        operand_dtypes: list[DType] = []
        shapes: list[Shape] = []
        for index, operand in enumerate(operands):
            if not types.is_tensor(operand):
                raise RuleError(f"operand {index} must be a tensor, got {operand}")
            if isinstance(operand, TensorType | UnrankedType):
                operand_dtypes.append(operand.dtype)
            if isinstance(operand, TensorType):
                shapes.append(operand.shape)
        if len(operand_dtypes) < len(operands):
            return (TENSOR,)
        element = dtype(*operand_dtypes, **attributes)
        if len(shapes) < len(operands) or any(v is _ANY_LENGTH for v in attributes.values()):
            return (UnrankedType(element),)
        sizes = shape(*shapes, **attributes)
        return (UnrankedType(element) if sizes is None else TensorType(element, tuple(sizes)),)

    return rule


KERNELS: dict[str, Kernel] = {}  # The built-in kernels, once `mlrt_ops.kernels` is imported.

_Fields = ParamSpec("_Fields")


def _with_registration(constructor: Callable[_Fields, Kernel]) -> Callable[_Fields, Kernel]:
    """Wrap `Kernel` in a function of the same signature, so that mypy checks every field."""

    def define(*args: _Fields.args, **fields: _Fields.kwargs) -> Kernel:
        kernel = constructor(*args, **fields)
        if kernel.name in KERNELS:
            raise ValueError(f"kernel {kernel.name!r} is already defined")
        if kernel.kind is KernelKind.OPAQUE:
            raise ValueError(f"built-in kernel {kernel.name!r} needs a kind")
        KERNELS[kernel.name] = kernel
        return kernel

    return define


# define(name, **fields) makes a built-in kernel, adds it to `KERNELS` and returns it.
define = _with_registration(Kernel)
