"""Several clients stream text from a language model at once, and one of them leaves early.

The whole greedy loop is one program: it carries the key/value cache, and emits each token.
It is batched, so the clients' steps share each pass over the weights, whatever their lengths.

Usage: python examples/generate.py MODEL [QUESTION ...]

MODEL is an ONNX decoder with Hugging Face's names for its inputs and its cache, or the folder of
one. To export SmolLM2-135M-Instruct (540 MB), in an environment of its own:

    pip install optimum-onnx
    optimum-cli export onnx --model HuggingFaceTB/SmolLM2-135M-Instruct smollm

The tokenizer is the `tokenizer.json` beside the model, or else SmolLM2's, from Hugging Face.
Needs an extra: pip install ".[examples]"
"""

import argparse
import sys
import time
from pathlib import Path

import numpy as np
import trio
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import mlrt

REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"
END_OF_TURN = "<|im_end|>"
CHAT = "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n"
QUESTIONS = [
    "What is the capital of France?",
    "Why is the sky blue?",
    "Give me one tip for sleeping better.",
    "Tell me a long story about a lighthouse keeper.",
]
PATIENCE = 8  # The tokens after which the last client leaves.


def greedy_loop(decoder: mlrt.Program, stop_token: int) -> mlrt.Program:
    """Trace `generate(prompt, limit)`, which emits up to `limit` tokens, and returns how many."""
    # Each part of the cache is [batch, heads, positions, width], and starts with no positions.
    empty_cache = {
        name: np.zeros((1, spec.shape[1], 0, spec.shape[3]), spec.dtype)
        for name, spec in decoder.inputs.items()
        if name.startswith("past_key_values.")
    }
    if not empty_cache:
        raise mlrt.InputError("the model has no cache: no input is named past_key_values.*")

    def step(state):
        """Feed the decoder what it has not seen: the prompt at first, and then one token."""
        count, unseen, cache, _ = state
        past = next(iter(cache.values())).shape[2]
        total = past + unseen.shape[1]
        inputs = {
            "input_ids": unseen,
            "attention_mask": np.ones((1, total), np.int64, like=unseen),
            "position_ids": np.arange(total, like=unseen)[None, past:],
            **cache,
        }
        outputs = decoder({name: inputs[name] for name in decoder.inputs})
        token = np.argmax(outputs["logits"][0, -1])
        goes_on = token != stop_token
        mlrt.cond(goes_on, lambda: mlrt.emit(token), lambda: None)
        cache = {name: outputs[name.replace("past_key_values", "present")] for name in cache}
        return count + goes_on, token.reshape(1, 1), cache, goes_on

    def generate(prompt, limit):
        start = (np.int64(0), prompt, empty_cache, np.True_)
        count, *_ = mlrt.while_loop(lambda state: state[3] & (state[0] < limit), step, start)
        return {"count": count}

    return mlrt.trace(generate, mlrt.TensorSpec((1, "length"), "int64"), np.int64(0))


async def client(
    name: str, generate: mlrt.Program, tokenizer, question: str, limit: int, patience: int | None
) -> int:
    """Print the answer's words as they come, and return how many tokens were read."""
    print(f"{name} asks: {question}")
    prompt = [list(tokenizer.encode(CHAT.format(question)).ids)]
    tokens, shown = [], 0
    async with generate.stream(prompt, limit) as items:
        async for token in items:
            tokens.append(int(token))
            if len(tokens) == patience:
                break  # This cancels the call. The other clients' calls go on.
            # A token may be part of a word, or even of a character, so decode all of them.
            text = tokenizer.decode(tokens)
            if (end := text.rfind(" ")) > shown + 20:
                print(f"{name} | {text[shown:end]!r}", flush=True)
                shown = end
    ending = "leaves early" if len(tokens) == patience else "is done"
    print(f"{name} | {tokenizer.decode(tokens)[shown:]!r}\n{name} {ending}", flush=True)
    return len(tokens)


async def serve(generate: mlrt.Program, tokenizer, questions: list[str], limit: int) -> None:
    counts, began = [], time.perf_counter()

    async def ask(index: int, question: str) -> None:
        patience = PATIENCE if 0 < index == len(questions) - 1 else None
        counts.append(
            await client(f"client {index}", generate, tokenizer, question, limit, patience)
        )

    async with trio.open_nursery() as nursery:
        for index, question in enumerate(questions):
            nursery.start_soon(ask, index, question)
    print(f"{sum(counts)} tokens in {time.perf_counter() - began:.1f} s")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model", type=Path)
    parser.add_argument("questions", nargs="*", default=QUESTIONS)
    parser.add_argument("--limit", type=int, default=40, help="the most tokens in an answer")
    options = parser.parse_args()

    path = options.model / "model.onnx" if options.model.is_dir() else options.model
    decoder = mlrt.load(path)
    beside = path.with_name("tokenizer.json")
    tokenizer = Tokenizer.from_file(
        str(beside) if beside.exists() else hf_hub_download(REPOSITORY, "tokenizer.json")
    )
    # From `tokenizers` 1.0 on, only a compiled tokenizer encodes.
    tokenizer = tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer
    stop_token, *others = tokenizer.encode(END_OF_TURN, add_special_tokens=False).ids
    if others:
        sys.exit(f"the tokenizer has no {END_OF_TURN}: change CHAT and END_OF_TURN for this model")
    generate = greedy_loop(decoder, stop_token).batched()
    trio.run(serve, generate, tokenizer, options.questions, options.limit)


if __name__ == "__main__":
    try:
        main()
    except mlrt.Error as error:
        sys.exit(f"error: {error}")
