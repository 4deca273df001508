"""Takes a traced function's arguments apart, and decides which leaves are inputs of the program."""

from __future__ import annotations

import inspect
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import attrs
import numpy as np

from mlrt import introspection
from mlrt.api.lists import TensorList
from mlrt.api.specs import TensorSpec, type_of_spec
from mlrt.errors import InputError, escape_controls
from mlrt.ir.graph import Value
from mlrt.tracing.traced_list import make_tracer
from mlrt.tracing.tracer import ARGUMENT, Tracer
from mlrt.values import conversion, pytrees
from mlrt.values.pytrees import NUMBERS, PLAIN
from mlrt_ops.core import types
from mlrt_ops.core.types import ListType, RuleError, Type


@attrs.frozen
class Input:
    """A leaf of the arguments that becomes an input of the program."""

    type: Type
    weak: bool = False  # Whether the leaf is a Python number.
    mutable: bool = True  # Whether it is an array, so that `+=` would change the caller's object.

    def tracer_for(self, value: Value) -> Tracer:
        """Return the tracer that the traced function receives for this input's IR `value`."""
        return make_tracer(value, ARGUMENT if self.mutable else "", self.weak)


def is_array(leaf: Any) -> bool:
    """Whether `leaf` is a NumPy array or scalar, a `TensorList`, or another library's tensor."""
    if isinstance(leaf, np.ndarray | np.generic | TensorList):
        return True
    cls = type(leaf)
    has_array_protocol = hasattr(cls, "__dlpack__") or hasattr(cls, "__array__")
    return has_array_protocol and not cls.__module__.startswith("mlrt.")


def as_tensor(leaf: Any, declared: Type = types.TENSOR) -> Any:
    """`leaf`, converted to what a program takes for an input of the `declared` type."""
    try:
        if isinstance(leaf, np.matrix):
            raise RuleError("the operators of np.matrix have other meanings; pass np.asarray of it")
        return conversion.convert(leaf, declared, {})
    except RuleError as error:
        raise _untraceable_error(error) from None


def _untraceable_error(error: RuleError) -> InputError:
    return InputError(escape_controls(f"an argument cannot be traced: {error}"))


def describe_leaf(leaf: Any) -> Any:
    """Convert an example or a spec to an `Input`. Any other leaf is returned as it is."""
    try:
        if isinstance(leaf, TensorSpec):
            if leaf.dtype is None:
                raise RuleError("its spec has no dtype")
            return Input(type_of_spec(leaf), mutable=leaf.shape != ())
        if isinstance(leaf, TensorList):
            return Input(ListType(types.erase_dim_names(_element_type(leaf))))
        if is_array(leaf) or type(leaf) in (*NUMBERS, str):
            leaf_type = types.type_of(as_tensor(leaf))
            is_scalar = isinstance(leaf, (np.generic, *PLAIN))
            return Input(leaf_type, weak=type(leaf) in NUMBERS, mutable=not is_scalar)
    except RuleError as error:
        raise _untraceable_error(error) from None
    return leaf


def _element_type(items: TensorList) -> Type:
    """The type of a list's items: its declared `element`, or else the join of their types."""
    if items.element is not None:
        return type_of_spec(items.element)
    if not items:
        raise RuleError("an empty TensorList needs `element`, the spec of its items")
    common, *others = (types.type_of(as_tensor(item)) for item in items)
    for other in others:
        common = types.join(common, other)
    return common


@attrs.frozen
class Arguments:
    """The tree `(args, kwargs)`, flattened.

    The traced function gets a tracer for each leaf that is an `Input`, and the others as they are.
    """

    structure: pytrees.Structure
    leaves: Sequence[Any]

    @classmethod
    def from_examples(
        cls, function: Callable[..., Any], examples: Sequence[Any], named: Mapping[str, Any]
    ) -> Arguments:
        """Arguments in which every array, number, string and spec is an input."""
        leaves, structure = pytrees.flatten(bind_arguments(function, examples, named))
        return cls(structure, [describe_leaf(leaf) for leaf in leaves])

    def static_leaves(self) -> list[Any]:
        """The leaves that are not inputs, and so are fixed in the program."""
        return [leaf for leaf in self.leaves if not isinstance(leaf, Input)]

    def names(self, function: Callable[..., Any]) -> list[str]:
        """A name for each leaf, from its parameter and its path there, such as "batch.ids"."""
        paths = pytrees.paths(self.structure)
        count = max((key + 1 for is_keyword, key, *_ in paths if not is_keyword), default=0)
        positional = positional_names(function, count)
        names = [
            pytrees.format_path((key if is_keyword else positional[key], *path))
            for is_keyword, key, *path in paths
        ]
        return unique_names(names)

    def input_types(self, function: Callable[..., Any]) -> dict[str, Type]:
        """The type of each input of the program, by name and in order."""
        pairs = zip(self.names(function), self.leaves, strict=True)
        return {name: leaf.type for name, leaf in pairs if isinstance(leaf, Input)}


def positional_names(function: Callable[..., Any], count: int) -> list[str]:
    """The names of the first `count` arguments by position. Those of `*xs` are "xs_0" and so on."""
    parameters = getattr(_signature(function), "parameters", {}).values()
    names = [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]
    variadic = next((p.name for p in parameters if p.kind is p.VAR_POSITIONAL), "input")
    return [*names, *(f"{variadic}_{index}" for index in range(count))][:count]


def is_argument_name(function: Callable[..., Any], name: object) -> bool:
    """Whether `name` may be that of a parameter, or the path of a leaf of one ("batch.ids")."""
    if (signature := _signature(function)) is None:
        return True
    root = str(name).partition(".")[0]
    return any(
        root == p.name
        or (p.kind is p.VAR_POSITIONAL and root.startswith(f"{p.name}_"))
        or (p.kind is p.VAR_KEYWORD and root == name)
        for p in signature.parameters.values()
    )


def needs_no_arguments(function: Callable[..., Any]) -> bool:
    """Whether the function's signature is known, and has a default for every parameter."""
    signature = _signature(function)
    return signature is not None and all(
        parameter.default is not parameter.empty for parameter in signature.parameters.values()
    )


def _signature(function: Callable[..., Any]) -> inspect.Signature | None:
    if not callable(function):
        raise InputError(f"only a function can be traced, not a {type(function).__name__}")
    try:
        return introspection.signature(function)
    except (TypeError, ValueError):  # Some built-in functions have none.
        return None


def bind_arguments(
    function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The arguments in a normal form. Raises `InputError` if `function` cannot take them.

    They are in the order of the parameters, by position where possible, and without any None whose
    parameter defaults to None.
    """
    if (signature := _signature(function)) is None:
        return tuple(args), dict(kwargs)
    try:
        bound = signature.bind(*args, **kwargs)
    except TypeError as error:
        raise InputError(
            escape_controls(f"{getattr(function, '__name__', function)}: {error}")
        ) from None
    for name, argument in list(bound.arguments.items()):
        if argument is None and signature.parameters[name].default is None:
            del bound.arguments[name]
    return bound.args, bound.kwargs


def unique_names(names: Sequence[str]) -> list[str]:
    """`names`, with a suffix such as "_1" on each that repeats an earlier one."""
    result: dict[str, None] = {}
    for name in names:
        choices = itertools.chain([name], (f"{name}_{n}" for n in itertools.count(1)))
        result[next(choice for choice in choices if choice not in result)] = None
    return list(result)
