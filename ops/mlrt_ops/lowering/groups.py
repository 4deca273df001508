"""From kernels and fused groups, on operands of known layout, to a tape's calls."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from mlrt_ops.core import dims, dtypes, float16_expr, types
from mlrt_ops.core.dtypes import Array, DType
from mlrt_ops.core.fusion import Member, kernel_expr, operand_expr
from mlrt_ops.core.kernel import Kernel
from mlrt_ops.core.layout_cache import remember
from mlrt_ops.core.scalar_expr import Unsupported
from mlrt_ops.core.types import RuleError, TensorType, Type
from mlrt_ops.core.work import free
from mlrt_ops.cpu import conv, elementwise, gemm, reduction
from mlrt_ops.cpu.commands import CommandList, HostCallback
from mlrt_ops.cpu.elementwise import Recipe
from mlrt_ops.cpu.thread_pool import IntraOpPool
from mlrt_ops.lowering import data_movement
from mlrt_ops.lowering.errors import NotNative
from mlrt_ops.lowering.views import View

_COPIED_BYTES = 1 << 16
_FOLDED_ELEMENTS = 256  # Every tape keeps its own, so larger ones are computed at each run.

# Each takes the draft, the result's shape, the operands and the attributes. None is empty.
RULES: dict[str, Callable[..., View]] = {
    **dict.fromkeys(["np.reshape", "np.expand_dims", "np.squeeze"], data_movement.reshaped),
    **dict.fromkeys(["np.broadcast_to", "nn.expand"], data_movement.broadcast),
    "np.transpose": data_movement.transposed,
    "nn.slice": data_movement.sliced,
    "np.getitem": data_movement.getitem,
    "np.take": data_movement.take,
    "np.concatenate": data_movement.concatenate,
    "np.stack": data_movement.stack,
    "np.pad": data_movement.pad,
    "np.full": data_movement.full,
    "np.matmul": gemm.matmul,
    "nn.matmul_integer": gemm.matmul_integer,
    "nn.conv": conv.conv,
    "nn.conv_transpose": conv.conv_transpose,
    "nn.conv_integer": conv.conv_integer,
    "nn.max_pool": conv.max_pool,
    "nn.sum_pool": conv.sum_pool,
    "nn.average_pool": conv.average_pool,
    "np.sum": reduction.reduction("sum"),
    **dict.fromkeys(["np.max", "nn.reduce_max"], reduction.reduction("max")),
    **dict.fromkeys(["np.min", "nn.reduce_min"], reduction.reduction("min")),
    "np.mean": reduction.mean,
    "mlrt.sum_to": reduction.sum_to,
    "mlrt.zeros_like": data_movement.zeros_like,
    "nn.extent": reduction.extent,
}


class NumpyCost(NamedTuple):
    """What NumPy would do."""

    ns: float = 0
    flops: int = 0
    bytes: int = 0


class Group:
    """A kernel, or fused ones, of which only the last is used outside. Equal ones are shared."""

    def __init__(self, members: Sequence[Member]) -> None:
        self.members = members
        self.is_pure = all(member.kernel.effects.pure for member in members)
        self.infer = functools.lru_cache(64)(self._infer)
        self.recipe = functools.lru_cache(64)(self._recipe)
        self.alone = functools.cache(self._alone)

    def _infer(self, *operands: TensorType) -> tuple[list[TensorType], NumpyCost]:
        """The operands' and the members' types."""
        known, works = list(operands), []
        for member in self.members:
            given, kernel = [known[index] for index in member.operands], member.kernel
            try:
                (result,) = kernel.infer(given, member.attributes)
            except RuleError:
                raise NotNative("its operands do not fit its type rule") from None
            if not isinstance(result, TensorType) or dims.static_size(result.shape) is None:
                raise NotNative("its result's shape depends on the data")
            known.append(result)
            data, attributes = kernel.resolve(given, member.attributes)
            work = kernel.work(data, result, attributes)  # type: ignore[arg-type]
            if isinstance(work.picoseconds, int):
                works.append((work.picoseconds / 1000, work.flops, work.bytes))
        return known, NumpyCost(*map(sum, zip(*works, strict=True)))

    def _recipe(
        self, operands: tuple[TensorType, ...], literals: tuple[bytes | None, ...], ranges: Any
    ) -> tuple[Recipe, int] | None:
        """The formula and its rank. It depends on the dtypes and ranks of `operands` alone."""
        known = list(operands)
        scalars = [
            None if literal is None else np.frombuffer(literal, x.dtype).reshape(())
            for x, literal in zip(operands, literals, strict=True)
        ]
        try:
            exprs = list(map(operand_expr, range(len(known)), known, scalars))
            for expr, bounds in zip(exprs, ranges, strict=True):
                expr.bounds = bounds
            for member in self.members:
                given = [known[index] for index in member.operands]
                args = [exprs[index] for index in member.operands]
                if any(x.rank > type.rank for x, type in zip(args, given, strict=True)):
                    return None  # Only the last member may drop an axis.
                exprs.append(kernel_expr(member.kernel, member.attributes, given, args))
                known += member.kernel.infer(given, member.attributes)  # type: ignore[arg-type]
        except (RuleError, Unsupported):
            return None
        root, dtype = exprs[-1], known[-1].dtype
        return Recipe.of(
            float16_expr.stored(root, dtype) if dtype in float16_expr.FLOAT16_DTYPES else root
        ), root.rank

    def _alone(self, index: int) -> Group:
        member = self.members[index]
        return group_of([Member(member.kernel, member.attributes, (*range(len(member.operands)),))])

    def link_numpy(self, operands: Sequence[Type]) -> Callable[..., Any]:
        """With NumPy."""
        known, runs = list(operands), []
        for member in self.members:
            given = [known[at] for at in member.operands]
            runs.append((member.kernel.link(given, member.attributes), member.operands))
            known += member.kernel.infer(given, member.attributes)

        def run(*operands: Any) -> Any:
            values = list(operands)
            for kernel, positions in runs:
                values.append(kernel(*[values[at] for at in positions]))
            return values[-1]

        return run


_groups: dict[object, Group] = {}


def group_of(members: Sequence[Member]) -> Group:
    """The layers of a model repeat, and so can share what is worked out for them."""
    key = tuple((m.kernel, m.operands, repr(m.attributes)) for m in members)
    return _groups.get(key) or remember(_groups, key, Group(members))


@functools.lru_cache(4096)
def _plain_type(dtype: DType, shape: tuple[int, ...]) -> TensorType:
    return TensorType(dtype, shape)


@functools.lru_cache(256)
def _loose_type(dtype: DType, rank: int) -> TensorType:
    return TensorType(dtype, (dims.UNKNOWN,) * rank)


def type_of(x: View) -> TensorType:
    if x.is_constant and x.dtype.kind in "iu" and x.size <= types.MAX_KNOWN_VALUES:
        return types.constant_type(x.value)
    return _plain_type(x.dtype, x.shape)


def _bounds(x: View) -> tuple[int, int] | None:
    """A range that holds a constant's integers, coarse so that few formulas differ by it."""
    if not (x.is_constant and x.dtype.kind == "i" and x.size <= 1 << 16):
        return None
    low, high = int(x.value.min()), int(x.value.max())
    return None if low < 0 else (31, 62) if 31 <= low <= high <= 62 else (0, 2**63)


