"""Einstein sums in native code, against NumPy's plain loop in float64."""

import numpy as np
import pytest

import mlrt
from tests.helpers import floats
from tests.ops.cpu.common import fenced, native


def random_case(rng):
    """Subscripts and operands, with diagonals, broadcast axes and any order in memory."""
    sizes = dict(zip("abcde", rng.choice([1, 2, 5, 8], 5), strict=True))
    terms = [rng.choice(list(sizes), rng.integers(5)) for _ in range(rng.choice([1, 2, 2, 2, 3]))]
    used = sorted({label for term in terms for label in term})
    output = rng.permutation(used)[: rng.integers(len(used) + 1)]
    operands = []
    for term in terms:
        own_sizes = {label: sizes[label] if rng.random() < 0.9 else 1 for label in term}
        order = rng.permutation(len(term))
        stored = rng.standard_normal([own_sizes[label] for label in term[order]], np.float32)
        operands.append(fenced(stored).transpose(np.argsort(order)))
    return f"{','.join(map(''.join, terms))}->{''.join(output)}", operands


def test_random_subscripts(threads):
    rng, ran = np.random.default_rng(0), 0
    for _ in range(150):
        subscripts, operands = random_case(rng)
        constant = [rng.integers(len(operands))] if rng.random() < 0.4 else []
        got = native(threads, "np.einsum", *operands, constant=constant, subscripts=subscripts)
        if got is not None:
            ran += 1
            want = np.einsum(subscripts, *(x.astype(float) for x in operands))
            assert got.shape == want.shape, subscripts
            np.testing.assert_allclose(got, want, rtol=1e-4, atol=1e-3, err_msg=subscripts)
    assert ran > 100


@pytest.mark.parametrize("weights_first", [False, True])
def test_attention_written_with_einsum_is_one_native_region_at_every_size(weights_first):
    weights = floats(24, 3, 8) / 5

    def attend(x):
        if weights_first:
            heads = np.einsum("hnd,bih->bind", weights, x)
        else:
            heads = np.einsum("...h,hnd->...nd", x, weights)
        scores = np.tanh(np.einsum("bind,bjnd->bnij", heads, heads))
        return np.einsum("bind,hnd->bih", np.einsum("bnij,bjnd->bind", scores, heads), weights)

    program = mlrt.trace(attend, mlrt.TensorSpec(("batch", "length", 24), "float32"))
    for batch, length in [(2, 40), (3, 57), (1, 33)]:
        x = floats(batch, length, 24)
        np.testing.assert_allclose(program(x)["output_0"], attend(x), rtol=1e-3, atol=1e-3)
        assert [region.backend for region in program.explain(inputs={"x": x}).regions] == ["native"]
