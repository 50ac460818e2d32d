"""The tiny checkpoints that these tests share, and what a router is told of each."""

import functools

import pytest

from cluster.config.loader import load_config
from cluster.planning.model.checkpoint import find_checkpoint
from router.config import ServedModel
from tests.support.vision import write_vision_checkpoint


@pytest.fixture(scope="session")
def vision_folder(tmp_path_factory):
    return functools.cache(
        lambda family: write_vision_checkpoint(tmp_path_factory.mktemp(family), family)
    )


@pytest.fixture(scope="session")
def described():
    @functools.cache
    def described(folder):
        checkpoint = find_checkpoint(load_config(str(folder), ()))
        model = checkpoint.model
        given = ("m",), model.vocab_size, 2048, checkpoint.defaults, checkpoint.tokenizer
        return ServedModel(*given, vision=model.vision, max_images=40)

    return described
