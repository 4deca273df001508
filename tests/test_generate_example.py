import ast
import json
import os
import re
import runpy
import sys

import onnx
import pytest
import trio

import mlrt
from tests import decoders
from tests.test_examples import EXAMPLES, run

PROMPTS = [[5], [7, 1, 30], list(range(20, 45))]
LIMIT = 20


@pytest.fixture(scope="module")
def example():
    return runpy.run_path(str(EXAMPLES / "generate.py"))


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    path = tmp_path_factory.mktemp("decoder") / "model.onnx"
    onnx.save(decoders.decoder(), path)
    return path


@pytest.mark.parametrize("batched", [False, True])
def test_concurrent_generations_give_onnxruntimes_tokens(example, model, batched):
    expected = [decoders.greedy_tokens(model, prompt, LIMIT) for prompt in PROMPTS]
    stop_token = expected[1][6]
    expected = [tokens[: [*tokens, stop_token].index(stop_token)] for tokens in expected]
    assert len(set(map(len, expected))) > 1
    generate = example["greedy_loop"](mlrt.load(model), stop_token)
    generate = generate.batched() if batched else generate

    async def client(prompt, tokens):
        async with generate.stream([prompt], LIMIT) as items:
            assert [item async for item in items] == tokens
            assert await items.result() == {"count": len(tokens)}

    async def leave_early():
        async with generate.stream([PROMPTS[0]], LIMIT) as items:
            assert await anext(items) == expected[0][0]

    async def main():
        async with trio.open_nursery() as nursery:
            nursery.start_soon(leave_early)
            for prompt, tokens in zip(PROMPTS, expected, strict=True):
                nursery.start_soon(client, prompt, tokens)

    trio.run(main)


def answers_in(printed):
    """Join the pieces that each client printed."""
    answers = {}
    for name, piece in re.findall(r"^(client \d+) \| (.*)$", printed, re.MULTILINE):
        answers[name] = answers.get(name, "") + ast.literal_eval(piece)
    return answers


def test_the_script_prints_each_answer_and_one_client_leaves(example, model, monkeypatch, capsys):
    words = ["<|im_end|>", *(f"word{index}" for index in range(1, 64))]
    tokenizer = {
        "version": "1.0",
        "added_tokens": [
            {"id": 0, "content": words[0], "special": True}
            | dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
        ],
        "pre_tokenizer": {"type": "WhitespaceSplit"},
        "model": {
            "type": "WordLevel",
            "vocab": {word: index for index, word in enumerate(words)},
            "unk_token": "word1",
        },
    }
    model.with_name("tokenizer.json").write_text(json.dumps(tokenizer))
    arguments = [str(model.parent), "word5 word9", "word7", "--limit", "12"]
    monkeypatch.setattr(sys, "argv", ["generate.py", *arguments])
    example["main"]()
    printed = capsys.readouterr().out

    def answer(question, count):  # The chat's markers are unknown words, except for the end's.
        tokens = decoders.greedy_tokens(model, [1, *question, 0, 1], count)
        return " ".join(words[token] for token in tokens)

    assert answers_in(printed) == {"client 0": answer([5, 9], 12), "client 1": answer([7], 8)}
    assert "client 0 is done" in printed and "client 1 leaves early" in printed


@pytest.mark.skipif(
    not os.environ.get("MLRT_TEST_SMOLLM"),
    reason="MLRT_TEST_SMOLLM does not name an export of SmolLM2-135M-Instruct",
)
def test_smollm_answers():
    printed = run("generate.py", os.environ["MLRT_TEST_SMOLLM"], "--limit", "10")
    assert answers_in(printed)["client 0"].startswith("The capital of France is Paris.")
    assert "client 3 leaves early" in printed
