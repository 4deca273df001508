"""Random cases for operators whose attributes interact, or whose rules changed with the opset.

Each generator takes a `Draw`, and returns (operator, opset, inputs, attributes, number of outputs).
The cases avoid the few places where onnxruntime departs from the standard.
"""

import random

import numpy as np

CASE_GENERATORS = {}


class Draw(random.Random):
    """A seeded random source, with helpers for tensors, axes and flags."""

    def pick(self, *options):
        return self.choice(options)

    def flag(self):
        return self.randint(0, 1)

    def ints(self, count, low, high):
        return [self.randint(low, high) for _ in range(count)]

    def floats(self, *shape):
        return np.random.default_rng(self.getrandbits(32)).standard_normal(shape).astype("f4")

    def indices(self, shape, low, high):
        return np.random.default_rng(self.getrandbits(32)).integers(low, high, shape)

    def tensor(self, least_rank=1):
        return self.floats(*self.ints(self.randint(least_rank, 4), 1, 5))

    def axes(self, rank, opset, count=None):
        """Distinct axes. They may be negative from opset 11 on."""
        axes = self.sample(range(rank), count or self.randint(1, rank))
        return [axis - rank * (opset >= 11 and self.flag()) for axis in axes]

    def axis(self, rank, opset):
        return self.axes(rank, opset, 1)[0]


def case_generator(function):
    CASE_GENERATORS[function.__name__] = function
    return function


def _window(d, rank, dilated):
    """The kernel shape, strides, padding and dilations of a convolution or a pool."""
    kernel_shape = d.ints(rank, 1, 3)
    attributes = {"kernel_shape": kernel_shape, "strides": d.ints(rank, 1, 3)}
    if d.random() < 0.3:
        attributes["strides"] = list(map(min, kernel_shape, attributes["strides"]))
        return attributes | {"auto_pad": d.pick("SAME_UPPER", "SAME_LOWER", "VALID")}
    attributes["pads"] = [d.randrange(size) for size in kernel_shape * 2]
    return attributes | ({"dilations": d.ints(rank, 1, 2)} if dilated else {})


@case_generator
def conv(d):
    rank, groups, (depth, filters) = d.randint(1, 3), d.pick(1, 1, 2, 5), d.ints(2, 1, 3)
    attributes = _window(d, rank, True) | {"group": groups}
    x = d.floats(d.randint(1, 2), groups * depth, *d.ints(rank, 5, 9))
    w = d.floats(groups * filters, depth, *attributes["kernel_shape"])
    return "Conv", d.pick(7, 11, 22), [x, w, d.pick(None, d.floats(len(w)))], attributes, 1


@case_generator
def conv_transpose(d):
    rank, groups, (depth, filters) = d.randint(1, 3), d.pick(1, 1, 2), d.ints(2, 1, 3)
    attributes = _window(d, rank, True) | {"group": groups}
    x = d.floats(d.randint(1, 2), groups * depth, *d.ints(rank, 4, 6))
    w = d.floats(groups * depth, filters, *attributes["kernel_shape"])
    if "pads" in attributes and d.flag():
        attributes["output_padding"] = [d.randrange(step) for step in attributes["strides"]]
    elif d.flag():
        attributes.pop("pads", None), attributes.pop("dilations", None)
        sides = zip(x.shape[2:], attributes["strides"], w.shape[2:], strict=True)
        attributes["output_shape"] = [(n - 1) * step + k - d.randrange(k) for n, step, k in sides]
        attributes["auto_pad"] = d.pick("NOTSET", "SAME_UPPER", "SAME_LOWER")
    bias = d.pick(None, d.floats(groups * filters))
    return "ConvTranspose", d.pick(7, 11, 22), [x, w, bias], attributes, 1


