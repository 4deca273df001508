"""Keras models. Each is built twice: for Keras 3's `export`, and for tf_keras's `save`."""

import re

import keras
import numpy as np
import tf_keras

from tests.frontends.saved_model.oracle.recording import (
    MODELS,
    SERVING,
    floats,
    integers,
    rng,
    strings,
)

SENTENCES = ["The cat sat on the mat.", "A dog, a DOG!  barks", "", "café crème über alles", "mat"]


def reset():
    for k in (keras, tf_keras):
        k.backend.clear_session()
        k.utils.set_random_seed(0)


def keras_model(small=(), versions=("keras3", "keras2")):
    """Register a function from (keras, its layers) to a model and a maker of inputs by batch size.

    `small` names the versions that are committed.
    """

    def register(build):
        for version in versions:
            MODELS[f"{build.__name__}_{version}"] = (_saver(build, version), version in small)
        return build

    return register


def _saver(build, version):
    def save(folder):
        k = keras if version == "keras3" else tf_keras
        model, make_inputs = build(k, k.layers)
        for weight in model.weights:  # Biases and statistics start as 0 or 1, which hides faults.
            if re.search("bias|beta|gamma|moving|alpha", getattr(weight, "name", "")):
                weight.assign(weight.numpy() + rng.uniform(0, 0.2, weight.shape).astype("float32"))
        if k is keras:
            model.export(folder, verbose=False)
        else:
            model.save(folder, save_format="tf")
        return [(SERVING, make_inputs(batch)) for batch in (1, 3)]

    return save


def _chain(k, shape, *layers, dtype="float32"):
    x = first = k.Input(shape, dtype=dtype)
    for layer in layers:
        x = layer(x)
    return k.Model(first, x)


def _application(name, size=96, **options):
    def build(k, _):
        shape = (size, size, 3)
        model = getattr(k.applications, name)(
            weights=None, input_shape=shape, classes=10, classifier_activation=None, **options
        )
        return model, lambda n: [floats(n, *shape) * 40]

    build.__name__ = name.lower()
    return build


for _name in ("MobileNetV2", "MobileNetV3Small"):
    keras_model()(_application(_name))
for _name in ("MobileNet", "EfficientNetB0", "ResNet50", "ConvNeXtTiny", "InceptionV3"):
    keras_model(versions=["keras3"])(_application(_name))


@keras_model(small=["keras3"])
def convnet(k, L):
    model = _chain(
        k,
        (None, None, 3),
        L.Resizing(12, 12),
        L.Rescaling(0.5, 0.1),
        L.ZeroPadding2D(((0, 1), (0, 1))),
        L.Conv2D(8, 3, strides=2),
        L.BatchNormalization(),
        L.ReLU(6),
        L.DepthwiseConv2D(3, padding="same", activation="swish"),
        L.MaxPooling2D(),
        L.GlobalAveragePooling2D(),
        L.Dropout(0.5),
        L.Dense(4, "softmax"),
    )
    return model, lambda n: [floats(n, 14 + n, 9, 3)]


@keras_model()
def unet(k, L):
    x = k.Input((32, 32, 3))
    a = L.SeparableConv2D(8, 3, padding="same", depth_multiplier=2, activation="elu")(x)
    b = L.Conv2D(8, 3, padding="same", dilation_rate=2)(L.AveragePooling2D(3, 2, "same")(a))
    b = L.GroupNormalization(2)(L.PReLU(shared_axes=[1, 2])(b))
    c = L.Conv2DTranspose(8, 3, 2, "same")(L.Conv2D(8, 1, groups=2)(b))
    ups = [L.UpSampling2D(interpolation=how)(b) for how in ("nearest", "bilinear", "bicubic")]
    y = L.Cropping2D(2)(L.LeakyReLU()(L.Concatenate()([a, c, *ups])))
    y = L.LayerNormalization()(L.CenterCrop(20, 24)(L.RandomFlip(seed=1)(y)))
    return k.Model(x, L.Conv2D(2, 1, activation="sigmoid")(y)), lambda n: [floats(n, 32, 32, 3)]


