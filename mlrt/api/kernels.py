"""`mlrt.kernel`, which registers a user's Python function as a kernel that programs can call."""

from __future__ import annotations

import functools
import inspect
import numbers
import re
import traceback
from collections.abc import Callable, Sequence
from typing import Any, Literal, TypeVar, cast

import numpy as np

from mlrt import introspection
from mlrt.api.specs import TensorSpec, type_of_spec
from mlrt.api.untraced_kernels import call_untraced
from mlrt.errors import ProgramError
from mlrt.ir import registry
from mlrt.ir.kernel_errors import KernelRaised
from mlrt.values import conversion, ownership
from mlrt.values.active_trace import RECORDER
from mlrt.values.call_sites import CallSite
from mlrt.values.lazy_coroutine import value_of
from mlrt_ops.core import types
from mlrt_ops.core.attributes import Attributes
from mlrt_ops.core.gradient_rule import CustomVJP
from mlrt_ops.core.kernel import Effects, Kernel
from mlrt_ops.core.types import RuleError, TensorList, Type

_Decorated = TypeVar("_Decorated", bound=Callable[..., Any])

DEFAULT_COST_NS = 1_000_000  # Enough to get a stream of its own, and to stay off the event loop.
_KERNEL_NAME = re.compile(r"[A-Za-z_]\w*(\.\w+)+", re.ASCII)
# Messages that show a library was used under the other's loop, though it did not raise the error.
_WRONG_LOOP_SYMPTOMS = {
    "asyncio": ("no running event loop", "unrecognized yield message"),
    "trio": ("Task got bad yield",),
}


def kernel(
    name: str,
    *,
    results: Sequence[TensorSpec],
    cost: float | None = None,
    pure: bool = False,
    resource: str | None = None,
    blocking: bool = False,
    loop: Literal["trio", "asyncio"] = "trio",
    gradient: Callable[..., Any] | None = None,
) -> Callable[[_Decorated], _Decorated]:
    """Register a function, plain or `async def`, as the kernel `name` for programs loaded later.

    The function gets its operands as read-only arrays, and returns one value for each of `results`:
    a tuple if there are several. Traced code calls the kernel by calling the decorated function.
    docs/kernels.md says more about the options.

    Args:
        name: The kernel's name in programs, which has a dot, such as "app.lookup".
        results: The spec of each result. What the function returns is checked, and copied.
        cost: Roughly how many nanoseconds a call takes. The default is a millisecond.
        pure: Whether the kernel has no effects, so that the compiler may fold, merge or drop it.
        resource: Kernels that name one resource run one at a time, in program order.
        blocking: Whether a plain function mostly waits. It then runs on a thread of its own, and
            does not count as a worker.
        loop: The async library that an `async def` uses.
        gradient: NumPy code, which is traced as `gradient(g, result, *operands)`. From `g`, the
            gradient of the result, it gives that of each operand, or None. For several results,
            `g` and `result` are tuples.

    Returns:
        A decorator. Outside traced code, the decorated function works as it did.

    Raises:
        ProgramError: The name is malformed or reserved, or an option does not suit the function.

    Example:
        >>> @mlrt.kernel("app.count_words", results=[mlrt.TensorSpec((), "int64")], pure=True)
        ... def count_words(text):
        ...     return len(text.item().split())
        >>> mlrt.trace(lambda text: count_words(text) * 2, "").run_sync("one two three")
        {'output_0': array(6)}
    """

    def refuse(problem: str) -> ProgramError:
        return ProgramError(f"kernel {name!r}: {problem}")

    if (
        not isinstance(name, str)
        or not _KERNEL_NAME.fullmatch(name)
        or name.startswith(registry.RESERVED)
    ):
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
    if gradient is not None and not callable(gradient):
        raise refuse(f"gradient must be a function, not {gradient!r}")

    def register(function: _Decorated) -> _Decorated:
        if isinstance(function, _KernelFunction):
            function = function.__wrapped__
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
            declared = [type_of_spec(spec) for spec in results]
        except RuleError as error:
            raise refuse(str(error)) from None
        runs_on: Literal["trio", "asyncio", "thread"] | None = None  # None means a worker.
        if is_async or blocking:
            runs_on = loop if is_async else "thread"
        registry.USER_KERNELS[name] = definition = Kernel(
            name=name,
            run=_make_run(function, declared, loop if is_async else None),
            type_rule=_make_type_rule(declared),
            arity=_arity(function),
            cost=DEFAULT_COST_NS if cost is None else int(cost),
            effects=Effects(pure, resource, runs_on),
            builtin=False,
            declared_results=tuple(declared),
            gradient=None if gradient is None else CustomVJP(gradient),
        )
        return cast(_Decorated, _KernelFunction(function, definition, declared))

    return register