@case_generator
def pool(d):
    name, ceil_since, dilations_since = d.pick(
        ("MaxPool", 10, 10), ("AveragePool", 10, 19), ("LpPool", 18, 18)
    )
    rank, opset = d.randint(1, 3), d.pick(7, 8, 10, 12, 19, 22)
    attributes = _window(d, rank, opset >= dilations_since)
    if opset >= ceil_since and "pads" in attributes:
        attributes["ceil_mode"] = d.flag()
    indexed = name == "MaxPool" and opset >= 8 and d.flag()
    attributes |= {
        "MaxPool": {"storage_order": d.flag()} if indexed else {},
        "AveragePool": {"count_include_pad": d.flag()},
        "LpPool": {"p": d.randint(1, 3)},
    }[name]
    sizes = d.ints(rank, 5, 9)
    if d.flag():  # A kernel with more elements than there are windows.
        attributes["kernel_shape"][0] += 17
        sizes[0] += 17 * attributes.get("dilations", [1])[0]
    return name, opset, [d.floats(2, 3, *sizes)], attributes, 1 + indexed


@case_generator
def old_resize(d):
    name, opset = d.pick(("Upsample", 7), ("Upsample", 9), ("Resize", 10))
    factors = [1, 1.5, 2, 2.25, 3] + [0.5, 0.75] * (opset == 10)
    x, scales = d.floats(1, 2, *d.ints(2, 3, 7)), [1.0, 1.0, *map(float, d.choices(factors, k=2))]
    attributes = {"mode": d.pick("nearest", "linear")}
    if opset == 7:
        return name, opset, [x], attributes | {"scales": scales}, 1
    return name, opset, [x, np.float32(scales)], attributes, 1


@case_generator
def resize(d):
    opset, mode = d.pick(11, 13, 18, 19), d.pick("nearest", "linear", "cubic")
    x, omitted = d.floats(1, 2, *d.ints(2, 4, 8)), np.float32([]) if opset == 11 else None
    kinds = ["half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric"]
    kinds += ["half_pixel_symmetric"] * (opset >= 19)
    kinds += ["tf_half_pixel_for_nn"] * (opset == 11 and mode == "nearest")
    attributes = {"mode": mode, "coordinate_transformation_mode": d.choice(kinds)}
    if mode == "nearest":
        attributes["nearest_mode"] = d.pick(
            "round_prefer_floor", "round_prefer_ceil", "floor", "ceil"
        )
    elif opset >= 18:
        attributes["antialias"] = d.flag()
    if mode == "cubic":
        attributes |= {"exclude_outside": d.flag(), "cubic_coeff_a": d.pick(-0.75, -0.5)}
    if d.flag():
        scales = np.float32([1, 1, *d.choices([0.5, 0.6, 1, 1.5, 2, 3], k=2)])
        return "Resize", opset, [x, omitted, scales], attributes, 1
    return (
        "Resize",
        opset,
        [x, omitted, omitted, np.array([1, 2, *d.ints(2, 2, 17)])],
        attributes,
        1,
    )


@case_generator
def grid_sample(d):
    opset = d.pick(16, 20)
    prefix = "bi" if opset == 16 else ""
    mode = d.pick("nearest", f"{prefix}linear", f"{prefix}cubic")
    attributes = {"mode": mode, "padding_mode": d.pick("zeros", "border", "reflection")}
    inputs = [d.floats(2, 3, *d.ints(2, 2, 6)), d.floats(2, 3, 4, 2)]
    return "GridSample", opset, inputs, attributes | {"align_corners": d.flag()}, 1


@case_generator
def roi_align(d):
    opset, corners = d.pick(10, 16), np.abs(d.floats(4, 2, 2)).cumsum(1) * 4
    attributes = {"output_height": d.randint(1, 3), "output_width": 2, "mode": d.pick("avg", "max")}
    attributes |= {"sampling_ratio": d.randint(0, 2), "spatial_scale": d.pick(1.0, 0.5)}
    inputs = [d.floats(2, 3, 8, 9), corners.reshape(4, 4), d.indices(4, 0, 2)]
    return "RoiAlign", opset, inputs, attributes, 1


@case_generator
def non_max_suppression(d):
    limits = [np.array([d.randint(0, 9)]), np.float32([d.random()]), np.float32([d.random()])]
    inputs = [np.abs(d.floats(2, 20, 4)), d.floats(2, 3, 20), *limits[: d.randint(1, 3)]]
    return "NonMaxSuppression", d.pick(10, 11), inputs, {"center_point_box": d.flag()}, 1


