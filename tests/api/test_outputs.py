"""Whatever layouts a program uses inside, what it hands out is C-contiguous."""

import numpy as np
import pytest

import mlrt
from mlrt import nn
from tests.helpers import floats

FILTERS = floats(16, 16, 3, 3)
FUNCTIONS = {
    "convolution": lambda x: nn.conv(x, FILTERS),
    "two results": lambda x: (nn.conv(x, FILTERS), np.exp(x.T)),
    "elementwise": lambda x: x + 1,
    "of a transposition": lambda x: np.sin(x.transpose(0, 2, 3, 1)),
    "transposition": lambda x: np.sin(x).T,
    "reduction": lambda x: x.T.sum(1),
    "cast": lambda x: x.astype(np.float64),
    "scalar": lambda x: x.sum(),
}


@pytest.mark.parametrize("size", [4, 40], ids=["NumPy", "native"])
@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("name", FUNCTIONS)
async def test_outputs_are_contiguous(name, order, size):
    x = np.asarray(floats(2, 16, size, size), order=order)
    compiled, want = mlrt.trace(FUNCTIONS[name], x), FUNCTIONS[name](x)
    async with mlrt.open_runtime(2) as runtime:
        started = {key: await future for key, future in runtime.start(compiled, x).items()}
    for outputs in (compiled(x), await compiled.run(x), started):
        wanted = want if isinstance(want, tuple) else [want]
        for got, expected in zip(outputs.values(), wanted, strict=True):
            assert got.flags.c_contiguous and got.shape == expected.shape
            np.testing.assert_allclose(got, expected, rtol=1e-3, atol=1e-2)


def test_a_variable_that_a_program_wrote_reads_as_contiguous():
    variable, x = mlrt.Variable(floats(5, 3)), floats(3, 5)
    mlrt.function(lambda x: variable.assign(np.exp(x.T)))(x)
    assert variable.read().flags.c_contiguous and not variable.read().flags.writeable
    np.testing.assert_allclose(variable.read(), np.exp(x.T), rtol=1e-6)