@keras_model()
def video(k, L):
    model = _chain(
        k,
        (4, 8, 8, 2),
        L.Conv3D(4, 2, padding="same", activation="selu"),
        L.MaxPooling3D((1, 2, 2)),
        L.Conv3DTranspose(3, 2, activation="softplus"),
        L.AveragePooling3D(2, 1),
        L.TimeDistributed(L.Conv2D(3, 3, padding="same", activation="mish")),
        L.ConvLSTM2D(3, 3, padding="same"),
        L.Flatten(),
        L.UnitNormalization(),
    )
    return model, lambda n: [floats(n, 4, 8, 8, 2)]


@keras_model()
def lstm(k, L):
    layers = [L.LSTM(128, return_sequences=True), L.LSTM(128), L.Dense(10)]
    return _chain(k, (None, 40), *layers), lambda n: [floats(n, 50, 40)]


@keras_model(small=["keras3", "keras2"])
def masked_recurrent(k, L):
    model = _chain(
        k,
        (None,),
        L.Embedding(6, 4, mask_zero=True),
        L.Bidirectional(L.GRU(3, return_sequences=True)),
        L.LSTM(5),
        dtype="int32",
    )
    return model, lambda n: [integers(6, n, 4 + n, dtype=np.int32)]


@keras_model()
def seq2seq(k, L):
    source, target = k.Input((None, 6), name="source"), k.Input((5, 6), name="target")
    encoded, *state = L.LSTM(8, return_sequences=True, return_state=True)(L.Masking()(source))
    decoded = L.LSTM(8, return_sequences=True)(target, initial_state=state)
    mixed = L.Add()([L.Attention()([decoded, encoded]), L.AdditiveAttention()([decoded, encoded])])
    y = L.SimpleRNN(4, go_backwards=True, return_sequences=True)(mixed)
    y = L.RNN([L.GRUCell(4, reset_after=False), L.LSTMCell(3)], return_sequences=True)(y)
    y = L.GRU(3, unroll=True)(L.TimeDistributed(L.Dense(4))(y))
    mask = np.float32([1, 1, 1, 0, 0, 0, 0])[:, None]
    return k.Model([source, target], y), lambda n: [floats(n, 7, 6) * mask, floats(n, 5, 6)]


@keras_model()
def stateful(k, L):
    x = k.Input((3, 4), batch_size=2)
    return k.Model(x, L.LSTM(5, stateful=True)(x)), lambda n: [floats(2, 3, 4)]


