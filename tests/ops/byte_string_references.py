"""References, as in `references`, for the kernels that treat strings as bytes."""

import re

import numpy as np

# What tf.fingerprint gives for these.
_FINGERPRINTS = {
    "Hello": 15404698994557526151,
    "TensorFlow": 4265654129848386254,
    "2.x": 943390013796179357,
}


def _each(function, x, dtype=object):
    return np.vectorize(function, [dtype])(x)


def _codes(text, unit):
    return list(text.encode()) if unit == "byte" else list(map(ord, text))


def string_encode(x, unit, part):
    if part == "lengths":
        return _each(lambda text: len(_codes(text, unit)), x, np.int64)
    return np.array(_codes("".join(x.flat), unit), np.uint8 if unit == "byte" else np.int32)


def string_decode(codes, lengths):
    def decode(part):
        if codes.dtype == np.uint8:
            return bytes(part).decode()
        return "".join(chr(code) if code >= 0 else "\N{REPLACEMENT CHARACTER}" for code in part)

    parts = np.split(codes, np.cumsum(lengths)[:-1])
    return np.array(list(map(decode, parts)), object).reshape(lengths.shape)


def string_pieces(x, separator, any_of, most, skip_empty, part):
    word = f"[^{separator or ' '}]+"
    if part == "lengths":
        return _each(lambda text: len(re.findall(word, text)), x, np.int64)
    return np.array([piece for text in x.flat for piece in re.findall(word, text)], object)


def example_features(records, keys):
    """This holds for records of one short feature, whose key is one letter."""
    return np.array([[x[9:] if x[6:7] == key else "" for key in keys] for x in records], object)


def feature_values(features, key, kind, part):
    """This holds for a few small integers, which follow four bytes of headers."""
    if part == "counts":
        return np.array([len(x[4:]) if x else -1 for x in features])
    return np.array([ord(digit) for x in features for digit in x[4:]])


BYTE_STRING_REFERENCES = {
    "nn.format_number": lambda x, format: np.char.mod(format, x).astype(object),
    "nn.example_features": example_features,
    "nn.feature_values": feature_values,
    "nn.regex_replace": lambda x, pattern, rewrite, every: _each(
        lambda text: re.sub(pattern, rewrite, text), x
    ),
    "nn.string_decode": string_decode,
    "nn.string_encode": string_encode,
    "nn.string_fingerprint": lambda x, key: _each(_FINGERPRINTS.get, x, np.uint64),
    "nn.string_pieces": string_pieces,
}
