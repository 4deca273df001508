"""The custom operator that ends an SSD detector, against LiteRT."""

import numpy as np
import pytest
from flatbuffers import flexbuffers

import mlrt
from tests.frontends.tflite.model_builder import Model, assert_close, interpreter, invoke, load

OPTIONS = {
    "max_detections": 10,
    "max_classes_per_detection": 1,
    "num_classes": 4,
    "nms_score_threshold": 0.3,
    "nms_iou_threshold": 0.5,
    "y_scale": 10.0,
    "x_scale": 10.0,
    "h_scale": 5.0,
    "w_scale": 4.0,
}
SCHEMES = [(0.04, 128), (1 / 256, 0), (1 / 255, 0)]  # Of the encodings, scores and anchors.


def detector(boxes=300, columns=5, width=4, images=1, quantized=False, seed=0, **options):
    """A model of the one operator, and inputs for it. Most of its boxes overlap."""
    rng, options = np.random.default_rng(seed), OPTIONS | options
    arrays = [
        rng.normal(0, 1, (images, boxes, width)),
        rng.random((images, boxes, columns)),
        rng.uniform([0.3, 0.3, 0.2, 0.2], [0.7, 0.7, 0.5, 0.5], (boxes, 4)),
    ]
    schemes = SCHEMES if quantized else [None] * 3
    *inputs, anchors = (
        (x / scheme[0] + scheme[1]).clip(0, 255).astype(np.uint8) if scheme else x.astype("f4")
        for x, scheme in zip(arrays, schemes, strict=True)
    )
    batch = 1 if images == 1 else -1
    graph = Model().graph()
    operands = [
        graph.input(x.dtype, (batch, *x.shape[1:]), s)
        for x, s in zip(inputs, schemes, strict=False)
    ]
    operands.append(graph.constant(anchors, schemes[2]))
    outputs = [graph.tensor(inputs[0].dtype) for _ in range(4)]  # Old converters declare bytes.
    graph.add("CUSTOM", operands, outputs, custom="TFLite_Detection_PostProcess")
    present = {name: value for name, value in options.items() if value is not None}
    graph.table.operators[-1].customOptions = np.frombuffer(flexbuffers.Dumps(present), np.uint8)
    return graph.returns(*outputs), inputs


def expected(model, inputs, rows_per_box=1, **options):
    """LiteRT's outputs, with zeros in the rows that it leaves uninitialised."""
    *columns, found = invoke(interpreter(model.bytes()), inputs)
    rows = np.arange(columns[0].shape[1])
    is_set = rows < found[0]
    if not options.get("use_regular_nms"):
        is_set = (rows // rows_per_box < found[0]) & (rows % rows_per_box < OPTIONS["num_classes"])
    for column in columns:
        column[:, ~is_set] = 0
    return [*columns, found]


CASES = {
    "usual": {},
    "no background, with keypoints": {"columns": 4, "width": 8},
    "more than can be found": {"max_detections": 400, "boxes": 1500, "nms_score_threshold": 0},
    "two of a class": {"detections_per_class": 2, "boxes": 1500},
    "many that hardly overlap": {"max_detections": 150, "nms_iou_threshold": 0.9},
    "a score that is met exactly": {"nms_score_threshold": 254 / 256, "boxes": 100},
    "nothing found": {"nms_score_threshold": 1.5},
    "one box": {"boxes": 1},
}


@pytest.mark.parametrize("quantized", [False, True], ids=["float", "uint8"])
@pytest.mark.parametrize("regular", [False, True], ids=["fast", "regular"])
@pytest.mark.parametrize("case", CASES)
def test_detections_match(case, regular, quantized, tmp_path):
    model, inputs = detector(quantized=quantized, use_regular_nms=regular, **CASES[case])
    got = load(model, tmp_path).run_sync(*inputs)
    assert_close(got, expected(model, inputs, use_regular_nms=regular), tolerance=1e-7)


@pytest.mark.parametrize("regular", [False, True], ids=["fast", "regular"])
@pytest.mark.parametrize("rows_per_box", [2, 6])
def test_several_classes_for_each_box_also_after_saving(rows_per_box, regular, tmp_path):
    options = {"use_regular_nms": regular}
    model, inputs = detector(boxes=12, max_classes_per_detection=rows_per_box, **options)
    for suffix in ("mlrt", "mlir"):
        load(model, tmp_path).save(saved := tmp_path / f"detector.{suffix}")
        assert_close(mlrt.load(saved)(*inputs), expected(model, inputs, rows_per_box, **options))


def test_each_image_of_a_batch_gets_its_own_detections(tmp_path):
    model, inputs = detector(images=3, use_regular_nms=True)
    rows = [expected(model, [x[i : i + 1] for x in inputs], use_regular_nms=True) for i in range(3)]
    assert_close(load(model, tmp_path)(*inputs), list(map(np.concatenate, zip(*rows, strict=True))))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"num_classes": 9}, "not those of 9 classes"),
        ({"nms_iou_threshold": 0.0}, "0 < nms_iou_threshold"),
        ({"max_detections": 2**40}, "bytes|large|GiB"),
        ({"max_detections": float("nan")}, "NaN"),
        ({"y_scale": None}, "y_scale"),
        ({"y_scale": "ten"}, "y_scale"),
        ({"width": 3}, "out of"),
        ({"use_regular_nms": True, "detections_per_class": 0}, "per_class"),
    ],
)
def test_bad_options_are_refused(options, message, tmp_path):
    with pytest.raises(mlrt.ProgramError, match=f"TFLite_Detection_PostProcess.*({message})"):
        load(detector(**options)[0], tmp_path)


def test_damaged_options_are_refused_or_harmless(tmp_path):
    model, _ = detector(boxes=2)
    operator = model.table.subgraphs[0].operators[0]
    intact, rng, refused = operator.customOptions, np.random.default_rng(0), 0
    for position in [*range(-12, 0), *rng.integers(0, len(intact), 30)]:
        operator.customOptions = intact.copy()
        operator.customOptions[position] = rng.integers(256)
        try:
            load(model, tmp_path)
        except mlrt.ProgramError:
            refused += 1
    assert refused > 10
