"""Finds which sizes of a function are equal, where type inference gave them separate symbols.

Inference makes a new symbol whenever two symbols broadcast, since either may be 1, and for each
size of a reshape that might be 0 or -1. In an exported model that is at nearly every layer. Here
each size has a *canonical* form, in which a broadcast is known by its set of *atoms*: the sizes
that went into it. The first symbol for a set stands for all the later ones.

A reshape is taken to give the sizes that it asks for. A 0 that copies another size breaks that, but
only for a tensor with no elements.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping

import attrs

from mlrt.ir.graph import Function, Op
from mlrt.passes.needed_rows.windows import kernel_use
from mlrt_ops.core import dims, types
from mlrt_ops.core.axis_maps import KernelUse
from mlrt_ops.core.dims import UNKNOWN, Dim, Shape, Sym
from mlrt_ops.core.kernel import Kernel, KernelKind
from mlrt_ops.core.types import RuleError, TensorType

BROADCASTING_KINDS = (KernelKind.ELEMENTWISE, KernelKind.CONTRACTION)


@attrs.frozen
class Reshape:
    """A reshape's two shapes, in canonical sizes whose products are equal."""

    operand: Shape
    result: Shape
    # The sizes that `operand` has in place of a broadcast of them with others, and that broadcast.
    # The two are equal in any call that succeeds.
    broadcasts: Mapping[Dim, Dim] = attrs.Factory(dict)


def names_in(*sizes: Dim) -> set[str]:
    return {name for size in sizes if isinstance(size, Sym) for name in size.names}


def sizes_read(op: Op) -> Shape | None:
    """The elements of the result of `op`, if it reads only its operands' shapes."""
    if not isinstance(op.definition, Kernel) or op.definition.reads_data:
        return None
    values: Shape | None = getattr(op.results[0].type, "values", None)
    return None if values is None or UNKNOWN in values else values


def quotient(a: Dim, b: Dim) -> Dim:
    return 1 if dims.same(a, b) else dims.exact_quotient(a, b)


class Sizes:
    """The canonical sizes of one function. Most functions never ask, so they are found lazily."""

    def __init__(self, function: Function) -> None:
        self._function = function

    @functools.cached_property
    def _tables(self) -> _Tables:
        return _Tables(self._function)

    def canonical(self, size: Dim) -> Dim:
        return size if isinstance(size, int) else self._tables.canonical(size)

    def atoms(self, size: Dim) -> frozenset[Dim]:
        """The canonical sizes that broadcast to `size`."""
        return frozenset([size]) if isinstance(size, int) else self._tables.atoms(size)

    def reshape(self, op: Op) -> Reshape | None:
        """The shapes of the reshape `op`, or None if they cannot be related."""
        operand, result = (types.shape_of(value.type) for value in (op.operands[0], op.results[0]))
        if dims.static_size((*operand, *result)) is not None:
            return Reshape(operand, result)
        return self._tables.reshapes.get(op)

    def pin(self, *sizes: Dim) -> None:
        """Record that these canonical sizes will be read at run time."""
        if names := names_in(*sizes):
            self._tables.pinned |= names

    def is_only_source(self, op: Op | None, size: Dim) -> bool:
        """Whether `size` is read at run time, and can be read only from the result of `op`."""
        name = size.name if isinstance(size, Sym) else None
        return (
            name is not None and self._tables.born.get(name) is op and name in self._tables.pinned
        )


