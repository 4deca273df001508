"""What a profile says: its prediction, findings, regions, shapes and layers."""

import attrs
import numpy as np
import pytest
from pytest import approx

import mlrt
from mlrt.profiler import records, text_reports
from mlrt.profiler.findings import findings_of
from mlrt.profiler.kernel_groups import group_kernels
from tests.helpers import floats
from tests.profiler.programs import MS

WEIGHTS = floats(256, 256) / 16


def pipeline():
    @mlrt.kernel("app.split", results=[mlrt.TensorSpec(("tokens", 256), "float32")], cost=1000)
    def split(count):
        return np.ones((int(count), 256), np.float32)

    return mlrt.trace(lambda x: np.sort(np.tanh(split(x) @ WEIGHTS) @ WEIGHTS), np.float32(0))


def profile_calls(program, *inputs):
    with mlrt.profile() as profile:
        for x in inputs:
            program.run_sync(x)
    return profile


def test_the_prediction_has_the_sizes_that_a_kernel_chose(ideal):
    program = pipeline()
    for tokens in (20, 900):
        profile = profile_calls(program, np.float32(tokens))
        workers = profile.to_dict()["workers"]
        told = mlrt.cost(program, shapes={"tokens": tokens}, workers=workers).predicted_s
        assert profile.predicted_s == approx(told, rel=0.01)
        assert "guessed" not in str(profile)


def test_the_prediction_has_the_sizes_that_the_data_chose(ideal):
    program = mlrt.trace(lambda x: x[x[:, 0] > 0] @ WEIGHTS, floats(2000, 256))

    def product_s(selected):
        x = np.zeros((2000, 256), np.float32)
        x[:selected] = 1
        kernels = profile_calls(program, x).to_dict()["kernels"]
        return next(x["predicted_s"] for x in kernels if x["name"] == "np.matmul")

    assert product_s(1600) > 10 * product_s(50)


def test_regions_and_the_spread_of_shapes():
    profile = profile_calls(pipeline(), *np.float32([300, 300, 100, 200]))
    summary = profile.to_dict()
    regions = {x["backend"]: (x["ops"], x["reason"]) for x in summary["regions"]}
    assert regions["native"] == (["np.matmul", "np.tanh", "np.matmul"], None)
    assert regions["user"][0] == ["app.split"]
    assert regions["numpy"] == (["np.sort"], "np.sort has no native form")
    shapes = summary["shapes"]
    assert (shapes["distinct"], shapes["ranges"]) == (3, {"app.split": "float32[100..300, 256]"})
    groups = [(x["ranges"]["app.split"], x["calls"]) for x in shapes["groups"]]
    assert groups == [(f"float32[{n}, 256]", calls) for n, calls in ((100, 1), (200, 1), (300, 2))]
    text = str(profile)
    assert text.splitlines()[2].startswith("Findings") and next(iter(summary)) == "findings"
    assert "over 3 different shapes" in text and "np.sort has no native form" in text


def test_many_shapes_are_put_in_a_few_groups_and_inputs_that_vary_alike_share_a_column():
    vector = mlrt.TensorSpec(("n",), "float32")
    program = mlrt.trace(lambda a, b, c: a + b + c, vector, vector, vector)
    with mlrt.profile() as profile:
        for size in range(60, 0, -1):
            program.run_sync(*floats(3, size))
    shapes = profile.to_dict()["shapes"]
    assert shapes["ranges"] == {"a and 2 more": "float32[1..60]"}
    assert [x["calls"] for x in shapes["groups"]] == [10] * 6
    assert shapes["groups"][0]["ranges"] == {"a and 2 more": "float32[1..10]"}


def kernel(name="np.matmul", location="app.py:1", total=1):
    each = records.Percentiles(*[total] * 4)
    return records.Kernel("main", 0, name, location, False, 1, total, each, total, None)


def call(**parts):
    spans, now = [], 0
    for state, ms in parts.items():
        index = 0 if state == "compute" else None
        spans.append(records.Span(0, state, now, now := now + ms * MS, index, ""))
    return records.Call(now, [], [records.Stream("main", None)], spans, spans, [], [], 0)


def subject(typical, slowest=None, calls=100, kernels=None):
    """A subject with one native kernel, all of whose calls but the slowest are typical."""
    times = {part: [0, 0] for part in records.PARTS}
    for position, timeline in enumerate((typical, slowest or typical)):
        for span in timeline.path:
            times[span.state][position] = span.end - span.start
    parts = {x: records.Part(a * (calls - 1) + b, calls if a else 1) for x, (a, b) in times.items()}
    compute = parts["compute"].total
    totals = records.Totals(
        sum(part.total for part in parts.values()),
        parts,
        critical=[compute],
        asleep=[0],
        regions=[records.Region("native", None, [0], compute, compute)],
    )
    wall = records.Percentiles(*[typical.wall] * 4)
    fields = ("", "main", "", 2, calls, 0, wall, None, True, [], kernels or [kernel()])
    return records.Subject(*fields, typical, slowest, totals=None if kernels else totals)


