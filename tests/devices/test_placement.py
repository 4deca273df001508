"""Where a placed program's ops and tensors are, and what crosses between host and device."""

import gc
import logging
import pickle
import threading
import weakref

import jax
import numpy as np
import pytest
import trio

import mlrt
from mlrt.api.variables import cell_of
from mlrt.execution import device_runner
from mlrt.ir import cells
from mlrt_ops.core.kernel import Kernel, KernelKind
from mlrt_ops.kernels import KERNELS
from mlrt_ops.xla import devices
from tests.devices.common import DEVICE, DEVICES, host_kernels
from tests.helpers import floats, program

W, X = floats(16, 16, seed=1) / 4, floats(5, 16)
ROWS = mlrt.TensorSpec(("n", 16), "float32")


def layer(x):
    return np.tanh(x @ W)


def repeat(step, x, trips):
    def trip(state):
        return state[0] + 1, step(*state)

    return mlrt.while_loop(lambda state: state[0] < trips, trip, (np.int64(0), x))[1]


def place(function, *examples, device=DEVICE, **options):
    return mlrt.trace(function, *(examples or [ROWS])).with_options(device=device, **options)


def assert_close(got, want):
    np.testing.assert_allclose(got, want, 1e-4, 1e-5, strict=True)


def test_devices_are_listed_and_an_unknown_one_is_refused():
    names = list(map(str, mlrt.devices()))
    assert names[0] == "cpu" and names[-4:] == DEVICES
    placed = place(layer, device=mlrt.devices()[-1])
    assert_close(placed(X)["output_0"], layer(X))
    with pytest.raises(mlrt.InputError, match="no device 'cuda:99'.*cpu, .*xla-cpu:3"):
        placed.with_options(device="cuda:99")
    with pytest.raises(mlrt.InputError, match="a device is a name"):
        placed.with_options(device=0)
    with pytest.raises(mlrt.InputError, match="keep_on_device needs a device"):
        placed.with_options(device=None, keep_on_device=True)(X)


def test_weights_are_copied_once_and_freed_with_their_program(traffic):
    source = mlrt.trace(layer, ROWS)
    placed = source.with_options(device=DEVICE)
    for rows in (5, 5, 3):
        output = placed(X[:rows])["output_0"]
        assert_close(output, layer(X[:rows]))
        assert output.flags.writeable and output.flags.owndata
    source.with_options(device=DEVICE, keep_on_device=True)(X)
    assert traffic.uploads == [W.shape, (5, 16), (5, 16), (3, 16), (5, 16)]
    assert traffic.downloads == [(5, 16), (5, 16), (3, 16)]
    assert len(traffic.launches) == 4 and traffic.compiled == [DEVICE] * 2
    weight = weakref.ref(
        source._entry.placements[DEVICE, False].single_launch.region.runner._weights[0]
    )
    del source, placed
    gc.collect()
    assert weight() is None


def test_explain_shows_regions_transfers_and_reasons(traffic):
    @mlrt.kernel("app.double", results=[ROWS])
    def double(x):
        assert type(x) is np.ndarray
        return x * 2

    def pipeline(x):
        y = layer(x)
        z = layer(double(y)) + y
        return z[z > 0].sum()

    placed = place(pipeline)
    explanation = placed.explain(shapes={"n": 5})
    assert traffic.compiled == []
    backends = [region.backend for region in explanation.regions]
    there_and_back = ["transfer", "xla", "transfer"]
    assert [x for x in backends if x != "transfer"] == ["xla", "user", "xla", "numpy", "xla"]
    assert backends[:4] == [*there_and_back, "user"] and backends[-3:] == there_and_back
    assert explanation.regions[1].device == DEVICE and "np.matmul" in explanation.regions[1].ops
    text = " ".join(str(explanation).split())
    assert f"moves 320 B from cpu to {DEVICE}" in text and "your own kernel" in text
    assert "with a mask" in text and "speed of a device is not known" in text
    assert_close(placed(X)["output_0"], np.asarray(pipeline(X)))
    assert traffic.uploads.count(X.shape) == 2  # `y` stays there for the second launch.


