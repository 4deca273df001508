"""Models that are `tf.Module`s."""

from pathlib import Path

import numpy as np
import tensorflow as tf

from tests.frontends.saved_model.oracle.recording import (
    SERVING,
    floats,
    model,
    scratch_folder,
    strings,
)

VECTOR = tf.TensorSpec((None,), tf.float32, "x")
TEXTS = tf.TensorSpec((None,), tf.string, "x")


def save(folder, module, functions, **options):
    """Save a signature for each (function, input specs...) tuple, by key."""
    signatures = {
        key: tf.function(function, autograph=False).get_concrete_function(*specs)
        for key, (function, *specs) in functions.items()
    }
    tf.saved_model.save(module, folder, signatures, tf.saved_model.SaveOptions(**options))


@model(small=True)
def state(folder):
    """Variables that signatures write, and one that they only read, in several shards."""
    m = tf.Module()
    m.weights = tf.Variable(floats(60, 4), name="weights")
    m.total = tf.Variable(np.zeros(4, np.float32), name="total")
    m.history = tf.Variable(np.zeros(1, np.float32), shape=(None,), name="history")
    m.names = tf.Variable(["a", "", "ü" * 100], name="names")

    def accumulate(x):
        before = m.total.read_value()
        m.total.assign_add(tf.linalg.matvec(m.weights, x, transpose_a=True))
        sizes = tf.raw_ops.VariableShape(input=m.history.handle)
        return {"before": before, "after": m.total.read_value(), "sizes": sizes}

    def remember(x):
        tf.cond(x[0] > 0, lambda: m.history.assign(tf.concat([m.history, x], 0)), m.history.value)
        m.total.scatter_nd_sub([[1]], x[:1])
        m.total.scatter_add(tf.IndexedSlices(x[:1], [3]))
        m.total[::2].assign(m.total.sparse_read([2, 0]) + m.total.gather_nd([[1]]))
        tf.while_loop(lambda i: i < 2, lambda i: (m.total.assign(m.total * 2), (i + 1,))[1], (0,))
        return {"history": m.history.read_value(), "total": m.total.read_value(), "names": m.names}

    policy = tf.train.experimental.MaxShardSizePolicy(400)
    save(
        folder,
        m,
        {SERVING: (accumulate, VECTOR), "remember": (remember, VECTOR)},
        experimental_sharding_callback=policy,
    )
    add = (SERVING, [floats(60)])
    return [add, add, *(("remember", [np.float32(x)]) for x in ([1, 2], [-1], [3])), add]


@model(small=True)
def tables(folder):
    m, lookup = tf.Module(), tf.lookup
    with scratch_folder():
        Path("prices.csv").write_text("tea,1.5\njam,-2\n")
        columns = lookup.TextFileInitializer(
            "prices.csv", tf.string, 0, tf.float32, 1, delimiter=","
        )
        m.prices = lookup.StaticHashTable(columns, 0.25)
        m.mutable = lookup.experimental.MutableHashTable(tf.string, tf.float32, [0.0, -1.0])
        m.mutable.insert(["tea", "oil"], floats(2, 2))
        m.dense = lookup.experimental.DenseHashTable(tf.int64, tf.int64, -5, -1, -2)
        m.dense.insert(np.int64([3, 10**12]), np.int64([30, 40]))

        def find(x):
            lengths = tf.cast(tf.strings.length(x), tf.int64)
            return [m.prices[x], m.mutable[x], m.dense[lengths], m.dense.size()]

        save(folder, m, {SERVING: (find, TEXTS)})
    return [(SERVING, [strings(["jam", "tea", "none", "oil"])])]


@model(small=True)
def partly_unsupported(folder):
    def runs_python(x):
        return tf.numpy_function(np.negative, [tf.math.lgamma(x)], tf.float32)

    def writes_file(x):
        tf.io.write_file("written_by_a_model", x[0])
        return x

    functions = {
        "double": (lambda x: x * 2, VECTOR),
        SERVING: (runs_python, VECTOR),
        "reads_file": (lambda x: tf.io.read_file(x[0]), TEXTS),
        "writes_file": (writes_file, TEXTS),
    }
    save(folder, tf.Module(), functions)
    return [("double", [floats(3)])]


@model(small=True)
def any_rank(folder):
    weights, unranked = floats(4, 3), tf.TensorSpec(None, name="x")
    functions = {
        SERVING: (lambda x: [tf.nn.softmax(x @ weights), tf.concat([x, x[..., :1]], -1)], unranked),
        "transposes": (lambda x: [tf.tensordot(x, weights, 1), tf.transpose(x)], unranked),
    }
    save(folder, tf.Module(), functions)
    return [(key, [floats(*shape)]) for key in functions for shape in ((2, 4), (2, 1, 4))]


@model()
def speech(folder):
    """A log-mel and MFCC front end, as the tutorials write it."""

    def features(x):
        magnitudes = tf.abs(tf.signal.stft(x, 400, 160, pad_end=True))
        filters = tf.signal.linear_to_mel_weight_matrix(40, 257, 16000, 20.0, 7600.0)
        log_mels = tf.math.log(tf.tensordot(magnitudes, filters, 1) + 1e-6)
        restored = tf.signal.inverse_stft(tf.signal.stft(x, 256, 64), 256, 64)
        return [tf.signal.mfccs_from_log_mel_spectrograms(log_mels)[..., :13], restored]

    save(folder, tf.Module(), {SERVING: (features, tf.TensorSpec((None, None), name="x"))})
    return [(SERVING, [floats(n, 3000 + n)]) for n in (1, 2)]
