import numpy as np
import pytest

import mlrt
from mlrt_ops.core import dtypes
from tests.tracing.common import reloaded


def sample(dtype):
    if dtype == dtypes.STRING:
        return np.array(["", 'a "b"\n\\', "grüß \0 \U0001f600", "0x00"], object)
    if dtype == dtypes.BOOL:
        return np.array([True, False, False, True])
    if dtypes.is_integer(dtype):
        return np.array([*dtypes.limits(dtype), 0, 1], dtype)
    if dtype.kind == "c":
        return np.array([1 / 3 + 2j, complex(np.nan, -0.0), complex(0, np.inf), -1j], dtype)
    return np.array([*dtypes.limits(dtype), 1 / 3, -0.0, np.nan, np.inf]).astype(dtype)


def exactly(array):
    return array.dtype, array.shape, array.tolist() if array.dtype == object else array.tobytes()


@pytest.mark.parametrize("dtype", dtypes.NAMES, ids=str)
def test_every_type_survives_inputs_constants_variables_and_files(dtype, tmp_path):
    values = sample(dtype)
    state = mlrt.Variable(values)

    def f(x):
        previous = state.read()
        state.assign(x)
        return np.concatenate([x[::-1], values, previous]), mlrt.TensorList([x, x[:1]])

    argument = np.roll(values, 1)
    want = np.concatenate([argument[::-1], values, values])
    program = mlrt.trace(f, mlrt.TensorSpec((None,), dtype))
    for variant in [reloaded(program, tmp_path), reloaded(program, tmp_path, ".mlir"), program]:
        joined, (whole, head) = variant(argument).values()
        assert [*map(exactly, (joined, whole, head))] == [
            *map(exactly, (want, argument, argument[:1]))
        ]
    mlrt.save_checkpoint(tmp_path / "state", state)
    state.assign(values)
    mlrt.load_checkpoint(tmp_path / "state", state)
    assert exactly(state.read()) == exactly(argument)


@pytest.mark.parametrize("dtype", [d for d in dtypes.NAMES if d != dtypes.STRING], ids=str)
def test_python_numbers_take_every_numeric_type(dtype):
    echo = mlrt.trace(lambda x: x, mlrt.TensorSpec((2,), dtype))
    for argument in ([1, 1], [1.0, 1.0], [True, True]):
        assert exactly(echo(argument)["output_0"]) == exactly(np.ones(2, dtype))


def test_strings_in_any_of_numpys_forms():
    same = mlrt.function(lambda words: np.where(words == "b", "hit", words))
    for dtype in ("U", "T", object):
        assert same(np.array(["a", "b"], dtype)).tolist() == ["a", "hit"]


def proto(dtype, shape, payload):
    """Written from the field numbers of TensorFlow's tensor.proto."""
    sizes = b"".join(bytes([0x12, 2, 0x08, size]) for size in shape)
    return bytes([0x08, dtype, 0x12, len(sizes)]) + sizes + payload


def packed(field, data):
    tag = field << 3 | 2
    return bytes([tag] if tag < 128 else [tag & 127 | 128, tag >> 7]) + bytes([len(data)]) + data


PROTOS = [
    (proto(1, [2, 2], packed(4, np.arange(4, dtype="f4").tobytes())), "f32", [[0, 1], [2, 3]]),
    (proto(1, [3], packed(5, np.array([1.5, 2], "f4").tobytes())), "f32", [1.5, 2, 2]),
    (proto(2, [2], b""), "f64", [0, 0]),
    (proto(3, [], b"\x38\x05\x38\x06"), "i32", 5),
    (proto(6, [2], packed(7, b"\xff" * 9 + b"\x01")), "i8", [-1, -1]),
    (proto(7, [2], packed(8, b"a") + packed(8, "ü".encode())), "!mlrt.string", ["a", "ü"]),
    (proto(7, [2], packed(4, b"\x01\x02abc")), "!mlrt.string", ["a", "bc"]),
    (proto(8, [1], packed(9, np.array([1, 2], "f4").tobytes())), "complex<f32>", [1 + 2j]),
    (proto(9, [0], b""), "i64", []),
    (proto(10, [2], packed(11, b"\x01\x00")), "i1", [True, False]),
    (proto(14, [1], packed(13, b"\x80\x7f")), "bf16", [1]),
    (proto(19, [1], packed(13, b"\x80\x78")), "f16", [1]),
    (proto(23, [1], packed(17, b"\xff" * 9 + b"\x01")), "ui64", [2**64 - 1]),
    (proto(25, [2], packed(18, b"\x38\x40")), "f8E4M3FN", [1, 2]),
]


def constant_program(data):
    return mlrt.parse(f"""func.func @main() -> !mlrt.tensor {{
      %c = mlrt.const_tensor_proto() {{tensor_proto = "0x{data.hex()}"}}
      return %c
    }}""")


@pytest.mark.parametrize(("data", "dtype", "values"), PROTOS, ids=range(len(PROTOS)))
def test_tensor_protos(data, dtype, values, tmp_path):
    want = exactly(np.array(values, dtypes.BY_NAME[dtype]))
    assert exactly(mlrt.from_tensor_proto(data)) == want
    program = constant_program(data)
    assert [op.cost for op in program._module.functions["main"].ops] == [1]
    assert exactly(reloaded(program, tmp_path)()["output_0"]) == want


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (proto(1, [2], packed(4, b"abc")), "3 bytes do not make 2 elements"),
        (proto(20, [], b""), "dtype 20"),
        (proto(4, [1], packed(7, b"\x80\x02")), "does not fit"),
        (proto(7, [1], packed(8, b"\xff")), "utf-8"),
        (b"\x08\x01\x12\x02\x18\x01", "rank is unknown"),
        (b"\x08\x01\x12\x7f", "not a valid"),
    ],
)
def test_bad_tensor_protos(data, message):
    with pytest.raises(mlrt.InputError, match=message):
        mlrt.from_tensor_proto(data)
    with pytest.raises(mlrt.ProgramError, match=f":2:.*{message}"):
        constant_program(data)