def test_a_new_kernel_stays_on_the_host_unless_its_record_is_enough(monkeypatch):
    like = {"type_rule": KERNELS["np.negative"].type_rule, "kind": KernelKind.ELEMENTWISE}
    for kernel in (
        Kernel("nn.opaque", lambda x: x * 3, **like),
        Kernel("nn.plain", lambda x: x * x + 1, scalar_expr=lambda x: x * x + 1, **like),
    ):
        monkeypatch.setitem(KERNELS, kernel.name, kernel)
    placed = program("""func.func @main(%x: tensor<2xf32>) -> tensor<2xf32> {
      %y = nn.opaque(%x)
      %z = nn.plain(%y)
      return %z
    }""").with_options(device=DEVICE)
    assert placed([1, 2])["output_0"].tolist() == [10, 37]
    assert placed.explain().regions[0].reason == "nn.opaque has no XLA form"
    assert host_kernels(placed) == ["nn.opaque"]


def test_strings_in_the_middle_do_not_cut_a_region(traffic):
    def tagged(x, text):
        y = layer(x)
        longer = np.strings.add(text, "!")
        return layer(y), longer

    y, text = place(tagged, X, np.array(["a"], object))(X, ["b"]).values()
    assert_close(y, layer(layer(X)))
    assert text.tolist() == ["b!"] and len(traffic.launches) == 1


def test_tensors_stay_on_the_device_from_trip_to_trip(traffic):
    def loop(x, bias, trips):
        return repeat(lambda i, y: layer(y) + bias * i.astype("f4"), x, trips)

    arguments = X, floats(5, 16, seed=2), np.int64(6)
    want = mlrt.trace(loop, *arguments)(*arguments)["output_0"]
    assert_close(place(loop, *arguments)(*arguments)["output_0"], want)
    assert sorted(shape for shape in traffic.uploads if shape) == [(5, 16), (5, 16), W.shape]
    assert [shape for shape in traffic.downloads if shape] == [(5, 16)]


def test_tensors_stay_on_the_device_through_promises_and_branches(traffic):
    def concurrent(x):
        y = mlrt.spawn(layer, x).result()
        return mlrt.cond(y.sum() > -1000, lambda: layer(y), lambda: y)

    assert_close(place(concurrent)(X)["output_0"], layer(layer(X)))
    assert traffic.uploads == [W.shape, X.shape] and traffic.downloads == [(), X.shape]


def test_variables_stay_on_the_device_and_the_host_can_use_them(traffic, tmp_path):
    weights, steps = mlrt.Variable(W, name="w"), mlrt.Variable(np.int64(0))

    def step(x):
        loss, gradient = mlrt.value_and_grad(lambda w: np.tanh(x @ w).var())(weights.read())
        weights.assign_sub(gradient)
        steps.assign_add(1)
        return loss

    host = mlrt.function(step)
    wanted = [host(X) for _ in range(3)], weights.read()
    weights.assign(W)
    placed = host.with_options(device=DEVICE)
    assert_close(np.array([placed(X) for _ in range(3)]), np.array(wanted[0]))
    assert len(traffic.launches) == 3 and traffic.uploads.count(W.shape) == 1
    assert W.shape not in traffic.downloads
    assert_close(weights.read(), wanted[1])
    assert_close(pickle.loads(pickle.dumps(weights)).read(), wanted[1])
    placed(X), host(X), placed(X), placed.with_options(device=DEVICES[2])(X)
    assert steps.read() == 10
    weights.assign(W)
    assert_close(placed(X), wanted[0][0])


@pytest.mark.parametrize("writer", ["assign", "program", "checkpoint"])
def test_a_write_on_the_host_frees_the_variable_on_the_device(writer):
    state = mlrt.Variable(W)
    cell, step = cell_of(state), mlrt.function(lambda x: state.assign_add(x).sum())
    step(W), step.with_options(device=DEVICE)(W)
    on_device = weakref.ref(cell.in_place())
    if writer == "checkpoint":
        cells.swap_all({cell: cell.admit(W * 4)})
    else:
        state.assign(W * 4) if writer == "assign" else step(W)
    gc.collect()
    assert on_device() is None
    assert_close(state.read(), W * 4)


