"""Exports the decoders that the benchmarks read from the folder in MLRT_TEST_DECODERS.

    pip install torch transformers onnxruntime onnx-ir
    python benchmarks/export_decoders.py FOLDER [smol] [whisper]

| file | model |
|---|---|
| smol.onnx | SmolLM2-135M-Instruct, for any number of new tokens and of cached ones |
| smol_f16.onnx | the same in float16, with float32 inputs and outputs |
| smol_int8.onnx | the same with int8 weights, and activations that are quantized at each call |
| smol_q4.onnx | the same with 4-bit weights in blocks of 32 (MatMulNBits) |
| whisper_decoder.onnx | whisper-tiny's decoder, for one token, with cross-attention from a cache |

Inputs and outputs are named as in the ONNX models on the Hugging Face hub. This script does not
import mlrt, so it can run in an environment of its own.
"""

from __future__ import annotations

import logging
import sys
from collections.abc import Sequence
from pathlib import Path

import onnx
import torch
import transformers
from onnxruntime import quantization
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer
from onnxruntime.transformers import float16

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
WHISPER = "openai/whisper-tiny"
# The sizes of the example that is traced. They differ, and none is 1, so that none is baked in.
BATCH, NEW, CACHED = 2, 4, 7

Axes = dict[int, str]  # The names of a tensor's dynamic axes.
Inputs = dict[str, tuple[torch.Tensor, Axes]]


def cache_of(tensors: Sequence[torch.Tensor]) -> transformers.DynamicCache:
    """A cache that holds `tensors` themselves, which are each layer's keys and then its values."""
    cache = transformers.DynamicCache()
    for index in range(len(tensors) // 2):
        keys, values = tensors[2 * index : 2 * index + 2]
        cache.update(keys, values, index)
        # `update` concatenates with an empty tensor, which would be exported as a copy.
        cache.layers[index].keys, cache.layers[index].values = keys, values
    return cache


def tensors_of(cache: transformers.DynamicCache) -> list[torch.Tensor]:
    return [tensor for layer in cache.layers for tensor in (layer.keys, layer.values)]


def cache_names(prefix: str, layers: int, infix: str = "") -> list[str]:
    return [f"{prefix}.{n}.{infix}{kind}" for n in range(layers) for kind in ("key", "value")]


class LanguageModelStep(torch.nn.Module):
    """A causal language model, whose cache goes in and comes out as plain tensors."""

    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, input_ids, attention_mask, position_ids, *past):
        # The library's own causal mask does not trace, so the model gets a finished, additive one.
        cached = past[0].shape[2]
        key_positions = torch.arange(cached + input_ids.shape[1])
        is_earlier = key_positions <= key_positions[cached:].unsqueeze(1)
        is_seen = is_earlier & (attention_mask > 0)[:, None, None]
        cache = cache_of(past)
        output = self.model(
            input_ids,
            torch.where(is_seen, 0.0, torch.finfo(torch.float32).min),
            position_ids,
            cache,
            use_cache=True,
        )
        return output.logits, *tensors_of(cache)


class WhisperStep(torch.nn.Module):
    """Whisper's decoder for one token, which sees the whole cache and so needs no mask."""

    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.decoder, self.head = model.model.decoder, model.proj_out

    def forward(self, input_ids, *past):
        own, encoded = past[: len(past) // 2], past[len(past) // 2 :]
        cache = transformers.EncoderDecoderCache(cache_of(own), cache_of(encoded))
        position = self.decoder.embed_positions.weight[own[0].shape[2]]
        hidden = self.decoder.embed_tokens(input_ids) + position
        for layer in self.decoder.layers:
            # A layer attends to the encoder if it gets any states, but reads only the cached ones.
            hidden = layer(hidden, None, hidden, None, cache, use_cache=True)
        return self.head(self.decoder.layer_norm(hidden)), *tensors_of(cache.self_attention_cache)


def export(step: torch.nn.Module, path: Path, inputs: Inputs, outputs: dict[str, Axes]) -> None:
    with torch.no_grad():
        torch.onnx.export(
            step.eval(),
            tuple(example for example, _ in inputs.values()),
            path,
            input_names=list(inputs),
            output_names=list(outputs),
            dynamic_axes={name: axes for name, (_, axes) in inputs.items()} | outputs,
            opset_version=17,
            dynamo=False,
        )


def pretrained(kind: type, name: str) -> torch.nn.Module:
    return kind.from_pretrained(name, dtype=torch.float32, attn_implementation="eager")


def export_smol(folder: Path) -> None:
    model = pretrained(transformers.AutoModelForCausalLM, SMOL)
    config, path = model.config, folder / "smol.onnx"
    layers, per_token = config.num_hidden_layers, {0: "batch", 1: "seq"}
    ones = torch.ones(BATCH, CACHED + NEW, dtype=torch.int64)
    inputs: Inputs = {
        "input_ids": (ones[:, CACHED:], per_token),
        "attention_mask": (ones, {0: "batch", 1: "total"}),
        "position_ids": (ones.cumsum(1)[:, CACHED:] - 1, per_token),
    }
    shape = BATCH, config.num_key_value_heads, CACHED, config.head_dim
    for name in cache_names("past_key_values", layers):
        inputs[name] = torch.randn(shape), {0: "batch", 2: "past"}
    present = dict.fromkeys(cache_names("present", layers), {0: "batch", 2: "total"})  # noqa: RUF024
    export(LanguageModelStep(model), path, inputs, {"logits": per_token} | present)
    del model
    narrow_weights(path)


def narrow_weights(path: Path) -> None:
    """Writes the float16, int8 and 4-bit forms of a model beside it, with onnxruntime's tools."""
    logging.disable(logging.WARNING)  # The tools log a line for each node.
    halved = float16.convert_float_to_float16(onnx.load(path), keep_io_types=True)
    onnx.save(halved, path.with_stem(f"{path.stem}_f16"))
    del halved
    quantization.quantize_dynamic(
        path, path.with_stem(f"{path.stem}_int8"), op_types_to_quantize=["MatMul"]
    )
    blocks = MatMulNBitsQuantizer(str(path), block_size=32, is_symmetric=True, accuracy_level=4)
    blocks.process()
    onnx.save(blocks.model.model, path.with_stem(f"{path.stem}_q4"))


def export_whisper(folder: Path) -> None:
    model = pretrained(transformers.WhisperForConditionalGeneration, WHISPER)
    config = model.config
    layers, heads = config.decoder_layers, config.decoder_attention_heads
    inputs: Inputs = {"input_ids": (torch.ones(BATCH, 1, dtype=torch.int64), {0: "batch"})}
    sides = ("decoder.", CACHED, "past"), ("encoder.", config.max_source_positions, "frames")
    for infix, length, axis in sides:
        shape = BATCH, heads, length, config.d_model // heads
        for name in cache_names("past_key_values", layers, infix):
            inputs[name] = torch.randn(shape), {0: "batch", 2: axis}
    outputs = {"logits": {0: "batch"}}
    for name in cache_names("present", layers, "decoder."):
        outputs[name] = {0: "batch", 2: "total"}
    export(WhisperStep(model), folder / "whisper_decoder.onnx", inputs, outputs)


EXPORTERS = {"smol": export_smol, "whisper": export_whisper}

if __name__ == "__main__":
    if len(sys.argv) < 2 or not set(sys.argv[2:]) <= EXPORTERS.keys():
        sys.exit(__doc__)
    Path(sys.argv[1]).mkdir(parents=True, exist_ok=True)
    for model_name in sys.argv[2:] or EXPORTERS:
        EXPORTERS[model_name](Path(sys.argv[1]))
