import numpy as np
import pytest
import trio

import mlrt
import mlrt.testing
from mlrt.ir.interpreter import interpret
from tests.helpers import floats, op_names
from tests.tracing.common import record

TWO, THREE = mlrt.Replicas(2), mlrt.Replicas(3)
ROWS = mlrt.TensorSpec(("rows", 3), "float32")


def same(got, want):
    assert len(got) == len(want)
    for left, right in zip(got, want, strict=True):
        np.testing.assert_array_equal(left, right, strict=True)


def test_pack_unpack_split_and_broadcast_nest():
    x, w = floats(7, 3), floats(3)
    parts = THREE.split({"x": x, "none": None})
    assert parts["none"] is None and parts["x"].dtype == np.float32
    same([part["x"] for part in THREE.unpack(parts)], np.array_split(x, 3))
    same(TWO.unpack(TWO.split(x, axis=-1)), np.array_split(x, 2, 1))
    same(TWO.pack([(x, w), (w, x)])[1].components, [w, x])
    assert TWO.broadcast(w).shape == (3,)
    with pytest.raises(mlrt.InputError, match=r"replica 0 has shape \(3, 3\), but replica 1"):
        parts["x"].shape  # noqa: B018


@pytest.mark.parametrize("rows", [0, 2, 7, 9])
def test_a_split_of_any_length_is_gathered_again(rows):
    def round_trip(x):
        parts = THREE.split(x)
        return THREE.unpack(parts), THREE.unpack(THREE.all_gather(parts))

    x = floats(rows, 3)
    for example in (x, ROWS):
        got = list(mlrt.trace(round_trip, example).run_sync(x).values())
        same(got, [*np.array_split(x, 3), x, x, x])


def test_run_gives_each_its_component_and_all_the_other_arguments():
    x, w = floats(5, 3), floats(3, 3, seed=1)

    def layer(x, w, *, scale):
        return {"y": x @ w * scale + TWO.index(), "kind": "dense"}

    got = TWO.run(layer, TWO.split(x), w, scale=2)
    assert got["kind"] == "dense"
    np.testing.assert_allclose(
        np.concatenate(TWO.unpack(got["y"])) - x @ w * 2, [[0] * 3] * 3 + [[1] * 3] * 2, atol=1e-5
    )


@pytest.mark.parametrize("reduction", ["sum", "mean", "max", "min", "prod"])
@pytest.mark.parametrize("dtype", ["float32", "int32"])
def test_reductions(reduction, dtype):
    x = (floats(3, 4) * 9).astype(dtype)
    want = getattr(x, reduction)(axis=0)
    for got in THREE.unpack(THREE.all_reduce(THREE.pack(list(x)), reduction)):
        np.testing.assert_allclose(got, want, 1e-6)
        assert got.dtype == (want.dtype if reduction == "mean" else dtype)


@pytest.mark.parametrize("part", [np.uint8(200), np.int64(2**62), np.float16(30000)])
def test_a_mean_does_not_overflow(part):
    got = THREE.unpack(THREE.all_reduce(THREE.pack([part] * 3), "mean"))[0]
    np.testing.assert_array_equal(got, np.mean([part] * 3), strict=True)


def test_an_even_gather_has_a_known_length_and_numbers_stay_numbers():
    def body(x):
        assert len(TWO.all_gather(x)) == 4
        return TWO.all_gather(x.sum()), x / TWO.all_reduce(len(x))

    sums, scaled = TWO.run(body, TWO.split(np.arange(4, dtype=np.float32)))
    same(sums.components, [np.float32([1, 5])] * 2)
    same(scaled.components, [np.float32([0, 0.25]), np.float32([0.5, 0.75])])


def test_sums_are_in_the_order_of_the_replicas_under_any_schedule():
    @mlrt.kernel("test.dawdle", results=[mlrt.TensorSpec((), "float32")])
    async def dawdle(x):
        await trio.sleep(1 / abs(float(x)))
        return x

    def total(x):
        return THREE.unpack(THREE.run(lambda x: THREE.all_reduce(dawdle(x[0])), THREE.split(x)))

    x = np.float32([1e8, -1e8, 1])  # Any order in which the 1 is not last loses it.
    program = mlrt.trace(total, x)

    async def test(runtime):
        assert list((await runtime.run(program, x)).values()) == [1, 1, 1]

    mlrt.testing.explore(test, seeds=10)


async def test_replicas_run_at_once():
    arrived = [trio.Event(), trio.Event()]

    @mlrt.kernel("test.meet", results=[mlrt.TensorSpec((), "int64")])
    async def meet(index):
        arrived[index].set()
        await arrived[1 - index].wait()
        return index

    @mlrt.function
    def both():
        return TWO.unpack(TWO.run(lambda: meet(np.int64(TWO.index()))))

    async with mlrt.open_runtime(1) as runtime:
        assert await both.with_options(runtime=runtime, timeout=20).run() == [0, 1]


