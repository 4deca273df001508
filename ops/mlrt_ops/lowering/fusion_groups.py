"""Lowers one kernel, or one fusion group, for operands of a known layout.

`lower` takes the first of these that applies:

1. The result is known before the run (`folding`), or is one of the operands, so nothing is emitted.
2. The members' scalar expressions are fused into one elementwise operation.
3. A single kernel's `lowering` rule emits it.
4. The members of a fusion group are lowered one by one.
5. A single kernel becomes a host callback, which runs it in NumPy.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import attrs
import numpy as np

from mlrt_ops.core import constant_folding, dims, dtypes, float16_expr, symbolic, types
from mlrt_ops.core.attributes import Attributes
from mlrt_ops.core.bounded_cache import LruCache
from mlrt_ops.core.dtypes import Array, DType
from mlrt_ops.core.fusion import Member, kernel_expr, operand_expr
from mlrt_ops.core.kernel import Kernel, KernelKind
from mlrt_ops.core.scalar_expr import Expr, Unsupported
from mlrt_ops.core.threads import Threads
from mlrt_ops.core.types import RuleError, TensorType
from mlrt_ops.lowering import data_movement, folding, repeats
from mlrt_ops.lowering.emitter_protocol import Emitter
from mlrt_ops.lowering.errors import NotNative
from mlrt_ops.lowering.flat_expr import FlatExpr
from mlrt_ops.lowering.views import View

# A host callback copies its whole result. Above this size, that is much slower than the in-place
# update that a scatter may get outside a native region.
_MAX_SCATTER_BYTES = 1 << 16
_MAX_BOUNDED_ELEMENTS = 1 << 16  # Finding a larger constant's range would slow lowering.

Bounds: TypeAlias = tuple[int, int] | None
# The static types of a group's operands, and then of each member's result.
ValueTypes: TypeAlias = Sequence[Any]
# Ranges of integer constants that `_integer_bounds` reports.
_REQUANTIZE_SHIFTS = ((32, 62), (31, 62), (0, 31))  # The shifts that have fast paths.
_NOT_NEGATIVE = (0, 2**63)  # Any other constant with no negative element.


class NumpyCost(NamedTuple):
    """The estimated cost of running a group in NumPy."""

    ns: float = 0
    flops: int = 0
    bytes: int = 0


@attrs.define(eq=False)
class Inference:
    """The types of a group's operands, and then of each member's result."""

    members: Sequence[Member]
    value_types: ValueTypes

    @functools.cached_property
    def numpy_cost(self) -> NumpyCost:
        """It is worked out on demand, since a large region is native whatever NumPy would take."""
        costs, results = [], self.value_types[-len(self.members) :]
        for member, result in zip(self.members, results, strict=True):
            inputs = [self.value_types[index] for index in member.operands]
            data, attributes = member.kernel.resolve(inputs, member.attributes)
            work = member.kernel.work(data, result, attributes)  # type: ignore[arg-type]
            if isinstance(work.picoseconds, int):
                costs.append((work.picoseconds / 1000, work.flops, work.bytes))
        return NumpyCost(*map(sum, zip(*costs, strict=True)))


class FusedExpr(NamedTuple):
    """The scalar expression of a whole group."""

    expr: FlatExpr
    rank: int  # One more than the result's, if the last member drops the axis that it reduces.


class Group:
    """One kernel, or several fused ones of which only the last is used outside the group.

    A group caches its type inference and its fused expression. `group_of` creates groups.
    """

    def __init__(self, members: Sequence[Member]) -> None:
        self.members = members
        self.infer = functools.lru_cache(64)(self.infer_symbolic)  # For static types only.
        self.fuse = functools.lru_cache(64)(self._fuse)
        self.member_group = functools.cache(self._member_group)

    def infer_symbolic(self, *operands: TensorType) -> Inference:
        """`infer` without its cache, which must hold no symbolic size."""
        value_types = list(operands)
        for member in self.members:
            inputs, kernel = [value_types[index] for index in member.operands], member.kernel
            try:
                (result,) = kernel.infer(inputs, member.attributes)
            except RuleError as error:
                raise NotNative(f"its operands are invalid: {error}") from None
            if not types.is_tensor(result):
                raise NotNative("its result is not a tensor")
            if not isinstance(result, TensorType) or dims.static_size(result.shape) is None:
                raise NotNative("its result's shape depends on the data")
            if symbolic.any_symbolic(result.shape):
                result = attrs.evolve(result, shape=tuple(map(symbolic.simplify, result.shape)))
            value_types.append(result)
        return Inference(self.members, value_types)

    def _fuse(
        self,
        operands: tuple[TensorType, ...],
        literals: tuple[bytes | None, ...],
        bounds: tuple[Bounds, ...],
    ) -> FusedExpr | str:
        """The whole group as one scalar expression, or the reason why it is not one.

        Only the dtypes and ranks of `operands` matter. `literals` has the bytes of each scalar
        operand that is to be compiled in. The reason is returned so that it is cached too.
        """
        value_types: list[Any] = list(operands)
        try:
            exprs = list(map(_input_expr, range(len(operands)), operands, literals, bounds))
            for member in self.members:
                inputs = [value_types[index] for index in member.operands]
                args = [exprs[index] for index in member.operands]
                if any(arg.rank > type.rank for arg, type in zip(args, inputs, strict=True)):
                    return "only the last of several fused kernels may drop an axis"
                exprs.append(kernel_expr(member.kernel, member.attributes, inputs, args))
                value_types += member.kernel.infer(inputs, member.attributes)
        except (RuleError, Unsupported) as error:
            return str(error)
        root, dtype = exprs[-1], value_types[-1].dtype
        stored = float16_expr.store(root, dtype) if dtype in float16_expr.FLOAT16_DTYPES else root
        return FusedExpr(FlatExpr.of(stored), root.rank)

    def _member_group(self, index: int) -> Group:
        """One member as a group of its own."""
        member = self.members[index]
        operands = tuple(range(len(member.operands)))
        return group_of([Member(member.kernel, member.attributes, operands)])


def _input_expr(position: int, type: TensorType, literal: bytes | None, bounds: Bounds) -> Expr:
    scalar = None if literal is None else np.frombuffer(literal, type.dtype).reshape(())
    expr = operand_expr(position, type, scalar)
    expr.bounds = bounds
    return expr


_groups: LruCache[Group] = LruCache()


def group_of(members: Sequence[Member]) -> Group:
    """An interned `Group`, so that the repeated layers of a model share its caches."""
    key = tuple((m.kernel, m.operands, repr(m.attributes)) for m in members)
    return _groups.get(key) or _groups.put(key, Group(members))


@functools.lru_cache(4096)
def _static_type(dtype: DType, shape: tuple[int, ...]) -> TensorType:
    return TensorType(dtype, shape)


@functools.lru_cache(256)
def _ranked_type(dtype: DType, rank: int) -> TensorType:
    return TensorType(dtype, (dims.UNKNOWN,) * rank)


def type_of(x: View) -> TensorType:
    """The type of `x`, with its values if they may be sizes."""
    if x.dtype.kind in "iu" and folding.is_few_integers(x):
        return TensorType(x.dtype, x.shape, tuple(map(symbolic.simplify, x.integers)))
    if (env := symbolic.env_of(x.shape)) is None:
        return _static_type(x.dtype, x.shape)
    key = (TensorType, x.dtype, *symbolic.key_of(x.shape))
    return env.memo.get(key) or env.memo.setdefault(key, TensorType(x.dtype, x.shape))  # type: ignore[no-any-return]


def lower(emitter: Emitter, group: Group, operands: Sequence[View]) -> tuple[View, Inference]:
    """Emits the operations of `group`, and returns its result and its types.

    Raises `NotNative` if the group cannot be part of a native region.
    """
    operands, inference = _infer(group, operands)
    value_types = inference.value_types
    if any(type.dtype == dtypes.STRING for type in value_types):
        raise NotNative("native code does not handle strings")
    if len(group.members) > 1 and _is_size_arithmetic(operands, value_types):
        return _lower_members(emitter, group, operands), inference
    # Folding a check that passes would give a new symbol in place of the size that it checked.
    is_check = group.members[0].kernel.kind is KernelKind.CHECK
    result = _find_identity(group, operands, value_types) if is_check else None
    result = result or folding.fold(group.members, operands, value_types)
    result = result or _find_identity(group, operands, value_types)
    result = result or _lower_before_repeat(emitter, group, operands)
    if result is None:
        result = _emit(emitter, group, operands, inference)
        if result.buffer.progression is None and group.members[0].kernel.scalar_expr is not None:
            member_dtypes = [type.dtype for type in value_types[len(operands) :]]
            result.buffer.progression = folding.progression_of(
                group.members, operands, member_dtypes
            )
    return result, inference


def _infer(group: Group, operands: Sequence[View]) -> tuple[Sequence[View], Inference]:
    """Infers the group's types. Returns the operands too, simplified by what that has shown."""
    operand_types = list(map(type_of, operands))
    sizes = [size for type in operand_types for size in (*type.shape, *(type.values or ()), None)]
    if (env := symbolic.env_of(sizes)) is None:
        return operands, group.infer(*operand_types)
    key = (group, *((type.dtype, type.rank) for type in operand_types), *symbolic.key_of(sizes))
    if key not in env.memo:
        env.memo[key] = group.infer_symbolic(*operand_types)
    if env.replacements and not all(map(operator.is_, sizes, map(symbolic.simplify, sizes))):
        return _infer(group, [x.simplified() for x in operands])
    return operands, env.memo[key]


