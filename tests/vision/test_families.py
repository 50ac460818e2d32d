"""Every family gives transformers' tokens for prompts with images, on one worker."""

import functools

import pytest

from engine.protocol.messages import Capacity
from tests.support.stepping import Stepper
from tests.support.vision import (
    VISION_FAMILIES,
    VisionOracle,
    picture,
    vision_settings,
    write_vision_checkpoint,
)

CAPACITY = Capacity(96, 16, 4)
COUNT = 8
TWO_IMAGES = ("Is ", picture(1), " like this one, which is taller? ", picture(2, (30, 50)), " Why?")
CHATS = (TWO_IMAGES, (picture(3), "What is it?"), ("It has no image.",))


@pytest.fixture(scope="module")
def family(tmp_path_factory):
    @functools.cache
    def make(name):
        folder = write_vision_checkpoint(tmp_path_factory.mktemp(name), name)
        return folder, VisionOracle(folder)

    return make


def assert_answers(stepper, oracle, chats):
    prompts, images = zip(*(oracle.prompt(*chat) for chat in chats), strict=True)
    stepper.generate([(each, COUNT) for each in prompts], images=images, logprobs=0)
    for chat, tokens in zip(chats, stepper.tokens, strict=True):
        token_ids, logprobs = oracle.answer(*chat, count=COUNT)
        assert [token.token_id for token in tokens] == token_ids
        assert [token.logprob.value for token in tokens] == pytest.approx(logprobs, abs=1e-4)


@pytest.mark.parametrize("name", VISION_FAMILIES)
def test_chunks_and_graphs_give_the_answers_of_transformers(family, name):
    folder, oracle = family(name)
    options = {"max_num_batched_tokens": 13, "capture_sizes": (4,), "async_scheduling": True}
    stepper = Stepper(vision_settings(folder, CAPACITY, **options))
    assert_answers(stepper, oracle, CHATS)
    assert stepper.counters.graph_steps and not stepper.counters.eager_steps
