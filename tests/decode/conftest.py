import functools

import pytest

from tests.engine.test_latent_families import SIZES
from tests.support.drafters import add_mtp, always_draft, random_eagle3, train
from tests.support.models import Oracle, write_checkpoint


@pytest.fixture
def drafts_always(monkeypatch):
    always_draft(monkeypatch)


@pytest.fixture(scope="session")
def trained(tmp_path_factory):
    """A function that returns the trained model's folder, a method, and any folder of its own."""
    root = train(tmp_path_factory.mktemp("trained"))
    return lambda method: (root / "model", method, None if method == "mtp" else root / method)


@pytest.fixture(scope="session")
def with_mtp(tmp_path_factory):
    """A function that returns a random model's folder, its oracle and its MTP layer in torch."""

    @functools.cache
    def make(architecture):
        folder, scratch = (tmp_path_factory.mktemp(architecture) for _ in range(2))
        sizes = SIZES.get(architecture, {})
        oracle = Oracle(write_checkpoint(folder, architecture, **sizes))
        return folder, oracle, add_mtp(folder, scratch, architecture, **sizes)

    return make


@pytest.fixture(scope="session")
def eagle3(tmp_path_factory):
    """The folder of a random EAGLE-3 head, which fits any tiny random model."""
    return random_eagle3().save(tmp_path_factory.mktemp("eagle3"))


@pytest.fixture(scope="session")
def small(tmp_path_factory):
    """The folder of a random draft model, whose window is shorter than the tests' answers."""
    return write_checkpoint(tmp_path_factory.mktemp("small"), "mistral", num_hidden_layers=2)
