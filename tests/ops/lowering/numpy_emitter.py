"""A minimal back end, which runs each operation in NumPy as soon as it is emitted.

It shows that lowering needs nothing from the CPU back end. Run as a script, it checks some kernels.
"""

import sys

import numpy as np

from mlrt_ops.core.attributes import normalize
from mlrt_ops.core.fusion import Member
from mlrt_ops.core.scalar_expr import Unsupported
from mlrt_ops.core.sliding_window import window_viewer
from mlrt_ops.kernels import KERNELS
from mlrt_ops.lowering import fusion_groups
from mlrt_ops.lowering.flat_expr import trace_function
from mlrt_ops.lowering.views import View

PRIMITIVES = {"add": np.add, "sub": np.subtract, "mul": np.multiply, "div": np.divide}
REDUCTIONS = {"sum": np.sum, "max": np.max, "min": np.min}


class NumpyEmitter:
    def __init__(self):
        self.memory = {}  # Each variable buffer's bytes.
        self.log = []  # The operations that it was asked for.

    def array(self, x):
        if x.is_constant:
            return x.value
        return x.as_array(self.memory.setdefault(x.buffer, np.empty(x.buffer.size, np.uint8)))

    def store(self, operation, value, target=None):
        self.log.append(operation)
        target = target or View.new(value.dtype, value.shape)
        self.array(target)[...] = value
        return target

    def evaluate(self, expr, inputs):
        values, arrays = [], map(self.array, inputs)
        for op, args, dtype, detail in expr.nodes:
            if op == "input":
                values.append(next(arrays))
            elif op == "literal":
                values.append(np.frombuffer(detail, dtype)[0])
            elif op in PRIMITIVES:
                values.append(PRIMITIVES[op](*(values[arg] for arg in args)))
            else:
                raise Unsupported(f"this back end has no {op}")
        return values[-1]

    def elementwise(self, expr, inputs, dtype, shape):
        return self.store("elementwise", self.evaluate(expr, inputs), View.new(dtype, shape))

    def elementwise_into(self, function, target, *operands):
        expr = trace_function(function, *(x.dtype for x in operands))
        inputs = [operands[position] for position in expr.positions]
        return self.store("elementwise", self.evaluate(expr, inputs), target)

    def copy(self, source, target):
        return self.store("copy", self.array(source), target)

    def gather(self, table, indices, axis, shape):
        return self.store("gather", np.take(self.array(table), self.array(indices), axis))

    def reduce(self, op, x, axes):
        return self.store("reduce", REDUCTIONS[op](self.array(x), tuple(axes)))

    def matmul(self, a, b, zero_points=None):
        return self.store("matmul", self.array(a) @ self.array(b))

    def windows(self, x, window, fill):
        """A 2-D image as (batch, channel, tap, tap, row, column)."""
        return window_viewer(self.array(x), window, fill)(self.array(x))

    def conv(self, x, weights, window, groups, shape, zero_points=None):
        windows = self.windows(x, window, 0)
        return self.store("conv", np.einsum("ncijhw,fcij->nfhw", windows, self.array(weights)))

    def pool(self, op, x, window, shape):
        windows = self.windows(x, window, -np.inf if op == "max" else 0)
        return self.store("pool", REDUCTIONS[op](windows, (2, 3)))

    def host_callback(self, run, operands, target, ns, reason):
        self.store(reason, run(None, *map(self.array, operands)), target)

    def checkpoint(self):
        return len(self.log)

    def rollback(self, checkpoint):
        del self.log[checkpoint:]


def check(name, operands, operations, **attributes):
    """Lowers one kernel on variable operands. It must emit `operations`, and match NumPy."""
    kernel, emitter = KERNELS[name], NumpyEmitter()
    attributes = normalize(attributes, kernel.attributes)
    views = [View.operand(slot, x.dtype, x.shape, x.strides) for slot, x in enumerate(operands)]
    emitter.memory |= {view.buffer: x for view, x in zip(views, operands, strict=True)}
    group = fusion_groups.group_of([Member(kernel, attributes, tuple(range(len(operands))))])
    result, _ = fusion_groups.lower(emitter, group, views)
    want = kernel.bind(operands, attributes)(*operands)
    np.testing.assert_allclose(emitter.array(result), want, 1e-5, 1e-5, strict=True, err_msg=name)
    assert emitter.log == operations, (name, emitter.log)


def main():
    rng = np.random.default_rng(0)
    x, vector = rng.standard_normal((2, 3, 5, 6), np.float32), np.arange(6, dtype=np.float32)
    filters, indices = rng.standard_normal((4, 3, 2, 2), np.float32), np.array([2, -1])
    check("np.transpose", [x], [], axes=[3, 0, 1, 2])
    check("np.getitem", [x], [], key="1, ::-1, None, ..., 2:")
    check("np.getitem", [x, indices], ["gather"], key=":, ?, 1:")
    check("np.concatenate", [x, x], ["copy", "copy"], axis=1)
    check("np.subtract", [x, vector], ["elementwise"])
    check("np.matmul", [x, vector], ["matmul"])
    check("np.mean", [x], ["reduce", "elementwise"], axis=[0, -2], keepdims=True)
    check("np.max", [x], ["reduce"], axis=[-1])  # This back end declines the scalar expression.
    check("nn.conv", [x, filters], ["conv"], pads=[1, 0, 0, 1])
    check("nn.max_pool", [x], ["pool"], window=[2, 3], strides=[2, 1])
    check("nn.average_pool", [x], ["pool", "elementwise"], window=[3, 3], padding="same_upper")
    check("np.sort", [x], ["np.sort has no native form"])
    check("np.sqrt", [vector], ["this back end has no sqrt"])
    assert not [name for name in sys.modules if name.startswith(("mlrt_ops.cpu", "llvmlite"))]


if __name__ == "__main__":
    main()
