"""Random uses of the operators whose attributes interact, or whose rules changed with the opset.

Each function draws one: the operator, the opset, its inputs, its attributes and how many outputs.
They keep clear of the few places where onnxruntime departs from the standard.
"""

import random

import numpy as np

USES = {}


class Draw(random.Random):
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
        """Negative ones came with opset 11."""
        axes = self.sample(range(rank), count or self.randint(1, rank))
        return [axis - rank * (opset >= 11 and self.flag()) for axis in axes]

    def axis(self, rank, opset):
        return self.axes(rank, opset, 1)[0]


def use(function):
    USES[function.__name__] = function
    return function


def _window(d, rank, dilated):
    taps = d.ints(rank, 1, 3)
    given = {"kernel_shape": taps, "strides": d.ints(rank, 1, 3)}
    if d.random() < 0.3:
        given["strides"] = list(map(min, taps, given["strides"]))
        return given | {"auto_pad": d.pick("SAME_UPPER", "SAME_LOWER", "VALID")}
    given["pads"] = [d.randrange(size) for size in taps * 2]
    return given | ({"dilations": d.ints(rank, 1, 2)} if dilated else {})


@use
def conv(d):
    rank, groups, (depth, filters) = d.randint(1, 3), d.pick(1, 1, 2, 5), d.ints(2, 1, 3)
    given = _window(d, rank, True) | {"group": groups}
    x = d.floats(d.randint(1, 2), groups * depth, *d.ints(rank, 5, 9))
    w = d.floats(groups * filters, depth, *given["kernel_shape"])
    return "Conv", d.pick(7, 11, 22), [x, w, d.pick(None, d.floats(len(w)))], given, 1


@use
def conv_transpose(d):
    rank, groups, (depth, filters) = d.randint(1, 3), d.pick(1, 1, 2), d.ints(2, 1, 3)
    given = _window(d, rank, True) | {"group": groups}
    x = d.floats(d.randint(1, 2), groups * depth, *d.ints(rank, 4, 6))
    w = d.floats(groups * depth, filters, *given["kernel_shape"])
    if "pads" in given and d.flag():
        given["output_padding"] = [d.randrange(step) for step in given["strides"]]
    elif d.flag():
        given.pop("pads", None), given.pop("dilations", None)
        sides = zip(x.shape[2:], given["strides"], w.shape[2:], strict=True)
        given["output_shape"] = [(n - 1) * step + k - d.randrange(k) for n, step, k in sides]
        given["auto_pad"] = d.pick("NOTSET", "SAME_UPPER", "SAME_LOWER")
    bias = d.pick(None, d.floats(groups * filters))
    return "ConvTranspose", d.pick(7, 11, 22), [x, w, bias], given, 1


@use
def pool(d):
    name, ceils, dilates = d.pick(("MaxPool", 10, 10), ("AveragePool", 10, 19), ("LpPool", 18, 18))
    rank, opset = d.randint(1, 3), d.pick(7, 8, 10, 12, 19, 22)
    given = _window(d, rank, opset >= dilates)
    if opset >= ceils and "pads" in given:
        given["ceil_mode"] = d.flag()
    indexed = name == "MaxPool" and opset >= 8 and d.flag()
    given |= {
        "MaxPool": {"storage_order": d.flag()} if indexed else {},
        "AveragePool": {"count_include_pad": d.flag()},
        "LpPool": {"p": d.randint(1, 3)},
    }[name]
    sizes = d.ints(rank, 5, 9)
    if d.flag():  # More taps than windows.
        given["kernel_shape"][0] += 17
        sizes[0] += 17 * given.get("dilations", [1])[0]
    return name, opset, [d.floats(2, 3, *sizes)], given, 1 + indexed


@use
def old_resize(d):
    name, opset = d.pick(("Upsample", 7), ("Upsample", 9), ("Resize", 10))
    factors = [1, 1.5, 2, 2.25, 3] + [0.5, 0.75] * (opset == 10)
    x, scales = d.floats(1, 2, *d.ints(2, 3, 7)), [1.0, 1.0, *map(float, d.choices(factors, k=2))]
    given = {"mode": d.pick("nearest", "linear")}
    if opset == 7:
        return name, opset, [x], given | {"scales": scales}, 1
    return name, opset, [x, np.float32(scales)], given, 1


@use
def resize(d):
    opset, mode = d.pick(11, 13, 18, 19), d.pick("nearest", "linear", "cubic")
    x, nothing = d.floats(1, 2, *d.ints(2, 4, 8)), np.float32([]) if opset == 11 else None
    kinds = ["half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric"]
    kinds += ["half_pixel_symmetric"] * (opset >= 19)
    kinds += ["tf_half_pixel_for_nn"] * (opset == 11 and mode == "nearest")
    given = {"mode": mode, "coordinate_transformation_mode": d.choice(kinds)}
    if mode == "nearest":
        given["nearest_mode"] = d.pick("round_prefer_floor", "round_prefer_ceil", "floor", "ceil")
    elif opset >= 18:
        given["antialias"] = d.flag()
    if mode == "cubic":
        given |= {"exclude_outside": d.flag(), "cubic_coeff_a": d.pick(-0.75, -0.5)}
    if d.flag():
        scales = np.float32([1, 1, *d.choices([0.5, 0.6, 1, 1.5, 2, 3], k=2)])
        return "Resize", opset, [x, nothing, scales], given, 1
    return "Resize", opset, [x, nothing, nothing, np.array([1, 2, *d.ints(2, 2, 17)])], given, 1


