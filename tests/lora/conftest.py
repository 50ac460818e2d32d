import pytest

from tests.support.adapters import CONFIGS, peft_oracle, write_adapter


@pytest.fixture(scope="session")
def folders(tiny, tmp_path_factory):
    """Eight adapters of the tiny Llama."""
    root = tmp_path_factory.mktemp("adapters")
    return [write_adapter(root / f"a{n}", tiny, n, **config) for n, config in enumerate(CONFIGS)]


@pytest.fixture(scope="session")
def oracles(tiny, folders):
    return [peft_oracle(tiny, folder) for folder in folders]
