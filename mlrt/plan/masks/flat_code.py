"""A region's ops with its calls inlined and its equal sizes tied, divided into prelude and body."""

from __future__ import annotations

import enum
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import attrs

from mlrt.errors import ProgramError
from mlrt.ir import control, dim_labels
from mlrt.ir.builder import Builder
from mlrt.ir.graph import Op, Signature, Value
from mlrt.plan.linear_code import ModuleCode
from mlrt.plan.masks import one_hot
from mlrt.plan.native_region import NativeRegion
from mlrt_ops.core import dims, dtypes, types
from mlrt_ops.core.attributes import with_defaults
from mlrt_ops.core.dims import UNKNOWN, Dim, Shape, Sym
from mlrt_ops.core.dtypes import DType
from mlrt_ops.core.kernel import Kernel, KernelKind
from mlrt_ops.core.types import RuleError, TensorType
from mlrt_ops.kernels.checks import ENSURE
from mlrt_ops.kernels.layout import RESHAPE

_HEAVY = (KernelKind.CONTRACTION, KernelKind.WINDOW, KernelKind.NORMALIZATION)
# Sizes for examples, which no table is shorter than, or which no slice of an input is as long as.
_SMALL_SIZES, _LARGE_SIZES = (5, 7, 11, 13, 17, 19), (10007, 10009, 10037, 10039, 10061, 10067)


class CannotSkip(Exception):
    """Every position has to be computed, for `reason`."""

    def __init__(self, reason: str, op: Op | None = None) -> None:
        self.reason = f"{op.name} at {op.location} {reason}" if op else reason


class Part(enum.IntEnum):
    """What a value follows from. An op's result is in the last part that any operand is in."""

    CONSTANT = enum.auto()
    SIZES = enum.auto()
    INPUTS = enum.auto()  # Light work on the inputs' elements. With SIZES, this is the prelude.
    BODY = enum.auto()


def type_of(value: Value) -> TensorType:
    assert isinstance(value.type, TensorType)
    return value.type


def kernel_of(op: Op) -> Kernel:
    assert isinstance(op.definition, Kernel)
    return op.definition


def attributes_of(op: Op) -> dict[str, Any]:
    """Return every attribute, with its default or the value that an operand gives it."""
    return kernel_of(op).resolve(op.operand_types, op.attributes)[1]


def data_operands(op: Op) -> Sequence[Value]:
    return op.operands[: len(kernel_of(op).resolve(op.operand_types, op.attributes)[0])]


def known_elements(value: Value) -> Shape | None:
    """Return the elements of a small integer tensor, if they follow from sizes."""
    elements = type_of(value).values
    return None if elements is None or UNKNOWN in elements else elements


def concrete(shape: Sequence[Dim], sizes: Mapping[str, int]) -> tuple[int, ...]:
    """Return `shape` for these sizes. Raises `CannotSkip` if it has any other."""
    result: Any = tuple(dims.substitute(dim, sizes) for dim in shape)
    if UNKNOWN in result:
        raise CannotSkip("it has a size that cannot be told from its inputs' shapes")
    return result  # type: ignore[no-any-return]


def tie_sizes(
    inputs: Sequence[Value], layouts: Sequence[tuple[DType, Sequence[int]]]
) -> tuple[tuple[TensorType, ...], dict[str, int]]:
    """Return a type for each input, and the size of each symbol in them.

    Open sizes share a symbol if they are equal, and have the same label or the same axis. A size of
    1 stays a number, since it may broadcast.
    """
    symbols: dict[object, str] = {}
    sizes: dict[str, int] = {}
    tied = []
    for value, (dtype, actual) in zip(inputs, layouts, strict=True):
        shape: list[Dim] = list(actual)
        declared = (
            value.type.shape if isinstance(value.type, TensorType) else [UNKNOWN] * len(shape)
        )
        for axis, (dim, size) in enumerate(zip(declared, actual, strict=True)):
            if isinstance(dim, Sym) and size > 1:
                by_axis, by_label = (axis, size), (dim_labels.label_of(dim) or axis, size)
                name = symbols.get(by_label) or symbols.get(by_axis) or f"size{len(sizes)}"
                symbols.setdefault(by_axis, name)
                symbols[by_label], sizes[name], shape[axis] = name, size, dims.symbol(name)
        tied.append(TensorType(dtype, tuple(shape)))
    return tuple(tied), sizes


