"""Skipping masked positions, on small encoders that are traced from NumPy."""

import re

import numpy as np
import pytest
import trio
import trio.testing

import mlrt
import mlrt.nn
from mlrt.api.program import module_of
from mlrt.execution import mask_runner, plan_cache
from mlrt.ir.interpreter import interpret
from mlrt.plan.masks import groups
from mlrt.plan.masks.body import Slicing
from tests.helpers import assert_same, floats, gather

ROWS, LENGTH, WIDTH, HEADS, HIDDEN, WORDS = 8, 64, 64, 4, 3072, 50
LOWEST = np.finfo(np.float32).min
WORD_TABLE, POSITION_TABLE = floats(WORDS, WIDTH), floats(LENGTH + 1, WIDTH, seed=1)
RELATIVE_BIAS = floats(2 * LENGTH, HEADS, seed=2)
SHAPES = [(WIDTH, WIDTH)] * 3 + [(WIDTH, HIDDEN), (HIDDEN, WIDTH)]
LAYERS = [
    [floats(*shape, seed=10 * layer + i) / shape[0] ** 0.5 for i, shape in enumerate(SHAPES)]
    for layer in (1, 2)
]
IDS = np.random.default_rng(0).integers(1, WORDS, (ROWS, LENGTH))
LENGTHS = np.array([64, 9, 30, 17, 5, 41, 22, 12])
RIGHT = (np.arange(LENGTH) < LENGTHS[:, None]).astype(np.int64)
MASKS = {
    "right": RIGHT,
    "left": RIGHT[:, ::-1],
    "holes": (np.random.default_rng(1).random((ROWS, LENGTH)) < 0.3).astype(np.int64),
    "empty row": RIGHT * (np.arange(ROWS) != 2)[:, None],
    "other values": RIGHT * np.random.default_rng(2).integers(-1, 3, (ROWS, LENGTH)),
}
SPEC = mlrt.TensorSpec(("rows", "length"), "int64")


def look_up(table, indices):
    return np.asarray(table, like=indices)[indices]


def norm(x):
    centred = x - x.mean(-1, keepdims=True)
    return centred / np.sqrt((centred * centred).mean(-1, keepdims=True) + 1e-5)


def softmax(x):
    powers = np.exp(x - x.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)


def additive(drop):
    return lambda scores, mask: scores + (1 - mask[:, None, None].astype(np.float32)) * drop


def filled(value):
    return lambda scores, mask: np.where(mask[:, None, None] == 0, np.float32(value), scores)


def on_both_axes(value):
    def apply(scores, mask):
        both = mask[:, None, :, None] * mask[:, None, None]
        return np.where(both != 0, scores, np.float32(value))

    return apply


def causal(scores, mask):
    at = np.arange(mask.shape[1], like=mask)
    is_open = (at[:, None] >= at) & (mask[:, None, None] != 0)
    return scores + np.where(is_open, np.float32(0), LOWEST)


def relative(scores, mask):
    at = np.arange(mask.shape[1], like=mask)
    bias = look_up(RELATIVE_BIAS, at[:, None] - at + LENGTH).transpose(2, 0, 1)
    return scores + additive(LOWEST)(bias, mask)


def embed(ids, mask):
    positions = look_up(POSITION_TABLE, np.arange(ids.shape[1], like=ids))
    return look_up(WORD_TABLE, ids) + positions


def embed_by_count(ids, mask):
    positions = look_up(POSITION_TABLE, np.cumsum(mask != 0, 1))
    return look_up(WORD_TABLE, ids) + positions


def encode(x, mask, masking, sharpness=1 / 4, normalize=softmax):
    rows, length = mask.shape
    for *projections, up, down in LAYERS:
        x = norm(x)
        q, k, v = (
            (x @ w).reshape(rows, length, HEADS, -1).transpose(0, 2, 1, 3) for w in projections
        )
        weights = normalize(masking(q @ k.transpose(0, 1, 3, 2) * sharpness, mask))
        x = x + (weights @ v).transpose(0, 2, 1, 3).reshape(rows, length, WIDTH)
        x = x + (np.maximum(norm(x).reshape(-1, WIDTH) @ up, 0) @ down).reshape(x.shape)
    return x


def first(x, mask):
    return x[:, 0]


def last(x, mask):
    return x[:, -1]