def _by_formula(draft: CommandList, group: Group, operands: Sequence[View], result: Any) -> View:
    loose = tuple([_loose_type(x.dtype, len(x.shape)) for x in operands])
    ranges = tuple(map(_bounds, operands))
    # Scalars are read at run time if the formula allows, so that one routine serves any.
    found = group.recipe(loose, (None,) * len(operands), ranges)
    if found is None:
        literals = [x.value.tobytes() if x.is_constant and not x.shape else None for x in operands]
        found = group.recipe(loose, tuple(literals), ranges)
    if found is None:
        raise Unsupported("these dtypes or attributes have no native form")
    recipe, rank = found
    shape = (*result.shape, 1) if rank > result.rank else result.shape
    if recipe.reductions and len(recipe.nodes) < 12:
        read = (operands[position] for position in recipe.positions)
        if any(x.shape and x.shape[-1] > 1 and x.strides[-1] != x.dtype.itemsize for x in read):
            raise Unsupported(
                "its rows are strided"
            )  # Reducing across memory is quicker than rearranging it.
    made = elementwise.apply(draft, recipe, operands, result.dtype, shape)
    return elementwise.reshape(draft, made, result.shape)


def _by_rule(draft: CommandList, member: Member, operands: Sequence[View], known: Any) -> View:
    kernel, given = member.kernel, [operands[index] for index in member.operands]
    data, attributes = kernel.resolve([known[at] for at in member.operands], member.attributes)
    if kernel.name not in RULES or not all(x.is_constant for x in given[len(data) :]):
        raise Unsupported(f"{kernel.name} has no native form")
    return RULES[kernel.name](draft, known[-1].shape, *given[: len(data)], **attributes)