def _transformer(k, L, width, length):
    ids = k.Input((None,), dtype="int32")
    x = L.Embedding(50, width, mask_zero=True)(ids)
    attended = L.MultiHeadAttention(4, width // 4)(x, x, use_causal_mask=True)
    x = L.LayerNormalization()(L.Add()([x, attended]))
    x = L.LayerNormalization(epsilon=1e-6)(
        L.Add()([x, L.Dense(width)(L.Dense(4 * width, "gelu")(x))])
    )
    model = k.Model(ids, L.Dense(3)(L.GlobalAveragePooling1D()(x)))
    padding = np.arange(length) < length - 2
    return model, lambda n: [(integers(49, n, length, dtype=np.int32) + 1) * padding]


@keras_model()
def transformer(k, L):
    return _transformer(k, L, width=256, length=64)


@keras_model(small=["keras3"], versions=["keras3"])
def tiny_transformer(k, L):
    return _transformer(k, L, width=8, length=6)


@keras_model(small=["keras3"])
def ranking(k, L):
    kinds = {"city": "string", "user": "string", "item": "int64", "age": "float32"}
    x = {name: k.Input((1,), dtype=kind, name=name) for name, kind in kinds.items()}
    cities = ["oslo", "lima", "köln"]
    item = L.IntegerLookup(vocabulary=[7, 11, 500], num_oov_indices=2)(x["item"])
    age = L.Discretization([18.0, 30.0, 50.0])(x["age"])
    features = [
        L.Flatten()(L.Embedding(4, 4)(L.StringLookup(vocabulary=cities)(x["city"]))),
        L.Flatten()(L.Embedding(32, 4)(L.Hashing(32)(x["user"]))),
        L.Flatten()(L.Embedding(5, 4)(item)),
        L.CategoryEncoding(4, "one_hot")(age),
        L.Normalization(mean=30.0, variance=100.0)(x["age"]),
    ]
    y = L.Dense(1, "sigmoid")(L.Dense(16, "relu")(L.Concatenate()(features)))
    return k.Model(x, y), lambda n: {
        "city": strings(rng.choice([*cities, "rome"], (n, 1))),
        "user": strings([[f"user {i}"] for i in integers(1000, n)]),
        "item": rng.choice([7, 11, 500, -3, 8], (n, 1)),
        "age": floats(n, 1) * 20 + 30,
    }


@keras_model()
def encodings(k, L):
    tags, ids = k.Input((3,), dtype="string", name="a"), k.Input((1,), dtype="int64", name="b")
    words, adapted = ["x", "y", "z"], L.StringLookup(num_oov_indices=3, mask_token="")
    adapted.adapt(words)
    first = k.Input((1,), dtype="string", name="c")
    outputs = [
        adapted(tags),
        L.StringLookup(vocabulary=words, output_mode="multi_hot")(tags),
        L.StringLookup(vocabulary=words, output_mode="count")(tags),
        L.StringLookup(vocabulary=words, output_mode="one_hot")(first),
        L.StringLookup(vocabulary=words, output_mode="tf_idf", idf_weights=[1.0, 2, 3])(tags),
        L.StringLookup(vocabulary=words, invert=True)(ids),
        L.Hashing(7, salt=[3, 4], mask_value="x")(tags),
        L.Hashing(7, output_mode="multi_hot")(ids),
        L.CategoryEncoding(5, "count")(ids),
        L.HashedCrossing(11)((first, ids)),
        L.HashedCrossing(11, output_mode="one_hot")((first, ids)),
    ]
    return k.Model([tags, ids, first], outputs), lambda n: [
        strings(rng.choice([*words, "", "other"], (n, 3))),
        integers(5, n, 1),
        strings(rng.choice(words, (n, 1))),
    ]


@keras_model(small=["keras2"])
def text(k, L):
    x = k.Input((1,), dtype="string")
    vectorizers = [
        L.TextVectorization(output_sequence_length=5),
        L.TextVectorization(split="character", standardize="lower"),
        L.TextVectorization(ngrams=2, output_mode="tf_idf"),
    ]
    for vectorizer in vectorizers:
        vectorizer.adapt(SENTENCES[:2] + SENTENCES[3:4])
    ids, *others = (vectorizer(x) for vectorizer in vectorizers)
    y = L.GlobalMaxPooling1D()(L.Conv1D(4, 2, padding="causal")(L.Embedding(20, 4)(ids)))
    return k.Model(x, [y, *others]), lambda n: [strings(SENTENCES[n // 2 :][:n])[:, None]]


@keras_model(versions=["keras3"])
def sampling(k, L):
    """A variational encoder, whose generator's state advances with each call."""

    class Sample(L.Layer):
        def __init__(self):
            super().__init__()
            self.generator = k.random.SeedGenerator(7)

        def call(self, x):
            noise = k.random.normal(k.ops.shape(x), seed=self.generator)
            rolled = k.ops.take_along_axis(x, k.ops.argsort(x), -1)
            return k.ops.slice_update(rolled + k.ops.exp(x) * noise, (0, 1), x[:, :2])

    return _chain(k, (6,), L.Dense(4), Sample()), lambda n: [floats(n, 6)]


@keras_model(versions=["keras3"])
def audio(k, L):
    x = k.Input((4000,))
    mel = L.MelSpectrogram(256, 128, num_mel_bins=20, sampling_rate=8000)(x)
    y = L.Conv1D(8, 3, dilation_rate=2, activation="tanh")(L.Permute((2, 1))(mel))
    y = L.Conv1DTranspose(4, 3, 2)(L.UpSampling1D()(L.MaxPooling1D()(y)))
    spectrogram = L.STFTSpectrogram(frame_length=128)(L.Reshape((4000, 1))(x))
    return k.Model(x, [y, spectrogram]), lambda n: [floats(n, 4000)]
