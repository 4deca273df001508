import asyncio
import os
import shutil
import weakref
from pathlib import Path

import onnx
import pytest

import mlrt
from mlrt.serving.admission import Limits
from mlrt.serving.errors import RequestError
from mlrt.serving.preparation import ModelOptions
from mlrt.serving.repository import Repository
from mlrt.serving.service import Service
from tests.serving.fixtures import GOOD, ROWS, SLOW, serving, under_asyncio
from tests.serving.wire import ask


def publish(root, path, factor):
    """Save a model that multiplies by `factor`, in the format of the file's suffix."""
    (file := root / path).parent.mkdir(parents=True, exist_ok=True)
    if file.suffix.lower() == ".onnx":
        text = f"""<ir_version: 8, opset_import: ["" : 17]> times (int64[n] x) => (int64[n] y)
            <int64 factor = {{{factor}}}> {{ y = Mul(x, factor) }}"""
        file.write_bytes(onnx.parser.parse_model(text).SerializeToString())
    else:
        mlrt.trace(lambda x: {"y": x * factor}, ROWS).save(file)
    return file


class Watched:
    def __init__(self, root, service=None):
        self.service, self.on_load = service or Service(Limits(), 1), lambda: None
        self.catalog, self.loads = self.service.catalog, 0
        self.scan = Repository(root, self.service, self.load, 1).scan

    def load(self, *arguments):
        self.loads += 1
        model = ModelOptions().load(self.service, *arguments)
        self.on_load()
        return model

    def settle(self):
        self.scan()
        self.scan()

    def served(self, name="m"):
        """The version of a model, and its factor."""
        model = self.catalog.find(name)
        return model.version, model.program([1])["y"][0]

    def states(self):
        return {(x["name"], x["version"]): x["state"] for x in self.catalog.index(False)}

    def reason(self, version):
        return next(x["reason"] for x in self.catalog.index(False) if x["version"] == version)


def test_the_highest_version_of_each_model_is_served(tmp_path, caplog):
    publish(tmp_path, "m/9/model.mlrt", 9)
    publish(tmp_path, "m/0010/MODEL.ONNX", 10)
    for ignored in ("m/11.tmp", "m/.12", ".hidden/1", "bad name/1"):
        publish(tmp_path, f"{ignored}/model.mlir", 0)
    (tmp_path / "m/config.pbtxt").touch()
    (tmp_path / "README").touch()
    (tmp_path / "empty").mkdir()
    watched = Watched(tmp_path)
    watched.settle()
    assert (watched.served(), watched.loads) == (("10", 10), 1)
    assert watched.states() == {
        ("m", "10"): "READY",
        ("m", "9"): "UNAVAILABLE",
        ("empty", ""): "UNAVAILABLE",
    }
    assert [x["name"] for x in watched.catalog.index(only_ready=True)] == ["m"]
    assert [caplog.text.count(word) for word in ("config.pbtxt", "bad name is skipped")] == [1, 1]


def test_a_new_version_takes_over_only_once_it_is_loaded(tmp_path):
    publish(tmp_path, "m/1/model.mlrt", 1)
    watched, meanwhile = Watched(tmp_path), []
    old = weakref.ref(watched.catalog.find("m").program)
    watched.on_load = lambda: meanwhile.append((watched.served(), watched.states()["m", "2"]))
    publish(tmp_path, "m/2/model.onnx", 2)
    watched.settle()
    assert meanwhile == [(("1", 1), "LOADING")]
    assert watched.served() == ("2", 2) and old() is None