def normalized(x):
    def body(x):
        count = TWO.all_reduce(x.shape[0])
        centered = x - TWO.all_reduce(x.sum(0)) / count
        return np.tanh(centered) * 2 + 1

    return np.concatenate(TWO.unpack(TWO.run(body, TWO.split(x))))


@pytest.mark.parametrize("suffix", [".mlrt", ".mlir"])
def test_the_result_is_an_ordinary_program(tmp_path, suffix):
    x, program = floats(5, 3), mlrt.trace(normalized, ROWS)
    assert {"mlrt.async", "mlrt.promise", "mlrt.await"} <= set(op_names(program))
    assert "fused" in program.text() and "all_reduce(" not in program.text()
    program.save(tmp_path / f"p{suffix}")
    loaded = mlrt.load(tmp_path / f"p{suffix}")
    with mlrt.profile() as profile:
        got = loaded.run_sync(x)["output_0"]
    np.testing.assert_allclose(got, np.tanh(x - x.mean(0)) * 2 + 1, 1e-5)
    np.testing.assert_allclose(got, interpret(record(normalized, ROWS), "main", [x])[0], 1e-5)
    assert "replica 1" in str(profile.to_dict())
    assert mlrt.cost(loaded, shapes={"rows": 100}).predicted_s > 0


def test_a_failing_replica_is_named_even_inside_a_saved_branch(tmp_path):
    table = floats(4)

    def body(ids):
        picked = mlrt.cond(
            ids[0] >= 0, lambda: np.asarray(table, like=ids)[ids], lambda: np.zeros(1, "f")
        )
        return THREE.all_reduce(picked)

    ids = np.array([0, 1, 9])
    mlrt.trace(lambda ids: THREE.run(body, THREE.split(ids)), ids).save(tmp_path / "p.mlrt")
    with pytest.raises(mlrt.KernelError, match='test_replicas.py:.*"replica 2"') as caught:
        mlrt.load(tmp_path / "p.mlrt").run_sync(ids)
    assert isinstance(caught.value.__cause__, IndexError)


def test_an_error_while_tracing_names_the_replica():
    with pytest.raises(ZeroDivisionError) as caught:
        TWO.run(lambda: 1 // (1 - TWO.index()))
    assert caught.value.__notes__ == ["while tracing replica 1"]


def test_parts_of_other_shapes_are_not_broadcast():
    def total(x):
        return TWO.all_reduce(TWO.split(x))

    with pytest.raises(mlrt.TraceError, match="replica 0 gives tensor<2x3xf32>, but replica 1"):
        mlrt.trace(total, floats(3, 3))
    with pytest.raises(mlrt.KernelError, match="replica 1 gives all_reduce another shape"):
        mlrt.trace(total, ROWS).run_sync(floats(3, 3))


def test_replicas_nest_and_go_inside_loops():
    inner = mlrt.Replicas(2)

    def node(x):
        return TWO.all_reduce(inner.unpack(inner.all_reduce(inner.split(x)))[0])

    @mlrt.function
    def repeated(x):
        def step(state):
            return state[0] + 1, TWO.run(lambda part: part + node(part), state[1])

        return mlrt.while_loop(lambda state: state[0] < 2, step, (0, TWO.split(x)))[1]

    same(repeated(np.arange(4)).components, [[36, 37], [38, 39]])


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda x: mlrt.Replicas(0), "number of replicas must be an integer from 1"),
        (lambda x: TWO.pack([x]), "a list of 2, one for each replica, not 1"),
        (lambda x: TWO.pack([x, (x, x)]), "replica 1 is given other nesting"),
        (lambda x: TWO.unpack(x), "takes a parallel tensor"),
        (lambda x: TWO.split(x, 1), "cannot use axis 1"),
        (lambda x: np.sin(TWO.split(x)), "not one array"),
        (lambda x: TWO.run(np.sin, THREE.split(x)), "3 components, but there are 2 replicas"),
        (lambda x: TWO.all_reduce(x), "takes a parallel tensor"),
        (lambda x: TWO.all_reduce(TWO.split(x), "median"), "not 'median'"),
        (lambda x: TWO.index(), "belongs in the function"),
        (lambda x: TWO.run(lambda: x if TWO.index() else None), "returns None where replica 1"),
        (
            lambda x: TWO.run(lambda: TWO.all_reduce(x) if TWO.index() else x),
            "replica 0 has no more, replica 1 has the all_reduce at test_replicas.py",
        ),
        (
            lambda x: TWO.run(lambda: TWO.all_reduce(x, ["sum", "mean"][TWO.index()])),
            "the same collectives",
        ),
        (
            lambda x: TWO.run(lambda x: mlrt.map(TWO.all_reduce, x), x),
            "cannot be inside mlrt.map_fn",
        ),
    ],
)
def test_misuse_is_refused(misuse, message):
    x = floats(6)
    for attempt in (misuse, mlrt.function(misuse)):
        with pytest.raises(mlrt.Error, match=message):
            attempt(x)