@use
def grid_sample(d):
    opset = d.pick(16, 20)
    mode = d.pick("nearest", *(f"{'bi' * (opset == 16)}{kind}" for kind in ("linear", "cubic")))
    given = {"mode": mode, "padding_mode": d.pick("zeros", "border", "reflection")}
    inputs = [d.floats(2, 3, *d.ints(2, 2, 6)), d.floats(2, 3, 4, 2)]
    return "GridSample", opset, inputs, given | {"align_corners": d.flag()}, 1


@use
def roi_align(d):
    opset, corners = d.pick(10, 16), np.abs(d.floats(4, 2, 2)).cumsum(1) * 4
    given = {"output_height": d.randint(1, 3), "output_width": 2, "mode": d.pick("avg", "max")}
    given |= {"sampling_ratio": d.randint(0, 2), "spatial_scale": d.pick(1.0, 0.5)}
    inputs = [d.floats(2, 3, 8, 9), corners.reshape(4, 4), d.indices(4, 0, 2)]
    return "RoiAlign", opset, inputs, given, 1


@use
def non_max_suppression(d):
    limits = [np.array([d.randint(0, 9)]), np.float32([d.random()]), np.float32([d.random()])]
    inputs = [np.abs(d.floats(2, 20, 4)), d.floats(2, 3, 20), *limits[: d.randint(1, 3)]]
    return "NonMaxSuppression", d.pick(10, 11), inputs, {"center_point_box": d.flag()}, 1


@use
def recurrent(d):
    name, gates, usual = d.pick(("RNN", 1, 1), ("GRU", 3, 2), ("LSTM", 4, 3))
    direction, (steps, batch, width, hidden) = d.randrange(3), d.ints(4, 1, 4)
    ways = 1 + (direction == 2)
    given = {"direction": ["forward", "reverse", "bidirectional"][direction], "hidden_size": hidden}
    optional = [
        d.floats(ways, 2 * gates * hidden),
        d.indices(batch, 1, steps + 1).astype("i4"),
        d.floats(ways, batch, hidden),
        *[d.floats(ways, batch, hidden), d.floats(ways, 3 * hidden)] * (name == "LSTM"),
    ]
    if name != "RNN":
        given["input_forget" if name == "LSTM" else "linear_before_reset"] = d.flag()
    if d.random() < 0.3:
        given["clip"] = 0.7
    if d.random() < 0.3:
        given["activations"] = d.choices(["Sigmoid", "Tanh", "Softsign", "Relu"], k=usual * ways)
    weights = [d.floats(ways, gates * hidden, size) / 2 for size in (width, hidden)]
    inputs = [d.floats(steps, batch, width), *weights, *(d.pick(None, x) for x in optional)]
    return name, d.pick(7, 14, 22), inputs, given, 2 + (name == "LSTM")


@use
def softmax(d):
    x, opset = d.tensor(2), d.pick(7, 11, 13)
    given = d.pick({}, {"axis": d.axis(x.ndim, opset)})
    return d.pick("Softmax", "LogSoftmax", "Hardmax"), opset, [x], given, 1


@use
def reduce(d):
    name = d.choice("L1 L2 LogSum LogSumExp Max Mean Min Prod Sum SumSquare".split())  # noqa: SIM905
    x, opset, given = d.tensor(), d.pick(7, 11, 13, 18), {"keepdims": d.flag()}
    if "Log" in name:
        x = np.abs(x)
    elif d.flag():
        x = (x * 2).astype("i4") if name != "Prod" else np.sign(x).astype("i4")
    axes = d.pick(None, d.axes(x.ndim, opset))
    if opset < (13 if name == "Sum" else 18):
        return f"Reduce{name}", opset, [x], given | {"axes": axes}, 1
    given["noop_with_empty_axes"] = d.flag()
    return f"Reduce{name}", opset, [x, axes and np.array(axes)], given, 1


@use
def arg_extreme(d):
    x, opset = d.tensor().round(), d.pick(7, 11, 13)
    given = {"axis": d.axis(x.ndim, opset), "keepdims": d.flag()}
    given["select_last_index"] = d.flag() if opset >= 12 else None
    return d.pick("ArgMax", "ArgMin"), opset, [x], given, 1


@use
def top_k(d):
    x, opset = d.pick(d.tensor(), d.floats(2, 300)).round(1), d.pick(7, 10, 11)
    axis = d.axis(x.ndim, 11)
    k = d.randint(1, x.shape[axis])
    if opset == 7:
        return "TopK", opset, [x], {"axis": axis, "k": k}, 2
    given = {"axis": axis, "largest": d.flag() if opset == 11 else None}
    return "TopK", opset, [x, np.array([k])], given, 2