@attrs.frozen(eq=False)
class FlatCode:
    """Built-in kernels on tensors of known rank, in one sequence."""

    inputs: Sequence[Value]
    ops: Sequence[Op]
    outputs: Sequence[Value]
    parts: Mapping[Value, Part]
    originals: Mapping[Op, Op]  # The module's op that each one is a copy of.
    guessed: Sequence[Op]  # Those whose results' sizes are guesses.
    # The first op that could not be followed. `ops` may then end before it, with no `outputs`.
    refusal: CannotSkip | None

    @property
    def body(self) -> list[Op]:
        return [op for op in self.ops if self.parts[op.results[0]] is Part.BODY]

    def is_body(self, value: Value) -> bool:
        return self.parts[value] is Part.BODY

    def check_guesses(self, sizes: Mapping[str, int]) -> None:
        """Raise `CannotSkip` unless the guessed sizes are right for these."""
        for op in self.guessed:
            if _example_shape(op, sizes) != _example(op.results[0], sizes).shape:
                raise CannotSkip("has a shape that cannot be followed", op)

    def inputs_of(self, values: Sequence[Value]) -> list[int]:
        """Return the positions of the inputs from whose elements `values` are computed."""
        reached = set(values)
        for op in reversed(self.ops):
            if op.results[0] in reached and self.parts[op.results[0]] >= Part.INPUTS:
                reached.update(op.operands)
        return [position for position, value in enumerate(self.inputs) if value in reached]


def flatten(region: NativeRegion, input_types: Sequence[TensorType]) -> FlatCode:
    """Return the flat code of `region`, for inputs of these types."""
    flattener = _Flattener(region.code, input_types)
    outputs = []
    try:
        inputs = dict(zip(region.inputs, flattener.inputs, strict=True))
        outputs = flattener.inline(*region.program_order(), inputs, region.outputs)
    except CannotSkip as error:
        flattener.refusal = flattener.refusal or CannotSkip(error.reason)
    return FlatCode(
        flattener.inputs,
        flattener.ops,
        outputs,
        flattener.parts,
        flattener.originals,
        flattener.guessed,
        flattener.refusal,
    )


