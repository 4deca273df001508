"""Optional inputs and outputs."""

import numpy as np
import pytest

import mlrt
from tests.helpers import program

TEXT = """
func.func @main(%x: I, %scale: !mlrt.optional<I>, %rows: !mlrt.optional<!mlrt.list<I>>)
    -> (I, tensor<i1>, !mlrt.optional<!mlrt.list<I>>, !mlrt.optional<I>) {
  %ten = np.const() {value = dense<10> : I}
  %factor = mlrt.optional_get(%scale, %ten)
  %y = np.multiply(%x, %factor)
  %given = mlrt.optional_has(%scale)
  %nothing = mlrt.optional() {element = I}
  return %y, %given, %rows, %nothing
}"""


async def test_an_optional_input_may_be_left_out(tmp_path):
    program(TEXT).save(tmp_path / "p.mlrt")
    for loaded in (program(TEXT), mlrt.load(tmp_path / "p.mlrt"), mlrt.parse(program(TEXT).text())):
        assert list(loaded.run_sync(2).values()) == [20, False, None, None]
        assert list(loaded.run_sync(2, None, [7]).values()) == [20, False, [7], None]
        async with mlrt.open_runtime() as runtime:
            futures = runtime.start(loaded, scale=3, x=2)
            assert [await future for future in futures.values()] == [6, True, None, None]


def test_an_optional_input_that_is_passed_is_checked():
    with pytest.raises(mlrt.InputError, match="input 'scale': expected tensor<i64>"):
        program(TEXT).run_sync(2, np.float32([1]))
    with pytest.raises(mlrt.InputError, match=r"missing input 'x' \(tensor<i64>\)$"):
        program(TEXT).run_sync(scale=1)
    with pytest.raises(mlrt.KernelError, match="the optional is empty"):
        program(TEXT.replace("(%scale, %ten)", "(%scale)")).run_sync(2)
    with pytest.raises(mlrt.ProgramError, match="operand 1 must be a tensor"):
        program(TEXT.replace("(%x, %factor)", "(%x, %scale)"))
