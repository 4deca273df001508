"""Reading a request in pieces gives what reading it whole does."""

import json
import math
import random

import numpy as np
import pytest

import mlrt
from mlrt.serving import json_text, tensors
from mlrt.serving.errors import RequestError
from mlrt_ops.core.types import RuleError

VALUES = {
    "FP64": [0.1, -2.5e-300, 7, math.nan, -math.inf],
    "INT64": [0, -(2**63), 2**63 - 1, 12.0],
    "UINT64": [2**64 - 1, 5],
    "BOOL": [True, False, 1],
    "BYTES": ["", "a,b", "]", "[[", '"', "\\", '\\"', '"data":[', "}{:", "é☃", "\ud800", "\\\\"],
}


def finish(steps):
    try:
        while True:
            next(steps)
    except StopIteration as finished:
        return finished.value


def decode(text):
    """Each input's elements, or None if the request is refused."""
    try:
        request = finish(json_text.load_request(text, len(text)))
        arrays = []
        for tensor in request["inputs"]:
            dtype, shape = tensors.parse_type(tensor["datatype"], tensor["shape"])
            arrays.append(repr(finish(tensors.from_json(tensor["data"], dtype, shape)).tolist()))
        return request["id"], arrays
    except (mlrt.InputError, RuleError, KeyError, TypeError):
        return None


def random_request(rng):
    inputs = []
    for _ in range(rng.randint(1, 3)):
        datatype = rng.choice(list(VALUES))
        shape = [rng.choice([0, 1, 1, 2, 3, 3]) for _ in range(rng.randint(0, 3))]
        data = np.array(rng.choices(VALUES[datatype], k=math.prod(shape)), object)
        data = (data.reshape(shape) if shape and rng.random() < 0.6 else data).tolist()
        fields = [("shape", shape), ("datatype", datatype), ("data", data)]
        inputs.append(dict(rng.sample(fields, 3)))
    request = {"id": rng.choice(VALUES["BYTES"]), "inputs": inputs}
    style = rng.choice([{}, {"indent": 1}, {"separators": (",", ":")}])
    return json.dumps(request, **style).encode()


def damaged(text, rng):
    position = rng.choice([index for index, code in enumerate(text) if code in b'[],"\\'])
    insertion = rng.choice([b"", b"", b",", b"[", b"]", b"[]", b"1", b"{}", b'"'])
    return text[:position] + insertion + text[position + rng.randint(0, 1) :]


def test_pieces_agree_with_the_whole(monkeypatch):
    rng, refused = random.Random(0), 0
    for _ in range(600):
        text = random_request(rng)
        assert decode(text) is not None
        for variant in (text, damaged(text, rng), damaged(text, rng)):
            whole = decode(variant)
            refused += whole is None
            with monkeypatch.context() as patch:
                patch.setattr(json_text, "PIECE_BYTES", rng.choice([1, 5, 20]))
                patch.setattr(json_text, "_WINDOW_BYTES", rng.choice([2, 7, 64]))
                assert decode(variant) == whole, variant
    assert 600 < refused < 1200


def test_no_step_parses_much_of_a_large_request(monkeypatch):
    sizes, loads = [], json_text.loads
    monkeypatch.setattr(json_text, "loads", lambda text: sizes.append(len(text)) or loads(text))
    inputs = [
        {"datatype": "INT64", "shape": [1, 50_000, 2], "data": [[[1, 2]] * 50_000]},
        {"data": ['a "b", c'] * 50_000, "datatype": "BYTES", "shape": [50_000]},
    ]
    assert decode(b"\xef\xbb\xbf" + json.dumps({"id": "", "inputs": inputs}).encode())
    assert max(sizes) < 2 * json_text.PIECE_BYTES


def test_the_rest_of_a_request_is_bounded():
    text = json.dumps({"inputs": [], "parameters": {"other": [[]] * 300_000}}).encode()
    with pytest.raises(RequestError, match="besides its tensors' data"):
        decode(text)


@pytest.mark.parametrize("nesting", [0, 1])
def test_a_shape_alone_claims_no_memory(nesting):
    data = [[1] * 20_000] if nesting else [1] * 20_000
    tensor = {"datatype": "INT64", "shape": [1, 2**40], "data": data}
    assert decode(json.dumps({"id": "", "inputs": [tensor]}).encode()) is None
