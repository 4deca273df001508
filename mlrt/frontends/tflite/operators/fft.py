"""The Fourier transform."""

from __future__ import annotations

from mlrt.frontends.tflite.context import Node
from mlrt.frontends.tflite.registry import operator
from mlrt.ir.graph import Value


@operator("RFFT2D")
def rfft2d(node: Node, x: Value, lengths: Value) -> Value:
    rows, columns = node.int_elements(lengths)
    row_spectra = node.emit("np.fft.rfft", x, columns, axis=-1)
    return (
        row_spectra
        if rows == 1 == node.size(x, -2)
        else node.emit("np.fft.fft", row_spectra, rows, axis=-2)
    )
