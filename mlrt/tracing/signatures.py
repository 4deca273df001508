"""The `signatures` that a user declares for a `Function`, and the matching of calls to them."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import (
    Any,
)

import numpy as np

from mlrt.api.futures import Future
from mlrt.errors import abridge
from mlrt.runtime.binding import Checked
from mlrt.tracing import calls
from mlrt.tracing.arguments import (
    Arguments,
    Input,
    bind_arguments,
)
from mlrt.tracing.errors import usage_error
from mlrt.tracing.trace_cache import (
    Key,
    memoize,
    name_of,
)
from mlrt.tracing.tracer import Tracer
from mlrt.values import conversion, pytrees
from mlrt_ops.core import dtypes, types
from mlrt_ops.core.dims import Dim
from mlrt_ops.core.types import RuleError


class Signatures:
    """A function's declared signatures. A call takes the first that it fits.

    The methods take the Python function, because the bound methods of all instances share this.

    Attributes:
        specs: Each signature as the user gave it: a tuple of specs, or a dict of them by name.
    """

    def __init__(self, specs: Sequence[Any]) -> None:
        self.specs = specs
        self._declared: list[Arguments] = []
        # From the dtypes and shapes of arrays to the signature that they fit without conversion.
        self._indices: dict[Key, int] = {}

    def arguments(self, function: Callable[..., Any]) -> list[Arguments]:
        """The `Arguments` of each signature. They are made late, once a method has its instance."""
        if not self._declared:
            self._declared = [
                Arguments.from_examples(function, (), specs)
                if isinstance(specs, Mapping)
                else Arguments.from_examples(function, specs, {})
                for specs in self.specs
            ]
        return self._declared

    def match_call(
        self, function: Callable[..., Any], args: Any, kwargs: Any
    ) -> tuple[int, Sequence[Any]]:
        """Return the index of the signature that a call fits, and the inputs of its program."""
        array_types = tuple([(x.dtype, x.shape) if type(x) is np.ndarray else None for x in args])
        if not kwargs and (index := self._indices.get(array_types)) is not None:
            return index, Checked(args)
        index, inputs = self._match(function, args, kwargs, _convert_input)
        all_numeric = all(pair and pair[0] != dtypes.STRING for pair in array_types)
        if all_numeric and not kwargs and all(map(operator.is_, inputs, args)):
            memoize(self._indices, array_types, index)
        if not any(isinstance(x, Future) for x in inputs):
            return index, Checked(inputs)
        # The engine checks these again, so lists go back to the form that callers give.
        return index, [x.items() if type(x) is types.TensorList else x for x in inputs]

    def convert_traced_call(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Return the `(args, kwargs)` of a call from traced code, converted to its signature."""
        index, inputs = self._match(function, args, kwargs, _convert_traced_input)
        declared, remaining = self._declared[index], iter(inputs)
        leaves = (next(remaining) if type(x) is Input else x for x in declared.leaves)
        return pytrees.build(declared.structure, leaves)

    def _match(
        self,
        function: Callable[..., Any],
        args: Any,
        kwargs: Any,
        convert: Callable[[Any, Input, dict[str, Any]], Any],
    ) -> tuple[int, list[Any]]:
        """The index of the first signature that the arguments fit, and its converted inputs.

        `convert(leaf, input, sizes)` raises ValueError if a leaf does not fit. It binds named sizes
        in `sizes`, which all the leaves share.
        """
        needs_binding = kwargs or any(x is None for x in args)
        tree = bind_arguments(function, args, kwargs) if needs_binding else (args, kwargs)
        problems = []
        for index, declared in enumerate(self.arguments(function)):
            inputs: list[Any] = []
            sizes: dict[str, Any] = {}
            position = None
            try:
                leaves = pytrees.leaves_like(declared.structure, tree)
                for position, expected in enumerate(declared.leaves):
                    if type(expected) is Input:
                        inputs.append(convert(leaves[position], expected, sizes))
                    elif leaves[position] is not expected:
                        raise RuleError(f"expected {expected!r}")
            except ValueError as error:
                names = declared.names(function)
                if position is None:
                    given_leaves, structure = pytrees.flatten(tree)
                    given = Arguments(structure, given_leaves).names(function)
                    problem = f"it takes {_listed(names)}, but the call gives {_listed(given)}"
                else:
                    problem = f"{names[position]}: {error}"
                problems.append(f"\n  {index}: {problem}")
            else:
                return index, inputs
        raise usage_error(
            f"the arguments fit no signature of {name_of(function)}:{''.join(problems)}"
        )


def _listed(names: Sequence[str]) -> str:
    return abridge(", ".join(names)) or "nothing"


def _convert_input(leaf: Any, expected: Input, sizes: dict[str, int]) -> Any:
    return leaf if isinstance(leaf, Future) else conversion.convert(leaf, expected.type, sizes)


def _convert_traced_input(leaf: Any, expected: Input, sizes: dict[str, Dim]) -> Tracer:
    value = calls.as_operand(leaf, expected.type)
    types.implies(value.type, expected.type, sizes)  # Raises if it can never fit.
    return expected.tracer_for(value)
