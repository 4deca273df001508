"""Emits a transposed convolution as several ordinary ones (the sub-pixel method).

Along an axis of stride s, the result's positions that are equal modulo s are reached by the same
taps. Each such residue is an ordinary convolution of stride 1, with those taps reversed.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from mlrt_ops.core.dims import ceil_div
from mlrt_ops.core.dtypes import F32
from mlrt_ops.core.scalar_expr import Unsupported
from mlrt_ops.core.sliding_window import Axis
from mlrt_ops.core.symbolic import maximum
from mlrt_ops.cpu import nhwc
from mlrt_ops.cpu.commands import CommandList
from mlrt_ops.cpu.copy import copy
from mlrt_ops.cpu.implicit_gemm import convolve_into
from mlrt_ops.lowering.views import Margins, Sizes, View

_MAX_RESIDUES = 64  # Each is a command, with its own packed weights.


class _Residue(NamedTuple):
    """The ordinary convolution for one residue along one axis."""

    outputs: slice  # The positions of the result that it writes.
    taps: slice  # The taps of the weights that it uses.
    axis: Axis


def conv_transpose(
    commands: CommandList,
    x: View,
    weights: View,
    window: Sequence[Axis],
    crops: Sequence[int],
    groups: int,
    shape: Sizes,
) -> View:
    """Emits one convolution for each combination of residues, and zeros where no tap reaches."""
    if x.dtype != F32:
        raise Unsupported(f"native transposed convolution has no {x.dtype} microkernel")
    if math.prod(axis.stride for axis in window) > _MAX_RESIDUES:
        raise Unsupported(f"the product of its strides is over {_MAX_RESIDUES}")
    residues = list(map(_find_residues, window, x.shape[2:], crops, shape[2:]))
    if not all(residues):
        raise Unsupported("none of its taps reaches its result")
    if weights.is_constant and not np.isfinite(weights.value).all():
        # A zero of the padding would turn an infinite weight into NaN.
        raise Unsupported("native transposed convolution needs finite weights")
    margins = list(map(_widest_margins, residues))
    image = nhwc.with_margins(commands, nhwc.channels_last(x), margins)
    result = nhwc.channels_first(nhwc.new_image(F32, shape))
    channels = weights.shape[0] // groups
    by_group = weights.as_strided(
        (groups, channels, *weights.shape[1:]), (weights.strides[0] * channels, *weights.strides)
    )
    for combination in itertools.product(*residues):
        _convolve_residue(commands, image, margins, by_group, combination, result)
    for index, axis in enumerate(window):
        _zero_unreached(commands, result, 2 + index, axis.stride, residues[index])
    return result


def _find_residues(axis: Axis, input_size: int, crop: int, output_size: int) -> list[_Residue]:
    """The residues of one axis, but for those that no tap reaches."""
    residues = []
    tap_step = axis.stride // math.gcd(axis.stride, axis.dilation)
    dilation = tap_step * axis.dilation // axis.stride
    for first_tap in range(min(tap_step, axis.taps)):
        taps = range(first_tap, axis.taps, tap_step)
        start = (first_tap * axis.dilation - crop) % axis.stride
        if (count := ceil_div(output_size - start, axis.stride)) > 0:
            before = (taps[-1] * axis.dilation - crop - start) // axis.stride
            after = count + (len(taps) - 1) * dilation - input_size - before
            residues.append(
                _Residue(
                    outputs=slice(start, None, axis.stride),
                    taps=slice(taps[-1], None, -tap_step),
                    axis=Axis(
                        taps=len(taps),
                        stride=1,
                        dilation=dilation,
                        before=before,
                        after=after,
                        padding="explicit",
                        ceil_mode=False,
                    ),
                )
            )
    return residues


def _widest_margins(residues: Sequence[_Residue]) -> tuple[int, int]:
    """The padding before and after one axis that is enough for all of its residues."""
    return max(0, *(r.axis.before for r in residues)), functools.reduce(
        maximum, (r.axis.after for r in residues), 0
    )


def _convolve_residue(
    commands: CommandList,
    image: View,
    margins: Margins,
    weights: View,
    residues: Sequence[_Residue],
    target: View,
) -> None:
    """Emits the convolution for one residue of each spatial axis, into its part of `target`.

    `weights` is (groups, channels, filters, taps...).
    """
    for index, (residue, (before, _)) in enumerate(zip(residues, margins, strict=True)):
        image = image.index(1 + index, slice(before - residue.axis.before, None))
        weights = weights.index(3 + index, residue.taps)
        target = target.index(2 + index, residue.outputs)
    taps_first = weights.transpose([0, *range(3, len(weights.shape)), 1, 2])
    convolve_into(commands, image, taps_first, None, [r.axis for r in residues], target)


def _zero_unreached(
    commands: CommandList, result: View, axis: int, stride: int, residues: Sequence[_Residue]
) -> None:
    """Writes zeros to the positions along `axis` that none of `residues` covers."""
    reached = [residue.outputs.start for residue in residues]  # They may be symbolic.
    for start in range(min(stride, result.shape[axis])):
        if start not in reached:
            copy(commands, View.zero(F32), result.index(axis, slice(start, None, stride)))
