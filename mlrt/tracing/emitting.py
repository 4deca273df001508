"""`mlrt.emit`, which hands a value to the caller while the call goes on."""

from __future__ import annotations

import dataclasses
from typing import Any

from mlrt.errors import InputError
from mlrt.ir import control, item_structure
from mlrt.ir.graph import Value
from mlrt.runtime.emitting_call import IN_KERNEL
from mlrt.tracing.errors import trace_error
from mlrt.tracing.scope import ACTIVE, current
from mlrt.tracing.tracer import Tracer
from mlrt.tracing.user_functions import lift
from mlrt.values import pytrees


def emit(value: Any, /) -> None:
    """In traced code, hand an item to the caller of `stream` or `stream_sync`.

    The item is a copy of the value as it is now. The call waits here while its caller is too far
    behind. Under `run`, and in plain Python, nobody reads the item and it is dropped.
    docs/streaming.md has the rules.

    Args:
        value: An array, a number or a `TensorList`. They may nest, beside strings and None.

    Raises:
        TraceError: The value holds something else.
        InputError: It is called in a kernel of a call whose items are being read.

    Example:
        >>> @mlrt.function
        ... def extremes(x):
        ...     mlrt.emit(x.min())
        ...     mlrt.emit({"highest": x.max()})
        >>> with extremes.stream_sync(np.array([3, 9, 4])) as items:
        ...     list(items)
        [array(3), {'highest': array(9)}]
    """
    if ACTIVE.get() is None:
        if IN_KERNEL.get():
            raise InputError("a kernel cannot emit: return the value, and emit it in traced code")
        return
    operands: list[Value] = []
    structure = _describe(value, operands, depth=0)
    attributes = {} if structure == item_structure.OPERAND else {"structure": structure}
    current().emit(control.EMIT, operands, attributes)


def _describe(tree: Any, operands: list[Value], depth: int) -> str:
    """Return the text of the structure of `tree`, and add its traced leaves to `operands`."""
    if (container := pytrees.parts(tree)) is None:
        return _describe_leaf(lift(tree), operands)
    pytrees.check_depth(depth)
    cls, keys, children = container
    texts = [_describe(child, operands, depth + 1) for child in children]
    if cls is list:
        return f"[{', '.join(texts)}]"
    if cls is tuple:
        return f"({', '.join(texts)}{',' if len(texts) == 1 else ''})"
    pairs = list(zip(keys, texts, strict=True))
    if issubclass(cls, tuple) or dataclasses.is_dataclass(cls):
        if private := [name for name in keys if name.startswith("_")]:
            raise trace_error(
                f"an item's fields need public names, and {cls.__name__} has {private[0]!r}",
                "Use a dict.",
            )
        return f"{cls.__name__}({', '.join(f'{name}={text}' for name, text in pairs)})"
    for key in keys:
        if type(key) not in (str, int):
            raise trace_error(f"the keys of an item's dict must be strings or ints, not {key!r}")
    return f"{{{', '.join(f'{key!r}: {text}' for key, text in pairs)}}}"


def _describe_leaf(leaf: Any, operands: list[Value]) -> str:
    if isinstance(leaf, Tracer):
        operands.append(leaf.value)
        return item_structure.OPERAND
    if leaf is not None and type(leaf) is not str:
        raise trace_error(
            f"an item cannot hold a {type(leaf).__name__}",
            "Use arrays, numbers, strings and None.",
        )
    return repr(leaf)
