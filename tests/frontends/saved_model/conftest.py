import shutil

import pytest

pytest.importorskip("tensorboard", reason="needs the saved-model extra")

from tests.frontends.saved_model.builders import extract_models


@pytest.fixture(scope="session")
def saved_models(tmp_path_factory):
    """The folder of the committed models. Tests must not change them."""
    return extract_models(tmp_path_factory.mktemp("saved_models"))


@pytest.fixture
def copy_of(saved_models, tmp_path):
    """A function that copies a committed model, for a test to change."""
    return lambda name, target="model": shutil.copytree(saved_models / name, tmp_path / target)