@case_generator
def recurrent(d):
    name, gates, activation_count = d.pick(("RNN", 1, 1), ("GRU", 3, 2), ("LSTM", 4, 3))
    direction, (steps, batch, width, hidden) = d.randrange(3), d.ints(4, 1, 4)
    direction_count = 1 + (direction == 2)
    attributes = {
        "direction": ["forward", "reverse", "bidirectional"][direction],
        "hidden_size": hidden,
    }
    optional = [
        d.floats(direction_count, 2 * gates * hidden),
        d.indices(batch, 1, steps + 1).astype("i4"),
        d.floats(direction_count, batch, hidden),
        *[d.floats(direction_count, batch, hidden), d.floats(direction_count, 3 * hidden)]
        * (name == "LSTM"),
    ]
    if name != "RNN":
        attributes["input_forget" if name == "LSTM" else "linear_before_reset"] = d.flag()
    if d.random() < 0.3:
        attributes["clip"] = 0.7
    if d.random() < 0.3:
        attributes["activations"] = d.choices(
            ["Sigmoid", "Tanh", "Softsign", "Relu"], k=activation_count * direction_count
        )
    weights = [d.floats(direction_count, gates * hidden, size) / 2 for size in (width, hidden)]
    inputs = [d.floats(steps, batch, width), *weights, *(d.pick(None, x) for x in optional)]
    return name, d.pick(7, 14, 22), inputs, attributes, 2 + (name == "LSTM")


@case_generator
def softmax(d):
    x, opset = d.tensor(2), d.pick(7, 11, 13)
    attributes = d.pick({}, {"axis": d.axis(x.ndim, opset)})
    return d.pick("Softmax", "LogSoftmax", "Hardmax"), opset, [x], attributes, 1


@case_generator
def reduce(d):
    name = d.choice("L1 L2 LogSum LogSumExp Max Mean Min Prod Sum SumSquare".split())  # noqa: SIM905
    x, opset, attributes = d.tensor(), d.pick(7, 11, 13, 18), {"keepdims": d.flag()}
    if "Log" in name:
        x = np.abs(x)
    elif d.flag():
        x = (x * 2).astype("i4") if name != "Prod" else np.sign(x).astype("i4")
    axes = d.pick(None, d.axes(x.ndim, opset))
    if opset < (13 if name == "Sum" else 18):
        return f"Reduce{name}", opset, [x], attributes | {"axes": axes}, 1
    attributes["noop_with_empty_axes"] = d.flag()
    return f"Reduce{name}", opset, [x, axes and np.array(axes)], attributes, 1


@case_generator
def arg_extreme(d):
    x, opset = d.tensor().round(), d.pick(7, 11, 13)
    attributes = {"axis": d.axis(x.ndim, opset), "keepdims": d.flag()}
    attributes["select_last_index"] = d.flag() if opset >= 12 else None
    return d.pick("ArgMax", "ArgMin"), opset, [x], attributes, 1


@case_generator
def top_k(d):
    x, opset = d.pick(d.tensor(), d.floats(2, 300)).round(1), d.pick(7, 10, 11)
    axis = d.axis(x.ndim, 11)
    k = d.randint(1, x.shape[axis])
    if opset == 7:
        return "TopK", opset, [x], {"axis": axis, "k": k}, 2
    attributes = {"axis": axis, "largest": d.flag() if opset == 11 else None}
    return "TopK", opset, [x, np.array([k])], attributes, 2


@case_generator
def slice_(d):
    x, opset = d.tensor(), d.pick(7, 10, 13)
    axes = d.axes(x.ndim, opset)
    edges = [*range(-6, 7), -(2**63), 2**63 - 2]
    starts, ends = (d.choices(edges, k=len(axes)) for _ in range(2))
    if opset == 7:
        return "Slice", opset, [x], {"starts": starts, "ends": ends, "axes": axes}, 1
    steps = np.array(d.choices([1, 2, -1, -3], k=len(axes)))
    inputs = [x, np.array(starts), np.array(ends), d.pick(None, np.array(axes))]
    return "Slice", opset, [*inputs, d.pick(None, steps)], {}, 1


