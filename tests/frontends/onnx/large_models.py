"""Checks large, real models against onnxruntime, each after a round trip through a .mlrt file.

    python -m tests.frontends.onnx.large_models [--exports FOLDER] [NAME ...]

It downloads about 2 GB. The PyTorch exports need `pip install torch transformers onnxscript`.
"""

import argparse
import functools
import itertools
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download

import mlrt
from benchmarks import harness

RNG = np.random.default_rng(0)
SENTENCES = [
    "The ferry leaves at nine, unless the fog has not lifted by then.",
    "How long should bread dough rest before it goes into the oven?",
    "Our quarterly revenue fell by four percent, mostly because of shipping costs.",
    "She tuned the cello.",
]


def tokens(batch, length):
    """Random token ids and a mask, in which every row but the first is padded."""
    mask = np.ones((batch, length), "i8")
    mask[1:, length * 2 // 3 :] = 0
    return {"input_ids": RNG.integers(1000, 30000, mask.shape), "attention_mask": mask}


def noise(*shape):
    return RNG.standard_normal(shape, "f4")


def compare_by_range(got, want):
    """Returns (passed, description, badness). The error is relative to the range of `want`."""
    error = np.abs(got - want).max() / np.ptp(want) if want.size else 0
    return error <= 1e-3, f"error {error:.1e} of the range", error


def compare_by_cosine(got, want):
    """A looser comparison, since one flipped rounding grows through a quantized network."""
    cosines = np.vecdot(got, want) / np.linalg.norm(got, axis=-1) / np.linalg.norm(want, axis=-1)
    least, mean = cosines.min(), cosines.mean()
    detail = f"cosine {least:.4f} at least, {mean:.4f} on average"
    return least >= 0.97 and mean >= 0.995, detail, -least


def piper(folder):
    voice = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
    feeds = [
        {
            "input": RNG.integers(3, 100, (1, length)),
            "input_lengths": np.array([length]),
            "scales": np.array([0, 1, 0], "f4"),  # No noise.
        }
        for length in (7, 60)
    ]
    return hf_hub_download("rhasspy/piper-voices", voice), feeds, compare_by_range


def minilm_quantized(folder):
    from examples.tokenizing import BertTokenizer

    fetch = functools.partial(hf_hub_download, "Xenova/all-MiniLM-L6-v2")
    tokenize = BertTokenizer("Xenova/all-MiniLM-L6-v2", max_length=128)
    feeds = [tokenize(texts) for texts in (SENTENCES[:1], SENTENCES, [" ".join(SENTENCES)])]
    return fetch("onnx/model_quantized.onnx"), feeds, compare_by_cosine


def whisper_decoder(folder):
    """A decoder whose two graphs, with a cache and without, are the branches of one If."""
    path = hf_hub_download("Xenova/whisper-tiny", "onnx/decoder_model_merged.onnx")

    def feed(length, past):
        sizes = {"decoder": past, "encoder": 1500 * bool(past)}
        cache = {
            f"past_key_values.{layer}.{side}.{part}": noise(1, 6, size, 64)
            for layer, (side, size) in itertools.product(range(4), sizes.items())
            for part in ("key", "value")
        }
        return cache | {
            "input_ids": tokens(1, length)["input_ids"],
            "encoder_hidden_states": noise(1, 1500, 384),
            "use_cache_branch": np.array([past > 0]),
        }

    return path, [feed(4, 0), feed(1, 4)], compare_by_range


def _images(batch):
    return {"pixel_values": noise(batch, 3, 224, 224)}


def _translation(batch, length):
    return tokens(batch, length) | {"decoder_input_ids": tokens(batch, length - 2)["input_ids"]}


def _speech(batch, length):
    ids = tokens(batch, length)["input_ids"]
    return {"input_features": noise(batch, 80, 3000), "decoder_input_ids": ids}


# The repository, its task in transformers, a function that makes inputs, and that function's
# arguments. The first arguments make the example for the export.
PYTORCH = {
    "resnet": ("microsoft/resnet-50", "ImageClassification", _images, [[2], [3], [1]]),
    "vit": ("google/vit-base-patch16-224", "ImageClassification", _images, [[2], [3], [1]]),
    "gpt2": ("openai-community/gpt2", "CausalLM", tokens, [[2, 8], [3, 13], [1, 64]]),
    "distilbert": (
        "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
        "SequenceClassification",
        tokens,
        [[2, 8], [3, 13], [1, 64]],
    ),
    "t5": ("google-t5/t5-small", "Seq2SeqLM", _translation, [[2, 8], [3, 13], [1, 64]]),
    "whisper": ("openai/whisper-tiny", "SpeechSeq2Seq", _speech, [[2, 4], [1, 9]]),
}


def _export(path, repository, task, example, dynamo):
    import torch
    import transformers

    class Logits(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = getattr(transformers, f"AutoModelFor{task}").from_pretrained(repository)
            self.inner.config.use_cache = False

        def forward(self, *inputs):
            return self.inner(**dict(zip(example, inputs, strict=True))).logits

    dynamic_axes = {
        name: {0: "batch"} | ({1: f"{name}_length"} if x.ndim == 2 else {})
        for name, x in example.items()
    }
    shapes = (
        tuple(dict.fromkeys(axes, torch.export.Dim.DYNAMIC) for axes in dynamic_axes.values()),
    )
    torch.onnx.export(
        Logits().eval(),
        tuple(map(torch.from_numpy, example.values())),
        path,
        input_names=list(example),
        output_names=["logits"],
        dynamo=dynamo,
        **(
            {"dynamic_shapes": shapes, "verbose": False}
            if dynamo
            else {"dynamic_axes": dynamic_axes}
        ),
    )


def exported(name, dynamo, folder):
    """Export a PyTorch model unless `folder` has it. Returns (path, feeds, comparison)."""
    repository, task, inputs, sizes = PYTORCH[name]
    example, *feeds = (inputs(*entry) for entry in sizes)
    path = folder / f"{name}{'' if dynamo else '-torchscript'}.onnx"
    if not path.exists():
        _export(path, repository, task, example, dynamo)
    return path, feeds, compare_by_range


MODELS = {
    "piper": piper,
    "whisper-decoder": whisper_decoder,
    "minilm-quantized": minilm_quantized,
    # PyTorch's default exporter fails on T5.
    **{name: functools.partial(exported, name, True) for name in PYTORCH if name != "t5"},
    **{
        f"{name}-torchscript": functools.partial(exported, name, False)
        for name in ("resnet", "vit", "gpt2", "t5")
    },
}


def check(name, path, feeds, compare):
    with tempfile.TemporaryDirectory() as scratch:
        start = time.perf_counter()
        program = mlrt.load(path)
        loading = time.perf_counter() - start
        program.save(Path(scratch, "saved.mlrt"))
        program, session = mlrt.load(Path(scratch, "saved.mlrt")), harness.session(str(path), 1)
        verdicts = []
        for feed in feeds:
            for got, want in zip(
                program.run_sync(feed).values(), session.run(None, feed), strict=True
            ):
                same_type = (got.dtype, got.shape) == (want.dtype, want.shape)
                verdicts.append(
                    compare(got, want) if same_type else (False, f"shape {got.shape}", 0)
                )
    passed = all(good for good, *_ in verdicts)
    details = max(verdicts, key=lambda verdict: (not verdict[0], verdict[2]))[1]
    print(
        f"{name:20} {'ok' if passed else 'WRONG'}  loads in {harness.seconds(loading)}; {details}"
    )
    return passed


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(MODELS))
    parser.add_argument("--exports", type=Path, help="keep the exports here, and reuse them")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - MODELS.keys():
        parser.error(f"{min(unknown)} is not one of {', '.join(MODELS)}")
    with tempfile.TemporaryDirectory() as scratch:
        folder = arguments.exports or Path(scratch)
        folder.mkdir(parents=True, exist_ok=True)
        results = [check(name, *MODELS[name](folder)) for name in arguments.names or MODELS]
    sys.exit(not all(results))


if __name__ == "__main__":
    main()
