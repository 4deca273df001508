"""The operators of `ai.onnx.ml` other than trees and maps, against onnxruntime."""

import functools
import inspect
from pathlib import Path

import numpy as np
import pytest
from onnx import defs, numpy_helper

import mlrt
from mlrt.api.program import module_of
from mlrt.frontends.onnx.operator_resolution import builtin_definition
from mlrt_ops.kernels import KERNELS
from tests.frontends.onnx.builders import load
from tests.frontends.onnx.ml_builders import TRANSFORMS, check_with_onnxruntime, ml_model, ml_node
from tests.helpers import floats

X = floats(6, 3)
GAPS = np.float32([[np.nan, 1, 0], [2, np.nan, -0.0], [-1, -2, -3], [0, 0, 0]])
IDS = np.int64([[3, 1, 7], [40, -1, 3]])
WORDS = np.array([["b", "é"], ["", "zz"]], object)
TEXTS = np.array(["The cat, the hat.", "", "a déjà\nvu  x"], object)
MICROSOFT = {"domain": "com.microsoft"}
TOKENS = {**MICROSOFT, "mark": 0, "mincharnum": 1, "pad_value": "#"}
NGRAMS = {"mode": "TF", "min_gram_length": 1, "max_gram_length": 2, "max_skip_count": 0}
NGRAMS |= {"pool_int64s": [3, 40, 3, 1], "ngram_counts": [0, 2]}


def numbers(count, seed=1):
    return floats(count, seed=seed).tolist()


def tensor(values, dtype):
    return numpy_helper.from_array(np.array(values, dtype))


def case(name, x, version=3, **attributes):
    return pytest.param(name, x, version, attributes, id=name)


@pytest.mark.parametrize(
    ("name", "x", "version", "attributes"),
    [
        case("Binarizer", X, threshold=0.25),
        case("Scaler", X, offset=numbers(3), scale=numbers(3, 2)),
        case("Scaler", IDS, offset=[1.5], scale=[2.0]),
        case("Scaler", X.astype("f8")[0], offset=numbers(3), scale=numbers(3, 2)),
        case("Imputer", GAPS, imputed_value_floats=numbers(3), replaced_value_float=np.nan),
        case("Imputer", GAPS, imputed_value_floats=[9.0]),
        case("Imputer", IDS, imputed_value_int64s=[5, 6, 2**60 + 1], replaced_value_int64=3),
        *(case("Normalizer", np.nan_to_num(GAPS), norm=norm) for norm in ("MAX", "L1", "L2")),
        case("Normalizer", IDS[0], norm="L2"),
        case("CategoryMapper", WORDS, cats_strings=["é", "b"], cats_int64s=[4, 9]),
        case("CategoryMapper", IDS, cats_strings=["a", "b"], cats_int64s=[7, 3]),
        case("LabelEncoder", WORDS, 1, classes_strings=["é", "b"], default_int64=8),
        case("LabelEncoder", IDS, 1, classes_strings=["é", "b"], default_string="?"),
        case("LabelEncoder", WORDS, keys_strings=["", "b"], values_floats=[0.5, 2.0]),
        case("LabelEncoder", WORDS, keys_strings=["", "b"], values_strings=["x", "y"]),
        case("LabelEncoder", IDS, keys_int64s=[3, 1, 3], values_int64s=[5, 6, 7]),
        case("LabelEncoder", WORDS, 4, keys_strings=["b", "b"], values_int64s=[5, 6]),
        case("LabelEncoder", IDS, keys_int64s=range(30, 0, -3), values_floats=numbers(10)),
        case("LabelEncoder", GAPS, 4, keys_floats=[np.nan, 0.0, 2.0], values_int64s=[5, 6, 7]),
        case("LabelEncoder", GAPS, 4, keys_floats=[np.nan, *np.r_[:9.0]], values_int64s=range(10)),
        case(
            "LabelEncoder",
            GAPS.astype("f8"),
            4,
            keys_tensor=tensor([1, -2], "f8"),
            values_tensor=tensor([0.1, 0.2], "f8"),
            default_tensor=tensor([7], "f8"),
        ),
        case("OneHotEncoder", WORDS, cats_strings=["é", "b", "c"]),
        case(
            "LabelEncoder",
            IDS * 10**6,
            keys_int64s=range(0, 10**7, 10**6),
            values_floats=numbers(10),
        ),
        case("OneHotEncoder", WORDS, cats_strings=["é", *map(str, range(70)), "b"]),
        case("OneHotEncoder", IDS, cats_int64s=[7, 3, 1, -1, 40], zeros=0),
        case("OneHotEncoder", IDS, cats_int64s=[7, 3]),
        case("OneHotEncoder", X * 4, cats_int64s=range(5, -6, -1)),
        case("FeatureVectorizer", IDS, inputdimensions=[2]),
        case("FeatureVectorizer", floats(2, 2, 2), inputdimensions=[6]),
        case("LinearRegressor", X, coefficients=numbers(3)),
        *(
            case("LinearRegressor", X / 9, post_transform=transform, **weights)
            for transform in TRANSFORMS
            for weights in (
                {"coefficients": numbers(3), "intercepts": [0.5]},
                {"coefficients": numbers(6), "intercepts": [0.5, 0.4], "targets": 2},
            )
        ),
        *(
            case(
                "SVMRegressor",
                X,
                coefficients=numbers(4),
                support_vectors=numbers(12, 2),
                n_supports=4,
                rho=[0.1],
                kernel_params=[0.3, 0.5, 3.0],
                kernel_type=kernel,
                one_class=one_class,
            )
            for kernel, one_class in [("LINEAR", 0), ("POLY", 0), ("SIGMOID", 0), ("RBF", 1)]
        ),
        case(
            "SVMRegressor",
            X,
            coefficients=numbers(3),
            rho=[0.1],
            kernel_params=[0.0] * 3,
            n_supports=0,
        ),
        case("Tokenizer", TEXTS, **TOKENS, tokenexp="[a-z](\\w)*"),
        case("Tokenizer", TEXTS[:, None], **TOKENS | {"mark": 1}, tokenexp="."),
        case("Tokenizer", TEXTS, **TOKENS | {"mincharnum": 2}, separators=["( )", "[.,]"]),
        case("Tokenizer", TEXTS[1:2], **TOKENS, separators=[" "]),
        *(
            case("TfIdfVectorizer", IDS, domain="", ngram_indexes=columns, **NGRAMS)
            for columns in ([4, 0, 2], [1, 0, 1])
        ),
        case("MurmurHash3", TEXTS, **MICROSOFT, seed=3),
        case("MurmurHash3", IDS.astype("i4"), **MICROSOFT, positive=0),
    ],
)
def test_one_input(name, x, version, attributes):
    model = ml_model(ml_node(name, **attributes), {"x": x}, version=version)
    check_with_onnxruntime(model, 1e-4, x=x)


