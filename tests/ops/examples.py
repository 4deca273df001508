"""Every kernel's examples as test cases, and a few more for modes that the examples leave out."""

import io

import attrs
import numpy as np
import pytest
from PIL import Image

from mlrt_ops.core import attributes, types
from mlrt_ops.core.kernel import Example, Kernel, example
from mlrt_ops.core.types import TensorList
from mlrt_ops.kernels import KERNELS
from tests.helpers import floats


@attrs.frozen
class Case:
    """A call of a kernel on read-only arrays, so that a kernel which writes to an operand fails."""

    kernel: Kernel
    example: Example

    @property
    def operands(self):
        operands = []
        for seed, x in enumerate(self.example.operands):
            if not isinstance(x, TensorList):
                x = floats(*x, seed=seed) if isinstance(x, tuple) else x
                x = np.array(x)
                x.flags.writeable = False
            operands.append(x)
        return operands

    @property
    def attributes(self):
        return attributes.normalize(self.example.attributes, self.kernel.attributes)

    @property
    def types(self):
        """The operands' dtypes and shapes."""
        return list(map(types.type_of, self.operands))

    @property
    def constant_types(self):
        """Like `types`, with the elements of small integer tensors too."""
        return [
            types.constant_type(x) if isinstance(x, np.ndarray) else types.type_of(x)
            for x in self.operands
        ]

    def run(self, *operands):
        """The result of the kernel's plain implementation, on `operands` if there are any."""
        with np.errstate(all="ignore"):
            return self.kernel.bind(self.types, self.attributes)(*(operands or self.operands))


def _png():
    file = io.BytesIO()
    Image.fromarray(np.arange(18, dtype=np.uint8).reshape(2, 3, 3) * 14).save(file, "PNG")
    return np.frombuffer(file.getvalue(), np.uint8)


_IMAGE = (1, 2, 5, 6)
_POINTS = floats(1, 4, 3, 2) * 3 + 2  # Some lie outside the image.
_BOXES = np.float32([[[0, 0, 2, 2], [0, 0.2, 2, 2.2], [5, 5, 6, 6], [6, 6, 5, 5.1], [9, 0, 8, 1]]])
_POSITIVE = np.abs(floats(2, 3)) + np.float32(0.1)
_EXTRA_EXAMPLES = {
    # Native code takes these only with a constant second operand.
    **{
        f"np.{name}": [example(np.int32([7, -7, 0, 100]), np.int32(3))]
        for name in ("power", "floor_divide", "remainder", "left_shift", "right_shift")
    },
    # These are large enough to be shared among threads.
    "np.matmul": [example(floats(300, 256, dtype=float), floats(256, 260, dtype=float))],
    "np.einsum": [example(*floats(3, 20, 20, dtype=float), subscripts="ij,jk,kl")],
    "nn.root": [example(_POSITIVE), example(_POSITIVE, degree=3.0)],
    "np.any": [example(np.array([[True, False], [False, False]]), axis=1)],
    "np.all": [example(np.array([[True, False], [True, True]]), axis=1)],
    "np.nonzero": [example(np.arange(24).reshape(2, 3, 4) % 5 == 0)],
    "np.pad": [
        example((2, 3), (), before=[1, 2], after=[3, 0], mode=mode)
        for mode in ("edge", "symmetric", "wrap")
    ],
    "nn.top_k": [example(np.arange(600).reshape(2, 300) % 7, k=50)],
    "nn.decode_image": [example(_png()), example(_png(), gray=True)],
    "nn.decode_gguf": [example((np.arange(68) * 37 % 120).astype(np.uint8), format="q8_0")],
    "nn.resize": [
        example(_IMAGE, size=[8, 4], axes=[2, 3], mode=mode, coordinates=coordinates)
        for mode in ("nearest", "linear", "cubic")
        for coordinates in ("half_pixel", "align_corners", "asymmetric")
    ],
    "nn.sample": [
        example(_IMAGE, _POINTS, mode=mode, padding=padding)
        for mode in ("linear", "nearest")
        for padding in ("zeros", "border", "reflection")
    ],
    "nn.non_max_suppression": [
        example(_BOXES, (1, 2, 5), np.int64(4), np.float32(0.5), np.float32(-1))
    ],
    "nn.random": [example(shape=[2, 3], seed=7)],
    "mlrt.optional_has": [example(TensorList([]))],
}


def cases_of(kernel):
    return [
        Case(kernel, call) for call in (*kernel.examples, *_EXTRA_EXAMPLES.get(kernel.name, ()))
    ]


def cases(predicate=lambda case: True):
    """A pytest parameter for each example that satisfies `predicate`."""
    return [
        pytest.param(case, id=f"{name}-{index}")
        for name, kernel in KERNELS.items()
        for index, case in enumerate(cases_of(kernel))
        if predicate(case)
    ]
