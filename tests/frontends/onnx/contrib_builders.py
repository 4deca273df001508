"""Builds a model of one of onnxruntime's own operators, and runs it on both engines."""

import numpy as np
from onnx import helper

from tests.frontends.onnx.builders import load, model_of, node, onnxruntime_session
from tests.helpers import assert_same


def floats(*shape, seed=0):
    """Random numbers, which follow from the shape and the seed."""
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def ints(*values):
    return np.array(values, np.int32)


def single(name, inputs, outputs="y", shape_info="dynamic", constants=(), **attributes):
    """Return a model and its feed. `inputs` lists arrays, or None for an omitted one.

    The inputs at the positions in `constants` become initializers.
    """
    names = ["_" if x is None else f"x{position}" for position, x in enumerate(inputs)]
    feed = {name: np.asarray(x) for name, x in zip(names, inputs, strict=True) if x is not None}
    initializers = {f"x{at}": feed.pop(f"x{at}") for at in constants if f"x{at}" in feed}
    attributes.setdefault("domain", "com.microsoft")
    nodes = [node(name, " ".join(names), outputs, **attributes)]
    model = model_of(nodes, feed, outputs.replace("_", ""), initializers, shape_info=shape_info)
    model.opset_import.append(helper.make_opsetid("com.microsoft", 1))
    return model, feed


def ours(*arguments, **options):
    model, feed = single(*arguments, **options)
    return list(load(model).run_sync(feed).values())


def theirs(*arguments, **options):
    model, feed = single(*arguments, **options)
    return onnxruntime_session(model).run(None, feed)


def check(*arguments, tolerance=1e-4, **options):
    assert_same(ours(*arguments, **options), theirs(*arguments, **options), tolerance)