def _on_host(kernel: Kernel, operands: Sequence[View], given: Any) -> Callable[..., Any]:
    known = list(map(type_of, operands))
    plain = kernel.link(known, given)
    if kernel.tune is None:
        return lambda threads, *arrays: plain(*arrays)
    constants = [x.value if x.is_constant else None for x in operands]
    tuned = kernel.tune(constants, **kernel.resolve(known, given)[1])

    def run(threads: IntraOpPool, *arrays: Array) -> Any:
        result = tuned(threads, *arrays)
        return plain(*arrays) if result is None else result

    return run


def _folded(group: Group, operands: Sequence[View], known: Sequence[TensorType]) -> View:
    values: list[Any] = [
        x.value if x.is_constant else np.broadcast_to(x.dtype.type(0), x.shape) for x in operands
    ]
    try:
        return View.of(group.link_numpy(known[: len(operands)])(*values))
    except Exception:
        raise NotNative("it fails on its constant operands") from None


def _is_settled(group: Group, operands: Sequence[View], result: TensorType) -> bool:
    """Whether the result can be worked out now."""
    kernel = group.members[0].kernel
    if not kernel.reads_data:
        return True
    if not all(x.is_constant for x in operands) or (kernel.work is free and kernel.name in RULES):
        return False
    # An impure kernel with no effect but to fail is a check, and passes once and for all.
    repeats = group.is_pure or (result.dtype == dtypes.BOOL and not result.rank)
    return repeats and (dims.static_size(result.shape) or 0) <= _FOLDED_ELEMENTS


def lower(draft: CommandList, group: Group, operands: Sequence[View]) -> tuple[View, NumpyCost]:
    known, effort = group.infer(*map(type_of, operands))
    result: Any = known[-1]
    first = group.members[0]
    if any(type.dtype == dtypes.STRING for type in known):
        raise NotNative("native code does not handle strings")
    if result.values is not None and dims.static_size(result.values) is not None:
        return View.of(np.array(result.values, result.dtype).reshape(result.shape)), effort
    if _is_settled(group, operands, result):
        return _folded(group, operands, known), effort
    if first.kernel.identity_operand is not None and len(group.members) == 1:
        given = [operands[at] for at in first.operands]
        same = first.kernel.identity_operand(*(x.value if x.is_constant else None for x in given))
        if same is not None and (given[same].dtype, given[same].shape) == (
            result.dtype,
            result.shape,
        ):
            return given[same], effort
    reason = "it has an empty operand or result"
    has_elements = all(0 not in type.shape for type in known)
    if has_elements or (first.kernel.name == "np.concatenate" and 0 not in result.shape):
        mark = len(draft.steps)
        try:
            if first.kernel.scalar_expr is not None:
                return _by_formula(draft, group, operands, result), effort
        except Unsupported as error:
            reason = error.reason
            del draft.steps[mark:]
        try:
            if len(group.members) == 1:
                return _by_rule(draft, first, operands, known), effort
        except Unsupported as error:
            reason = error.reason
            del draft.steps[mark:]
    if len(group.members) > 1:
        values = list(operands)
        for index, member in enumerate(group.members):
            values.append(lower(draft, group.alone(index), [values[i] for i in member.operands])[0])
        return values[-1], effort
    given, made = [operands[at] for at in first.operands], View.new(result.dtype, result.shape)
    changes_part = first.kernel.in_place and not isinstance(first.kernel.run, np.ufunc)
    if changes_part and made.buffer.size > _COPIED_BYTES:
        raise NotNative(
            "it updates part of a large tensor, which NumPy can do in place"
        )  # Ordinary code may change a few elements in place, where a tape would copy.
    run = _on_host(first.kernel, given, first.attributes)
    draft.steps.append(HostCallback(run, given, made, effort.ns, reason, draft.origin))
    return made, effort
