"""Test cases of one operator on floats, and the quantized forms that are derived from them."""

import itertools

import attrs
import ml_dtypes
import numpy as np

from tests.frontends.tflite.model_builder import Model, interpreter, invoke

_seeds = itertools.count()


def random_floats(*shape, spread=2.0):
    return (np.random.default_rng(next(_seeds)).standard_normal(shape) * spread).astype(np.float32)


def random_ints(low, high, *shape, dtype=np.int32):
    return np.random.default_rng(next(_seeds)).integers(low, high, shape).astype(dtype)


@attrs.frozen
class Constant:
    """An array that is a constant. Plain arrays are inputs, and lists and numbers are constants."""

    array: np.ndarray


@attrs.frozen
class Weights:
    array: np.ndarray
    axis: int = 0


@attrs.frozen
class Bias:
    array: np.ndarray


@attrs.frozen
class Form:
    """How a case is quantized: the dtypes, and whether weights have a scale for each channel."""

    activations: type = np.float32
    weights: type = np.float32
    per_axis: bool = False


FORMS = {
    "float": Form(),
    "int8": Form(np.int8, np.int8, per_axis=True),
    "int8-per-tensor": Form(np.int8, np.int8),
    "uint8": Form(np.uint8, np.uint8),
    "int16": Form(np.int16, np.int8, per_axis=True),
    "int16-per-tensor": Form(np.int16, np.int8),
    "int4": Form(np.int8, ml_dtypes.int4, per_axis=True),
    "hybrid": Form(np.float32, np.int8, per_axis=True),
    "hybrid-per-tensor": Form(np.float32, np.int8),
    "hybrid-int4": Form(np.float32, ml_dtypes.int4, per_axis=True),
}


def scheme_for(dtype, *arrays):
    """The scale and zero point that cover all of the arrays. int16 is symmetric."""
    values = np.concatenate([[0], *map(np.ravel, arrays)])
    if dtype == np.int16:
        return np.abs(values).max() / 32767, 0
    scale = np.ptp(values) / 255
    return scale, round(np.iinfo(dtype).min - values.min() / scale)


def quantize(x, dtype, scale, zero_point=0):
    info = ml_dtypes.iinfo(dtype)
    return np.asarray(np.clip(np.rint(x / scale) + zero_point, info.min, info.max)).astype(dtype)


def quantize_weights(x, dtype, axis=None):
    if dtype == np.uint8:
        scheme = scheme_for(dtype, x)
        return quantize(x, dtype, *scheme), scheme
    other_axes = tuple(dim for dim in range(x.ndim) if dim != axis)
    scale = np.abs(x).max(other_axes, keepdims=True) / ml_dtypes.iinfo(dtype).max
    return quantize(x, dtype, scale), (scale.ravel(), 0, axis or 0)


@attrs.frozen
class Case:
    name: str
    operands: tuple
    options: dict
    outputs: tuple  # Their dtypes.
    forms: tuple
    shared_scheme: bool  # Whether all of its tensors must be quantized alike.
    schemes: dict  # The output's scheme by dtype, for operators where TFLite fixes it.
    steps: int  # How far integer results may be from LiteRT's.

    def build(self, form=FORMS["float"], dynamic=False):
        """The model and its inputs. With `dynamic`, each input's first axis has unknown size."""
        dtype, graph = form.activations, Model().graph()
        is_integer = dtype != np.float32
        float_results = self._float_results() if is_integer else []
        arrays = [getattr(x, "array", x) for x in self.operands]
        all_floats = [
            x for x in (*arrays, *float_results) if getattr(x, "dtype", None) == np.float32
        ]

        def scheme_of(x):
            if is_integer and x.dtype == np.float32:
                return scheme_for(dtype, *(all_floats if self.shared_scheme else [x]))

        inputs, feeds = self._add_inputs(graph, form, scheme_of, dynamic)
        outputs = [
            graph.tensor(dtype, scheme=self.schemes.get(dtype) or scheme_of(float_results[index]))
            if is_integer and output_type == np.float32
            else graph.tensor(output_type, self.options.get("shape", ()))
            for index, output_type in enumerate(self.outputs)
        ]
        options = {name: value for name, value in self.options.items() if name != "shape"}
        return graph.returns(*graph.add(self.name, inputs, outputs, **options)), feeds

    def _float_results(self):
        """LiteRT's results for the float form, which calibrate the quantized outputs."""
        model, feeds = self.build()
        return invoke(interpreter(model.bytes()), feeds)

    def _add_inputs(self, graph, form, scheme_of, dynamic):
        """Quantize the operands and add their tensors. Returns those, and the arrays to feed."""
        dtype = form.activations
        inputs, feeds, scales = [], [], []
        for operand in self.operands:
            x, scheme = getattr(operand, "array", operand), None
            if isinstance(operand, Weights) and form.weights != np.float32:
                x, scheme = quantize_weights(
                    x, form.weights, operand.axis if form.per_axis else None
                )
            elif isinstance(operand, Bias) and dtype != np.float32:
                scheme = np.float32(scales[0]) * np.float32(scales[1]), 0
                x = quantize(x, np.int64 if dtype == np.int16 else np.int32, *scheme)
            elif isinstance(x, np.ndarray) and (scheme := scheme_of(x)):
                x = quantize(x, dtype, *scheme)
            if scheme:
                scales.append(scheme[0])
            if isinstance(operand, np.ndarray):
                shape = (-1, *x.shape[1:]) if dynamic and x.ndim > 1 else x.shape
                inputs.append(graph.input(x.dtype, shape, scheme))
                feeds.append(x)
            else:
                inputs.append(-1 if x is None else graph.constant(x, scheme))
        return inputs, feeds


CASES = []


def case(
    name, *operands, out=np.float32, forms="", shared_scheme=False, schemes=None, steps=0, **options
):
    """Add a case to CASES. `forms` names the quantized forms to test besides floats."""
    outputs = tuple(out) if isinstance(out, list) else (out,)
    forms = ("float", *forms.split())
    CASES.append(Case(name, operands, options, outputs, forms, shared_scheme, schemes or {}, steps))
