"""Users' own kernels."""

from __future__ import annotations

import inspect
import numbers
import re
from collections.abc import Callable, Sequence
from typing import Any, Literal, TypeVar

import attrs
import numpy as np

from mlrt.api import values
from mlrt.errors import ProgramError
from mlrt.ir import registry
from mlrt.ir.failures import KernelRaised
from mlrt.link import ownership
from mlrt_ops import dims, dtypes, types
from mlrt_ops.attributes import Attributes
from mlrt_ops.kernel import Effects, Kernel
from mlrt_ops.types import RuleError, TensorList, TensorType, Type, UnrankedType

Function = TypeVar("Function", bound=Callable[..., Any])

DEFAULT_COST_NS = 1_000_000  # Enough to get a stream of its own, and to stay off the event loop.
_NAME = re.compile(r"[A-Za-z_]\w*(\.\w+)+", re.ASCII)


def _as_shape(shape: Any) -> tuple[int | str | None, ...] | None:
    def valid(dim: Any) -> bool:
        if isinstance(dim, str):
            return bool(dim) and not dim.startswith("?")
        return dim is None or (isinstance(dim, numbers.Integral) and int(dim) >= 0)

    if shape is None:
        return None
    if not isinstance(shape, tuple | list) or not all(map(valid, shape)):
        raise ProgramError(
            f"a shape is a tuple of sizes, names and None, such as (None, 4), not {shape!r}"
        )
    return tuple(dim if dim is None or isinstance(dim, str) else int(dim) for dim in shape)


def _as_dtype(dtype: Any) -> np.dtype[Any]:
    try:
        found: np.dtype[Any] = np.dtype(object if dtype == "string" else dtype)
    except TypeError:
        raise ProgramError(f"{dtype!r} is not a dtype") from None
    found = dtypes.STRING if found.kind in "UT" else found
    if dtype is None or found not in dtypes.NAMES:
        raise ProgramError(f"dtype {dtype!r} is not supported")
    return found


@attrs.frozen
class TensorSpec:
    """A tensor's shape and dtype. A dimension is a size, a name, or None for any size.

    Dimensions that share a name are equal. A shape of None allows any rank.
    """

    shape: tuple[int | str | None, ...] | None = attrs.field(converter=_as_shape)
    dtype: np.dtype[Any] = attrs.field(converter=_as_dtype)


def _type_of(spec: TensorSpec) -> Type:
    if spec.shape is None:
        return UnrankedType(spec.dtype)
    shape = (
        dims.UNKNOWN if d is None else dims.symbol(d) if isinstance(d, str) else d
        for d in spec.shape
    )
    return TensorType(spec.dtype, tuple(shape))


def kernel(
    name: str,
    *,
    results: Sequence[TensorSpec],
    cost: float | None = None,
    pure: bool = False,
    resource: str | None = None,
    blocking: bool = False,
    loop: Literal["trio", "asyncio"] = "trio",
) -> Callable[[Function], Function]:
    """Register a function, plain or `async def`, as the kernel `name` for programs loaded later.

    It gets its operands as read-only arrays, and returns one value for each of `results`: a
    tuple if there are several. `cost` is in nanoseconds. docs/kernels.md explains the options.
    """

    def refuse(problem: str) -> ProgramError:
        return ProgramError(f"kernel {name!r}: {problem}")

    if not isinstance(name, str) or not _NAME.fullmatch(name) or name.startswith(registry.RESERVED):
        raise refuse(
            f'names look like "app.lookup", and cannot start with {", ".join(registry.RESERVED)}'
        )
    if not isinstance(results, list | tuple) or not all(isinstance(r, TensorSpec) for r in results):
        raise refuse("results must be a list of mlrt.TensorSpec")
    if cost is not None and not (isinstance(cost, numbers.Real) and 0 <= cost < 2**62):
        raise refuse(f"cost must be a number of nanoseconds, not {cost!r}")
    if resource is not None and not isinstance(resource, str):
        raise refuse(f"resource must be a name, not {resource!r}")
    if loop not in ("trio", "asyncio"):
        raise refuse(f'loop must be "trio" or "asyncio", not {loop!r}')

    def register(function: Function) -> Function:
        if (
            not callable(function)
            or inspect.isgeneratorfunction(function)
            or inspect.isasyncgenfunction(function)
        ):
            raise refuse("it must be a function that returns its results")
        is_async = any(map(inspect.iscoroutinefunction, (function, type(function).__call__)))
        if blocking and is_async:
            raise refuse("blocking=True is for plain functions; an `async def` must not block")
        if loop == "asyncio" and not is_async:
            raise refuse('loop="asyncio" is for `async def` functions')
        try:
            declared = [_type_of(spec) for spec in results]
        except RuleError as error:
            raise refuse(str(error)) from None
        registry.USER_KERNELS[name] = Kernel(
            name,
            run=_wrap(function, declared, is_async),
            rule=_rule(declared),
            arity=_arity(function),
            cost=DEFAULT_COST_NS if cost is None else int(cost),
            effects=Effects(pure, resource, loop if is_async else "thread" if blocking else None),
            builtin=False,
        )
        return function

    return register


def _arity(function: Callable[..., Any]) -> tuple[int, int | None]:
    try:
        parameters = list(inspect.signature(function).parameters.values())
    except (TypeError, ValueError):  # Some built-in functions have no signature.
        return 0, None
    positional = [p for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    variadic = any(p.kind is p.VAR_POSITIONAL for p in parameters)
    return sum(p.default is p.empty for p in positional), None if variadic else len(positional)


def _rule(declared: Sequence[Type]) -> Callable[[Sequence[Type], Attributes], tuple[Type, ...]]:
    def rule(operands: Sequence[Type], attributes: Attributes) -> tuple[Type, ...]:
        for type in operands:
            if not types.is_data(type):
                raise RuleError(f"takes tensors and lists, got {type}")
        return tuple(map(types.anonymous, declared))  # Its names are not the program's.

    return rule


def _read_only(value: Any) -> Any:
    if value is None:
        return None
    if isinstance(value, TensorList):
        return [_read_only(item) for item in value.items()]
    view = np.asarray(value).view()
    view.flags.writeable = False
    return view


def _wrap(
    function: Callable[..., Any], declared: Sequence[Type], is_async: bool
) -> Callable[..., Any]:
    def checked(returned: Any) -> tuple[Any, ...]:
        if inspect.iscoroutine(returned):
            returned.close()
            raise RuleError("it returned a coroutine: declare it with `async def`, or await that")
        items = [returned] if len(declared) == 1 else () if returned is None else returned
        if not isinstance(items, tuple | list) or len(items) != len(declared):
            count = len(items) if isinstance(items, tuple | list) else 1
            raise RuleError(f"it declares {len(declared)} results, but returned {count}")
        sizes: dict[str, int] = {}
        results = []
        for index, (item, type) in enumerate(zip(items, declared, strict=True)):
            try:
                # A copy, because the kernel may keep its buffer and write to it again.
                results.append(ownership.copied(values.convert(item, type, sizes)))
            except RuleError as error:
                raise RuleError(f"result {index}: {error}") from None
        return tuple(results)

    def run(*operands: Any) -> tuple[Any, ...]:
        try:
            returned = function(*map(_read_only, operands))
        except Exception as error:
            raise KernelRaised from error
        return checked(returned)

    async def run_async(*operands: Any) -> tuple[Any, ...]:
        try:
            returned = await function(*map(_read_only, operands))
        except Exception as error:
            raise KernelRaised from error
        return checked(returned)

    return run_async if is_async else run