def _is_size_arithmetic(operands: Sequence[View], value_types: ValueTypes) -> bool:
    """Whether a group computes a few numbers from symbolic sizes."""
    return (
        all(x.is_known for x in operands)
        and not all(x.is_constant for x in operands)
        and all(types.has_few_elements(dims.static_size(type.shape)) for type in value_types)
    )


def _find_identity(group: Group, operands: Sequence[View], value_types: ValueTypes) -> View | None:
    """The operand that a single kernel returns unchanged, if there is one."""
    member = group.members[0]
    if member.kernel.identity_operand is None or len(group.members) > 1:
        return None
    inputs = [operands[index] for index in member.operands]
    input_types = [value_types[index] for index in member.operands]
    constants = list(map(_constant_or_none, inputs))
    position = constant_folding.identity_operand(
        member.kernel, input_types, constants, value_types[-1]
    )
    return None if position is None else inputs[position]


def _constant_or_none(x: View) -> Array | None:
    return x.value if x.is_constant else None


def _emit(
    emitter: Emitter,
    group: Group,
    operands: Sequence[View],
    inference: Inference,
) -> View:
    """Emits the group natively if it can, else member by member, or as a host callback."""
    value_types = inference.value_types
    kernel, is_single = group.members[0].kernel, len(group.members) == 1
    strategies = [] if kernel.scalar_expr is None else [_emit_fused]
    if is_single and kernel.lowering is not None:
        strategies.append(_emit_by_rule)
    reason, checkpoint = None, emitter.checkpoint()
    for strategy in strategies:
        try:
            _require_elements(kernel, value_types)
            return strategy(emitter, group, operands, value_types)
        except Unsupported as error:
            reason = error.reason
            emitter.rollback(checkpoint)
    if is_single:
        reason = reason or f"{kernel.name} has no native form"
        return _emit_callback(
            emitter, group.members[0], operands, value_types[-1], inference.numpy_cost, reason
        )
    return _lower_members(emitter, group, operands)


