"""Extra examples, which reach the branches of VJP rules that the kernels' own examples miss."""

import numpy as np

from mlrt_ops.core.kernel import example
from mlrt_ops.kernels.scans import UFUNCS

ROWS = np.array([[2, 0, -1], [0, 0, 1]])
BOXES = np.array([[0.2, -1.4, 3.1, 2.3], [1.1, 0.6, 1.4, 6.1], [2.6, 2.2, 1.3, 1.1]])
RISING = np.array([[0.5, 1.5, 2.4, 3.7], [3.9, 0.7, 1.2, 2.2]])
ZEROS = np.array([[2.0, 0.0, 3.0], [0.0, 0.0, 4.0], [1.5, 2.5, 3.5]])
FLOAT_UFUNCS = [name for name in UFUNCS if "dd->d" in getattr(np, name).types]
TALL, WIDE = (2, 4, 2), (2, 4)

EXTRA_EXAMPLES = {
    "np.arange": [example(*np.array([0.5, 3.1, 0.7]))],
    "np.astype": [example((2, 3), dtype=np.dtype("complex128"))],
    "np.view": [example((2, 4), dtype=np.dtype("complex128"))],
    "np.heaviside": [example(np.array([-1, 0, 1]), (3,))],
    "np.power": [example((2, 3), np.int64(2)), example(ZEROS, np.array([0, 1, 3]))],
    "np.clip": [example((2, 3), (3,), (2, 1))],
    "np.matmul": [
        example(*shapes)
        for shapes in [((3,), (3,)), ((3,), (3, 2)), ((2, 4, 3), (3,)), ((2, 4, 3), (3, 5))]
    ],
    "np.einsum": [
        example((2, 3), subscripts="ij->"),
        example((3, 3, 2), (1, 4), subscripts="iij,jk->k"),
        example((2, 1, 3), (4, 3), subscripts="...i,...i->..."),
    ],
    "np.take": [example((2, 4, 3), ROWS, axis=-2)],
    "nn.slice": [example((4, 5), np.array([1, -4]), np.array([9, 3]), axes=[1, 0], steps=[2, 1])],
    "np.setitem": [
        example((3, 4), (1, 1, 4), key="1"),
        example((3, 4), (4,), key="::2", combine="add"),
        example((3, 4), (4,), np.array([True, False, True]), key="?"),
        *(
            example((3, 4), (2, 3, 1), ROWS, key="?", combine=combine)
            for combine in ("set", "subtract", "multiply", "min")
        ),
    ],
    "np.pad": [example((2, 3), (), np.array([1, 0]), np.array([0, 2]))],
    "np.tile": [example((3,), reps=[2, 2])],
    "np.unique": [example((2, 3)), example((3, 2), axis=0)],
    "np.sum": [example((2, 3, 4), np.array([0, -1]))],
    "np.mean": [example((2, 3, 4), np.array([1]))],
    "np.prod": [example(ZEROS, axis=1), example((2, 3, 2), axis=[2, 0], keepdims=True)],
    "np.cumprod": [example(ZEROS, axis=1)],
    "np.accumulate": [example(RISING, axis=1, ufunc=name) for name in FLOAT_UFUNCS],
    "np.reduce": [example(RISING, axis=1, ufunc=name) for name in ("subtract", "logaddexp", "add")],
    "np.reduceat": [
        example((2, 5), np.array([0, 3, 1]), axis=1, ufunc=name)
        for name in ("subtract", "multiply", "maximum", "hypot", "logaddexp", "logaddexp2")
    ],
    "np.convolve": [example((5,), (4,), mode="same"), example((2,), (5,), mode="same")],
    "np.correlate": [example((5,), (4,), mode="same"), example((4,), (5,), mode="same")],
    "np.fft.fft": [example((2, 6), n=4, norm="forward")],
    "np.fft.rfft": [example((2, 6), n=3)],
    "np.fft.irfft": [example((2, 6), n=4), example((2, 3), n=9)],
    "np.linalg.solve": [example((3, 3), (2, 3, 1))],
    "np.linalg.det": [example((2, 3, 3))],
    "np.linalg.cholesky": [example(np.array([[4, 0.5], [0.2, 3]]), upper=True)],
    "np.linalg.eigh": [example((3, 3), UPLO="U")],
    "np.linalg.eigvalsh": [example((3, 3), UPLO="U")],
    "np.linalg.eig": [example((2, 3, 3))],
    "np.linalg.eigvals": [example((2, 3, 3))],
    "np.linalg.qr": [example(WIDE), example(TALL, mode="r"), example(WIDE, mode="complete")],
    "np.linalg.svd": [example(shape, full_matrices=False) for shape in (TALL, WIDE)],
    "nn.conv": [example((2, 2, 3, 3), (2, 2, 3, 3)), example((1, 1, 8), (1, 1, 3), strides=[3])],
    "nn.conv_transpose": [
        example((1, 2, 3), (2, 1, 2), strides=[3], pads=[1, 0], output_padding=[2], dilations=[2]),
        example((1, 1, 3), (1, 2, 4), strides=[2], padding="same_lower"),
    ],
    "nn.average_pool": [example((1, 2, 6), window=[3], strides=[2], pads=[1, 1], ceil_mode=True)],
    "nn.resize": [
        example((2, 3), size=[5, 2]),
        example((4,), size=[7], mode="cubic", coordinates="align_corners", exclude_outside=True),
    ],
    "nn.rescale": [
        example(
            *((2, 4), (0,), np.array([1.2, 0.1])),
            size=[5],
            axes=[1],
            mode="linear",
            coordinates="tf_crop_and_resize",
            fill=3.0,
        )
    ],
    "nn.sample": [
        example((2, 1, 3), (2, 4, 1), mode=mode, padding=padding, align_corners=True)
        for mode, padding in [("nearest", "zeros"), ("linear", "reflection"), ("cubic", "border")]
    ],
    "nn.roi_align": [
        example((2, 2, 5, 4), BOXES, np.array([1, 0, 1]), size=[2, 3], **options)
        for options in ({}, {"samples": 2, "least": 1.0})
    ],
    "nn.roi_max_pool": [example((2, 2, 5, 4), BOXES, np.array([1, 0, 1]), size=[2, 3])],
}
