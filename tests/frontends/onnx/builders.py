"""Builds small ONNX models, and runs them on mlrt and on onnxruntime."""

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

import mlrt.backend
from tests.helpers import assert_same

# How much of an input's shape a model declares: all of it, only the rank, or nothing.
SHAPE_INFO = {
    "static": lambda x: x.shape,
    "dynamic": lambda x: [None] * x.ndim,
    "unranked": lambda x: None,
}


def node(name, inputs, outputs="y", **attributes):
    """Make a node. `inputs` and `outputs` are names separated by spaces, and "_" omits one."""
    sides = ([n.strip("_") for n in names.split()] for names in (inputs, outputs))
    return helper.make_node(name, *sides, **attributes)


def value_info(name, like=None, shape_info="static"):
    """Declare a value with the type of the example `like`, or with no type."""
    if like is None:
        return onnx.ValueInfoProto(name=name)
    if isinstance(like, list):
        element = value_info(name, like[0], "unranked").type
        return helper.make_value_info(name, helper.make_sequence_type_proto(element))
    like = np.asarray(like)
    code = helper.np_dtype_to_tensor_dtype(like.dtype)
    return helper.make_tensor_value_info(name, code, SHAPE_INFO[shape_info](like))


def graph_of(nodes, inputs=None, outputs="y", initializers=None, shape_info="static"):
    """Make a graph. `inputs` maps names to examples, and `initializers` maps names to arrays."""
    infos = [value_info(name, x, shape_info) for name, x in (inputs or {}).items()]
    tensors = [
        numpy_helper.from_array(np.asarray(x), name) for name, x in (initializers or {}).items()
    ]
    return helper.make_graph(nodes, "g", infos, list(map(value_info, outputs.split())), tensors)


def model_of(*graph, opset=17, functions=(), ir_version=10, **graph_options):
    """Make a model. The arguments that are not named here go to `graph_of`."""
    opsets = [helper.make_opsetid("", opset), helper.make_opsetid("local", 1)]
    return helper.make_model(
        graph_of(*graph, **graph_options),
        ir_version=ir_version,
        opset_imports=opsets,
        functions=functions,
    )


def load(model):
    return mlrt.backend.prepare(model).program


def onnxruntime_session(model):
    """A quiet, single-threaded session without graph optimisations, for a model or a path."""
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else model
    return onnxruntime.InferenceSession(source, options)


def assert_matches_onnxruntime(model, *feeds):
    program, session = load(model), onnxruntime_session(model)
    for feed in feeds:
        feed = {name: x if isinstance(x, list) else np.asarray(x) for name, x in feed.items()}
        assert_same(list(program.run_sync(feed).values()), session.run(None, feed), 1e-4)