def _lower_before_repeat(emitter: Emitter, group: Group, operands: Sequence[View]) -> View | None:
    """Emits an elementwise group of one repeated tensor and scalars, and then the repeat."""
    if not any(x.buffer.repeat for x in operands):
        return None
    tensor, *others = sorted(operands, key=lambda x: symbolic.same(x.size, 1))
    repeat = repeats.as_repeat(tensor)
    if (
        repeat is None
        or any(not symbolic.same(x.size, 1) or len(x.shape) > len(tensor.shape) for x in others)
        or any(member.kernel.kind is not KernelKind.ELEMENTWISE for member in group.members)
    ):
        return None
    once, _ = lower(emitter, group, [repeat.original if x is tensor else x for x in operands])
    repeated = repeats.with_new_axis(once, repeat.axis + 1, repeat.times, 0)
    return data_movement.reshape(emitter, tensor.shape, repeated)


def _lower_members(emitter: Emitter, group: Group, operands: Sequence[View]) -> View:
    values = list(operands)
    for index, member in enumerate(group.members):
        inputs = [values[position] for position in member.operands]
        values.append(lower(emitter, group.member_group(index), inputs)[0])
    return values[-1]


def _require_elements(kernel: Kernel, value_types: ValueTypes) -> None:
    """Raises `Unsupported` if an operand or a result is empty. A concatenation's parts may be."""
    skips_empty_operands = kernel.lowering is data_movement.concatenate
    for type in value_types[-1:] if skips_empty_operands else value_types:
        if 0 in type.shape:
            raise Unsupported("it has an empty operand or result")