def test_a_busy_host_is_not_blamed_on_the_kernels():
    host, compute = findings_of(subject(call(compute=10, off_cpu=50, scheduling=1)))
    assert (host.kind, host.ns) == ("off_cpu", 5000 * MS)
    assert "50.0 ms in an average call" in host.text
    assert (compute.kind, compute.ns) == ("compute", 1000 * MS) and "np.matmul" in compute.text


def test_a_small_share_is_a_finding_only_if_it_explains_the_slowest_call():
    typical = call(compute=10)
    assert [x.kind for x in findings_of(subject(typical, call(compute=10, gc=5)))] == ["compute"]
    compute, pause = findings_of(subject(typical, call(compute=10, gc=30)))
    assert "slowest" not in compute.text and "gc.freeze" in pause.advice
    assert "1 of the 100 calls. That was 75% of the slowest call, which took 40.0 ms" in pause.text


def test_the_advice_on_planning_depends_on_its_kind():
    cold = subject(call(compute=10, planning=5))
    fitted = attrs.evolve(cold, totals=attrs.evolve(cold.totals, patching=400 * MS))
    assert "warm_up" in findings_of(cold)[1].advice
    assert "fewer different sizes" in findings_of(fitted)[1].advice


@pytest.mark.parametrize(
    ("locations", "groups"),
    [
        ("src/app.py:12:8 src/app.py:12:20 src/app.py:13", "src/app.py:12 src/app.py:13"),
        (
            "/embed/norm/Add /encoder/layer.9/attention/query/MatMul /encoder/layer.9/out/Add",
            "embed encoder/layer.9",
        ),
        ("/h.2/attn/Gemm /h.2/mlp/Gemm /model/layers/3/mlp/Gemm", "h.2 model"),
        (
            "V1/V1/stem/Relu;V1/x/Add V1/V1/pointwise/bn/Add V1/Logits/Squeeze",
            "V1/V1/stem V1/V1/pointwise V1/Logits",
        ),
    ],
)
def test_kernels_are_grouped_by_layer_or_line(locations, groups):
    kernels = [
        kernel(location=x if ".py" in x else f'model, node "CONV_2D -> {x}"')
        for x in locations.split()
    ]
    found = group_kernels(subject(call(compute=1), kernels=kernels))
    assert {group.name for group in found} == set(groups.split())


@pytest.mark.parametrize(
    ("count", "groups"),
    [
        (1, {"Sub_0": 1, "Conv_1": 1, "Relu_0": 1, "Gemm_3": 1}),
        (40, {"Sub_0": 1, "Conv_1 to Relu_39": 41, "Gemm_3": 1}),
    ],
)
def test_among_many_nodes_without_scopes_each_product_starts_a_layer(count, groups):
    nodes = {"Sub_0": "np.subtract", "Conv_1": "nn.conv"}
    nodes |= {f"Relu_{n}": "nn.relu" for n in range(count)} | {"Gemm_3": "np.matmul"}
    kernels = [
        attrs.evolve(kernel(name, f'm.onnx, node "{node}"', total=index), index=index)
        for index, (node, name) in enumerate(nodes.items())
    ]
    found = group_kernels(subject(call(compute=1), kernels=kernels[::-1]))
    assert {group.name: len(group.kernels) for group in found} == groups


def test_two_models_with_the_same_names_have_groups_of_their_own():
    twins = [kernel(location='model.onnx, node "/encoder/layer.0/MatMul"', total=n) for n in (5, 2)]
    one = subject(call(compute=1))
    regions = [records.Region("native", None, [index], 1, 1) for index in range(2)]
    totals = attrs.evolve(one.totals, critical=[1, 1], asleep=[0, 0], regions=regions)
    groups = group_kernels(attrs.evolve(one, kernels=twins, totals=totals))
    assert [(x.name, x.total) for x in groups] == [
        ("encoder/layer.0 (region 1)", 5),
        ("encoder/layer.0 (region 2)", 2),
    ]


def test_advice_that_several_findings_share_is_printed_once():
    with mlrt.profile() as profile:
        mlrt.trace(np.sort, floats(4))(floats(4))
    summary = profile.to_dict()
    finding = {"kind": "io", "share": 0.3, "text": "It waited.", "advice": "Wait less."}
    printed = text_reports.format_profile(summary | {"findings": [finding] * 3})
    assert (printed.count("It waited."), printed.count("Wait less.")) == (3, 1)
