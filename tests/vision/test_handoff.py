"""Prompts with images go from a prefill worker to a decode worker that has no vision tower."""

import asyncio
from unittest import mock

import pytest
from msgspec.structs import replace

from router.errors import ApiError
from tests.kvtransfer.test_kv_store import pool  # noqa: F401
from tests.support.clusters import eventually
from tests.support.engine_client import connected_client, generate
from tests.support.ranks import workers_of
from tests.support.vision import picture, vision_settings

COUNT = 10
CHATS = [("Is ", picture(1), " like ", picture(2, (30, 50)), "?"), (picture(2, (30, 50)), "Well?")]


def settings_of(folder, capacity, **options):
    """Only the decode worker has graphs."""
    return vision_settings(folder, capacity, encodes_images=not options["capture_sizes"], **options)


def answers(workers, prompts):
    """An error's message takes the place of its request's tokens."""

    async def ask(client, ids, images):
        try:
            return await generate(client, ids, COUNT, images=images)
        except ApiError as error:
            return str(error)

    async def ask_all():
        async with connected_client(*(ranks[0].settings.address for ranks in workers)) as client:
            return [await ask(client, *prompt) for prompt in prompts]

    return asyncio.run(ask_all())


@pytest.mark.parametrize(
    ("name", "tp_sizes", "rounds"),
    [("qwen3_vl", (2, 2), 2), ("gemma3", (2, 1), 1), ("qwen3_5", (1, 2), 1)],
    ids=str,
)
def test_several_ranks_give_the_tokens_of_transformers_even_after_the_roles_swap(
    family, tmp_path, name, tp_sizes, rounds
):
    (folder, oracle), loaded = family(name), None
    expected = [oracle.answer(*chat, count=COUNT)[0] for chat in CHATS]
    for swaps in range(rounds):
        (scratch := tmp_path / str(swaps)).mkdir()
        options = {"settings_of": settings_of, "max_num_batched_tokens": 16 + 48 * swaps}
        with workers_of(folder, tp_sizes, scratch, loaded, **options) as (prefill, decode):
            assert answers((prefill, decode), [oracle.prompt(*chat) for chat in CHATS]) == expected
        holders = [worker for worker in (*prefill, *decode) if worker.rank.runner.tower]
        assert holders == prefill[:1]
        assert (prefill[0].counters.encoded_images, prefill[0].counters.image_cache_hits) == (2, 1)
        assert not (decode[0].counters.prefill_tokens or decode[0].counters.eager_steps)
        loaded = [worker.loaded_model for worker in (*decode, *prefill)]


def test_an_image_that_a_worker_cannot_encode_fails_only_its_own_request(family, tmp_path):
    folder, oracle = family("idefics3")
    ids, (image,) = oracle.prompt(*CHATS[1])
    broken = replace(image, digest=bytes(32), data=image.data[:200])
    with workers_of(folder, (1, 1), tmp_path, settings_of=settings_of) as workers:
        tower = workers[0][0].rank.runner.tower
        tower.features = mock.Mock(wraps=tower.features, side_effect=[RuntimeError, mock.DEFAULT])
        prompts = [(ids, (each,)) for each in (broken, image, image)]
        error, failure, tokens = answers(workers, prompts)
    assert "the vision tower fails on it" in failure
    assert "it cannot encode an image" in error
    assert tokens == oracle.answer(*CHATS[1], count=COUNT)[0]


def test_an_image_whose_kv_is_in_the_store_is_not_encoded(family, pool, tmp_path):  # noqa: F811
    folder, oracle = family("qwen3_vl")
    chats = [(picture(seed), "This question fills more than one block.") for seed in (1, 1, 2)]
    access = replace(pool.settings(None).kv_pool, always_fetch=True)
    options, encoded = {"settings_of": settings_of, "kv_pool": access}, []
    for number, chat in enumerate(chats):
        (scratch := tmp_path / str(number)).mkdir()
        with workers_of(folder, (1, 1), scratch, **options) as workers:
            assert answers(workers, [oracle.prompt(*chat)]) == [
                oracle.answer(*chat, count=COUNT)[0]
            ]
            counters = workers[0][0].counters
            eventually(lambda: not counters.kv_store.pending_blocks)  # noqa: B023
        encoded.append(counters.encoded_images)
    assert encoded == [1, 0, 1]