def _integer_bounds(x: View) -> Bounds:
    """A range that holds a constant's integers, if none is negative.

    The ranges are coarse, so that few expressions differ by them. They tell apart what fixed-point
    requantization can exploit: that a multiplier is not negative, and that a shift is in range.
    A float scalar that is 1 has a range too, so that quantization need not divide by it.
    """
    if x.dtype.kind == "f" and not x.shape and x.is_constant and x.value == 1:
        return 1, 1
    if not (x.is_constant and x.dtype.kind == "i" and x.size <= _MAX_BOUNDED_ELEMENTS):
        return None
    value = x.value
    low, high = (value.item(),) * 2 if value.size == 1 else (int(value.min()), int(value.max()))
    if low < 0:
        return None
    shifts = (bounds for bounds in _REQUANTIZE_SHIFTS if bounds[0] <= low and high <= bounds[1])
    return next(shifts, _NOT_NEGATIVE)


def _emit_fused(
    emitter: Emitter, group: Group, operands: Sequence[View], value_types: ValueTypes
) -> View:
    """Emits the group as one elementwise operation. Raises `Unsupported` if it is not one."""
    ranked = tuple([_ranked_type(x.dtype, len(x.shape)) for x in operands])
    bounds = tuple(map(_integer_bounds, operands))
    # Scalars are read at run time if the kernels allow, so that one microkernel serves any value.
    fused = group.fuse(ranked, (None,) * len(operands), bounds)
    if isinstance(fused, str):
        literals = [x.value.tobytes() if x.is_constant and not x.shape else None for x in operands]
        fused = group.fuse(ranked, tuple(literals), bounds)
    if isinstance(fused, str):
        raise Unsupported(fused)
    result = value_types[-1]
    shape = (*result.shape, 1) if fused.rank > result.rank else result.shape
    inputs = [operands[position] for position in fused.expr.positions]
    computed = emitter.elementwise(fused.expr, inputs, result.dtype, shape)
    return data_movement.reshape(emitter, result.shape, computed)


def _emit_by_rule(
    emitter: Emitter, group: Group, operands: Sequence[View], value_types: ValueTypes
) -> View:
    """Emits a single kernel with its `lowering` rule, which needs constant sizes and bounds."""
    (member,) = group.members
    kernel, inputs = member.kernel, [operands[index] for index in member.operands]
    input_types = [value_types[index] for index in member.operands]
    data, attributes = kernel.resolve(input_types, member.attributes)
    if not all(x.is_known for x in inputs[len(data) :]):
        raise Unsupported("its sizes or bounds depend on the data")
    assert kernel.lowering is not None
    result: View = kernel.lowering(
        emitter, value_types[-1].shape, *inputs[: len(data)], **attributes
    )
    return result


def _emit_callback(
    emitter: Emitter,
    member: Member,
    operands: Sequence[View],
    result_type: Any,
    cost: NumpyCost,
    reason: str,
) -> View:
    """Emits a single kernel as a host callback. `reason` says why it is not native."""
    kernel, inputs = member.kernel, [operands[index] for index in member.operands]
    result = View.new(result_type.dtype, result_type.shape)
    if kernel.updates_part and result.buffer.size > _MAX_SCATTER_BYTES:
        raise NotNative("it updates part of a large tensor, which NumPy can do in place")
    run = _link_callback(kernel, inputs, member.attributes)
    emitter.host_callback(run, inputs, result, cost.ns, reason)
    return result


def _type_for_any_shape(x: View) -> TensorType:
    """The type of `x`, with what is symbolic in it left unknown."""
    type = type_of(x)
    shape = tuple(dims.UNKNOWN if symbolic.is_symbolic(size) else size for size in type.shape)
    return TensorType(x.dtype, shape, type.values if x.is_constant else None)


def _link_callback(
    kernel: Kernel, operands: Sequence[View], attributes: Attributes
) -> Callable[..., Any]:
    """The kernel's NumPy implementation as `run(threads, *arrays)`, tuned if it can be."""
    operand_types = list(map(_type_for_any_shape, operands))
    plain = kernel.link(operand_types, attributes)
    if kernel.tune is None:
        return lambda threads, *arrays: plain(*arrays)
    constants = list(map(_constant_or_none, operands))
    tuned = kernel.tune(constants, **kernel.resolve(operand_types, attributes)[1])

    def run(threads: Threads, *arrays: Array) -> Any:
        result = tuned(threads, *arrays)
        return plain(*arrays) if result is None else result

    return run
