"""Constants, placeholders, checks, and operators that pass their inputs on."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from mlrt.frontends.emitter import I32, dtype
from mlrt.frontends.saved_model import protos
from mlrt.frontends.saved_model.context import Node
from mlrt.frontends.saved_model.registry import operator
from mlrt.frontends.saved_model.values import Output, Stored
from mlrt.ir.graph import Value
from mlrt_ops.core import types
from mlrt_ops.core.dims import Shape
from mlrt_ops.core.dtypes import STRING
from mlrt_ops.core.types import RuleError


@operator("Const", "HostConst", handles=True)
def const(node: Node, *, value: Any) -> Stored:
    key = id(node.step.node.attributes)  # The copies of a node in rewritten graphs share these.
    return node.context.shared(key, lambda: Stored(lambda: protos.decode_tensor(value)))


@operator("Placeholder", "PlaceholderV2")
def placeholder(node: Node) -> None:
    raise RuleError("the signature needs this placeholder, but does not list it as an input")


@operator("Identity", "PlaceholderWithDefault", "Snapshot", "Print", handles=True)
def identity(node: Node, x: Output, *printed: None) -> Output:
    """Pass `x` on. A reference stays one, since TensorFlow's copy shares the variable's memory."""
    return x


@operator("IdentityN", "RefIdentity", handles=True)
def identity_n(node: Node, *inputs: Output) -> Sequence[Output]:
    return inputs


@operator("NoOp", "PrintV2", "DisableCopyOnRead", "TensorArrayCloseV3", handles=True)
def no_op(node: Node, *inputs: Output) -> None:
    """Do nothing. In particular nothing is printed, since PrintV2 can write to a file."""


@operator("StopGradient", "PreventGradient")
def stop_gradient(node: Node, x: Value) -> Value:
    is_differentiable = x.constant is None and types.is_inexact(x.type)
    return node.elementwise("mlrt.stop_gradient", x) if is_differentiable else x


@operator("DeviceIndex")
def device_index(node: Node, *, device_names: Sequence[str]) -> Value:
    return node.constant([*device_names, "CPU"].index("CPU"), I32)


@operator("EnsureShape", effects=True)
def ensure_shape(node: Node, x: Value, *, shape: Shape | None) -> Value:
    return node.with_type(x, protos.tensor_type(dtype(x), shape))


def _require(node: Node, condition: Value, message: str) -> None:
    """Fail the call unless `condition` is true, even if no result depends on it."""
    if node.scope.skipped is not None:
        condition = node.emit("np.logical_or", condition, node.scope.skipped)
    if condition.constant is None or not condition.constant.all():
        node.builder.emit("mlrt.assert", [condition], {"message": message}, node.location)


@operator("Assert", effects=True)
def assert_(node: Node, condition: Value, *printed: None) -> None:
    """Check `condition`. The message has those of the printed inputs that are constant text."""
    sources = (node.graph.skip_identities(x) for x in node.step.node.inputs[1:])
    producers = (node.graph.nodes.get(x.node) for x in sources if x not in node.graph.params)
    arrays = [
        protos.decode_tensor(x.attributes["value"]) for x in producers if x and x.op == "Const"
    ]
    texts = [text for array in arrays if array.dtype == STRING for text in array.flat[:1]]
    _require(node, condition, " ".join(["an assertion failed:", *filter(None, texts)]))


@operator("CheckNumerics", "CheckNumericsV2", effects=True)
def check_numerics(node: Node, x: Value, *, message: str) -> Value:
    _require(node, node.emit("np.isfinite", x), f"{message}: a value is NaN or infinite")
    return x