class _KernelFunction:
    """Wraps a user's kernel function: a call runs it, but in traced code records the kernel."""

    __wrapped__: Any

    def __init__(
        self, function: Callable[..., Any], definition: Kernel, declared: Sequence[Type]
    ) -> None:
        functools.update_wrapper(self, function, updated=())
        self._definition, self._declared = definition, declared

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        recorder = RECORDER.get()
        if recorder is None:
            named = {name: value_of(x) for name, x in kwargs.items()}
            invoke = functools.partial(self.__wrapped__, *map(value_of, args), **named)
            check = functools.partial(_check_results, self._declared)
            return call_untraced(self._definition, invoke, check, CallSite.of_caller())
        if kwargs:
            try:
                bound = introspection.signature(self.__wrapped__).bind(*args, **kwargs)
            except (TypeError, ValueError) as error:
                raise recorder.refuse(f"{self._definition.name}: {error}") from None
            if bound.kwargs:
                raise recorder.refuse(
                    f"{self._definition.name} cannot be given {', '.join(bound.kwargs)} by name",
                    "A kernel's operands are its first parameters, with none left out.",
                )
            args = bound.args
        return recorder.call_kernel(self._definition, args, self._declared)

    def __getattr__(self, name: str) -> Any:
        # With `__code__` and the rest, `inspect` still sees whether it is an `async def`.
        return getattr(object.__getattribute__(self, "__wrapped__"), name)


def _arity(function: Callable[..., Any]) -> tuple[int, int | None]:
    """Return the fewest and the most positional arguments of `function`. None means no limit."""
    try:
        parameters = list(introspection.signature(function).parameters.values())
    except (TypeError, ValueError):  # Some built-in functions have no signature.
        return 0, None
    positional = [p for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    variadic = any(p.kind is p.VAR_POSITIONAL for p in parameters)
    return sum(p.default is p.empty for p in positional), None if variadic else len(positional)


def _make_type_rule(
    declared: Sequence[Type],
) -> Callable[[Sequence[Type], Attributes], tuple[Type, ...]]:
    def rule(operands: Sequence[Type], attributes: Attributes) -> tuple[Type, ...]:
        for type in operands:
            if not types.is_data(type):
                raise RuleError(f"takes tensors and lists, got {type}")
        return tuple(map(types.erase_dim_names, declared))  # A spec's names are not the program's.

    return rule


def _read_only_view(value: Any) -> Any:
    if value is None:
        return None
    if isinstance(value, TensorList):
        return [_read_only_view(item) for item in value.items()]
    view = np.asarray(value).view()
    view.flags.writeable = False
    return view


def _check_results(declared: Sequence[Type], returned: Any) -> tuple[Any, ...]:
    """Return copies of what a kernel's function returned, as the `declared` types."""
    if inspect.iscoroutine(returned):
        returned.close()
        raise RuleError("it returned a coroutine: declare it with `async def`, or await that")
    items = [returned] if len(declared) == 1 else returned
    if items is None:
        items = []
    if not isinstance(items, tuple | list) or len(items) != len(declared):
        count = len(items) if isinstance(items, tuple | list) else 1
        raise RuleError(f"it declares {len(declared)} results, but returned {count}")
    sizes: dict[str, int] = {}
    results = []
    for index, (item, type) in enumerate(zip(items, declared, strict=True)):
        try:
            # A copy, because the kernel may keep its buffer and write to it again.
            results.append(ownership.copy_value(conversion.convert(item, type, sizes)))
        except RuleError as error:
            raise RuleError(f"result {index}: {error}") from None
    return tuple(results)


def _make_run(
    function: Callable[..., Any], declared: Sequence[Type], loop: str | None
) -> Callable[..., Any]:
    """Return the kernel's `run`, which calls `function` and checks its results against `declared`.

    `loop` is the async library of an `async def`, and None for a plain function.
    """

    def run(*operands: Any) -> tuple[Any, ...]:
        try:
            returned = function(*map(_read_only_view, operands))
        except Exception as error:
            raise KernelRaised from error
        return _check_results(declared, returned)

    async def run_async(*operands: Any) -> tuple[Any, ...]:
        try:
            returned = await function(*map(_read_only_view, operands))
        except Exception as error:
            raise KernelRaised(_wrong_loop_hint(error, loop)) from error
        return _check_results(declared, returned)

    return run if loop is None else run_async


def _wrong_loop_hint(error: Exception, loop: str | None) -> str:
    """Return advice if `error` suggests that the kernel uses the other async library, else ""."""
    if not isinstance(error, RuntimeError | AttributeError | TypeError):
        return ""
    other = "asyncio" if loop == "trio" else "trio"
    *_, (innermost, _) = traceback.walk_tb(error.__traceback__)
    raised_by_other = str(innermost.f_globals.get("__name__")).partition(".")[0] == other
    if raised_by_other or any(symptom in str(error) for symptom in _WRONG_LOOP_SYMPTOMS[other]):
        return f'it runs under {loop}: if it uses {other}, declare it with loop="{other}"'
    return ""
