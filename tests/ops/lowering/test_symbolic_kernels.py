"""Every kernel's examples, lowered with a symbol for each size."""

import numpy as np
import pytest

from mlrt_ops.core.fusion import Member
from mlrt_ops.core.kernel import KernelKind
from mlrt_ops.core.size_program import MISS, SizeProgram
from mlrt_ops.core.symbolic import ShapeEnv, actual, pack
from mlrt_ops.cpu.assembler import assemble
from mlrt_ops.cpu.emitter import CpuEmitter
from mlrt_ops.lowering import fusion_groups
from mlrt_ops.lowering.errors import NotNative
from mlrt_ops.lowering.views import View, dense_strides
from tests.helpers import assert_same
from tests.ops.cpu.common import run_frame
from tests.ops.examples import cases


def takes_tensors(case):
    return all(isinstance(x, np.ndarray) and not x.dtype.hasobject for x in case.operands)


def lower(case, env):
    """Integer operands are constants, since they may be sizes. The others have symbolic shapes."""
    views = []
    for slot, x in enumerate(case.operands):
        if x.dtype.kind in "iu" or not x.ndim:
            views.append(View.of(x))
        else:
            shape = tuple(env.input(size, 6) if size > 1 else size for size in x.shape)
            views.append(View.operand(slot, x.dtype, shape, dense_strides(shape, x.itemsize)))
    emitter = CpuEmitter()
    group = fusion_groups.group_of([Member(case.kernel, case.attributes, tuple(range(len(views))))])
    result, inference = fusion_groups.lower(emitter, group, views)
    assert actual(inference.numpy_cost.ns) >= 0
    emitter.output(result, len(views))
    return emitter.finish(), result


@pytest.mark.parametrize("case", cases(takes_tensors))
def test_a_kernel_lowers_with_symbolic_sizes(case, threads):
    env = ShapeEnv()
    try:
        commands, result = lower(case, env)
    except NotNative:
        # It declines for the same reasons as with plain sizes.
        env.input = lambda size, nominal: size
        with pytest.raises(NotNative):
            lower(case, env)
        return
    plan = run_frame(assemble(commands, threads.size))
    sizes, wanted = [x.value for x in env.inputs], np.asarray(case.run())
    assert SizeProgram(env, pack(result.shape)).run(sizes) == wanted.shape
    replayed = SizeProgram(env, plan).run(sizes)
    assert replayed is not MISS and len(replayed.encoding) == len(actual(plan).encoding)
    if case.kernel.kind is not KernelKind.RANDOM:
        with np.errstate(all="ignore"):
            assert_same(replayed.run(threads, case.operands), [wanted], 1e-3)
