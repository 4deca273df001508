"""Compares MiniLM's gradient by all its weights with PyTorch's.

Run it with `python -m tests.autodiff.compare_minilm_with_torch`.

PyTorch's side is BERT as its paper has it, in float64, on the weights in the ONNX file.
"""

import time

import numpy as np
import onnx
import torch
from huggingface_hub import hf_hub_download
from torch.nn import functional

import mlrt
from examples.tokenizing import BertTokenizer

REPOSITORY, LAYERS, HEADS, LIMIT = "Xenova/all-MiniLM-L6-v2", 6, 12, 1e-3
TEXTS = ["A cat sleeps on the mat.", "Gradients flow backwards through all six layers of it.", "Hi"]


def matrix_names(graph):
    """Map each dense layer to its matrix, which the exporter left nameless, by way of its bias."""
    matrix_of = {node.output[0]: node.input[1] for node in graph.node if node.op_type == "MatMul"}
    adds = [node.input for node in graph.node if node.op_type == "Add"]
    return {
        bias.removesuffix(".bias"): matrix_of[x]
        for bias, x in adds
        if bias.endswith(".bias") and x in matrix_of
    }


def bert(weights, matrices, ids, mask):
    def dense(x, name):
        return x @ weights[matrices[name]] + weights[f"{name}.bias"]

    def norm(x, name):
        scale, bias = (weights[f"{name}.LayerNorm.{part}"] for part in ("weight", "bias"))
        return functional.layer_norm(x, x.shape[-1:], scale, bias, 1e-12)

    words, positions, token_types = (
        weights[f"embeddings.{name}_embeddings.weight"]
        for name in ("word", "position", "token_type")
    )
    x = norm(words[ids] + positions[: ids.shape[1]] + token_types[0], "embeddings")
    for layer in (f"encoder.layer.{index}" for index in range(LAYERS)):
        heads = [
            dense(x, f"{layer}.attention.self.{name}").unflatten(-1, (HEADS, -1)).transpose(1, 2)
            for name in ("query", "key", "value")
        ]
        mixed = functional.scaled_dot_product_attention(*heads, mask[:, None, None] > 0)
        mixed = dense(mixed.transpose(1, 2).flatten(2), f"{layer}.attention.output.dense")
        x = norm(x + mixed, f"{layer}.attention.output")
        inner = functional.gelu(dense(x, f"{layer}.intermediate.dense"))
        x = norm(x + dense(inner, f"{layer}.output.dense"), f"{layer}.output")
    return x


def distance(hidden, mask, target):
    """The squared distance of mean-pooled embeddings from their targets, in either framework."""
    pooled = (hidden * mask[..., None]).sum(1) / mask.sum(1)[:, None]
    return ((pooled - target) ** 2).sum()


def main():
    path = hf_hub_download(REPOSITORY, "onnx/model.onnx")
    ids, mask, _ = BertTokenizer(REPOSITORY)(TEXTS).values()
    target = np.random.default_rng(0).standard_normal((len(TEXTS), 384), np.float32)

    model = mlrt.load(path, trainable=True)

    @mlrt.value_and_grad
    def ours(weights, ids, mask):
        hidden = model(input_ids=ids, attention_mask=mask, token_type_ids=0 * ids)
        return distance(hidden["last_hidden_state"], mask.astype(np.float32), target)

    start = time.perf_counter()
    loss, gradients = ours(model.variables, ids, mask)
    print(
        f"{len(gradients)} weights, traced, compiled and run in {time.perf_counter() - start:.1f} s"
    )

    graph = onnx.load(path).graph
    weights = {
        tensor.name: torch.tensor(onnx.numpy_helper.to_array(tensor)).double().requires_grad_()
        for tensor in graph.initializer
        if tensor.data_type == onnx.TensorProto.FLOAT
    }
    ids, mask, targets = map(torch.tensor, (ids, mask, target))
    theirs = distance(bert(weights, matrix_names(graph), ids, mask), mask, targets)
    theirs.backward()
    print(f"loss {loss:.5f}, PyTorch's {theirs.item():.5f}")

    assert gradients.keys() == weights.keys()
    errors = {name: np.abs(gradients[name] - x.grad.numpy()).max() for name, x in weights.items()}
    ranges = {name: np.ptp(x.grad.numpy()) for name, x in weights.items()}
    overall_error = max(errors.values()) / max(ranges.values())
    # A softmax ignores the keys' biases, so their gradient has no range of its own.
    relative_errors = {
        name: errors[name] / ranges[name] for name in weights if ".key.bias" not in name
    }
    worst = max(relative_errors, key=relative_errors.get)
    print(f"largest error, over the range of the whole gradient: {overall_error:.1e}")
    print(f"largest error, over the range of one weight's: {relative_errors[worst]:.1e} ({worst})")
    raise SystemExit(not (overall_error <= LIMIT and relative_errors[worst] <= LIMIT))


if __name__ == "__main__":
    main()
