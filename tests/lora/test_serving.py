"""Adapters through two prefill workers and a decode worker of two ranks, with the OpenAI SDK."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from engine.lora.files import CONFIG
from tests.support.clusters import paused
from tests.support.models import edit_json, random_prompt
from tests.support.plain import PlainCluster


@pytest.fixture(scope="module")
def cluster(tiny, folders, tmp_path_factory):
    settings = {
        "served_model_name": "base",
        "lora_modules": {folder.name: folder for folder in folders},
        "router.allow_runtime_lora_updating": True,
        "poison_free_blocks": True,
        "prefill.replicas": 2,
        "decode.tensor_parallel_size": 2,
        "decode.max_num_seqs": 12,
    }
    with PlainCluster(tmp_path_factory.mktemp("cluster"), tiny, settings).up() as cluster:
        yield cluster


def complete(cluster, model, prompt, count):
    """Returns the tokens, and how many of the prompt's were cached."""
    extra = {"ignore_eos": True, "return_token_ids": True}
    reply = cluster.client.completions.create(
        model=model, prompt=prompt, max_tokens=count, temperature=0, extra_body=extra
    )
    assert reply.model == model
    return reply.choices[0].token_ids, reply.usage.prompt_tokens_details.cached_tokens


def load(cluster, folder):
    body = {"lora_name": "live", "lora_path": str(folder), "load_inplace": True}
    assert cluster.http.post("/v1/load_lora_adapter", json=body).status_code == 200


def test_eight_adapters_and_the_base_give_pefts_tokens(cluster, oracle, oracles, folders):
    names, prompt = ["base", *(folder.name for folder in folders)], random_prompt(50, 0)
    assert [model.id for model in cluster.client.models.list()] == names
    with ThreadPoolExecutor(9) as pool:
        answers = list(pool.map(lambda name: complete(cluster, name, prompt, 24), names))
    assert answers == [(each.greedy(prompt, 24), 0) for each in (oracle, *oracles)]
    assert complete(cluster, "a2", prompt, 24) == (answers[3][0], 48)
    assert cluster.settled("kvbaton_lora_loads_total", role="decode") == 8
    assert cluster.metric("kvbaton_decode_steps_total", mode="eager") == 0


def test_every_dialect_takes_an_adapter(cluster):
    messages, client = [{"role": "user", "content": "Hi"}], cluster.client

    def answers(model):
        greedy = {"model": model, "temperature": 0}
        chat = client.chat.completions.create(messages=messages, max_tokens=8, **greedy)
        response = client.responses.create(input=messages, max_output_tokens=16, **greedy)
        body = greedy | {"messages": messages, "max_tokens": 8}
        message = cluster.http.post("/v1/messages", json=body).json()
        assert chat.model == response.model == message["model"] == model
        return chat.choices[0].message.content, response.output_text, message["content"]

    assert all(ours != bases for ours, bases in zip(answers("a0"), answers("base"), strict=True))


def test_a_name_with_new_content_shares_no_blocks_and_its_stream_keeps_the_old(
    cluster, folders, oracles
):
    prompt = random_prompt(40, 1)
    load(cluster, folders[4])
    stream = cluster.stream(prompt, 300, model="live")
    first = next(stream)
    with paused(cluster.pid("decode-0")):
        load(cluster, folders[5])
    cluster.restart("decode-0")
    assert complete(cluster, "live", prompt, 8) == (oracles[5].greedy(prompt, 8), 0)
    assert cluster.http.post("/v1/unload_lora_adapter", json={"lora_name": "live"}).is_success
    assert [first, *stream] == oracles[4].greedy(prompt, 300)
    assert cluster.metric("kvbaton_requests_resumed_total") == 1
    with pytest.raises(openai.NotFoundError):
        complete(cluster, "live", prompt, 1)


def test_files_that_have_changed_fail_only_their_own_requests(cluster, folders, oracle, tmp_path):
    copy, prompt = shutil.copytree(folders[0], tmp_path / "copy"), random_prompt(9, 2)
    edit_json(copy / CONFIG, lora_alpha=1)
    load(cluster, copy)
    edit_json(copy / CONFIG, lora_alpha=2)
    with pytest.raises(openai.InternalServerError, match="`live`: its files have changed"):
        complete(cluster, "live", prompt, 4)
    assert complete(cluster, "base", prompt, 4)[0] == oracle.greedy(prompt, 4)
    cluster.wait_until_clean()