def last_open(x, mask):
    rows, length = mask.shape
    at = np.argmax((mask != 0) * np.arange(length, like=mask), 1)
    by_row = x[np.arange(rows, like=mask), at]
    by_offset = np.take(x.reshape(-1, WIDTH), np.arange(rows, like=mask) * length + at, 0)
    return by_row, by_offset, np.take_along_axis(x, at[:, None, None] - length, 1)


def mean(x, mask):
    weights = mask[..., None].astype(np.float32)
    return (x * weights).sum(1) / np.maximum(weights.sum(1), 1e-9)


def model(masking=None, head=first, embedding=embed, examples=(SPEC, SPEC), **options):
    def main(a, b):
        return head(encode(embedding(a, b), b, masking or additive(LOWEST), **options), b)

    return mlrt.trace(main, *examples)


@pytest.fixture(scope="module")
def classifier():
    return model()


@pytest.fixture
def computed(monkeypatch):
    """A list with the number of positions that each call which skipped some computed."""
    counts, run_groups = [], mask_runner._run_groups

    def spy(plan, selection, *others):
        outputs = yield from run_groups(plan, selection, *others)
        counts.append(sum(group.positions.size for group in selection.groups))
        return outputs

    monkeypatch.setattr(mask_runner, "_run_groups", spy)
    return counts


def check(program, *inputs):
    got = list(program.run_sync(*inputs).values())
    assert_same(got, interpret(module_of(program), "main", inputs), 2e-4)
    return got


def verdict(program, *inputs):
    shapes = {name: x.shape for name, x in zip(program.input_names, inputs, strict=True)}
    (found,) = program.explain(shapes=shapes).to_dict()["masks"]
    return found


SKIPPING = {
    "additive": {},
    "-10000 with small scores": {"masking": additive(-1e4)},
    "-inf and the last position": {"masking": filled(-np.inf), "head": last},
    "mean, with counted positions": {"head": mean, "embedding": embed_by_count},
    "masked queries": {"masking": on_both_axes(-1e9), "head": mean},
    "causal": {"masking": causal, "head": last},
    "relative bias": {"masking": relative},
    "fixed shapes": {"examples": (IDS, RIGHT), "head": mean},
    "masked output": {"head": lambda x, mask: np.where(mask[..., None] != 0, x, 0)},
    "maximum": {"head": lambda x, mask: np.where(mask[..., None] != 0, x, -np.inf).max(1)},
    "position from the data": {"head": last_open},
    "uses the length": {
        "head": lambda x, mask: (x[:, :2] / x.shape[1], mask.sum(1), x[:, 0] - x[:, 0].mean(0)),
        "masking": filled(LOWEST),
    },
}


