"""Saves models, and records what TensorFlow gives for some calls of them.

Each model's folder gets a `calls.npz`, whose keys are "NUMBER|SIGNATURE|in|NAME" and
"NUMBER|SIGNATURE|out|NAME". A call that fails has the key "NUMBER|SIGNATURE|error|" instead of
outputs. Strings are stored in hexadecimal, since NumPy would drop their trailing zero bytes.
"""

import contextlib
import tempfile

import numpy as np
import tensorflow as tf

SERVING = "serving_default"
tf.get_logger().setLevel("ERROR")
MODELS = {}  # By name: (a function that saves to a folder and returns calls, whether it is small).
rng = np.random.default_rng(0)


def model(small=False):
    """Register a function that saves a model, and returns its calls as (signature, inputs) pairs.

    The `small` ones are committed.
    """

    def register(save):
        MODELS[save.__name__] = (save, small)
        return save

    return register


@contextlib.contextmanager
def scratch_folder():
    """Work in an empty folder, so that a model holds only relative paths of its assets."""
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        yield


def floats(*shape):
    return rng.standard_normal(shape).astype(np.float32)


def integers(high, *shape, dtype=np.int64):
    return rng.integers(0, high, shape).astype(dtype)


def strings(values):
    encode = np.vectorize(lambda x: x if isinstance(x, bytes) else x.encode(), [object])
    return encode(np.array(values, object))


def example(**features):
    """A serialized `tf.train.Example`. The type of a feature's first value gives its kind."""
    proto = tf.train.Example()
    for key, values in features.items():
        feature = proto.features.feature[key]
        for value in values:
            kind = {float: feature.float_list, int: feature.int64_list}.get(type(value))
            (kind or feature.bytes_list).value.append(value if kind else strings(value).item())
    return proto.SerializeToString(deterministic=True)


def open_session(folder, config=None):
    """Load a model as TensorFlow Serving does. Returns the session and the signatures."""
    session = tf.compat.v1.Session(graph=tf.Graph(), config=config)
    with session.graph.as_default():
        meta_graph = tf.compat.v1.saved_model.loader.load(session, ["serve"], str(folder))
    return session, meta_graph.signature_def


def record(folder, calls, destination):
    """Run `calls` in order, in one session. Inputs are a dict, or a list in the order of names."""
    session, signatures = open_session(folder)
    arrays = {}
    for number, (key, inputs) in enumerate(calls):
        signature = signatures[key]
        if not isinstance(inputs, dict):
            inputs = dict(zip(sorted(signature.inputs), inputs, strict=True))
        feeds = {signature.inputs[name].name: x for name, x in inputs.items()}
        entries = {f"in|{name}": x for name, x in inputs.items()}
        try:
            outputs = session.run({name: x.name for name, x in signature.outputs.items()}, feeds)
            entries |= {f"out|{name}": x for name, x in outputs.items()}
        except tf.errors.OpError as error:
            print(f"  {key} fails with {type(error).__name__}, which is recorded")
            entries["error|"] = 0
        arrays |= {f"{number}|{key}|{name}": _storable(x) for name, x in entries.items()}
    session.close()
    np.savez_compressed(destination, **arrays)


def _storable(x):
    x = np.array(x, object) if isinstance(x, bytes) else np.asarray(x)
    if x.dtype != object:
        return x
    return np.array([item.hex() for item in x.flat], str).reshape(x.shape)