@case_generator
def pad(d):
    x, opset = d.floats(*d.ints(d.randint(1, 4), 3, 5)), d.pick(7, 11, 18, 19)
    mode = d.choice(["constant", "reflect", "edge", "wrap"][: 3 + (opset >= 19)])
    axes = d.axes(x.ndim, opset) if opset >= 18 and d.flag() else None
    pads = d.ints(2 * len(axes or x.shape), -1 if mode in ("constant", "edge") else 0, 2)
    if opset == 7:
        return "Pad", opset, [x], {"mode": mode, "pads": pads, "value": 1.5}, 1
    inputs = [x, np.array(pads), d.pick(None, d.floats()), axes and np.array(axes)]
    return "Pad", opset, inputs, {"mode": mode}, 1


@case_generator
def split(d):
    opset, count, shape = d.pick(7, 11, 13, 18), d.randint(1, 3), list(d.tensor().shape)
    axis, sizes = d.axis(len(shape), opset), d.pick(None, d.ints(count, 0, 3))
    shape[axis] = sum(sizes) if sizes else 3 * count - (opset == 18 and d.flag())
    if opset < 13:
        return "Split", opset, [d.floats(*shape)], {"axis": axis, "split": sizes}, count
    attributes = {"axis": axis, "num_outputs": count if opset == 18 and not sizes else None}
    return "Split", opset, [d.floats(*shape), sizes and np.array(sizes)], attributes, count


@case_generator
def squeeze(d):
    x, opset, name = d.tensor(), d.pick(7, 11, 13), d.pick("Squeeze", "Unsqueeze")
    count = d.randint(1, 2)
    axes = d.axes(x.ndim + count, opset, count)
    if name == "Squeeze":
        x, axes = np.expand_dims(x, axes), d.pick(None, axes)
    if opset < 13:
        return name, opset, [x], {"axes": axes}, 1
    return name, opset, [x, axes and np.array(axes)], {}, 1


@case_generator
def rearrange(d):
    x, opset = d.tensor(2), d.pick(9, 11, 14)
    axis = d.axis(x.ndim, opset)
    return d.pick(
        ("Flatten", opset, [x], {"axis": d.pick(axis, x.ndim)}, 1),
        ("Reshape", opset, [x, np.array([0, -1, 1])], {}, 1),
        ("Expand", opset, [x[..., :1], np.array([2, *[1] * (x.ndim - 1), 3])], {}, 1),
        ("Tile", opset, [x, d.indices(x.ndim, 0, 3)], {}, 1),
        ("Transpose", opset, [x], {"perm": d.pick(None, d.sample(range(x.ndim), x.ndim))}, 1),
        ("Concat", opset, [x, x.take([], axis), -x], {"axis": axis}, 1),
        ("Trilu", 14, [x, d.indices((), -3, 3)], {"upper": d.flag()}, 1),
        ("CumSum", 14, [x, np.array(axis)], {"exclusive": d.flag(), "reverse": d.flag()}, 1),
        ("Unique", 11, [x.round()], {"axis": d.pick(None, axis), "sorted": d.flag()}, 4),
    )


@case_generator
def gather_and_scatter(d):
    x, opset = d.tensor(), d.pick(11, 13, 18)
    axis, depth = d.axis(x.ndim, opset), d.randint(1, x.ndim)
    indices = d.indices([d.randint(1, n) for n in x.shape], -x.shape[axis], x.shape[axis])
    tuples = np.stack([d.indices((2, 3), -n, n) for n in x.shape[:depth]], -1)
    merge = {"reduction": d.pick("add", "mul", "max", "min")}
    return d.pick(
        ("Gather", opset, [x, d.pick(indices, indices.astype("i4"))], {"axis": axis}, 1),
        ("GatherElements", opset, [x, indices], {"axis": axis}, 1),
        ("GatherND", opset, [x, tuples], {}, 1),
        ("GatherND", 13, [np.stack([x, -x]), tuples], {"batch_dims": 1}, 1),
        ("ScatterElements", 18, [x, indices, d.floats(*indices.shape)], merge | {"axis": axis}, 1),
        ("ScatterND", 18, [x, tuples, d.floats(2, 3, *x.shape[depth:])], merge, 1),
    )


