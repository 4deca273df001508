"""Whatever the analysis of masks accepts gives the interpreter's answer, on random programs.

Bodies run in NumPy here, so that the programs can be tiny and need no compiling.
"""

import numpy as np
import pytest

import mlrt
import mlrt.nn
from mlrt.api.program import module_of
from mlrt.execution import mask_runner
from mlrt.ir.interpreter import interpret
from mlrt.plan import thresholds
from mlrt.plan.linear_code import ModuleCode
from mlrt.plan.masks.analysis import MaskPlan, analyse
from mlrt.plan.masks.flat_code import CannotSkip, tie_sizes
from mlrt.plan.native_region import NativeRegion
from tests.helpers import assert_same, floats

SIZE = 8  # Of every axis, so that none can be told from another by its size.
TABLE, WEIGHTS = floats(SIZE, SIZE), floats(SIZE, SIZE, seed=1) / 3
PROGRAMS = 40


def real(mask):
    return mask.astype(np.float32)


def count(mask):
    return np.arange(mask.shape[1], like=mask)


def pairs(x):
    return x @ (x @ WEIGHTS).transpose(0, 2, 1)


def attend(masking):
    return lambda x, m: x + mlrt.nn.softmax(masking(pairs(x), m)) @ x


def causal(m):
    return (count(m)[:, None] >= count(m)) & (m[:, None] != 0)


STEPS = [
    lambda x, m: np.tanh(x @ WEIGHTS),
    lambda x, m: x * real(m)[..., None],
    lambda x, m: x + real(np.cumsum(m, 1))[..., None] / m.shape[1],
    lambda x, m: x + x[:, :1] - x[:, -1:],
    lambda x, m: x + (x * real(m)[..., None]).sum(1, keepdims=True),
    lambda x, m: np.tanh(x.reshape(-1, x.shape[2]) @ WEIGHTS).reshape(x.shape),
    lambda x, m: np.tanh(pairs(x) * real(m)[:, None]) @ x,
    lambda x, m: (np.tanh(pairs(x)) * real(causal(m))) @ x,
    lambda x, m: np.einsum("bqk,bkd->bqd", real(m[:, None] == m[..., None]), x),
    lambda x, m: x - x[0],
    lambda x, m: x[:, ::-1],
    attend(lambda s, m: s + (1 - real(m))[:, None] * -1e9),
    attend(lambda s, m: s + (1 - real(m))[..., None] * -1e9),
    attend(lambda s, m: s * real(m)[:, None] - (1 - real(m))[:, None] * 1e30),
    attend(lambda s, m: np.where(causal(m), s, np.float32(-np.inf))),
    attend(lambda s, m: np.where(causal(m), s, np.float32(-1e30))),
    attend(lambda s, m: np.where(m[:, None] == m[..., None], s, np.float32(-np.inf))),
    attend(lambda s, m: np.where(abs(count(m)[:, None] - count(m)) <= m[:, None], s, -1e9)),
]
HEADS = [
    lambda x, m: x[:, 0],
    lambda x, m: x[:, -2:],
    lambda x, m: x[:, 5] + x[:, -1],
    lambda x, m: x * real(m)[..., None],
    lambda x, m: (x * real(m)[..., None]).sum((0, 1)),
    lambda x, m: (x * real(1 - m)[..., None]).sum(1),
    lambda x, m: (real(m)[:, None] @ x).transpose(2, 0, 1),
    lambda x, m: np.where(m[..., None] != 0, x, np.float32(-1e9)).max(1),
    lambda x, m: (pairs(x) * real(causal(m))).sum(2),
    lambda x, m: (pairs(x) * real(causal(m))).sum(1).sum(1),
    lambda x, m: np.einsum("bii->b", pairs(x) * real(causal(m))),
    lambda x, m: x[np.arange(m.shape[0], like=m), np.argmax(m, 1)],
]


def random_program(rng):
    chosen = [STEPS[i] for i in rng.integers(len(STEPS), size=rng.integers(1, 4))]
    chosen.append(HEADS[rng.integers(len(HEADS))])

    def main(ids, mask):
        x = np.asarray(TABLE, like=ids)[ids] @ WEIGHTS
        for step in chosen:
            x = step(x, mask)
        return x

    shape = ("rows", "length") if rng.random() < 0.6 else (SIZE, SIZE)
    return module_of(mlrt.trace(main, *[mlrt.TensorSpec(shape, "int64")] * 2))


def run_skipping(plan, inputs, sizes):
    region = plan.body.region

    def run_body(*operands):
        values = dict(zip(region.inputs, operands, strict=True))
        for op in plan.body.originals:
            arrays = [values.get(x, x.constant) for x in op.operands]
            values[op.results[0]] = op.definition.bind(op.operand_types, op.attributes)(*arrays)
        return [values[x] for x in region.outputs]
        yield

    frame = mask_runner._run_groups(plan, plan.select(inputs, sizes), sizes, run_body, None)
    try:
        while True:
            next(frame)
    except StopIteration as returned:
        return returned.value


@pytest.fixture
def any_size(monkeypatch):
    for name in (
        "MIN_MASKED_WORK_NS",
        "GROUP_NS",
        "GROUP_NS_PER_WEIGHT_BYTE",
        "PRELUDE_ELEMENT_NS",
    ):
        monkeypatch.setattr(thresholds, name, 0)


def test_skipping_changes_no_result(any_size):
    skipped = 0
    for seed in range(PROGRAMS):
        rng = np.random.default_rng(seed)
        module, ids = random_program(rng), rng.integers(SIZE, size=(SIZE, SIZE))
        pattern, sizes = tie_sizes(module.functions["main"].params, [(ids.dtype, ids.shape)] * 2)
        region = NativeRegion.of_function(ModuleCode(module), module.functions["main"], 0, ())
        plan = analyse(region, pattern)
        right = np.arange(SIZE) < rng.integers(SIZE, size=(SIZE, 1))
        masks = [right, right[:, ::-1], rng.random(ids.shape) < 0.3, right * (ids % 4 - 1)]
        for mask in masks if isinstance(plan, MaskPlan) else ():
            inputs = [ids, mask.astype(np.int64)]
            try:
                with np.errstate(all="ignore"):
                    got = run_skipping(plan, inputs, sizes)
            except CannotSkip:
                continue
            skipped += 1
            assert_same(got, list(map(np.asarray, interpret(module, "main", inputs))), 2e-3)
    assert skipped > PROGRAMS
