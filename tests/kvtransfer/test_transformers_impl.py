"""Real weights on transformers' modules, through a real handoff in float32."""

import asyncio

import pytest
import tokenizers

from engine.models.hub import fetch_weights, find_model
from engine.protocol.messages import Capacity
from engine.runner.model_runner import LoadedModel
from tests.support import models
from tests.support.engine_client import connected_client, generate
from tests.support.ranks import workers_of

SHORT = "The capital of France is"
LONG = (
    "In the beginning of the nineteenth century, the town had only one bridge, and everyone who"
    " wanted to sell something at the market had to cross it before sunrise. The toll keeper, an"
    " old man with a good memory, knew each of them by name, and he wrote in his book that"
)
CHUNK_TOKENS, ANSWER_TOKENS = 16, 16


@pytest.mark.parametrize("name", ["EleutherAI/pythia-70m", "openai-community/gpt2"])
def test_a_real_model_gives_transformers_greedy_tokens(name, tmp_path, monkeypatch):
    fetch_weights(name, folder := find_model(name, None))
    spec = models.describe_model(folder, "float32", model_impl="auto")
    monkeypatch.setattr(models, "describe_model", lambda *_, **__: spec)
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    prompts = short, long = [tokenizer.encode(text).ids for text in (SHORT, LONG)]
    assert len(short) < CHUNK_TOKENS < len(long) / 3

    async def ask(workers):
        async with connected_client(*(ranks[0].settings.address for ranks in workers)) as client:
            return await asyncio.gather(*(generate(client, p, ANSWER_TOKENS) for p in prompts))

    options = {"max_num_batched_tokens": CHUNK_TOKENS}
    # These workers are threads, and transformers cannot load two models in a process at once.
    settings = models.engine_settings(folder, Capacity(64, 16, 4), **options)
    loaded = [LoadedModel(settings), LoadedModel(settings)]
    with workers_of(folder, (1, 1), tmp_path, loaded, **options) as workers:
        answers, counters = asyncio.run(ask(workers)), workers[1][0].counters
    oracle = models.Oracle(folder)
    assert answers == [oracle.greedy(prompt, ANSWER_TOKENS) for prompt in prompts]
    # Decode has computed no prompt, so their keys and values were all handed off.
    assert counters.transfer_bytes and not (counters.prefill_tokens or counters.graph_steps)
