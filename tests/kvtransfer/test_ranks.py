"""Every architecture, and every pairing of TP sizes, through a real handoff in float32."""

import asyncio
import contextlib
import itertools
from collections import Counter

import pytest

from engine.models.hf_config import describe_model
from engine.models.spec import KVSpec, LatentSpec, StateSpec, divisions, part_of
from engine.protocol.address import Address
from kvtransfer.handoff.layout import Layout
from tests.soak.noise import HOST
from tests.support.engine_client import connected_client, generate
from tests.support.models import ARCHITECTURES, Oracle, in_block_fp8, random_prompt
from tests.support.ranks import workers_of
from tests.support.relay import Relay

# One token, one chunk, and several. The last finds the one before it in both prefix caches.
PROMPTS = [random_prompt(size, "ranks") for size in (1, 17, 32, 70)]
LONGER = PROMPTS[-1] + [1, 2, 3]


def answers(workers):
    async def ask():
        async with connected_client(*(ranks[0].settings.address for ranks in workers)) as client:
            together = await asyncio.gather(*(generate(client, prompt) for prompt in PROMPTS))
            return [*together, await generate(client, LONGER)]

    return asyncio.run(ask())


@pytest.mark.parametrize(
    ("architecture", "tp_sizes", "transport"),
    [
        *((architecture, (1, 1), "ipc") for architecture in ["qwen2", "qwen3", *ARCHITECTURES]),
        # With two KV heads, four ranks hold each twice.
        *(("llama", tp_sizes, "zmq") for tp_sizes in [(2, 1), (1, 2), (2, 4), (4, 2)]),
        *(("llama", tp_sizes, "ipc") for tp_sizes in [(2, 2), (4, 1)]),
        ("deepseek_v3", (2, 1), "zmq"),
        ("deepseek_v3", (1, 2), "ipc"),
        ("deepseek_v3", (2, 4), "zmq"),
        ("qwen3_next", (2, 1), "ipc"),
        ("qwen3_next", (1, 2), "zmq"),
        ("qwen3_moe", (2, 2), "zmq"),
        ("glm4_moe", (4, 2), "ipc"),
        ("qwen3_5", (2, 4), "ipc"),
        ("mamba2", (4, 2), "zmq"),
    ],
    ids=str,
)
def test_greedy_tokens_equal_transformers(architecture, tp_sizes, transport, checkpoint, tmp_path):
    folder, oracle = checkpoint(architecture)
    options = {"transport": transport, "async_scheduling": tp_sizes[1] == 2}
    with workers_of(folder, tp_sizes, tmp_path, **options) as workers:
        assert answers(workers) == [oracle.greedy(prompt, 8) for prompt in [*PROMPTS, LONGER]]
        model, counters = describe_model(folder), workers[1][0].counters
    assert counters.graph_steps and not (counters.eager_steps or counters.prefill_tokens)
    assert not counters.transfer_failures
    # Everything crosses once, however many ranks hold it, for the trial request too.
    tokens = 1 + sum(map(len, [*PROMPTS, LONGER])) - counters.prefix_hit_tokens
    size_bytes = tokens * model.kv_token_bytes + 6 * model.state_bytes
    assert counters.transfer_bytes_over == {transport: size_bytes}
    assert counters.prefix_hit_tokens == 64


def test_a_relay_stands_in_front_of_every_rank(checkpoint, tmp_path):
    folder, oracle = checkpoint("llama")

    async def ask(prefill, decode):
        relays, first = [Relay(rank.settings.address.port) for rank in prefill], prefill[0]
        async with contextlib.AsyncExitStack() as stack:
            for relay, rank in zip(relays, prefill, strict=True):
                server = await asyncio.start_server(relay.serve, HOST, rank.settings.address.port)
                stack.callback(server.close)
            relays[1].flowing.clear()
            advertised = Address(HOST, first.settings.address.port)
            async with connected_client(advertised, decode[0].settings.address) as client:
                answer = asyncio.create_task(generate(client, LONGER))
                await asyncio.wait_for(relays[1].held.wait(), 20)
                relays[1].flowing.set()
                return await answer

    with workers_of(folder, (2, 1), tmp_path, transport="zmq") as workers:
        assert asyncio.run(ask(*workers)) == oracle.greedy(LONGER, 8)


def test_a_latent_is_all_that_deepseek_caches(checkpoint):
    assert describe_model(checkpoint("deepseek_v3")[0]).kv_token_bytes == 3 * (48 + 16) * 4


def test_ranks_cut_their_parts_out_of_the_middle_of_fp8_blocks(checkpoint, tmp_path):
    quantised, exact = in_block_fp8(checkpoint("deepseek_v3")[0], tmp_path)
    with workers_of(quantised, (4, 2), tmp_path) as workers:
        assert answers(workers) == [Oracle(exact).greedy(p, 8) for p in [*PROMPTS, LONGER]]


@pytest.mark.parametrize("tp_sizes", list(itertools.product([1, 2, 3, 6, 12], repeat=2)), ids=str)
def test_lanes_bring_each_rank_all_that_it_holds_once_from_a_rank_that_has_it(tp_sizes):
    state = StateSpec(12, 24, 16, 16, 4)
    for paged in (
        KVSpec(6, 32, "float32"),
        KVSpec(1, 32, "float32"),
        LatentSpec(32, 16, "float32"),
    ):
        specs = (state, paged, state) * 4
        layout, arrived = Layout(specs, tp_sizes), Counter()
        for lane in layout.lanes:
            for layer, head in itertools.product(layout.layers(lane), lane.heads):
                assert head in part_of(divisions(specs[layer]), lane.sender, tp_sizes[0])
                arrived.update((rank, layer, head) for rank in lane.receivers)
        assert arrived == Counter(
            (rank, layer, head)
            for rank, (layer, spec) in itertools.product(range(tp_sizes[1]), enumerate(specs))
            for head in part_of(divisions(spec), rank, tp_sizes[1])
        )
