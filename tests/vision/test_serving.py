"""Images through two prefill workers and a decode worker, with the OpenAI SDK."""

import itertools
import os
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from matplotlib.cbook import get_sample_data

from engine.models.hub import fetch_weights, find_model
from tests.support.plain import PlainCluster
from tests.support.vision import SMOLVLM, VisionOracle, chat_of, picture

SETTINGS = {"dtype": "float32", "poison_free_blocks": True, "prefill.replicas": 2}


@pytest.fixture(scope="module")
def cluster(family, tmp_path_factory):
    settings = SETTINGS | {"prefill.max_num_batched_tokens": 16}
    home = tmp_path_factory.mktemp("cluster")
    with PlainCluster(home, family("qwen3_vl")[0], settings).up() as cluster:
        yield cluster


def stream(cluster, chat, count):
    extra = {"ignore_eos": True, "return_token_ids": True}
    with cluster.client.chat.completions.create(
        model="",
        messages=chat_of(*chat),
        max_tokens=count,
        temperature=0,
        stream=True,
        extra_body=extra,
    ) as chunks:
        for chunk in chunks:
            yield from getattr(chunk.choices[0], "token_ids", None) or ()


def test_each_picture_gets_its_own_answer_and_is_encoded_once(cluster, family):
    oracle, chats = family("qwen3_vl")[1], [(picture(seed), "What is it?") for seed in range(6)]
    with ThreadPoolExecutor(len(chats)) as pool:
        answers = list(pool.map(lambda chat: [*stream(cluster, chat, 12)], chats))
    assert answers == [oracle.answer(*chat, count=12)[0] for chat in chats]
    assert len({*map(tuple, answers)}) == len(chats)
    assert cluster.settled("kvbaton_images_encoded_total", role="prefill") == len(chats)
    again = (picture(0), "And what is its colour?")
    assert [*stream(cluster, again, 12)] == oracle.answer(*again, count=12)[0]
    assert cluster.settled("kvbaton_images_encoded_total") == len(chats)
    assert cluster.metric("kvbaton_decode_steps_total", mode="eager") == 0


def test_all_choices_see_the_picture(cluster, family):
    chat = ("Describe ", picture(7))
    extra = {"ignore_eos": True, "return_token_ids": True}
    reply = cluster.client.chat.completions.create(
        model="", messages=chat_of(*chat), n=3, max_tokens=8, temperature=0, extra_body=extra
    )
    expected, _ = family("qwen3_vl")[1].answer(*chat, count=8)
    assert [choice.token_ids for choice in reply.choices] == [expected] * 3


def test_an_answer_outlives_every_worker_that_has_seen_its_picture(cluster, family):
    chat = ("Is ", picture(8), " like ", picture(9, (30, 50)), "?")
    os.kill(cluster.pid("decode-0"), signal.SIGSTOP)  # A tiny model's answer would be over at once.
    first = next(tokens := stream(cluster, chat, 20))
    cluster.restart("decode-0", "prefill-0", "prefill-1")
    assert [first, *tokens] == family("qwen3_vl")[1].answer(*chat, count=20)[0]
    assert cluster.metric("kvbaton_requests_resumed_total") == 1


def test_a_real_model_gives_the_tokens_of_transformers_after_its_decode_worker_dies(tmp_path):
    fetch_weights(SMOLVLM, folder := find_model(SMOLVLM, None))
    oracle, photo = VisionOracle(folder), get_sample_data("grace_hopper.jpg", asfileobj=False)
    # One tile takes the tower two seconds. benchmarks/images.py checks whole pictures.
    oracle.processor.image_processor.do_image_splitting = False
    settings = SETTINGS | {"mm_processor_kwargs": {"do_image_splitting": False}}
    chat = (Path(photo).read_bytes(), "Describe this picture.")
    expected, _ = oracle.answer(*chat, count=40)
    assert "uniform" in oracle.processor.decode(expected)
    with PlainCluster(tmp_path, SMOLVLM, settings | {"max_model_len": 512}).up() as cluster:
        assert [*stream(cluster, chat, 8)] == expected[:8]
        tokens = stream(cluster, chat, 400)  # It must not end before the worker does.
        first = [*itertools.islice(tokens, 3)]
        cluster.restart("decode-0")
        assert [*first, *itertools.islice(tokens, 37)] == expected
        tokens.close()
        assert cluster.metric("kvbaton_requests_resumed_total") == 1
