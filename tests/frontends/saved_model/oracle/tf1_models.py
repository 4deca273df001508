"""Models that are built as graphs, in the style of TensorFlow 1."""

import contextlib
from pathlib import Path

import numpy as np
import tensorflow.compat.v1 as tf
from tensorflow.python.ops import control_flow_util
from tf_keras.src.layers.rnn import legacy_cells

from tests.frontends.saved_model.oracle.recording import (
    SERVING,
    example,
    floats,
    integers,
    model,
    scratch_folder,
    strings,
)


@contextlib.contextmanager
def _graph():
    """Build a graph with reference variables, and with Switch and Merge for its control flow."""
    control_flow_util.ENABLE_CONTROL_FLOW_V2 = False
    try:
        with tf.Graph().as_default(), tf.variable_scope("", use_resource=False):
            tf.set_random_seed(0)
            yield
    finally:
        control_flow_util.ENABLE_CONTROL_FLOW_V2 = True


def _signature(*sides):
    describe = tf.saved_model.build_tensor_info
    infos = ({name: describe(x) for name, x in side.items()} for side in sides)
    return tf.saved_model.build_signature_def(*infos, "tensorflow/serving/predict")


def _save(folder, signatures, as_text=False):
    """Save the current graph. `signatures` has a dict of inputs and one of outputs for each key."""
    with tf.Session() as session:
        session.run(tf.global_variables_initializer())
        builder = tf.saved_model.Builder(folder)
        builder.add_meta_graph_and_variables(
            session,
            ["serve"],
            {key: _signature(*pair) for key, pair in signatures.items()},
            assets_collection=tf.get_collection(tf.GraphKeys.ASSET_FILEPATHS),
            main_op=tf.group(tf.tables_initializer(), tf.local_variables_initializer()),
            strip_default_attrs=True,
        )
        builder.save(as_text)


@model(small=True)
def v1_counter(folder):
    with _graph():
        count, step = tf.get_variable("count", initializer=5.0), tf.placeholder(tf.float32, ())
        scale = tf.Variable(2.0, collections=[tf.GraphKeys.LOCAL_VARIABLES], use_resource=False)
        with tf.control_dependencies([tf.assign_add(count, step)]):
            added = count * scale
        signatures = {
            "get": ({}, {"count": count}),
            "add": ({"step": step}, {"doubled": added}),
            "reset": ({}, {"count": tf.assign(count, 0.0)}),
        }
        _save(folder, signatures, as_text=True)
    add = ("add", [np.float32(3)])
    return [("get", []), add, add, ("get", []), ("reset", []), add]


@model(small=True)
def v1_control_flow(folder):
    with _graph():
        x, count = tf.placeholder(tf.float32, (None, 3)), tf.placeholder(tf.int32, ())
        weights = tf.get_variable("weights", (3, 3))
        is_training = tf.placeholder_with_default(False, ())
        dropped = tf.cond(is_training, lambda: tf.nn.dropout(x, rate=0.5), lambda: x)

        def trip(i, y):
            inner = lambda j, z: (j + 1, tf.tanh(z @ weights))  # noqa: E731
            even = lambda: tf.while_loop(lambda j, _: j < i, inner, (0, y))[1]  # noqa: E731
            return i + 1, tf.cond(tf.equal(i % 2, 0), even, lambda: y + x)

        looped = tf.while_loop(lambda i, _: i < count, trip, (0, dropped))[1]
        nested = tf.cond(
            count > 1,
            lambda: tf.cond(count > 4, lambda: (x + 1, 7), lambda: (x * 2, count)),
            lambda: (-x, 0),
        )
        with tf.control_dependencies([tf.assert_non_negative(count)]):
            mapped = tf.map_fn(lambda row: row * tf.reduce_sum(row), x)
        array = tf.TensorArray(tf.float32, 0, dynamic_size=True).write(0, x).write(1, x * 2)
        outputs = {"looped": looped, "a": nested[0], "b": nested[1], "mapped": mapped}
        outputs |= {"joined": array.concat(), "size": array.size()}
        _save(folder, {SERVING: ({"count": count, "x": x}, outputs)})
    return [(SERVING, [np.int32(n), floats(2, 3)]) for n in (0, 3, 5, -1)]


@model(small=True)
def v1_dynamic_rnn(folder):
    with _graph():
        x, lengths = tf.placeholder(tf.float32, (None, None, 3)), tf.placeholder(tf.int32, (None,))
        cells = legacy_cells.GRUCell(4), legacy_cells.BasicLSTMCell(2)
        outputs, states = tf.nn.bidirectional_dynamic_rnn(*cells, x, lengths, dtype=tf.float32)
        results = {"outputs": tf.concat(outputs, 2), "state": states[0]}
        _save(folder, {SERVING: ({"lengths": lengths, "x": x}, results)})
    return [(SERVING, [integers(6, n, dtype=np.int32), floats(n, 5, 3)]) for n in (1, 3)]


@model(small=True)
def v1_feature_columns(folder):
    """A wide and deep model, as estimators exported: with a vocabulary file, and partitions."""
    column = tf.feature_column
    with _graph(), scratch_folder():
        Path("tags.txt").write_bytes("red\r\ngrün\r\nblue\r\n".encode())
        tags = column.categorical_column_with_vocabulary_file("tags", "tags.txt", num_oov_buckets=2)
        user = column.categorical_column_with_hash_bucket("user", 200)
        shop = column.categorical_column_with_identity("shop", 5, default_value=0)
        age = column.numeric_column("age", default_value=30.0)
        deep = [
            age,
            column.embedding_column(user, 2, combiner="sqrtn"),
            column.embedding_column(column.weighted_categorical_column(tags, "weights"), 3),
            column.indicator_column(shop),
        ]
        cross = column.crossed_column([column.bucketized_column(age, [20, 40]), "user", shop], 13)
        records = tf.placeholder(tf.string, (None,))
        features = tf.parse_example(records, column.make_parse_example_spec([*deep, cross]))
        with tf.variable_scope("model", partitioner=tf.fixed_size_partitioner(2)):
            outputs = {"deep": column.input_layer(features, deep)}
            outputs["wide"] = column.input_layer(features, [column.embedding_column(cross, 1)])
        _save(folder, {SERVING: ({"examples": records}, outputs)})
    examples = [
        example(tags=["grün", "pink"], weights=[0.5, 2.0], user=["ann"], shop=[3, 9], age=[41.0]),
        example(),
        example(tags=["blue"], weights=[1.0], user=["bo", "cy"], shop=[1]),
    ]
    batches = [[example(age=[1])], examples[1:2], examples]
    return [(SERVING, [strings(batch)]) for batch in batches]
