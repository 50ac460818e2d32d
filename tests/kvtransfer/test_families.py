"""Each further family through a real handoff in float32, with several ranks on one side."""

import asyncio

import pytest

from tests.support.engine_client import connected_client, generate
from tests.support.models import FAMILIES, Oracle, in_mxfp4, random_prompt
from tests.support.ranks import workers_of

# The second outgrows the windows as it is decoded, and the third has several chunks.
PROMPTS = [random_prompt(size, "families") for size in (1, 17, 70)]
# The others have two decode ranks. With two KV heads, four ranks hold each twice.
TP_SIZES = {
    "mistral": (2, 1),
    "minimax_m2": (1, 4),
    "phi3": (4, 1),
    "granite": (2, 1),
    "lfm2_moe": (2, 1),
}


def assert_greedy_tokens_match(folder, oracle, tp_sizes, scratch):
    async def ask(workers):
        async with connected_client(*(ranks[0].settings.address for ranks in workers)) as client:
            return await asyncio.gather(*(generate(client, prompt) for prompt in PROMPTS))

    with workers_of(folder, tp_sizes, scratch, async_scheduling=True) as workers:
        assert asyncio.run(ask(workers)) == [oracle.greedy(prompt, 8) for prompt in PROMPTS]
        counters = workers[1][0].counters
    assert counters.graph_steps and not (counters.eager_steps or counters.prefill_tokens)
    assert not counters.transfer_failures


@pytest.mark.parametrize("family", FAMILIES)
def test_replayed_graphs_give_transformers_greedy_tokens(family, checkpoint, tmp_path):
    assert_greedy_tokens_match(*checkpoint(family), TP_SIZES.get(family, (1, 2)), tmp_path)


def test_ranks_cut_their_parts_out_of_the_middle_of_mxfp4_blocks(checkpoint, tmp_path):
    quantised, exact = in_mxfp4(checkpoint("gpt_oss")[0], tmp_path)
    assert_greedy_tokens_match(quantised, Oracle(exact), (4, 2), tmp_path)
