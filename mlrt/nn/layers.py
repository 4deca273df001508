"""Linear layers, embeddings, attention, and the functions on ids."""

from __future__ import annotations

import math
import operator
from typing import Any

import numpy as np

from mlrt.nn.activations import softmax
from mlrt.nn.support import (
    affine,
    as_array,
    call_kernel,
    cast,
    is_traced,
    on_floats,
    public,
)
from mlrt_ops.core import dtypes


@on_floats
def linear(x: Any, weight: Any, bias: Any = None) -> Any:
    """`x @ weight.T + bias`. The weight is (outputs, inputs), as PyTorch stores it.

    Args:
        x: A (..., inputs) array.
        weight: An (outputs, inputs) array.
        bias: An offset for each output, or None.

    Returns:
        A (..., outputs) array.

    Raises:
        InputError: The shapes do not fit together.

    Example:
        >>> mlrt.nn.linear([1.0, 2.0], weight=[[3, 4]], bias=[5]).tolist()
        [16.0]
    """
    weight = cast(weight, x.dtype)
    widths = [*x.shape[-1:], *weight.shape[-1:]]
    if all(isinstance(width, int) for width in widths) and len(set(widths)) > 1:
        raise ValueError(
            f"the weight is (outputs, inputs), so its last size must be {widths[0]}, "
            f"got shape {weight.shape}"
        )
    return affine(x @ weight.T, None, bias)


@public
def embedding(ids: Any, table: Any) -> Any:
    """`table[ids]`. Unlike indexing, this can be traced when only the ids are traced.

    Args:
        ids: Integers, in any shape. A negative id counts from the end of the table.
        table: An array with a row for each id.

    Returns:
        An array with a row of `table` in place of each id.

    Raises:
        InputError: An id is out of range. In a program this is a `KernelError`, when it runs.

    Example:
        >>> mlrt.nn.embedding([1, 0], [[1.0, 2.0], [3.0, 4.0]]).tolist()
        [[3.0, 4.0], [1.0, 2.0]]
    """
    return call_kernel("np.take", as_array(table), as_array(ids), axis=0)


@public
def one_hot(ids: Any, classes: int, dtype: Any = np.float32) -> Any:
    """Encode each id as a row with a single 1. An id outside `range(classes)` gives zeros.

    Args:
        ids: Integers, in any shape.
        classes: The length of a row.
        dtype: The dtype of the result.

    Returns:
        An array of shape `(*ids.shape, classes)`.

    Raises:
        InputError: The ids are not integers, or `classes` is not a size.

    Example:
        >>> mlrt.nn.one_hot([1, 5], classes=2).tolist()
        [[0.0, 1.0], [0.0, 0.0]]
    """
    ids = as_array(ids)
    if not dtypes.is_integer(ids.dtype):
        raise TypeError(f"ids must be integers, got {ids.dtype}")
    if not is_traced(classes) and operator.index(classes) < 0:
        raise ValueError(f"classes must be zero or more, got {classes}")
    return (ids[..., None] == np.arange(classes, like=ids)).astype(dtype)


@public
def top_k(x: Any, k: int, axis: int = -1) -> tuple[Any, Any]:
    """Find the `k` largest elements along an axis, in descending order.

    Of equal elements the earlier comes first, and NaN comes last.

    Args:
        x: The input.
        k: How many elements to find. It may be traced.
        axis: The axis to search.

    Returns:
        The elements and their indices. Both have length `k` along `axis`.

    Raises:
        InputError: `k` is negative, or more than the length of `axis`.

    Example:
        >>> mlrt.nn.top_k([1, 9, 4], 2)
        (array([9, 4]), array([1, 2]))
    """
    x, axis = as_array(x), operator.index(axis)
    indices = call_kernel("nn.top_k", x, k=[k if is_traced(k) else operator.index(k)], axis=axis)
    return np.take_along_axis(x, indices, axis), indices


@on_floats
def attention(
    query: Any, key: Any, value: Any, mask: Any = None, causal: bool = False, scale: Any = None
) -> Any:
    """Scaled dot-product attention over (..., position, feature) arrays.

    A query for which every key is hidden gives NaN.

    Args:
        query: A (..., queries, features) array.
        key: A (..., keys, features) array.
        value: A (..., keys, outputs) array.
        mask: An array that broadcasts to (..., queries, keys), or None. A boolean mask is true
            where a query may look. Any other is added to the scores, so convert a tokenizer's
            zeros and ones with `astype(bool)`.
        causal: Whether query i sees only the keys 0 to i. With a cache of earlier keys, use `mask`.
        scale: The factor for the scores. By default it is `features ** -0.5`.

    Returns:
        A (..., queries, outputs) array.

    Raises:
        InputError: The shapes do not fit together.

    Example:
        >>> query = key = np.ones((2, 4))
        >>> mlrt.nn.attention(query, key, value=[[2.0], [4.0]], causal=True).tolist()
        [[2.0], [3.0]]
    """
    scale = query.shape[-1] ** -0.5 if scale is None else scale
    scores = query @ cast(key, query.dtype).mT * scale
    if mask is not None and (mask := as_array(mask)).dtype == dtypes.BOOL:
        scores = np.where(mask, scores, -math.inf)
    elif mask is not None:
        scores = scores + cast(mask, scores.dtype)
    if causal:
        scores = np.where(
            np.tri(*scores.shape[-2:], dtype=dtypes.BOOL, like=scores), scores, -math.inf
        )
    return softmax(scores) @ cast(value, query.dtype)