@pytest.mark.parametrize("x", [X, X[0], floats(2, 2, 3), WORDS], ids=lambda x: str(x.shape))
@pytest.mark.parametrize("indices", [[0, 1], [[1], [1], [0]], 1])
def test_array_feature_extractor(x, indices):
    node, i = ml_node("ArrayFeatureExtractor", "x i"), np.array(indices)
    check_with_onnxruntime(ml_model(node, {"x": x, "i": i}), x=x, i=i)
    constant = ml_model(node, {"x": x}, initializers={"i": i}, shape_info="static")
    check_with_onnxruntime(constant, x=x)


@pytest.mark.parametrize("metric", ["sqeuclidean", "euclidean"])
def test_cdist(metric):
    feed = {"a": X, "b": floats(4, 3, seed=5)}
    model = ml_model(ml_node("CDist", "a b", metric=metric, **MICROSOFT), feed)
    check_with_onnxruntime(model, **feed)


def check_classifier(name, x, **attributes):
    model = ml_model(ml_node(name, "x", "label y", **attributes), {"x": x}, "label y")
    check_with_onnxruntime(model, 1e-4, x=x)


@pytest.mark.parametrize("transform", TRANSFORMS[:4])
@pytest.mark.parametrize(("scores", "labels"), [(1, [4, 2]), (2, [4, 2]), (3, [4, 2, 9])])
def test_linear_classifier(transform, scores, labels):
    weights = {"coefficients": numbers(3 * scores), "intercepts": numbers(scores, 2)}
    check_classifier(
        "LinearClassifier", X, classlabels_ints=labels, post_transform=transform, **weights
    )


@pytest.mark.parametrize("classes", [2, 4])
@pytest.mark.parametrize("has_probabilities", [False, True])
@pytest.mark.parametrize("transform", ["NONE", "LOGISTIC"])
def test_svm_classifier(classes, has_probabilities, transform):
    counts, pairs = [2, 1, 3, 2][:classes], classes * (classes - 1) // 2
    platt = {"prob_a": numbers(pairs, 3), "prob_b": numbers(pairs, 4)} if has_probabilities else {}
    check_classifier(
        "SVMClassifier",
        floats(30, 3),
        classlabels_strings=list("wxyz"[:classes]),
        vectors_per_class=counts,
        support_vectors=numbers(3 * sum(counts)),
        coefficients=numbers((classes - 1) * sum(counts), 2),
        rho=(floats(pairs, seed=5) / 9).tolist(),
        kernel_type="RBF",
        kernel_params=[0.3, 0.0, 0.0],
        post_transform=transform,
        **platt,
    )