class _Flattener:
    def __init__(self, code: ModuleCode, input_types: Sequence[TensorType]) -> None:
        self._code, self._builder = code, Builder(Signature("", (), ()), {})
        self.inputs = list(map(self._builder.parameter, input_types))
        self._symbols = list(self._builder.sources)
        pairs = zip(self.inputs, input_types, strict=True)
        self._vectors = {value for value, x in pairs if holds_vectors(x.dtype, x.shape)}
        self.guessed: list[Op] = []
        self.refusal: CannotSkip | None = None
        self.ops: list[Op] = []
        self.parts = dict.fromkeys(self.inputs, Part.INPUTS)
        self.originals: dict[Op, Op] = {}

    def inline(
        self,
        ops: Sequence[Op],
        source: Callable[[Value], Value],
        copies: dict[Value, Value],
        outputs: Sequence[Value],
    ) -> list[Value]:
        """Append copies of `ops`, and return those of `outputs`. `copies` has their inputs'."""

        def copy_of(value: Value) -> Value:
            if (
                value := source(value)
            ) not in copies:  # A cluster's constants are not among its ops.
                assert value.op is not None
                copies[value] = self._copy(value.op, [])
            return copies[value]

        for op in ops:
            operands = list(map(copy_of, op.operands))
            if op.definition is control.CALL:
                callee = self._code.module.functions[op.attributes["callee"].name]
                arguments = dict(zip(callee.params, operands, strict=True))
                results = self.inline(*self._code.program_order(callee), arguments, callee.returns)
            elif op.definition is control.CAST:  # The region's own plan has checked the type.
                results = operands
            elif op.definition is control.READ_VARIABLE:  # Go on, to see if there is a mask at all.
                self.refusal = self.refusal or CannotSkip("gives values that may change", op)
                results = [self._builder.parameter(types.erase_dim_names(op.results[0].type))]
                self.parts[results[0]] = Part.CONSTANT
            else:
                results = [self._copy(op, operands)]
            copies.update(zip(op.results, results, strict=True))
        return list(map(copy_of, outputs))

    def _copy(self, op: Op, operands: list[Value]) -> Value:
        kernel = op.definition
        if not isinstance(kernel, Kernel) or not kernel.builtin or kernel.kind is KernelKind.RANDOM:
            raise CannotSkip("cannot be followed", op)
        attributes = dict(op.attributes)
        if kernel is RESHAPE and attributes.get("copy_zeros"):  # No open size is 0 here.
            target = kernel.resolve([x.type for x in operands], attributes)[1]["shape"]
            attributes["copy_zeros"] = not isinstance(target, tuple) or 0 in target
        if (result := self._restate(op, operands)) is not None:
            return result
        return self._emit(op, kernel, *operands, **attributes)

    def _restate(self, op: Op, operands: Sequence[Value]) -> Value | None:
        """Emit `op` in a form that leaves its use of the prelude's values to the prelude."""
        if len(operands) < 2 or not self._is_body(operands[0]):
            return None
        x, *others = operands
        part = max(self.parts[value] for value in others)
        emit = functools.partial(self._emit, op)
        if op.definition is ENSURE and part is not Part.BODY:
            emit("mlrt.assert", others[0])
            return x
        if part is Part.INPUTS and dtypes.is_float(type_of(x).dtype):
            attributes = with_defaults(op.attributes, op.definition.attributes)
            return one_hot.as_masked_sum(emit, op.name, attributes, x, others)
        return None

    def _emit(self, op: Op, name: Kernel | str, /, *operands: Value, **attributes: Any) -> Value:
        """Append an op that stands for the module's `op`."""
        try:
            (result,) = self._builder.emit(name, operands, attributes, op.location)
        except ProgramError:
            raise CannotSkip("cannot be followed", op) from None
        if not isinstance(result.type, TensorType):
            raise CannotSkip("gives no tensor of a known rank", op)
        assert result.op is not None
        _fold_quotient(result.op)
        self.parts[result] = self._part(result.op)
        self._guess_sizes(result.op)
        self.ops.append(result.op)
        self.originals[result.op] = op
        return result

    def _is_body(self, value: Value) -> bool:
        return self.parts[value] is Part.BODY

    def _part(self, op: Op) -> Part:
        kernel, result = kernel_of(op), op.results[0]
        part = max((self.parts[value] for value in op.operands), default=Part.CONSTANT)
        if part is not Part.CONSTANT and known_elements(result) is not None:
            return Part.SIZES
        if not self._vectors.isdisjoint(op.operands):
            return Part.BODY
        is_lookup = (
            kernel.kind is KernelKind.GATHER
            and self.parts[op.operands[0]] is Part.CONSTANT
            and type_of(result).dtype not in (dtypes.BOOL, dtypes.I64, "int32")  # Those are ids.
            and type_of(op.operands[0]).rank > 1
        )
        # A table that is indexed by position alone, as a relative bias is, may be large too.
        if (is_lookup and part >= Part.SIZES) or (kernel.kind in _HEAVY and part is Part.INPUTS):
            return Part.BODY
        return part

    def _guess_sizes(self, op: Op) -> None:
        """Guess, from one example, the sizes that inference cannot tell.

        Those of `table[:length]` and `x[:, -1:]`, say, are the length and 1 in any ordinary call.
        """
        type = type_of(op.results[0])
        is_table = bool(op.operands) and dims.static_size(type_of(op.operands[0]).shape) is not None
        sizes = dict(zip(self._symbols, _SMALL_SIZES if is_table else _LARGE_SIZES, strict=False))
        known = [dims.substitute(dim, sizes) for dim in type.shape]
        if UNKNOWN not in known or len(example := _example_shape(op, sizes)) != type.rank:
            return
        if UNKNOWN in example:  # The data decides.
            return
        guesses: dict[Dim, Dim] = {
            size + offset: dims.symbol(name) + offset
            for offset in (-1, 1, 0)
            for name, size in sizes.items()
        }
        shape = (
            guesses.get(size, size) if known_size is UNKNOWN else dim
            for dim, known_size, size in zip(type.shape, known, example, strict=True)
        )
        op.results[0].type = TensorType(type.dtype, tuple(shape))
        self.guessed.append(op)


def holds_vectors(dtype: DType, shape: Sequence[Dim]) -> bool:
    """Whether an input has a vector of floats for each position, which a mask has not."""
    if dtype.kind in "biu" or len(shape) < 3:
        return False
    *_, positions, width = shape
    return isinstance(width, int) and width > 1 and positions not in (1, width)


def _fold_quotient(op: Op) -> None:
    """Note the result of an exact division of sizes, as of `size // rows`, in its type."""
    if op.name in ("nn.divide", "np.floor_divide"):
        a, b = map(known_elements, op.operands)
        if a and b and len(a) == len(b) == 1 and known_elements(op.results[0]) is None:
            quotient = dims.exact_quotient(a[0], b[0])
            op.results[0].type = attrs.evolve(type_of(op.results[0]), values=(quotient,))


def _example_shape(op: Op, sizes: Mapping[str, int]) -> Shape:
    try:
        (type,) = kernel_of(op).infer([_example(x, sizes) for x in op.operands], op.attributes)
    except RuleError:
        return ()
    return types.shape_of(type)


def _example(value: Value, sizes: Mapping[str, int]) -> TensorType:
    type = type_of(value)
    elements = type.values and tuple(dims.substitute(x, sizes) for x in type.values)
    return TensorType(type.dtype, tuple(dims.substitute(x, sizes) for x in type.shape), elements)