@case_generator
def normalize(d):
    x = d.floats(2, 4, *d.ints(d.randint(1, 3), 2, 4))
    pair, axis = [d.floats(4), d.floats(4)], d.axis(x.ndim, 11)
    moments, per_element = [d.floats(4), d.floats(4) ** 2], [x[0], x[1], x[0], x[1] ** 2]
    return d.pick(
        ("BatchNormalization", d.pick(7, 9, 15), [x, *pair, *moments], {"epsilon": 0.1}, 1),
        ("BatchNormalization", 7, [x, *per_element], {"spatial": 0, "epsilon": 0.1}, 1),
        ("InstanceNormalization", 7, [x, *pair], {"epsilon": 0.1}, 1),
        ("GroupNormalization", 21, [x, *pair], {"num_groups": 2}, 1),
        ("LayerNormalization", 17, [x, d.floats(*x.shape[axis:])], {"axis": axis}, d.pick(1, 3)),
        ("RMSNormalization", 23, [x, d.floats(*x.shape[axis:])], {"axis": axis}, 1),
        ("LpNormalization", 7, [x], {"axis": axis, "p": d.randint(1, 2)}, 1),
        ("LRN", 7, [d.floats(2, 5, 3, 2)], {"size": d.pick(1, 3, 5), "alpha": 0.5}, 1),
    )


@case_generator
def arithmetic(d):
    kind, opset = d.pick("i4", "i8"), d.pick(7, 12, 14)
    a, b = d.indices((3, 4), -9, 9).astype(kind), np.array([2, -2, 3, -5], kind)
    flips = {"transA": d.flag(), "transB": d.flag(), "alpha": 0.5, "beta": d.pick(1.0, 2.0)}
    addend = d.floats(*d.pick((), (3,), (3, 1), (3, 3)))
    return d.pick(
        ("Div", opset, [a, b], {}, 1),
        ("Mod", 10, [a, b], {"fmod": d.flag()}, 1),
        ("Pow", 15, [np.array([2, -1, 1, 3], kind), np.array([-1, -3, -2, 3])], {}, 1),
        ("Pow", 15, [np.array([2, 9], kind), np.float32([0.5, 0.5])], {}, 1),
        ("Gemm", opset, [d.floats(3, 3), d.floats(3, 3), addend], flips, 1),
        ("MatMul", opset, [d.floats(*d.pick((4,), (2, 1, 3, 4))), d.floats(3, 4, 2)], {}, 1),
        ("Shrink", 9, [a], {"lambd": 1.5, "bias": 1.5}, 1),
        ("Clip", 7, [d.tensor()], d.pick({"min": -0.5}, {"max": 0.5}), 1),
        ("Cast", 9, [np.array(["1.5", "-INF", "1e3"], object)], {"to": 1}, 1),
        ("Cast", opset, [d.tensor() * 5], {"to": d.pick(3, 6, 7, 9, 10, 11)}, 1),
    )


@case_generator
def attention(d):
    (queries, keys), past, shared = d.ints(2, 1, 4), d.pick(0, 3), d.pick(1, 2, 4)
    keys = queries if past else keys
    q, k, v = d.floats(2, 4, queries, 8), *d.floats(2, 2, shared, keys, 8)
    mask = d.floats(queries, past + keys)
    mask = d.pick(None, mask, mask >= mask[:, :1])
    cache = list(d.floats(2, 2, shared, past, 8)) if past else []
    attributes = {"is_causal": d.flag(), "scale": d.pick(None, 0.2)}
    return "Attention", d.pick(23, 24), [q, k, v, mask, *cache], attributes, 3 if past else 1
