"""Two real workers swap their roles, and keep their models."""

import asyncio
import gc
import weakref

import pytest

from tests.support.engine_client import connected_client, generate
from tests.support.models import random_prompt
from tests.support.ranks import workers_of


@pytest.mark.parametrize(
    ("architecture", "ranks", "options"),
    [("llama", 1, {"speculative_tokens": 2}), ("deepseek_v3", 2, {}), ("qwen3_next", 1, {})],
)
def test_answers_are_the_same_after_a_swap(
    checkpoint, tmp_path, monkeypatch, architecture, ranks, options
):
    (folder, oracle), prompts = checkpoint(architecture), [random_prompt(n, 0) for n in (3, 70)]

    async def answers(prefill, decode):
        async with connected_client(
            prefill[0].settings.address, decode[0].settings.address
        ) as client:
            return await asyncio.gather(*(generate(client, prompt) for prompt in prompts))

    with workers_of(folder, (ranks, ranks), tmp_path, max_num_batched_tokens=8) as (
        prefill,
        decode,
    ):
        assert asyncio.run(answers(prefill, decode)) == [oracle.greedy(p, 8) for p in prompts]
    loaded = [rank.loaded_model for rank in (*decode, *prefill)]
    old_caches = [weakref.ref(rank.rank.runner.cache) for rank in (*decode, *prefill)]
    del prefill, decode

    monkeypatch.setattr("engine.runner.model_runner.load_model", None)
    with workers_of(folder, (ranks, ranks), tmp_path, loaded, **options) as workers:
        gc.collect()
        assert [cache() for cache in old_caches] == [None] * 2 * ranks
        assert asyncio.run(answers(*workers)) == [oracle.greedy(p, 8) for p in prompts]
        assert workers[1][0].counters.graph_steps > 0
