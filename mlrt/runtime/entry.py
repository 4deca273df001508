"""An exported function, linked: how to bind its inputs, and how to hand back its outputs."""

from __future__ import annotations

import contextlib
import difflib
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, cast

import attrs
import numpy as np

from mlrt.api.futures import Future
from mlrt.codegen.linker import LinkedModule
from mlrt.errors import InputError, printable
from mlrt.ir.effects import EffectSummary
from mlrt.ir.graph import Module
from mlrt.passes.streaming_outputs import with_streaming_outputs
from mlrt.runtime import inline_call
from mlrt.values import conversion, ownership, pytrees
from mlrt_ops.core import dtypes, types
from mlrt_ops.core.types import OptionalType, RuleError, TensorType, Type
from mlrt_scheduler import forks
from mlrt_scheduler.futures import Frame


def overloaded_name(name: str) -> str:
    """The function that `name` is a signature of: "f#1" is a second signature of "f"."""
    return re.sub(r"#[0-9]+$", "", name)


def _is_scalar(type: Type) -> bool:
    content = type.element if isinstance(type, OptionalType) else type
    return isinstance(content, TensorType) and not content.shape


class Checked(list[Any]):
    """Inputs, in order, that are already known to be values of the declared types."""

    __slots__ = ()


class Entry:
    def __init__(
        self, module: Module, name: str, linked: LinkedModule, effects: EffectSummary
    ) -> None:
        function = module.functions[name]
        self.name, self.effects, self.signature = name, effects, function.signature
        self.generator = linked.generators[name]
        self.direct = linked.direct.get(name)
        self.is_taped = name in linked.taped
        self.is_brief = inline_call.can_restart(
            module, name, self.is_taped
        )  # Until a call proves long.
        self.inputs = tuple(port.name for port in self.signature.params)
        self.outputs = tuple(port.name for port in self.signature.results)
        self._optional = {p.name for p in self.signature.params if isinstance(p.type, OptionalType)}
        self._module = module
        whole = linked.unsplit.get(name, function)  # An await hides where its value came from.
        self._fresh = ownership.has_fresh_results(whole) and all(
            types.is_tensor(value.type) for value in function.returns
        )
        # The dtypes and shapes of the last arrays that passed, so that a repeat passes quickly.
        self._passed: list[Any] | None = None
        self._numeric = all(
            isinstance(port.type, TensorType) and port.type.dtype != dtypes.STRING
            for port in self.signature.params
        )

    @forks.cached_property
    def scalar_inputs(self) -> set[int]:
        """The inputs that also take shape [1], as exporters' examples often give a scalar.

        Where another signature of the function has no scalar, that shape is left for it.
        """
        stem = overloaded_name(self.name)
        signatures = [
            self._module.functions[name].signature
            for name in self._module.exports
            if overloaded_name(name) == stem
        ]
        return {
            index
            for index in range(len(self.inputs))
            if all(_is_scalar(port.type) for s in signatures for port in s.params[index:][:1])
        }

    @forks.cached_property
    def eager(self) -> Callable[..., Frame]:
        """The form that takes futures, and fulfils a promise for each output."""
        module, name = with_streaming_outputs(self._module, self.name)
        return LinkedModule(module, [name]).generators[name]

    def bind(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[Sequence[Any], bool]:
        """The inputs in order, and whether any is a future, which is left as it is."""
        if type(args) is Checked:
            return args, False
        if not kwargs and self._passed == [
            (x.dtype, x.shape) if type(x) is np.ndarray else None for x in args
        ]:
            return args, False
        try:
            return self._bind(args, kwargs)
        except InputError:
            if (flat := self.unnested(args, kwargs)) is None:
                raise
        return self._bind(flat, {})

    def unnested(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any] | None:
        """The inputs in order, if they are given nested: "x.ids" as `x={"ids": ...}`."""
        roots = list(dict.fromkeys(name.partition(".")[0] for name in self.inputs))
        if len(roots) != len(args) + len(kwargs):
            return None
        pending = [*zip(roots, args, strict=False), *kwargs.items()]
        found: dict[str, Any] = {}
        for name, given in pending:
            if name in self.inputs:
                found[name] = given
            elif any(other.startswith(f"{name}.") for other in self.inputs) and (
                parts := pytrees.parts(given)
            ):
                pending += zip([f"{name}.{key}" for key in parts[1]], parts[2], strict=True)
            elif given is not None:
                return None
        nested = len(pending) > len(roots) and len(found) == len(self.inputs)
        return [found[name] for name in self.inputs] if nested else None

    def in_order(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Sequence[Any]:
        if (
            len(args) == 1
            and not kwargs
            and type(args[0]) is not np.ndarray
            and isinstance(args[0], Mapping)
        ):
            args, kwargs = [], args[0]
        if kwargs or len(args) != len(self.inputs):
            return self._by_name(args, kwargs)
        return args

    def _bind(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[Sequence[Any], bool]:
        args = self.in_order(args, kwargs)
        if [(x.dtype, x.shape) if type(x) is np.ndarray else None for x in args] == self._passed:
            return args, False
        sizes: dict[str, int] = {}
        bound: list[Any] = [
            x if isinstance(x, Future) else self.convert(i, x, sizes) for i, x in enumerate(args)
        ]
        if any(isinstance(x, Future) for x in bound):
            return bound, True
        if self._numeric:
            self._passed = [(x.dtype, x.shape) for x in bound]
        return bound, False

    def convert(self, index: int, given: Any, sizes: dict[str, int]) -> Any:
        port = self.signature.params[index]
        try:
            return conversion.convert(given, port.type, sizes)
        except RuleError as error:
            if index in self.scalar_inputs:
                with contextlib.suppress(RuleError):
                    one = attrs.evolve(cast(TensorType, types.innermost(port.type)), shape=(1,))
                    return conversion.convert(given, one, {}).reshape(())
            wanted = types.dtype_of(port.type)
            castable = (
                isinstance(given, np.ndarray) and wanted is not None and given.dtype != wanted
            )
            hint = f" (it needs dtype {wanted}, not {given.dtype})" if castable else ""
            raise InputError(printable(f"input {port.name!r}: {error}{hint}")) from None

    def named(self, results: Sequence[Any], arguments: Sequence[Any]) -> dict[str, Any]:
        """The outputs by name: C-contiguous arrays that share no memory."""
        try:
            if not self._fresh:
                return dict(zip(self.outputs, ownership.detach(results, arguments), strict=True))
            if len(results) == 1:
                return {self.outputs[0]: np.asarray(results[0], None, "C")}
            ordered = [np.asarray(result, None, "C") for result in results]
            return dict(zip(self.outputs, ordered))  # noqa: B905 - strict is slow.
        except MemoryError as error:
            raise self.signature.location.error(
                f"an output does not fit in memory: {error}"
            ) from None

    def _by_name(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
        rest = self.inputs[len(args) :]
        if self._optional:
            kwargs = {**dict.fromkeys(self._optional.intersection(rest)), **kwargs}
        if len(args) + len(kwargs) == len(self.inputs) and all(name in kwargs for name in rest):
            return [*args, *[kwargs[name] for name in rest]]
        raise InputError(printable(self._mismatch(len(args), kwargs)))

    def _mismatch(self, count: int, kwargs: Mapping[str, Any]) -> str:
        takes = f"@{self.name} takes {', '.join(map(repr, self.inputs)) or 'no inputs'}"
        if count > len(self.inputs):
            return f"too many inputs ({count}): {takes}"
        for name in kwargs:
            if name in self.inputs[:count]:
                return f"input {name!r} is given both by position and by name"
            if name in ("timeout", "runtime") and name not in self.inputs:
                return f"unknown input {name!r}: for the option, use with_options({name}=...)"
            if name not in self.inputs:
                close = difflib.get_close_matches(str(name), self.inputs, 1)
                hint = f" (did you mean {close[0]!r}?)" if close else ""
                return f"unknown input {name!r}{hint}: {takes}"
        missing = (port for port in self.signature.params[count:] if port.name not in kwargs)
        return "missing input " + ", ".join(f"{port.name!r} ({port.type})" for port in missing)
