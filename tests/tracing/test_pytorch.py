"""`mlrt.from_torch`. Most of these need PyTorch, which `make test-torch` installs."""

import collections
import copy
import sys
import tempfile

import ml_dtypes
import numpy as np
import pytest

import mlrt


@pytest.fixture
def torch():
    pytest.importorskip("onnxscript")
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    return torch


def module_of(torch, forward, **members):
    module = type("Custom", (torch.nn.Module,), {"forward": forward})()
    for name, member in members.items():
        setattr(module, name, member)
    return module


def assert_close(got, want, tolerance=1e-5):
    want = want.detach().double().numpy()
    assert got.shape == want.shape
    np.testing.assert_allclose(got.astype(float), want, 0, tolerance * np.abs(want).max())


def test_without_pytorch_the_error_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(mlrt.ProgramError, match="pip install .*torch"):
        mlrt.from_torch(object())


def test_a_convnet_in_training_mode_is_left_as_it_was(torch, tmp_path, monkeypatch, capfd):
    nn = torch.nn
    net = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Dropout(0.5))
    net.extend([nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 400)])
    net(torch.randn(4, 3, 8, 8))  # So that its running statistics are not the initial ones.
    net[2].eval()
    before = copy.deepcopy(net)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    shapes = {"input": {0: "batch", 2: "height"}}
    program = mlrt.from_torch(net, torch.randn(1, 3, 8, 8), dynamic_shapes=shapes)

    assert [path for path in tmp_path.rglob("*") if path.is_file() or "mlrt" in path.name] == []
    assert capfd.readouterr().out == ""
    assert [x.training for x in net.modules()] == [x.training for x in before.modules()]
    torch.testing.assert_close(net.state_dict(), before.state_dict(), rtol=0, atol=0)
    assert program.inputs == {"input": mlrt.TensorSpec(("batch", 3, "height", 8), "float32")}
    net[6].weight.data.zero_()
    program.save("net.mlrt")
    x = torch.randn(5, 3, 11, 8)
    for loaded in (program, mlrt.load("net.mlrt")):
        assert_close(loaded(x)["output_0"], before.eval()(x))


def test_an_lstm_takes_and_gives_nested_states(torch):
    lstm = torch.nn.LSTM(4, 6, num_layers=2, batch_first=True, bidirectional=True)

    def inputs(batch, steps):
        return torch.randn(batch, steps, 4), (torch.randn(4, batch, 6), torch.randn(4, batch, 6))

    shapes = ({0: "batch", 1: "steps"}, ({1: "batch"}, {1: "batch"}))
    program = mlrt.from_torch(lstm, *inputs(2, 5), dynamic_shapes=shapes)
    assert program.input_names == ("input", "hx.0", "hx.1")
    assert program.output_names == ("output_0", "output_1.0", "output_1.1")
    y, (h, c) = lstm(*(arguments := inputs(3, 9)))
    for got, want in zip(program(*arguments).values(), (y, h, c), strict=True):
        assert_close(got, want)


def test_a_gru_takes_any_length_however_often_it_is_exported(torch):
    gru, x = torch.nn.GRU(4, 5), torch.randn(6, 2, 4)
    for _ in range(2):
        program = mlrt.from_torch(gru, x[:3], dynamic_shapes=({0: "steps", 1: "batch"},))
        assert_close(program(x)["output_0"], gru(x)[0])


def test_a_transformers_encoder_takes_a_tokenizers_dict_of_any_size(torch):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 32, "intermediate_size": 64, "vocab_size": 99}
    config = transformers.BertConfig(num_hidden_layers=2, num_attention_heads=2, **sizes)
    bert = transformers.BertModel(config).eval()

    def encoding(batch, length):
        mask = torch.arange(length) < torch.randint(1, length + 1, (batch, 1))
        ids = torch.randint(99, (batch, length))
        return transformers.BatchEncoding({"attention_mask": mask.long(), "input_ids": ids})

    shapes = {name: {0: "batch", 1: "length"} for name in ("input_ids", "attention_mask")}
    program = mlrt.from_torch(bert, encoding(2, 8), dynamic_shapes=shapes)
    assert program.input_names == ("input_ids", "attention_mask")
    for feed in (encoding(1, 1), encoding(3, 21)):
        got, want = program.with_options(check_numerics=True)(feed), bert(**feed)
        assert list(got) == ["last_hidden_state", "pooler_output"]
        for name, value in program(feed).items():
            assert_close(value, want[name])


def test_names_follow_the_nesting_and_other_values_are_constants(torch):
    Pair = collections.namedtuple("Pair", "low high")

    def forward(self, scale, unused, batch):
        self.cache = total = batch["x"] * scale + batch["y"]
        pair = Pair(total.min(), total.max())
        return {
            "unused": total,
            "none": None,
            "again": total,
            "range": pair,
            "y": batch["y"],
        }

    ones = np.ones(2, np.float32)
    module = module_of(torch, forward)
    program = mlrt.from_torch(module, 2, ones, {"x": ones, "y": ones})
    assert not hasattr(module, "cache")
    assert program.input_names == ("unused", "batch.x", "batch.y")
    outputs = program(ones, {"x": np.float32([1, 2]), "y": np.float32([10, 20])})
    assert {name: value.tolist() for name, value in outputs.items()} == {
        "unused": [12, 24],
        "again": [12, 24],
        "range.low": 12,
        "range.high": 24,
        "y": [10, 20],
    }


def test_bfloat16_stays_bfloat16(torch):
    nn = torch.nn
    net = nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.LayerNorm(32)).bfloat16()
    x = torch.randn(4, 16).bfloat16()
    got = mlrt.from_torch(net, np.zeros((4, 16), ml_dtypes.bfloat16))(x)["output_0"]
    assert got.dtype == ml_dtypes.bfloat16
    assert_close(got, net(x), tolerance=0.03)


def test_what_cannot_be_exported_is_explained(torch):
    def branches(self, x):
        return x if x.sum() > 0 else -x

    def counts(self, x):
        self.calls += 1
        return x * self.calls

    x, linear = torch.ones(2), torch.nn.Linear(3, 1)
    counter = module_of(torch, counts, calls=torch.nn.Buffer(torch.zeros(())))
    for arguments, error, message in [
        ((torch.relu, x), mlrt.InputError, "takes a torch.nn.Module"),
        ((linear,), mlrt.InputError, "Linear.forward: missing a required argument: 'input'"),
        ((linear, x), mlrt.ProgramError, "cannot export Linear: .*(reduction dim|shape)"),
        ((module_of(torch, branches), x), mlrt.ProgramError, "cannot export Custom: .*data-dep"),
        ((counter, x), mlrt.ProgramError, "writes to its buffer 'calls'"),
    ]:
        with pytest.raises(error, match=message):
            mlrt.from_torch(*arguments)
    assert linear.training and counter.calls == 0


def test_state_in_a_plain_attribute_gets_a_warning(torch, caplog):
    def forward(self, x):
        self.total = self.total + self.lstm(x)[0]
        return self.total

    def warnings():
        return [x.message for x in caplog.records if (x.name, x.levelname) == ("mlrt", "WARNING")]

    lstm, x = torch.nn.LSTM(2, 2), torch.ones(1, 2)
    mlrt.from_torch(lstm, x)
    assert not warnings()
    mlrt.from_torch(module_of(torch, forward, lstm=lstm, total=torch.zeros(1, 2)), x)
    assert ["self.total" in message for message in warnings()] == [True]