@use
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


@use
def pad(d):
    x, opset = d.floats(*d.ints(d.randint(1, 4), 3, 5)), d.pick(7, 11, 18, 19)
    mode = d.choice(["constant", "reflect", "edge", "wrap"][: 3 + (opset >= 19)])
    axes = d.axes(x.ndim, opset) if opset >= 18 and d.flag() else None
    pads = d.ints(2 * len(axes or x.shape), -1 if mode in ("constant", "edge") else 0, 2)
    if opset == 7:
        return "Pad", opset, [x], {"mode": mode, "pads": pads, "value": 1.5}, 1
    inputs = [x, np.array(pads), d.pick(None, d.floats()), axes and np.array(axes)]
    return "Pad", opset, inputs, {"mode": mode}, 1


@use
def split(d):
    opset, count, shape = d.pick(7, 11, 13, 18), d.randint(1, 3), list(d.tensor().shape)
    axis, sizes = d.axis(len(shape), opset), d.pick(None, d.ints(count, 0, 3))
    shape[axis] = sum(sizes) if sizes else 3 * count - (opset == 18 and d.flag())
    if opset < 13:
        return "Split", opset, [d.floats(*shape)], {"axis": axis, "split": sizes}, count
    given = {"axis": axis, "num_outputs": count if opset == 18 and not sizes else None}
    return "Split", opset, [d.floats(*shape), sizes and np.array(sizes)], given, count


@use
def squeeze(d):
    x, opset, name = d.tensor(), d.pick(7, 11, 13), d.pick("Squeeze", "Unsqueeze")
    count = d.randint(1, 2)
    axes = d.axes(x.ndim + count, opset, count)
    if name == "Squeeze":
        x, axes = np.expand_dims(x, axes), d.pick(None, axes)
    if opset < 13:
        return name, opset, [x], {"axes": axes}, 1
    return name, opset, [x, axes and np.array(axes)], {}, 1


@use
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


@use
def gather_and_scatter(d):
    x, opset = d.tensor(), d.pick(11, 13, 18)
    axis, depth = d.axis(x.ndim, opset), d.randint(1, x.ndim)
    places = d.indices([d.randint(1, n) for n in x.shape], -x.shape[axis], x.shape[axis])
    tuples = np.stack([d.indices((2, 3), -n, n) for n in x.shape[:depth]], -1)
    merge = {"reduction": d.pick("add", "mul", "max", "min")}
    return d.pick(
        ("Gather", opset, [x, d.pick(places, places.astype("i4"))], {"axis": axis}, 1),
        ("GatherElements", opset, [x, places], {"axis": axis}, 1),
        ("GatherND", opset, [x, tuples], {}, 1),
        ("GatherND", 13, [np.stack([x, -x]), tuples], {"batch_dims": 1}, 1),
        ("ScatterElements", 18, [x, places, d.floats(*places.shape)], merge | {"axis": axis}, 1),
        ("ScatterND", 18, [x, tuples, d.floats(2, 3, *x.shape[depth:])], merge, 1),
    )


@use
def normalize(d):
    x = d.floats(2, 4, *d.ints(d.randint(1, 3), 2, 4))
    pair, axis = [d.floats(4), d.floats(4)], d.axis(x.ndim, 11)
    moments, own = [d.floats(4), d.floats(4) ** 2], [x[0], x[1], x[0], x[1] ** 2]
    return d.pick(
        ("BatchNormalization", d.pick(7, 9, 15), [x, *pair, *moments], {"epsilon": 0.1}, 1),
        ("BatchNormalization", 7, [x, *own], {"spatial": 0, "epsilon": 0.1}, 1),
        ("InstanceNormalization", 7, [x, *pair], {"epsilon": 0.1}, 1),
        ("GroupNormalization", 21, [x, *pair], {"num_groups": 2}, 1),
        ("LayerNormalization", 17, [x, d.floats(*x.shape[axis:])], {"axis": axis}, d.pick(1, 3)),
        ("RMSNormalization", 23, [x, d.floats(*x.shape[axis:])], {"axis": axis}, 1),
        ("LpNormalization", 7, [x], {"axis": axis, "p": d.randint(1, 2)}, 1),
        ("LRN", 7, [d.floats(2, 5, 3, 2)], {"size": d.pick(1, 3, 5), "alpha": 0.5}, 1),
    )


@use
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


@use
def attention(d):
    (queries, keys), past, shared = d.ints(2, 1, 4), d.pick(0, 3), d.pick(1, 2, 4)
    keys = queries if past else keys
    q, k, v = d.floats(2, 4, queries, 8), *d.floats(2, 2, shared, keys, 8)
    mask = d.floats(queries, past + keys)
    mask = d.pick(None, mask, mask >= mask[:, :1])
    cache = list(d.floats(2, 2, shared, past, 8)) if past else []
    given = {"is_causal": d.flag(), "scale": d.pick(None, 0.2)}
    return "Attention", d.pick(23, 24), [q, k, v, mask, *cache], given, 3 if past else 1
