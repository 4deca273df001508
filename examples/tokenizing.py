"""A model's tokenizer from Hugging Face, with `tokenizers` 0.x or 1.x."""

import json
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer


class BertTokenizer:
    def __init__(self, repository: str, max_length: int = 256) -> None:
        # The two versions have different calls for these settings, but read the same file.
        settings = json.loads(Path(hf_hub_download(repository, "tokenizer.json")).read_bytes())
        settings["padding"] = None
        settings["truncation"] = {
            "max_length": max_length,
            "strategy": "LongestFirst",
            "stride": 0,
            "direction": "Right",
        }
        tokenizer = Tokenizer.from_str(json.dumps(settings))
        # From 1.0 on, only a compiled tokenizer encodes.
        self._tokenizer = tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer

    def __call__(self, texts: list[str]) -> dict[str, np.ndarray]:
        """The model's three inputs, padded with zeros to the longest text."""
        rows = [encoded.ids for encoded in self._tokenizer.encode_batch(texts)]
        lengths = np.array([len(row) for row in rows])
        mask = np.arange(lengths.max()) < lengths[:, None]
        ids = np.zeros(mask.shape, np.int64)
        ids[mask] = np.concatenate(rows)
        return {
            "input_ids": ids,
            "attention_mask": mask.astype(np.int64),
            "token_type_ids": 0 * ids,
        }
