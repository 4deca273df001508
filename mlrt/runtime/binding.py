"""Matches a call's arguments to a function's inputs, and converts them to the declared types."""

from __future__ import annotations

import contextlib
import difflib
import itertools
import re
from collections.abc import Mapping, Sequence
from typing import Any, cast

import attrs
import numpy as np

from mlrt.errors import InputError, escape_controls
from mlrt.ir.graph import Module
from mlrt.runtime.host_futures import HostFuture
from mlrt.values import conversion, maps, pytrees
from mlrt_ops.core import dtypes, types
from mlrt_ops.core.types import OptionalType, RuleError, TensorType, Type
from mlrt_scheduler import forks

_OPTIONS = ("timeout", "runtime", "priority", "check_numerics", "device", "keep_on_device")


def overloaded_name(name: str) -> str:
    """Return the function that `name` is a signature of: "f#1" is a second signature of "f"."""
    return re.sub(r"#[0-9]+$", "", name)


def _is_scalar(type: Type) -> bool:
    content = type.element if isinstance(type, OptionalType) else type
    return isinstance(content, TensorType) and not content.shape


def _is_like_session_run(args: Sequence[Any]) -> bool:
    """Whether the arguments are None or the names of outputs, and then a mapping."""
    if len(args) != 2 or not isinstance(args[1], Mapping):
        return False
    return args[0] is None or (type(args[0]) is list and all(type(x) is str for x in args[0]))


class Checked(list[Any]):
    """Inputs, in order, that are already known to be values of the declared types."""

    __slots__ = ()


