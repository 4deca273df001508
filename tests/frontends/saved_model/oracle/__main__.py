"""Makes SavedModels with TensorFlow, and records its results for them.

Run this from the repository's root, in an environment that has tensorflow, tf_keras and scipy:

    python -m tests.frontends.saved_model.oracle             renews the committed files
    python -m tests.frontends.saved_model.oracle FOLDER      writes all the models to FOLDER

The tests check mlrt on the models in FOLDER too, if MLRT_TEST_SAVED_MODELS names it.
"""

import argparse
import shutil
import tarfile
import tempfile
from pathlib import Path

import numpy as np

from tests.frontends.saved_model.oracle import (  # noqa: F401  (They register their models.)
    keras_models,
    op_definitions,
    operator_cases,
    tf1_models,
    tf2_models,
)
from tests.frontends.saved_model.oracle.recording import MODELS, open_session, record, rng

ARCHIVE = Path(__file__).parents[1] / "models.tar.xz"


def make(name, parent):
    print(name, flush=True)
    folder = parent.resolve() / name
    shutil.rmtree(folder, ignore_errors=True)
    rng.bit_generator.state = np.random.default_rng(0).bit_generator.state
    keras_models.reset()
    record(folder, MODELS[name][0](str(folder)), folder / "calls.npz")


def copy_with_calls(source, parent):
    """Copy somebody's model, and record three calls of each signature that takes only floats."""
    folder = shutil.copytree(source, parent / source.name, dirs_exist_ok=True)
    _, signatures = open_session(folder)

    def random_input(info):
        shape = [2 if dim.size < 0 else dim.size for dim in info.tensor_shape.dim]
        return rng.standard_normal(shape).astype(np.float32)

    calls = [
        (key, {name: random_input(info) for name, info in signature.inputs.items()})
        for key, signature in sorted(signatures.items()) * 3
        if not key.startswith("__") and all(x.dtype == 1 for x in signature.inputs.values())
    ]
    record(folder, calls, folder / "calls.npz")


def _without_owner(member):
    return member.replace(uid=0, gid=0, uname="", gname="", mtime=0, deep=False)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", nargs="?", type=Path)
    parser.add_argument("--only", nargs="*", choices=MODELS, help="make just these models")
    parser.add_argument("--add", nargs="+", type=Path, default=[], help="existing SavedModels")
    arguments = parser.parse_args()
    if arguments.folder:
        for name in MODELS if arguments.only is None else arguments.only:
            make(name, arguments.folder)
        for source in arguments.add:
            copy_with_calls(source, arguments.folder)
        return
    op_definitions.write()
    names = [name for name, (_, small) in MODELS.items() if small]
    with tempfile.TemporaryDirectory() as scratch:
        for name in names:
            make(name, Path(scratch))
        with tarfile.open(ARCHIVE, "w:xz") as archive:
            for name in names:
                archive.add(Path(scratch, name), name, filter=_without_owner)


if __name__ == "__main__":
    main()
