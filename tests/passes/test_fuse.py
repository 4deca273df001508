import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import mlrt
from tests.helpers import check, floats, function_of


def groups(body, *arguments, results=1):
    text = function_of(body, *arguments, results=results)
    check(text, *arguments, tolerance=1e-4)
    fusion_groups = mlrt.parse(text)._module.functions["main"].fusion_groups()
    return [[op.name[3:] for op in group] for group in fusion_groups if group[0].name != "np.const"]


def test_a_written_out_layer_norm_is_one_native_kernel(launches):
    body = """
      %m = np.mean(%a) {axis = [-1], keepdims = true}
      %d = np.subtract(%a, %m)
      %two = np.const() {value = dense<2.0> : tensor<f32>}
      %q = np.power(%d, %two)
      %v = np.mean(%q) {axis = [-1], keepdims = true}
      %s = np.sqrt(%v)
      %r = np.divide(%d, %s)
      return %r"""
    assert len(groups(body, floats(64, 384))) == len(launches) == 1


def test_a_value_that_is_needed_elsewhere_ends_its_group():
    body = "%x = np.abs(%a) %y = np.sqrt(%x) %z = np.exp(%y) %r = np.add(%z, %a) return %y, %r"
    assert groups(body, floats(50, 99), results=2) == [["abs", "sqrt"], ["exp", "add"]]


def test_what_native_code_cannot_or_should_not_do_stays_apart():
    body = """
      %row = np.exp(%b)
      %x = np.add(%a, %row)
      %y = np.sum(%x) {axis = [0], keepdims = true}
      %z = np.abs(%y) {cost = 7}
      %r = np.sqrt(%z)
      return %r"""
    assert groups(body, floats(50, 99), floats(99)) == [
        ["exp"],
        ["add"],
        ["sum"],
        ["abs"],
        ["sqrt"],
    ]


def test_an_error_inside_a_group_names_its_own_kernel():
    body = "%x = np.exp(%a)\n%y = np.add(%x, %b)\n%r = np.tanh(%y) return %r"
    loaded = mlrt.parse(function_of(body, types=["tensor<?xf32>"] * 2))
    with pytest.raises(mlrt.KernelError) as caught:
        loaded.run_sync(floats(50_000), floats(50_001))
    error = caught.value
    assert (error.kernel, error.location) == ("np.add", "<text>:3:1")
    assert error.operand_types == ("tensor<50000xf32>", "tensor<50001xf32>")
    assert isinstance(error.__cause__, ValueError)


STEPS = [
    *(f"np.{name}({{}}, {{}})" for name in ("add", "subtract", "maximum", "minimum")),
    *(f"{name}({{}})" for name in ("np.tanh", "np.abs", "np.negative", "nn.relu", "nn.softmax")),
    *(f"np.{name}({{}}) {{{{axis = [-1], keepdims = true}}}}" for name in ("mean", "max", "min")),
]
SHAPES = [(6, 40, 35), (40, 35), (6, 1, 35), (40, 1), (35,), (1,), (6, 1, 1)]


@settings(max_examples=40)
@given(st.data())
def test_random_groups_agree_with_the_reference(data):
    shapes = [SHAPES[0], *data.draw(st.lists(st.sampled_from(SHAPES), min_size=2, max_size=2))]
    names, lines = ["%c", "%b", "%a"], []
    for index, step in enumerate(
        data.draw(st.lists(st.sampled_from(STEPS), min_size=2, max_size=10))
    ):
        lines.append(f"%v{index} = {step.format(names[-1], data.draw(st.sampled_from(names)))}")
        names.append(f"%v{index}")
    arrays = [floats(*shape, seed=seed) for seed, shape in enumerate(shapes)]
    arrays[1] = arrays[1].astype(data.draw(st.sampled_from([np.float32, np.float64])))
    unknown = [f"tensor<{'?x' * x.ndim}f{x.itemsize * 8}>" for x in arrays]
    types = data.draw(st.sampled_from([None, unknown, ["!mlrt.tensor"] * 3]))
    check(
        function_of("\n".join([*lines, f"return {names[-1]}"]), *arrays, types=types),
        *arrays,
        tolerance=1e-4,
    )