class _Tables:
    """One forward pass over a function, which defines each symbol where it first occurs."""

    def __init__(self, function: Function) -> None:
        self.born: dict[str, Op | None] = {}  # The op that makes each symbol.
        self.pinned: set[str] = set()  # The canonical symbols that are read at run time.
        self.reshapes: dict[Op, Reshape] = {}
        self._canonical: dict[str, Dim] = {}
        self._atoms: dict[Dim, frozenset[Dim]] = {}  # Of each symbol that stands for a broadcast.
        self._broadcasts: dict[frozenset[Dim], Dim] = {}  # The inverse.
        self._contractions = {
            types.shape_of(op.operands[0].type)[-1:]: op
            for op in function.ops
            if isinstance(op.definition, Kernel) and op.definition.kind is KernelKind.CONTRACTION
        }
        for value in function.params:
            self._new_symbols(types.shape_of(value.type), None)
        for op in function.ops:
            self._visit(op)

    def canonical(self, size: Dim) -> Dim:
        return dims.substitute(size, self._canonical)

    def atoms(self, size: Dim) -> frozenset[Dim]:
        size = self.canonical(size)
        return self._atoms.get(size) or frozenset([size])

    def _new_symbols(self, shape: Shape, op: Op | None) -> dict[int, str]:
        """Define the symbols that first occur in `shape` as themselves. Returns them by axis."""
        new = {}
        for axis, size in enumerate(shape):
            if isinstance(size, Sym) and (name := size.name) and name not in self.born:
                self.born[name], self._canonical[name], new[axis] = op, size, name
        return new

    def _visit(self, op: Op) -> None:
        new = [self._new_symbols(types.shape_of(value.type), op) for value in op.results]
        kernel = op.definition
        if not isinstance(kernel, Kernel):
            return
        if (values := sizes_read(op)) is not None:
            self.pinned |= names_in(*map(self.canonical, values))
        elif kernel.reshapes and (use := kernel_use(op)):
            if (reshape := self._relate_shapes(kernel, use)) is not None:
                self.reshapes[op] = reshape
                self._canonical |= {name: reshape.result[axis] for axis, name in new[0].items()}
        elif any(new) and kernel.kind in BROADCASTING_KINDS and (use := kernel_use(op)):
            for axis, name in new[0].items():
                self._define_broadcast(name, _mapped_sizes(kernel, use, axis))

    def _define_broadcast(self, name: str, sizes: list[Dim]) -> None:
        atoms = frozenset[Dim]().union(*map(self.atoms, sizes)) - {1}
        if len(atoms) == 1:
            (self._canonical[name],) = atoms
        elif atoms and UNKNOWN not in atoms:
            first = self._broadcasts.setdefault(atoms, self._canonical[name])
            self._canonical[name], self._atoms[first] = first, atoms

    def _relate_shapes(self, kernel: Kernel, use: KernelUse) -> Reshape | None:
        operand = tuple(map(self.canonical, use.operands[0].shape))
        requested = requested_shape(kernel, use)
        if not all(size == -1 or dims.is_nonnegative(size) for size in requested):
            return None
        wanted = tuple(map(self.canonical, requested))
        if (result := _complete(operand, wanted)) is not None:
            return Reshape(operand, result)
        # A broadcast is at least as large as a broadcast of some of its atoms. So if the number of
        # elements is the same with the smaller sizes, then they are equal.
        names = sorted(names_in(*operand))
        parts = {name: self._part_of(dims.symbol(name), wanted) for name in names}
        smaller = tuple(dims.substitute(size, parts) for size in operand)
        if (result := _complete(smaller, wanted)) is None:
            return None
        if -1 in wanted:  # It would absorb any difference.
            axis = wanted.index(-1)
            if not self._is_required(use.result.shape[axis], result[axis]):
                return None
        return Reshape(smaller, result, {part: dims.symbol(name) for name, part in parts.items()})

    def _part_of(self, size: Dim, candidates: Shape) -> Dim:
        """`size`, or if it is a broadcast and no candidate, the first that has only its atoms."""
        if size not in self._atoms or size in candidates:
            return size
        return next((part for part in candidates if self.atoms(part) < self._atoms[size]), size)

    def _is_required(self, symbol: Dim, size: Dim) -> bool:
        """Whether a product sums over the axis `symbol`, and fails unless that has this `size`."""
        if (op := self._contractions.get((symbol,))) is None or not isinstance(size, int):
            return False

        def accepts(last: int) -> bool:
            first, *others = op.operand_types
            assert isinstance(first, TensorType) and isinstance(op.definition, Kernel)
            try:
                changed = TensorType(first.dtype, (*first.shape[:-1], last))
                op.definition.infer([changed, *others], op.attributes)
            except RuleError:
                return False
            return True

        return accepts(size) and not accepts(2 * size)


def requested_shape(kernel: Kernel, use: KernelUse) -> Shape:
    """The shape that a reshape asks for, with a -1 if it has one, and with its zeros copied."""
    if kernel.size_attribute is None:
        return use.result.shape
    requested = use.attributes[kernel.size_attribute]
    pairs = zip(requested, use.result.shape, strict=True)
    return tuple(inferred if size == 0 else size for size, inferred in pairs)


def _complete(operand: Shape, wanted: Shape) -> Shape | None:
    """`wanted` with its -1 filled in, if it provably has as many elements as `operand`."""
    count, known = dims.product(operand), dims.product(size for size in wanted if size != -1)
    if -1 not in wanted:
        return wanted if dims.same(count, known) else None
    missing = quotient(count, known)
    return None if missing is UNKNOWN else tuple(missing if size == -1 else size for size in wanted)


def _mapped_sizes(kernel: Kernel, use: KernelUse, target: int) -> list[Dim]:
    """The sizes of the operands' axes that map to axis `target` of the result."""
    maps = kernel.axis_map(use) if kernel.axis_map else use.unmapped(0)
    return [
        size
        for operand, axis_map in zip(use.operands, maps, strict=True)
        for size, axis in zip(operand.shape, axis_map, strict=True)
        if axis == target
    ]