def test_the_transfers_for_a_checkpoint_hold_up_no_write(monkeypatch):
    state, other = mlrt.Variable(W), mlrt.Variable(np.int64(0))
    mlrt.function(lambda x: state.assign(x * 2)).with_options(device=DEVICE)(W)
    download, seen = devices.XlaDevice.download, []

    def download_beside_a_write(device, array):
        writer = threading.Thread(target=other.assign, args=[np.int64(1)])
        writer.start()
        writer.join(10)
        seen.append(int(other.read()))
        return download(device, array)

    monkeypatch.setattr(devices.XlaDevice, "download", download_beside_a_write)
    values = cells.read_all({"state": cell_of(state), "other": cell_of(other)})
    assert seen == [1] and values["other"] == 0
    assert_close(values["state"], W * 2)


@pytest.mark.parametrize("updater", ["variable", "program"])
def test_an_update_that_a_device_overtakes_transfers_nothing_under_the_lock(monkeypatch, updater):
    state = mlrt.Variable(W)
    double = mlrt.function(lambda: state.assign(state * 2)).with_options(device=DEVICE)
    download, admit, was_locked = devices.XlaDevice.download, cells.Cell.admit, []

    def overtaken_once(cell, value):
        monkeypatch.setattr(cells.Cell, "admit", admit)
        double()
        return admit(cell, value)

    def recording_download(device, array):
        was_locked.append(cells._swap_lock._is_owned())
        return download(device, array)

    monkeypatch.setenv("MLRT_NATIVE", "0")
    add = mlrt.trace(state.assign_add, W) if updater == "program" else state.assign_add
    monkeypatch.setattr(devices.XlaDevice, "download", recording_download)
    monkeypatch.setattr(cells.Cell, "admit", overtaken_once)
    add(W)
    assert was_locked == [False]
    assert_close(state.read(), W * 3)


async def test_a_call_on_the_host_fetches_a_large_variable_off_the_loop(monkeypatch):
    state = mlrt.Variable(np.zeros(1 << 16, "f4"))
    step = mlrt.function(lambda: state.assign(state + 1)).with_options(device=DEVICE)
    readers = [mlrt.function(lambda: state[0] + 0), mlrt.function(state.read)]
    download, threads = devices.XlaDevice.download, []
    monkeypatch.setattr(devices.by_name()[DEVICE], "shares_host_memory", False)
    monkeypatch.setattr(
        devices.XlaDevice,
        "download",
        lambda *x: threads.append(threading.get_ident()) or download(*x),
    )
    for count, read in enumerate(readers * 2, start=1):
        await step.run()
        assert state.shape == (1 << 16,)
        assert (await read.run() == count).all()
    assert len(threads) == 4 and threading.get_ident() not in threads


async def test_concurrent_updates_are_atomic():
    total = mlrt.Variable(np.zeros(100, "i8"))
    add = mlrt.function(lambda x: total.assign_add(x)[0])
    forms = [add, *(add.with_options(device=device) for device in DEVICES[:2])]
    async with trio.open_nursery() as nursery:
        for index in range(60):
            nursery.start_soon(forms[index % 3].run, np.ones(100, "i8"))
    assert total.read().tolist() == [60] * 100


