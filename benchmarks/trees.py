"""Tree ensembles and pipelines from scikit-learn, LightGBM and XGBoost, beside onnxruntime.

    pip install skl2onnx onnxmltools lightgbm xgboost-cpu
    python -m benchmarks.trees

Each model is trained here on synthetic data, and exported with its converter's defaults, so the
classifiers of scikit-learn and LightGBM end in ZipMap. A cell is mlrt's time, and in brackets its
ratio to onnxruntime's. Loading includes a first call, with the microkernels in the code cache.
"""

from __future__ import annotations

import tempfile
import time
import warnings
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime

import mlrt
from benchmarks import harness

FEATURES, TRAINING_ROWS = 30, 8000
CELLS = [(1, 1), (16, 1), (500, 1), (500, 2), (20_000, 1), (20_000, 2)]  # Rows and threads.
CATEGORICAL = range(10)


def rows(count: int, seed: int, missing: float = 0, categories: int = 0) -> np.ndarray:
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(count, FEATURES)).astype(np.float32)
    if categories:
        x[:, CATEGORICAL] = rng.integers(categories, size=(count, len(CATEGORICAL)))
    x[rng.random(x.shape) < missing] = np.nan
    return x


def target(x: np.ndarray, classes: int = 0) -> np.ndarray:
    """A noisy, nonlinear function of every feature; or which of `classes` quantiles it is in."""
    rng = np.random.default_rng(0)
    y = np.sin(np.nan_to_num(x) * 2) @ rng.normal(size=FEATURES) + rng.normal(size=len(x))
    return np.argsort(np.argsort(y)) * classes // len(y) if classes else y


def models() -> Iterator[tuple[str, Any, dict[str, Any]]]:
    """Yield a name, an exported model, and the options of `rows` for its inputs."""
    import lightgbm
    import onnxmltools
    import skl2onnx
    import xgboost
    from onnxmltools.convert.common.data_types import FloatTensorType
    from sklearn import ensemble, impute, pipeline, preprocessing, tree

    types = [("x", FloatTensorType([None, FEATURES]))]
    from_sklearn = partial(skl2onnx.to_onnx, X=rows(1, 0))
    from_lightgbm = partial(onnxmltools.convert_lightgbm, initial_types=types)
    from_xgboost = partial(onnxmltools.convert_xgboost, initial_types=types)

    def trained(export: Any, model: Any, classes: int = 0, **data: Any) -> tuple[Any, Any]:
        x = rows(TRAINING_ROWS, 0, **data)
        options = {"categorical_feature": list(CATEGORICAL)} if "categories" in data else {}
        return export(model.fit(x, target(x, classes), **options)), data

    light = {"n_estimators": 200, "verbose": -1, "n_jobs": 1}
    model = lightgbm.LGBMClassifier(**light)
    yield "LightGBM, 200 trees, binary", *trained(from_lightgbm, model, 2)
    model = lightgbm.LGBMRegressor(**light)
    yield "LightGBM, 200 trees, categorical", *trained(from_lightgbm, model, categories=24)
    model = xgboost.XGBRegressor(n_jobs=1, n_estimators=200)
    yield "XGBoost, 200 trees, missing values", *trained(from_xgboost, model, missing=0.1)
    model = xgboost.XGBClassifier(n_jobs=1, n_estimators=200, max_depth=4)
    yield "XGBoost, 2,000 trees, 10 classes", *trained(from_xgboost, model, 10)
    model = xgboost.XGBRegressor(n_jobs=1, n_estimators=1000, max_depth=1)
    yield "XGBoost, 1,000 stumps", *trained(from_xgboost, model)
    model = ensemble.ExtraTreesRegressor(30, max_features=5, random_state=0)
    yield "extra trees, 30 of full depth", *trained(from_sklearn, model)
    model = ensemble.RandomForestClassifier(30, max_depth=9, max_samples=2000, random_state=0)
    yield "random forest, 30 trees, 50 classes", *trained(from_sklearn, model, 50)
    model = tree.DecisionTreeRegressor(max_depth=12, random_state=0)
    yield "one tree of depth 12", *trained(from_sklearn, model)
    forest = ensemble.RandomForestClassifier(200, max_depth=8, max_samples=500, random_state=0)
    model = pipeline.make_pipeline(impute.SimpleImputer(), preprocessing.StandardScaler(), forest)
    yield "imputer, scaler, forest of 200", *trained(from_sklearn, model, 3, missing=0.1)


def check_equal(ours: dict[str, Any], theirs: list[Any]) -> None:
    for got, want in zip(ours.values(), theirs, strict=True):
        if isinstance(want, list):
            got, want = ([[row[key] for key in want[0]] for row in side] for side in (got, want))
        np.testing.assert_allclose(got, want, atol=1e-4)


def cell(ours: float, theirs: float) -> str:
    return f"{harness.seconds(ours)} ({ours / theirs:.2f})"


def measure(name: str, path: Path, data: dict[str, Any]) -> None:
    model, x = mlrt.load(path), rows(1, 1, **data)
    (input_name,) = model.inputs
    loads = harness.compare(
        lambda: mlrt.load(path).run_sync(x),
        lambda: harness.session(str(path), 1).run(None, {input_name: x}),
        rounds=1,
        settle_s=0,
    )
    cells = [name, cell(*loads)]
    sessions = {threads: harness.session(str(path), threads) for threads in (1, 2)}
    for count, threads in CELLS:
        feed = {input_name: rows(count, 1, **data)}
        with harness.on_workers(model, threads) as program:
            ours, peer = partial(program.run_sync, feed), partial(sessions[threads].run, None, feed)
            # Labels are compared with one thread's: with more, onnxruntime adds in another order.
            check_equal(ours(), sessions[1].run(None, feed))
            start = time.perf_counter()
            peer()
            repeat = min(200, int(0.01 / (time.perf_counter() - start)) + 1)
            rounds, settle_s = 5 if repeat > 1 else 3, harness.SETTLE_S * (threads > 1)
            times = harness.compare(ours, peer, repeat=repeat, rounds=rounds, settle_s=settle_s)
        cells.append(cell(*times))
    print(f"| {' | '.join(cells)} |", flush=True)


def saved(models: Iterable[tuple[str, Any, Any]]) -> Iterator[tuple[str, Path, Any]]:
    """Yield each item with the path of a temporary file in place of its ONNX model."""
    with tempfile.TemporaryDirectory() as folder:
        for index, (name, model, data) in enumerate(models):
            path = Path(folder, f"{index}.onnx")
            path.write_bytes(model.SerializeToString())
            yield name, path, data


def main() -> None:
    warnings.simplefilter("ignore")
    onnxruntime.set_default_logger_severity(3)  # It would log LightGBM's wrong shape at each call.
    titles = (f"rows: {count:,}, threads: {threads}" for count, threads in CELLS)
    print(f"| model | load | {' | '.join(titles)} |")
    for name, path, data in saved(models()):
        measure(name, path, data)


if __name__ == "__main__":
    main()