@pytest.mark.parametrize("classes", [2, 3, 7])
def test_a_row_has_the_same_svm_probabilities_alone_and_in_a_batch(classes):
    pairs = np.random.default_rng(0).random((40, classes * (classes - 1) // 2), np.float32)
    pairs[:2] = [[1e-7], [np.nan]]
    couple = functools.partial(KERNELS["nn.couple_pairs"].run, classes=classes)
    np.testing.assert_array_equal(np.concatenate(list(map(couple, pairs[:, None]))), couple(pairs))


@pytest.mark.parametrize("norm", ["L1", "L2"])
@pytest.mark.parametrize("axis", [0, 1])
def test_only_an_l1_norm_along_a_softmax_is_left_out(norm, axis):
    nodes = [ml_node("Softmax", "x", "p", "", axis=axis), ml_node("Normalizer", "p", norm=norm)]
    model = ml_model(nodes, {"x": X})
    check_with_onnxruntime(model, x=X)
    assert (len(module_of(load(model)).functions["main"].ops) == 1) == ((norm, axis) == ("L1", 1))


@pytest.mark.parametrize("seed", range(12))
def test_tf_idf_of_random_vocabularies(seed):
    rng = np.random.default_rng(seed)
    alphabet = np.array(["a", "", "b", "é"], object) if seed % 2 else np.int64([0, -1, 7, 2**40])
    pools = [rng.permutation(list(np.ndindex((3,) * n)))[: rng.integers(n * 3)] for n in (1, 2, 3)]
    pools.append(np.zeros((1, 4), int))
    pool = alphabet[np.concatenate([grams.ravel() for grams in pools])].tolist()
    count, shortest = sum(map(len, pools)), int(rng.integers(1, 4))
    columns = rng.permutation(count + 2)[:count] if seed % 3 else rng.integers(3, size=count)
    attributes = {
        "pool_strings" if seed % 2 else "pool_int64s": pool,
        "ngram_counts": np.cumsum([0, *(grams.size for grams in pools[:-1])]).tolist(),
        "ngram_indexes": columns.tolist(),
        "min_gram_length": shortest,
        "max_gram_length": int(rng.integers(shortest, 5)),
        "max_skip_count": int(rng.integers(3)),
    }
    vectorizer = ml_node("TfIdfVectorizer", domain="", mode="TF", **attributes)
    for shape in [(5, 30), (40,), (9, 2)]:
        x = rng.choice(alphabet, shape)
        check_with_onnxruntime(ml_model(vectorizer, {"x": x}), x=x)


def test_strings_are_checked_in_every_call_although_their_shape_repeats():
    program = load(ml_model(ml_node("OneHotEncoder", cats_strings=["b"]), {"x": WORDS}))
    for words in (WORDS, WORDS, np.where(WORDS == "b", b"b", WORDS)):
        assert program.run_sync(words)["y"].ravel().tolist() == [1, 0, 0, 0]
    with pytest.raises(mlrt.InputError, match="holds a float"):
        program.run_sync(np.where(WORDS == "b", np.nan, WORDS))


def test_svm_classifier_without_support_vectors():
    options = {"coefficients": numbers(9), "rho": [0.5], "kernel_params": [0.0] * 3}
    check_classifier("SVMClassifier", X, classlabels_ints=[5, 6, 7], **options)


def test_rbf_distances_stay_exact_for_unscaled_features():
    vectors = floats(20, 3) * 1000
    x = vectors + floats(20, 3, seed=1) / 2
    options = {"kernel_type": "RBF", "kernel_params": [1.0, 0.0, 0.0], "n_supports": 20}
    weights = {"coefficients": numbers(20), "support_vectors": vectors.ravel().tolist()}
    node = ml_node("SVMRegressor", rho=[0.0], **options, **weights)
    check_with_onnxruntime(ml_model(node, {"x": x}), x=x)


def test_an_unknown_category_fails_the_call_unless_zeros_are_allowed():
    program = load(ml_model(ml_node("OneHotEncoder", cats_strings=["b"], zeros=0), {"x": WORDS}))
    assert program.run_sync([["b"]])["y"].tolist() == [[[1]]]
    with pytest.raises(mlrt.KernelError, match="not among the categories"):
        program.run_sync(WORDS)


@pytest.mark.parametrize(
    ("name", "attributes", "message"),
    [
        ("Scaler", {"scale": [1.0, 2.0]}, "scale has 2 values, for the features of a tensor<6x3"),
        ("LinearRegressor", {"coefficients": numbers(5), "targets": 2}, "do not make 2 rows"),
        ("LinearRegressor", {"coefficients": numbers(3), "post_transform": "X"}, "not one of"),
        ("LabelEncoder", {"keys_floats": [1.0], "values_int64s": [1, 2]}, "1 keys, but 2 values"),
        ("LabelEncoder", {"keys_strings": ["a"], "values_int64s": [1]}, "but its input is"),
        ("OneHotEncoder", {}, "exactly one of cats_int64s, cats_strings"),
    ],
)
def test_bad_attributes_are_refused_at_load(name, attributes, message):
    with pytest.raises(mlrt.ProgramError, match=f"{name}: .*{message}"):
        load(ml_model(ml_node(name, **attributes), {"x": X}, shape_info="static"))


def test_every_operator_and_attribute_of_every_version_is_taken_and_listed():
    page = (Path(__file__).parents[3] / "docs/onnx-ml.md").read_text("utf-8")
    schemas = [x for x in defs.get_all_schemas_with_history() if x.domain == "ai.onnx.ml"]
    assert len(schemas) > 20
    for schema in schemas:
        translator = builtin_definition(schema.name, schema.domain, schema.since_version)
        inspect.signature(translator).bind(None, *schema.inputs, **schema.attributes)
        assert schema.name in page