def test_a_failed_launch_writes_nothing_and_a_variable_owns_its_value():
    state = mlrt.Variable(np.zeros(1 << 12, "f4"))
    store = mlrt.function(lambda x, i: (state.assign(x), x[i])[1]).with_options(device=DEVICE)
    memory = np.ones(1 << 13, "f4")
    x = memory[-memory.ctypes.data % 64 // 4 :][: 1 << 12]  # XLA borrows what is so aligned.
    with pytest.raises(mlrt.KernelError):
        store(x, np.int64(1 << 12))
    assert not state.read().any()
    store(x, np.int64(0))
    x[:] = 2
    assert (state.read() == 1).all()


def test_device_tensors_come_in_without_a_copy_and_stay(traffic):
    placed, handle = place(layer, keep_on_device=True), devices.by_name()[DEVICE].handle
    placed(X)
    traffic.clear()
    x = jax.device_put(X, handle)
    y = placed(placed(x)["output_0"])["output_0"]
    z = mlrt.function(lambda pair: pair[0] + pair[1]).with_options(device=DEVICE)((x, y))
    assert isinstance(y, jax.Array) and y.devices() == {handle}
    assert traffic.uploads == traffic.moves == [] and traffic.downloads == [X.shape]
    assert_close(z, X + layer(layer(X)))
    assert place(layer, device=DEVICES[2])(y) and traffic.moves == [X.shape]
    with pytest.raises(mlrt.InputError, match="expected tensor<.x16xf32"):
        placed(jax.device_put(X.T, handle))
    x.delete()
    with pytest.raises(mlrt.InputError, match="deleted"):
        placed(x)


@pytest.mark.parametrize("timeout", [None, 60])
def test_kept_results_share_memory_with_nothing(timeout):
    state = mlrt.Variable(np.int64([2**40]))

    def outputs(x):
        return x, (y := x + 1), y, state.assign_add(1), np.int64([7])

    kept = mlrt.function(outputs).with_options(device=DEVICE, keep_on_device=True, timeout=timeout)
    x = jax.device_put(np.int32([1]), devices.by_name()[DEVICE].handle)
    for count in (1, 2):
        values = []
        for result in kept(x):
            values.append(jax.device_get(result).item())
            result.delete()
        assert values == [1, 2, 2, 2**40 + count, 7]


@pytest.mark.parametrize("timeout", [None, 60])
def test_a_download_from_a_gpu_is_the_output_unless_something_else_holds_it(monkeypatch, timeout):
    downloads = {}

    def download_as_from_a_gpu(device, array):
        _, host = downloads.setdefault(id(array), (array, np.array(array)))
        host.flags.writeable = False
        return host

    monkeypatch.setattr(devices.XlaDevice, "download", download_as_from_a_gpu)
    state = mlrt.Variable(X)
    placed = place(lambda x: (y := layer(x), y, state.assign_add(1)), timeout=timeout)
    for count in (1, 2):
        first, second, stored = placed(X).values()
        is_download = [any(x is y for _, y in downloads.values()) for x in (first, second, stored)]
        assert is_download == [True, False, False]
        first[:] = stored[:] = 0
        assert_close(second, layer(X))
        assert_close(state.read(), X + count)


class GpuTensor:
    """Passes for a PyTorch tensor on a GPU, until JAX asks where it is."""

    def __init__(self, array):
        self._array, self._devices = array, [(2, 0)]

    def __dlpack_device__(self):
        return self._devices.pop() if self._devices else self._array.__dlpack_device__()

    def __dlpack__(self, **options):
        return self._array.__dlpack__(**options)

    def contiguous(self):
        self._array = np.ascontiguousarray(self._array)
        return self

    resolve_conj = resolve_neg = lambda self: self


def test_tensors_of_other_libraries_come_in_with_any_strides_and_64_bits():
    numbers = np.arange(12).reshape(3, 4) << 40
    placed = place(lambda x: x + 1, mlrt.TensorSpec((None, None), "int64"))
    for array in (numbers, numbers.T, numbers[:, ::2]):
        assert placed(GpuTensor(array))["output_0"].tolist() == (array + 1).tolist()


@pytest.mark.parametrize("keeps", [False, True])
async def test_running_out_of_memory_for_an_output_is_a_kernel_error(monkeypatch, keeps):
    def exhausted(*_):
        raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED")

    placed = place(lambda x: (y := layer(x), y, x[x > 0]), keep_on_device=keeps)
    monkeypatch.setattr(devices.XlaDevice, "duplicate" if keeps else "download", exhausted)
    async with mlrt.open_runtime() as runtime:
        with pytest.raises(mlrt.KernelError, match="RESOURCE_EXHAUSTED"):
            await runtime.run(placed, X)
        with pytest.raises(mlrt.KernelError, match="RESOURCE_EXHAUSTED"):
            await runtime.start(placed, X)["output_0"]


async def test_a_started_call_goes_on_after_its_caller_deletes_an_output():
    kept = place(lambda x, y: (h := layer(x), h + y), X, X, keep_on_device=True)
    promise, future = mlrt.promise()
    async with mlrt.open_runtime() as runtime:
        outputs = runtime.start(kept, X, future)
        (await outputs["output_0"]).delete()
        promise.set(X)
        assert_close(jax.device_get(await outputs["output_1"]), layer(X) + X)


async def test_started_calls_chain_on_the_device(traffic):
    kept = place(lambda x: (layer(x), x + 1), keep_on_device=True)
    async with mlrt.open_runtime() as runtime:
        first = runtime.start(kept, X)["output_0"]
        second = runtime.start(kept.with_options(keep_on_device=False), first)
        assert_close(await second["output_0"], layer(layer(X)))
        assert isinstance(await first, jax.Array)
    assert traffic.uploads == [W.shape, X.shape] and traffic.downloads == [X.shape] * 2


async def test_a_started_call_gives_an_output_before_an_input_that_it_does_not_need():
    promise, future = mlrt.promise()
    async with mlrt.open_runtime() as runtime:
        outputs = runtime.start(place(lambda x, y: (layer(x), x + y), X, X), X, future)
        promise.set(await outputs["output_0"])
        assert_close(await outputs["output_1"], X + layer(X))


def test_one_pipeline_spans_devices_and_saves_without_them(traffic, tmp_path):
    first, second = (
        place(layer, device=DEVICES[2]),
        mlrt.function(layer).with_options(device=DEVICE),
    )
    pipeline = mlrt.trace(lambda x: second(first(x)["output_0"]) + 1, ROWS)
    assert_close(pipeline(X)["output_0"], layer(layer(X)) + 1)
    assert traffic.compiled == [DEVICES[2], DEVICE]
    assert traffic.moves == traffic.downloads == [X.shape]
    assert "xla" not in pipeline.text()
    traffic.clear()
    for source in (pipeline, first):
        source.save(tmp_path / "saved.mlrt")
        assert_close(mlrt.load(tmp_path / "saved.mlrt")(X)["output_0"], source(X)["output_0"])
    assert len(traffic.launches) == 3
    with pytest.raises(mlrt.InputError, match="check_numerics does not work on a device"):
        pipeline.with_options(check_numerics=True)(X)


def test_the_host_reads_the_size_of_a_tensor_without_fetching_it(traffic):
    doubled = place(lambda x: np.repeat(x, 2, 0)[::3])
    count = mlrt.trace(lambda x: np.arange(doubled(x)["output_0"].shape[0], like=x), ROWS)
    assert count(X)["output_0"].tolist() == [0, 1, 2, 3] and traffic.downloads == []


def test_a_part_can_be_kept_on_the_cpu():
    on_host = mlrt.function(layer).with_options(device="cpu")
    regions = place(lambda x: on_host(x * 2)).explain().regions
    assert [region.ops for region in regions if region.backend == "xla"] == [("np.multiply",)]


def test_a_gradient_runs_where_its_function_does(traffic):
    loss = mlrt.trace(lambda x: layer(x).sum(), ROWS)
    gradient = lambda f: mlrt.grad(lambda x: f(x)["output_0"])(X)  # noqa: E731
    assert_close(gradient(loss.with_options(device=DEVICE)), gradient(loss))
    assert traffic.compiled == [DEVICE]


def test_the_gradient_of_a_loop_keeps_its_residuals_on_the_device(traffic):
    gradient = mlrt.grad(lambda x, trips: repeat(lambda i, y: layer(y), x, trips).sum())
    assert_close(gradient.with_options(device=DEVICE)(X, np.int64(4)), gradient(X, np.int64(4)))
    assert traffic.downloads.count(X.shape) == 1


def test_replicas_run_on_their_own_devices(traffic):
    def total(replicas):
        def share(x):
            return replicas.all_reduce(mlrt.grad(lambda w: np.tanh(x @ w).sum())(W))

        return replicas.unpack(replicas.run(share, replicas.split(floats(12, 16))))

    got = total(mlrt.Replicas(3, devices=DEVICES[1:]))
    assert_close(np.array(got), np.array(total(mlrt.Replicas(3))))
    assert set(traffic.compiled) == set(DEVICES[1:]) and W.shape in traffic.moves
    with pytest.raises(mlrt.InputError, match="one for each replica"):
        mlrt.Replicas(2, devices=DEVICES)


def test_given_sizes_compile_and_wrong_shapes_fail_at_their_op(traffic):
    placed = place(lambda x, n: x.reshape(n, -1).sum(1), ROWS, np.int64(1))
    for count in (2, 4, 2):
        assert_close(placed(X, count)["output_0"], X.reshape(count, -1).sum(1))
    assert len(traffic.compiled) == 2
    with pytest.raises(mlrt.KernelError, match="test_placement.py.*np.reshape failed"):
        placed(X, 7)


def test_warm_up_compiles_those_shapes_and_the_cache_is_bounded(traffic, monkeypatch, caplog):
    monkeypatch.setattr(device_runner, "MAX_EXECUTABLES", 2)
    monkeypatch.setattr(device_runner, "_COMPILATIONS_BEFORE_WARNING", 2)
    placed = place(layer)
    placed.warm_up(shapes=[{"n": 1}, {"n": 2}])
    assert len(traffic.compiled) == 2 and not traffic.launches
    with caplog.at_level(logging.WARNING, "mlrt"):
        for rows, compilations in [(1, 2), (2, 2), (3, 3), (1, 4), (4, 5)]:
            placed(X[:rows])
            assert len(traffic.compiled) == compilations
    assert len(caplog.messages) == 1 and "pad the inputs" in caplog.text


def test_executables_are_kept_on_disk(monkeypatch, tmp_path):
    monkeypatch.setenv("MLRT_CACHE_DIR", str(tmp_path))
    place(layer)(X)
    with monkeypatch.context() as patch:
        patch.delattr(jax.stages.Lowered, "compile")
        assert_close(place(layer)(X)["output_0"], layer(X))
    (stored,) = tmp_path.glob("xla/*")
    stored.write_bytes(b"damaged")
    assert_close(place(layer)(X)["output_0"], layer(X))


def test_jax_settings_neither_matter_nor_change(monkeypatch):
    monkeypatch.setenv("MLRT_CODE_CACHE", "0")
    texts, compile = [], jax.stages.Lowered.compile
    spy = lambda lowered, *x: texts.append(lowered.as_text()) or compile(lowered, *x)  # noqa: E731
    monkeypatch.setattr(jax.stages.Lowered, "compile", spy)

    def function(x, n):
        image = mlrt.nn.conv(x[None, None], W[None, None, :2])
        return np.log(layer(x)) + n.astype("f4"), n * 2**40, image

    with (
        jax.default_matmul_precision("bfloat16"),
        jax.numpy_rank_promotion("raise"),
        jax.numpy_dtype_promotion("strict"),
        jax.debug_nans(True),
    ):
        before, placed = dict(jax.config.values), place(function, X, np.int64([3]))
        placed.warm_up()
        assert placed(X, [3])["output_1"].tolist() == [3 * 2**40]
        assert jax.config.values == before and not jax.config.jax_enable_x64
    heavy = [x for x in texts[0].splitlines() if "dot_general" in x or ".convolution" in x]
    assert len(heavy) == 2 and all("HIGHEST" in line for line in heavy)


def test_what_cannot_be_placed_is_refused():
    source = mlrt.trace(layer, X)
    with pytest.raises(mlrt.InputError, match="check_numerics does not work on a device"):
        source.with_options(device=DEVICE).with_options(check_numerics=True)
    with pytest.raises(mlrt.InputError, match="XLA plans the memory"):
        mlrt.fit_memory(source.with_options(device=DEVICE), "1GB")
    sums = lambda x: [y.max(0) for y in [np.cumsum(x + n, axis=0) for n in range(8)]]  # noqa: E731
    fitted, _ = mlrt.fit_memory(mlrt.trace(sums, mlrt.TensorSpec((4096, 64), "float32")), "4MB")
    with pytest.raises(mlrt.ProgramError, match="fitted to a memory budget"):
        fitted.with_options(device=DEVICE)


def test_cost_says_what_it_cannot_know_and_a_profile_measures_it(tmp_path):
    placed = place(layer)
    assert "speed of a device is not known" in " ".join(str(mlrt.cost(placed)).split())
    assert 0.005 < mlrt.cost(placed, times={"xla.launch": "5ms"}).predicted_s < 0.007
    with mlrt.profile() as profile:
        for _ in range(3):
            placed(X)
    for name in ("xla.compile", "xla.to_device", "xla.launch", "xla.to_host"):
        assert name in str(profile)
    assert "There is no prediction" not in str(profile)