class InputBinder:
    """Orders, checks and converts the arguments of the exported function `name`."""

    def __init__(self, module: Module, name: str) -> None:
        self.module, self.name = module, name
        self.signature = module.functions[name].signature
        params = self.signature.params
        self.inputs = tuple(port.name for port in params)
        self._optional = {port.name for port in params if isinstance(port.type, OptionalType)}
        # The dtypes and shapes of the last arrays that passed, so that a repeat passes quickly.
        self._last_passed: list[Any] | None = None
        self._all_tensors = all(isinstance(port.type, TensorType) for port in params)
        # An array of objects may hold anything, so the elements of these are checked every time.
        self._is_text = [types.dtype_of(port.type) == dtypes.STRING for port in params]
        self._has_text = any(self._is_text)

    @forks.cached_property
    def scalar_inputs(self) -> set[int]:
        """The positions of the scalar inputs that also accept shape [1], as exporters often use.

        An input is left out if another signature has no scalar there, and so may match that shape.
        """
        stem = overloaded_name(self.name)
        signatures = [
            self.module.functions[name].signature
            for name in self.module.exports
            if overloaded_name(name) == stem
        ]
        return {
            index
            for index in range(len(self.inputs))
            if all(_is_scalar(port.type) for s in signatures for port in s.params[index:][:1])
        }

    def bind(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[Sequence[Any], bool]:
        """Return the converted inputs in order, and whether any is a future (left as it is)."""
        if type(args) is Checked:
            return args, False
        if kwargs or (len(args) == 1 and type(args[0]) is dict):
            named = kwargs or args[0]
            if tuple(named) == self.inputs and not (kwargs and args):
                args, kwargs = list(named.values()), {}
        if (
            not kwargs
            and self._last_passed
            == [(x.dtype, x.shape) if type(x) is np.ndarray else None for x in args]
            and (not self._has_text or self._holds_only_str(args))
        ):
            return args, False
        try:
            return self._bind(args, kwargs)
        except InputError as error:
            if (flat := self.flatten_nested(args, kwargs)) is None:
                if _is_like_session_run(args):
                    advice = "give the dict of inputs alone, and pick the outputs from the result"
                    raise InputError(f"{error}. Unlike in onnxruntime, {advice}") from None
                raise
        return self._bind(flat, {})

    def _holds_only_str(self, arrays: Sequence[Any]) -> bool:
        """Whether every element of the inputs that take strings is a `str`."""
        items: list[Any] = []
        for array in itertools.compress(arrays, self._is_text):
            items += array.ravel().tolist()
        return set(map(type, items)) <= {str}

    def flatten_nested(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any] | None:
        """Return the inputs in order if they are nested, "x.ids" as `x={"ids": ...}`; or None."""
        roots = list(dict.fromkeys(name.partition(".")[0] for name in self.inputs))
        if len(roots) != len(args) + len(kwargs):
            return None
        pending = [*zip(roots, args, strict=False), *kwargs.items()]
        by_name: dict[str, Any] = {}
        for name, argument in pending:
            if name in self.inputs:
                by_name[name] = argument
            elif any(other.startswith(f"{name}.") for other in self.inputs) and (
                parts := pytrees.parts(argument)
            ):
                pending += zip([f"{name}.{key}" for key in parts[1]], parts[2], strict=True)
            elif argument is not None:
                return None
        nested = len(pending) > len(roots) and len(by_name) == len(self.inputs)
        return [by_name[name] for name in self.inputs] if nested else None

    def in_order(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Sequence[Any]:
        """Return the inputs in order, from arguments by position, by name or in one mapping."""
        if (
            len(args) == 1
            and not kwargs
            and type(args[0]) is not np.ndarray
            and isinstance(args[0], Mapping)
            and not maps.is_only_input(args[0], self.signature.params)
        ):
            args, kwargs = [], args[0]
        if kwargs or len(args) != len(self.inputs):
            return self._by_name(args, kwargs)
        return args

    def _bind(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[Sequence[Any], bool]:
        args = self.in_order(args, kwargs)
        layouts = [(x.dtype, x.shape) if type(x) is np.ndarray else None for x in args]
        if layouts == self._last_passed and self._holds_only_str(args):
            return args, False
        sizes: dict[str, int] = {}
        bound: list[Any] = [
            x if isinstance(x, HostFuture) else self.convert(i, x, sizes)
            for i, x in enumerate(args)
        ]
        if any(isinstance(x, HostFuture) for x in bound):
            return bound, True
        if self._all_tensors:
            self._last_passed = [(x.dtype, x.shape) for x in bound]
        return bound, False

    def convert(self, index: int, argument: Any, sizes: dict[str, int]) -> Any:
        """Convert `argument` for input `index`. Its named sizes must agree with `sizes`."""
        port = self.signature.params[index]
        try:
            if port.keys is not None and maps.holds_dicts(argument):
                argument = maps.to_matrix(argument, port)
            return conversion.convert(argument, port.type, sizes)
        except RuleError as error:
            if index in self.scalar_inputs:
                with contextlib.suppress(RuleError):
                    one = attrs.evolve(
                        cast(TensorType, types.innermost_type(port.type)), shape=(1,)
                    )
                    return conversion.convert(argument, one, {}).reshape(())
            wanted = types.dtype_of(port.type)
            castable = (
                isinstance(argument, np.ndarray) and wanted is not None and argument.dtype != wanted
            )
            hint = f" (it needs dtype {wanted}, not {argument.dtype})" if castable else ""
            raise InputError(escape_controls(f"input {port.name!r}: {error}{hint}")) from None

    def _by_name(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
        rest = self.inputs[len(args) :]
        if self._optional:
            kwargs = {**dict.fromkeys(self._optional.intersection(rest)), **kwargs}
        if len(args) + len(kwargs) == len(self.inputs) and all(name in kwargs for name in rest):
            return [*args, *[kwargs[name] for name in rest]]
        raise InputError(escape_controls(self._describe_mismatch(len(args), kwargs)))

    def _describe_mismatch(self, count: int, kwargs: Mapping[str, Any]) -> str:
        takes = f"@{self.name} takes {', '.join(map(repr, self.inputs)) or 'no inputs'}"
        if count > len(self.inputs):
            return f"too many inputs ({count}): {takes}"
        for name in kwargs:
            if name in self.inputs[:count]:
                return f"input {name!r} is given both by position and by name"
            if name in _OPTIONS and name not in self.inputs:
                return f"unknown input {name!r}: for the option, use with_options({name}=...)"
            if name not in self.inputs:
                close = difflib.get_close_matches(str(name), self.inputs, 1)
                hint = f" (did you mean {close[0]!r}?)" if close else ""
                return f"unknown input {name!r}{hint}: {takes}"
        missing = (port for port in self.signature.params[count:] if port.name not in kwargs)
        return "missing input " + ", ".join(f"{port.name!r} ({port.type})" for port in missing)