def test_a_half_copied_version_is_reported_and_served_once_it_is_whole(tmp_path, caplog):
    publish(tmp_path, "m/1/model.mlrt", 1)
    watched = Watched(tmp_path)
    whole = (file := publish(tmp_path, "m/2/model.onnx", 2)).read_bytes()
    for size in (0, 10, 20):  # While it grows, it is not even tried.
        file.write_bytes(whole[:size])
        watched.scan()
    assert watched.loads == 1
    for _ in range(3):
        watched.scan()
    assert (watched.served(), watched.loads) == (("1", 1), 2)
    assert "truncated" in watched.reason("2")
    assert caplog.text.count("version 2 of m cannot be served") == 1
    failures = watched.service.metrics.registry.get_sample_value
    assert failures("mlrt_model_load_failures_total", {"model": "m"}) == 1
    file.write_bytes(whole)
    watched.settle()
    assert watched.served() == ("2", 2)


def test_a_version_that_changes_while_it_loads_is_not_used(tmp_path):
    publish(tmp_path, "m/1/model.mlrt", 1)
    publish(tmp_path, "m/0/model.mlrt", 0)
    watched = Watched(tmp_path)
    publish(tmp_path, "m/2/model.mlrt", 2)
    watched.on_load = (tmp_path / "m/2/weights").touch
    watched.settle()
    assert watched.served() == ("1", 1)


def test_rolling_back_rewriting_and_removing(tmp_path):
    publish(tmp_path, "m/1/model.mlrt", 1)
    publish(tmp_path, "m/2/model.mlrt", 2)
    (tmp_path / "m/3").mkdir()
    watched = Watched(tmp_path)
    assert watched.served() == ("2", 2) and "has none of" in watched.reason("3")
    for change, wanted in [
        (lambda: publish(tmp_path, "m/2/model.mlrt", 20), ("2", 20)),
        (lambda: (tmp_path / "m/2/model.mlrt").write_text("broken"), ("2", 20)),
        (lambda: shutil.rmtree(tmp_path / "m/2"), ("1", 1)),
        (lambda: shutil.rmtree(tmp_path / "m/1"), ("1", 1)),  # Nothing could take its place.
        (lambda: tmp_path.rename(f"{tmp_path}-away"), ("1", 1)),
        (lambda: os.rename(f"{tmp_path}-away", tmp_path), ("1", 1)),
    ]:
        change()
        watched.settle()
        assert watched.served() == wanted
    shutil.rmtree(tmp_path / "m")
    watched.scan()
    assert watched.states() == {}


def test_a_model_with_no_good_version_says_why(tmp_path):
    publish(tmp_path, "m/1/model.onnx", 1).write_bytes(b"")
    with pytest.raises(RequestError, match=r"not ready: m.1.model.onnx: the file is empty"):
        Watched(tmp_path).served()


@pytest.mark.parametrize("inside", ["", "model.savedmodel"])
def test_saved_models(inside, tmp_path):
    pytest.importorskip("tensorboard", reason="needs the saved-model extra")
    source = Path(os.environ.get("MLRT_TEST_ZOO", "absent"), "saved_models", "half_plus_two_tf2")
    if not source.exists():
        pytest.skip("MLRT_TEST_ZOO does not name a folder with SavedModels")
    shutil.copytree(source, tmp_path / "m" / "00000123" / inside)
    assert Watched(tmp_path).states() == {("m", "123"): "READY"}


@under_asyncio
async def test_a_request_ends_on_the_version_that_it_began_with(tmp_path):
    async with serving() as server:
        first = server.service.catalog.served.pop("slow")
        publish(tmp_path, "slow/1/model.mlrt", 1)
        watched = Watched(tmp_path, server.service)
        watched.catalog.served["slow"] = first
        waiting = asyncio.create_task(ask(server.port, SLOW, GOOD))
        await server.started.acquire()
        publish(tmp_path, "slow/2/model.mlrt", 2)
        watched.settle()
        replies = [await ask(server.port, SLOW, GOOD)]
        server.go.set()
        replies.append(await waiting)
        assert (await ask(server.port, "/v2/models/slow/versions/1/ready"))[0] == 404
    answers = [(body["model_version"], body["outputs"][0]["data"]) for _, body in replies]
    assert answers == [("2", [2, 4]), ("1", [1, 2])]