@pytest.mark.parametrize("options", SKIPPING.values(), ids=SKIPPING)
def test_any_mask_gives_the_interpreters_answer(options, computed):
    program = model(**options)
    assert verdict(program, IDS, RIGHT)["inputs"] == ["b"]
    for mask in MASKS.values():
        check(program, IDS, mask)
    computed.clear()
    check(program, IDS, RIGHT[:, ::-1] * (np.arange(LENGTH) >= LENGTH // 2))
    assert computed[0] < 0.6 * IDS.size


@pytest.mark.parametrize("name", ["right", "left", "holes"])
def test_little_more_than_the_open_positions_is_computed(classifier, computed, name):
    check(classifier, IDS, MASKS[name])
    assert MASKS[name].sum() <= computed[0] < 1.4 * MASKS[name].sum()


def test_full_masks_and_small_calls_run_whole(classifier, computed):
    check(classifier, IDS, np.ones_like(IDS))
    check(classifier, IDS[1:3, :16], RIGHT[1:3, :16])
    assert not computed
    assert "too little work" in verdict(classifier, IDS[:2, :16], RIGHT[:2, :16])["reason"]


SCALE = mlrt.Variable(np.float32(2))
REFUSED = {
    "a value for every position": {"head": lambda x, mask: x},
    "counts every position": {"head": lambda x, mask: x.mean(1)},
    "np.sum at .* no mask excludes": {"head": lambda x, mask: x.sum(1)},
    "np.max at .* no mask excludes": {"masking": lambda scores, mask: scores, "head": mean},
    "reads across positions": {"head": lambda x, mask: np.cumsum(x, 1)[:, -1]},
    "lowers scores by 10000": {"masking": additive(-1e4), "sharpness": 1e3},
    "lowers scores by 5,": {"masking": additive(-5)},
    "values that may change": {"embedding": lambda ids, mask: embed(ids, mask) * SCALE},
    "np.log at .* has no bound": {"head": lambda x, mask: mean(np.log(x + 4), mask)},
}


@pytest.mark.parametrize(("reason", "options"), REFUSED.items(), ids=REFUSED)
def test_explain_says_why_masked_positions_count(reason, options, computed):
    program = model(**options)
    found = verdict(program, IDS, RIGHT)
    assert not found["skips"]
    assert re.search(reason, found["reason"])
    program.run_sync(IDS, RIGHT)
    assert not computed


def test_explain_prints_a_section_only_for_a_program_with_a_mask(classifier):
    shapes = {"rows": ROWS, "length": LENGTH}
    assert "skips the positions that are masked by b" in str(classifier.explain(shapes=shapes))
    unmasked = model(masking=lambda scores, mask: scores)
    assert "Masks" not in str(unmasked.explain(shapes=shapes))


def test_masked_queries_that_give_nan_still_do(computed):
    (result,) = check(model(on_both_axes(-np.inf)), IDS, RIGHT)
    assert np.isnan(result[1:]).all()
    assert not np.isnan(result[0]).any()


def test_weights_that_are_guarded_against_nan_let_left_padding_be_skipped(computed):
    def guarded(scores):
        weights = mlrt.nn.softmax(scores)
        return np.where(np.isnan(weights), np.float32(0), weights)

    check(model(on_both_axes(-np.inf), last, normalize=guarded), IDS, MASKS["left"])
    assert computed


def test_positions_of_other_rows_are_read_from_the_whole_batch(computed):
    program = model(head=lambda x, mask: x[mask.sum(1) % ROWS, mask.sum(1) - 1])
    check(program, IDS, RIGHT)
    assert not computed


def test_an_id_out_of_range_at_a_masked_position_is_an_error(classifier):
    ids = IDS.copy()
    ids[1, -1] = WORDS
    with pytest.raises(mlrt.KernelError, match="out of bounds"):
        classifier.run_sync(ids, RIGHT)


def test_float_inputs_that_are_not_finite_at_a_masked_position_reach_the_output(computed):
    vectors = mlrt.TensorSpec(("rows", "length", WIDTH), "float32")
    program = model(embedding=lambda x, mask: x, examples=(vectors, SPEC))
    x = floats(ROWS, LENGTH, WIDTH)
    check(program, x, RIGHT)
    assert len(computed) == 1
    for value in (np.nan, np.inf):
        x[1, -1, 3] = value
        assert np.isnan(check(program, x, RIGHT)[0][1]).all()


def test_a_mask_may_come_from_the_ids_of_one_unbatched_row(computed):
    up, down = LAYERS[0][3:]

    def main(ids):
        hidden = np.tanh(look_up(WORD_TABLE, ids) @ up) @ down
        return (ids != 0).astype(np.float32) @ hidden

    ids = np.tile(IDS * MASKS["holes"], 2).ravel()
    check(mlrt.trace(main, mlrt.TensorSpec(("length",), "int64")), ids)
    assert computed == [np.count_nonzero(ids)]


def test_a_sum_over_pairs_of_positions_keeps_every_open_pair(computed):
    up, down = LAYERS[0][3:]

    def main(ids, mask):
        x = np.tanh(look_up(WORD_TABLE, ids) @ up) @ down
        pairs = (mask[:, :, None] * mask[:, None]).astype(np.float32)
        return (np.tanh(x @ x.transpose(0, 2, 1)) * pairs).sum(2).sum(1) / LENGTH

    check(mlrt.trace(main, SPEC, SPEC), np.tile(IDS, (2, 1)), np.tile(RIGHT, (2, 1)))
    assert computed


def test_sparse_features_are_not_taken_for_a_mask():
    up, down = LAYERS[0][3:]
    program = mlrt.trace(
        lambda x: np.tanh(x.astype(np.float32) @ up) @ down, np.tile(IDS, (128, 1))
    )
    assert not program.explain().to_dict()["masks"]


def test_pooling_around_a_saved_encoder_skips(tmp_path, computed):
    model(head=lambda x, mask: x).save(tmp_path / "encoder.mlrt")
    encoder = mlrt.load(tmp_path / "encoder.mlrt")

    def main(ids, mask):
        return mean(*encoder.run_sync(ids, mask).values(), mask)

    mlrt.trace(main, SPEC, SPEC).save(tmp_path / "pooled.mlrt")
    check(mlrt.load(tmp_path / "pooled.mlrt"), IDS, RIGHT)
    assert computed


def pipeline(mask, head=mean):
    """A model between two kernels, the first of which pads as a tokenizer would."""
    tokenize = mlrt.kernel("app.tokenize", results=[SPEC, SPEC])(lambda ids: (ids, mask))
    store = mlrt.kernel("app.store", results=[mlrt.TensorSpec(None, "float32")])(lambda x: x)

    def main(ids):
        ids, mask = tokenize(ids)
        pooled = head(encode(embed(ids, mask), mask, additive(LOWEST)), mask)
        return store(pooled), pooled * 2, mask.sum(1)

    return mlrt.trace(main, SPEC)


@pytest.mark.parametrize("name", MASKS)
def test_a_model_between_kernels_skips(name, computed):
    check(program := pipeline(MASKS[name]), IDS)
    assert computed or name == "empty row"
    assert verdict(program, IDS)["inputs"] == ["app.tokenize[1]"]


async def test_a_model_between_kernels_skips_when_started_and_when_profiled(computed):
    want = check(program := pipeline(RIGHT, first), IDS)
    with mlrt.profile() as profile:
        assert_same(list((await program.run(IDS)).values()), want)
    assert profile.to_dict()["masked_share"] > 0
    async with mlrt.open_runtime() as runtime:
        assert_same([await x for x in runtime.start(program, IDS).values()], want, 2e-4)
    assert len(computed) == 3


def test_a_kernel_that_reads_every_position_gets_them_all(computed):
    check(program := pipeline(RIGHT, lambda x, mask: x), IDS)
    assert not computed and "every position" in verdict(program, IDS)["reason"]


def test_the_bits_do_not_depend_on_the_workers_or_on_a_profile(classifier, computed):
    async def run(workers):
        async with mlrt.open_runtime(workers):
            return list((await classifier.run(IDS, RIGHT)).values())

    alone = trio.run(run, 1)
    assert_same(trio.run(run, 3), alone)
    with mlrt.profile() as profile:
        assert_same(trio.run(run, 2), alone)
    assert "matmul" in str(profile)
    assert 0 < profile.to_dict()["masked_share"] <= 1 - RIGHT.mean()
    assert len(computed) > 2
    assert len(set(computed)) == 1


def test_a_call_after_warm_up_plans_nothing(monkeypatch, computed):
    program = model()
    program.warm_up(shapes=[{"rows": ROWS, "length": LENGTH}])
    monkeypatch.delattr(plan_cache.PlanCache, "_plan")
    check(program, IDS, RIGHT)
    assert computed


def test_batched_requests_skip(classifier, computed):
    requests = [(IDS, MASKS["right"]), (IDS, MASKS["left"])]
    answers = trio.run(gather, classifier.batched(max_batch_size=16), requests)
    assert computed
    for answer, request in zip(answers, requests, strict=True):
        assert_same(list(answer.values()), check(classifier, *request), 2e-4)


def test_a_call_that_is_cancelled_runs_no_more_groups(classifier, monkeypatch):
    scattered, scatter = [], Slicing.scatter

    async def main():
        token = trio.lowlevel.current_trio_token()
        with trio.CancelScope() as scope:

            async def cancel():
                scope.cancel()
                await trio.testing.wait_all_tasks_blocked()

            def spy(*arguments):
                scattered.append(scatter(*arguments))
                trio.from_thread.run(cancel, trio_token=token)

            monkeypatch.setattr(Slicing, "scatter", spy)
            await classifier.run(IDS, RIGHT)
        assert scope.cancelled_caught

    trio.run(main)
    assert len(scattered) == 1


@pytest.mark.parametrize("shares_positions", [False, True])
def test_groups_cover_every_needed_position_once(shares_positions):
    needed = MASKS["holes"] * RIGHT != 0
    costs = groups.Costs(row_ns=float, group_ns=5)
    covered = np.zeros(needed.shape, int)
    for rows, positions in groups.form_groups(needed, costs, shares_positions):
        np.add.at(covered, (rows[:, None], positions), 1)
        assert (np.diff(positions) > 0).all()
        assert not shares_positions or (positions == positions[0]).all()
    assert covered.max() == 1
    assert covered[needed].all()
