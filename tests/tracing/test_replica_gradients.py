import runpy
from pathlib import Path

import numpy as np
import pytest

import mlrt
from tests.helpers import floats
from tests.tracing.common import reloaded

THREE = mlrt.Replicas(3)
X, W = floats(7, 4, dtype=np.float64), floats(4, 4, seed=1, dtype=np.float64)
ROWS = mlrt.TensorSpec(("rows", 4), "float64")


class Alone:
    """What the collectives mean, computed on the whole batch without replicas."""

    all_reduce = all_gather = staticmethod(lambda x, *_: x)


def normalized(group, w, x):
    h = x @ w
    count = group.all_reduce(h.shape[0])
    h = h - group.all_reduce(h.sum(0)) / count
    return np.tanh(h / np.sqrt(group.all_reduce((h * h).sum(0)) / count) + 1).sum()


def contrastive(group, w, x):
    h = np.sin(x @ w)
    others = group.all_gather(h)
    return np.log(np.exp(h @ others.T) @ np.arange(1.0, 8)).sum()


def scaled(group, w, x):
    h = x @ w
    return np.sin(h / group.all_reduce(h.max(0), "max")).sum()


def spread(loss):
    def total(w, x):
        return sum(THREE.unpack(THREE.run(lambda x: loss(THREE, w, x), THREE.split(x))))

    return total


def close(got, want):
    for left, right in zip(got, want, strict=True):
        np.testing.assert_allclose(left, right, 1e-9, 1e-12, strict=True)


@pytest.mark.parametrize(
    ("loss", "x"), [(normalized, ROWS), (contrastive, ROWS), (contrastive, X), (scaled, X)]
)
def test_gradients_pass_through_collectives_from_inside_and_outside(loss, x):
    def inside(w, x):
        def replica_gradient(x):
            dw, dx = mlrt.grad(lambda w, x: loss(THREE, w, x), (0, 1))(w, x)
            return THREE.all_reduce(dw), THREE.all_gather(dx)

        return THREE.unpack(THREE.run(replica_gradient, THREE.split(x)))[1]

    want = mlrt.grad(lambda w, x: loss(Alone, w, x), (0, 1))(W, X)
    for function in (inside, mlrt.grad(spread(loss), (0, 1))):
        close(mlrt.trace(function, W, x)(W, X).values(), want)


def test_a_saved_program_with_replicas_has_a_gradient(tmp_path):
    program = reloaded(mlrt.trace(spread(normalized), W, X), tmp_path)
    close([mlrt.grad(program)(W, X)], [mlrt.grad(lambda w: normalized(Alone, w, X))(W)])


def test_second_order():
    def curvature(loss):
        return mlrt.grad(lambda w, x: np.sin(mlrt.grad(loss)(w, x)).sum())(W, X)

    close([curvature(spread(contrastive))], [curvature(lambda *a: contrastive(Alone, *a))])


def test_forward_mode_from_inside_and_outside():
    def slope(loss):
        return mlrt.jvp(loss, (W,), (W.T,))[1]

    def inside():
        slopes = THREE.run(lambda x: slope(lambda w: contrastive(THREE, w, x)), THREE.split(X))
        return sum(THREE.unpack(slopes))

    want = slope(lambda w: contrastive(Alone, w, X))
    close([inside(), slope(lambda w: spread(contrastive)(w, X))], [want, want])


def test_each_collective_adds_only_its_own_work_however_often_a_gradient_is_asked_for():
    weights = mlrt.Variable(W)

    def layers(group, w, x):
        for _ in range(3):
            h = x @ w
            x = np.tanh(h - group.all_reduce(h.sum(0)) / 7)
        return (x * x).sum()

    def twice(x):
        with mlrt.GradientTape(persistent=True) as tape:
            loss = spread(layers)(weights, x)
        return tape.gradient(loss, weights), tape.gradient(loss, weights)

    def pulled(w):
        pull = mlrt.vjp(lambda w: spread(layers)(w, X), w)[1]
        return *pull(1.0), *pull(1.0)

    want = mlrt.grad(lambda w: layers(Alone, w, X))(W)
    close([*mlrt.function(twice)(X), *mlrt.function(pulled)(W)], [want] * 4)
    assert mlrt.grad(spread(layers)).program(W, X).text().count("np.matmul") <= 3 * 3 * 3


def test_a_replica_cannot_stay_out_of_a_gradient():
    def loss(x):
        return THREE.all_reduce(x if THREE.index() else mlrt.stop_gradient(x)).sum()

    with pytest.raises(mlrt.TraceError, match="replica 1 has the gradient of the all_reduce"):
        THREE.run(mlrt.grad(loss), W)


def test_the_digits_example(capsys):
    datasets = pytest.importorskip("sklearn.datasets")
    example = runpy.run_path(Path(__file__).parents[2] / "examples" / "digits.py")
    weights, digits = example["initial_weights"](np.random.default_rng(1)), datasets.load_digits()
    batch = (digits.data[:101] / 16).astype(np.float32), digits.target[:101]
    want = mlrt.grad(example["total_loss"])(weights, *batch)
    got = example["loss_and_gradients"](example["replicas"], weights, *batch)[1]
    for name, expected in want.items():
        np.testing.assert_allclose(got[name], expected, 0, 1e-5 * np.abs(expected).max())
    example["main"]()
    printed = capsys.readouterr().out
    assert "100%" in printed and float(printed.split()[-1].rstrip("%")) > 95
