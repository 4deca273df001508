"""Random NumPy code, large enough to be fused and to reuse memory, against running it eagerly.

The values are small whole numbers, so that no order of operations changes a result.
"""

import numpy as np
import pytest

from tests.tracing.numpy import oracle

EXPRESSIONS = """
    {0} + {1}; {0} - {1}; {0} * np.sign({1}); np.maximum({0}, {1}); -{0}; abs({0}) + 1
    np.where({0} > {1}, {0}, 2); np.clip({0}, -3, 3); {0} // 2; np.fmod({0}, 5); np.rint({0})
    {0}.sum(-1) % 7; {0}.sum(-1, keepdims=True) % 7; {0}.max(-1); {0}.min(-1, keepdims=True)
    {0}.max(0); {0} - {1}.max(-1, keepdims=True); {0} + {1}[..., :5].min(-1, keepdims=True)
    {0}.astype('f4'); {0}.astype('f2'); {0}.astype('i4'); {0}.astype('f8'); {0}.copy()
    {0}.T; {0}[::-1]; {0}[..., ::-1]; {0}[..., ::2]; {0}[..., :3]; {0}[..., :1]; {0}[None]; {0}[1]
    np.broadcast_to({0}, {1}.shape); np.concatenate([{0}, {0}])[::2]; np.sort({0})
"""
WRITES = """
    {0} += {1}; {0}[0] = {1}[-1]; {0}[1:] = {0}[:-1]; {0}[{0} > 2] = 0; {0}[..., ::2] -= 1
    np.negative({1}, out={0}); np.add.at({0}, [0, 0], 1)
"""
SHAPES = [(140, 140), (5, 67, 67), (3000, 7), (20_001,)]


def choices(text):
    return [part.strip() for line in text.strip().splitlines() for part in line.split(";")]


def compile_lines(lines, results):
    namespace = {"np": np}
    exec("; ".join(["def f(v0, v1, v2): pass", *lines, f"return {', '.join(results)},"]), namespace)
    return namespace["f"]


def draw(rng):
    shape = SHAPES[rng.integers(len(SHAPES))]
    shapes = [shape, shape, shape[rng.integers(len(shape)) :]]
    arrays = [rng.integers(-4, 5, s).astype(rng.choice(["f4", "f4", "f8", "i4"])) for s in shapes]
    arrays = [oracle.with_random_layout(rng, x) for x in arrays]
    for x in arrays:
        x.flags.writeable = False
    live = {"np": np, **{f"v{index}": x for index, x in enumerate(arrays)}}
    names, lines = ["v0", "v1", "v2"], []
    while len(lines) < 14:
        first = names[max(0, len(names) - rng.geometric(0.5))]
        operands, writes = (first, rng.choice(names)), rng.random() < 0.2
        line = rng.choice(choices(WRITES if writes else EXPRESSIONS)).format(*operands)
        line = line if writes else f"v{len(names)} = {line}"
        if (
            not live[first].ndim
            or np.prod(broadcast_bound(*(live[n].shape for n in operands))) > 10**5
        ):
            continue
        if ".at(" in line and not live[first].flags.writeable:
            continue  # NumPy would write to it all the same.
        try:
            exec(line, live)
        except (ValueError, IndexError, TypeError):
            continue
        lines.append(line)
        if not writes:
            names.append(f"v{len(names)}")
    return lines, [names[-1], *rng.choice(names, 2)], arrays


def broadcast_bound(*shapes):
    rank = max(map(len, shapes))
    return np.max([(1,) * (rank - len(shape)) + shape for shape in shapes], 0)


@pytest.mark.parametrize("seed", range(oracle.ROUNDS * 8))
def test_traced_and_eager_agree(seed):
    rng = np.random.default_rng(seed)
    with np.errstate(all="ignore"):
        lines, results, arrays = draw(rng)
        function = compile_lines(lines, results)
        expected = function(*arrays)
    names = [[f"n{size}" for size in x.shape] for x in arrays] if seed % 2 else None
    for got, want in zip(oracle.run_traced(function, arrays, names), expected, strict=True):
        np.testing.assert_array_equal(got, want, "\n".join([*lines, *results]), strict=True)
