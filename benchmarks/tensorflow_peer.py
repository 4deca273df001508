"""TensorFlow's side of `saved_models`, which runs in an environment of its own.

It answers pickled requests on its standard input: (folder, feed) loads a model and gives its
outputs, and a number gives the seconds that each way of calling it takes, over that many calls.
"""

import pickle
import sys
import time

import tensorflow as tf


def ways_to_call(folder, feed):
    """The default signature through a session, as in TensorFlow Serving, and as a function."""
    config = tf.compat.v1.ConfigProto(
        intra_op_parallelism_threads=1,
        inter_op_parallelism_threads=-1,  # Ops run on the calling thread.
    )
    session = tf.compat.v1.Session(graph=tf.Graph(), config=config)
    with session.graph.as_default():
        meta_graph = tf.compat.v1.saved_model.loader.load(session, ["serve"], folder)
    signature = meta_graph.signature_def["serving_default"]
    fetches = {name: info.name for name, info in signature.outputs.items()}
    run = session.make_callable(fetches, [signature.inputs[name].name for name in feed])
    ways = {"session": lambda: run(*feed.values())}
    try:
        loaded = tf.saved_model.load(folder)
    except Exception as error:  # It cannot load some old Keras models.
        print(f"tf.saved_model.load fails: {str(error)[:60]}", file=sys.stderr)
        return ways
    tensors = {name: tf.constant(x) for name, x in feed.items()}
    return ways | {"function": lambda: loaded.signatures["serving_default"](**tensors)}


def seconds_per_call(call, repeat):
    call()
    start = time.perf_counter()
    for _ in range(repeat):
        call()
    return (time.perf_counter() - start) / repeat


def main():
    tf.get_logger().setLevel("ERROR")
    tf.config.threading.set_intra_op_parallelism_threads(1)
    tf.config.threading.set_inter_op_parallelism_threads(1)
    while sys.stdin.buffer.peek(1):
        request = pickle.load(sys.stdin.buffer)
        if isinstance(request, tuple):
            ways = ways_to_call(*request)
            reply = ways["session"]()
        else:
            reply = {name: seconds_per_call(call, request) for name, call in ways.items()}
        pickle.dump(reply, sys.stdout.buffer)
        sys.stdout.flush()


if __name__ == "__main__":
    main()
