"""scikit-learn's linear models, SVMs, encoders and text models, beside onnxruntime on one thread.

    pip install skl2onnx
    python -m benchmarks.pipelines

A cell is mlrt's time, and in brackets its ratio to onnxruntime's.
"""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import mlrt
from benchmarks import harness
from benchmarks.trees import cell, check_equal, rows, saved, target

ROW_COUNTS = (1, 70, 500)
CATEGORY_COUNTS = (2, 3, 7, 16, 40, 100)


def models() -> Iterator[tuple[str, Any, dict[str, np.ndarray]]]:
    """Yield a name, an exported model and its inputs."""
    import skl2onnx
    from skl2onnx.common.data_types import StringTensorType
    from sklearn import ensemble, linear_model, pipeline, preprocessing, svm
    from sklearn.feature_extraction.text import TfidfVectorizer

    rng, numbers = np.random.default_rng(0), rows(max(ROW_COUNTS), 0)
    logistic = linear_model.LogisticRegression

    def from_numbers(classes: int, *steps: Any) -> tuple[Any, Any]:
        model = pipeline.make_pipeline(*steps).fit(numbers, target(numbers, classes))
        return skl2onnx.to_onnx(model, numbers[:1]), {"X": numbers}

    def from_strings(feed: dict[str, Any], x: Any, *steps: Any) -> tuple[Any, Any]:
        model = pipeline.make_pipeline(*steps).fit(x, target(numbers, 2))
        types = [(name, StringTensorType([None, 1])) for name in feed]
        options = {TfidfVectorizer: {"locale": "C.UTF-8"}}
        return skl2onnx.to_onnx(model, initial_types=types, options=options), feed

    yield "logistic regression", *from_numbers(2, logistic())
    yield "scaler, 4 classes", *from_numbers(4, preprocessing.StandardScaler(), logistic())
    yield "SVM, 4 probabilities", *from_numbers(4, svm.SVC(probability=True, random_state=0))

    table = rng.integers(CATEGORY_COUNTS, size=(len(numbers), len(CATEGORY_COUNTS)))
    table = table.astype(str).astype(object)
    columns = {f"c{index}": column[:, None].copy() for index, column in enumerate(table.T)}
    one_hot = partial(preprocessing.OneHotEncoder, handle_unknown="ignore", sparse_output=False)
    forest = ensemble.RandomForestClassifier(30, max_depth=6, random_state=0)
    yield "6 string columns, linear", *from_strings(columns, table, one_hot(), logistic())
    yield "6 string columns, forest", *from_strings(columns, table, one_hot(), forest)

    words = (rng.zipf(1.3, rng.integers(10, 100)) % 5000 for _ in numbers)
    texts = np.array([" ".join(f"word{word}" for word in text) for text in words], object)
    for longest in (1, 2):
        steps = TfidfVectorizer(ngram_range=(1, longest)), logistic()
        yield f"TF-IDF, up to {longest}-grams", *from_strings({"x": texts[:, None]}, texts, *steps)


def measure(name: str, path: Path, inputs: dict[str, np.ndarray]) -> None:
    loads = partial(mlrt.load, path), partial(harness.session, str(path), 1)
    cells = [name, cell(*harness.compare(*loads, rounds=2, settle_s=0))]
    session = harness.session(str(path), 1)
    with harness.on_workers(mlrt.load(path), 1) as program:
        for count in ROW_COUNTS:
            feed = {key: value[:count] for key, value in inputs.items()}
            ours, peer = partial(program.run_sync, feed), partial(session.run, None, feed)
            check_equal(ours(), peer())
            times = harness.compare(ours, peer, repeat=1 + 200 // count, rounds=5, settle_s=0)
            cells.append(cell(*times))
    print(f"| {' | '.join(cells)} |", flush=True)


def main() -> None:
    warnings.simplefilter("ignore")
    print(f"| model | load | {' | '.join(f'rows: {count}' for count in ROW_COUNTS)} |")
    for name, path, inputs in saved(models()):
        measure(name, path, inputs)


if __name__ == "__main__":
    main()
