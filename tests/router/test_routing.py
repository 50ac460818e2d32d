import itertools
import pickle
import random
from array import array

import pytest
from msgspec.structs import replace

from engine.protocol.address import Address
from engine.protocol.messages import (
    AttemptId,
    CacheChanges,
    Capacity,
    Counters,
    Report,
    ResumeRecord,
    SamplingParams,
    Token,
    Tokens,
)
from engine.scheduling.kv.block_pool import BlockPool, block_keys, chain_hash, root_hash
from engine.scheduling.kv.checkpoints import KEY_MASKS
from router.config import RoutingSettings, WorkerEntry
from router.dispatch.actions import Placed
from router.dispatch.dispatcher import Dispatcher
from router.routing.candidates import Routes
from router.routing.decision import RoutingContext
from router.routing.policy import POLICIES
from router.routing.prefix_index import PrefixLookup, block_hasher
from router.routing.registry import WorkerRegistry
from router.routing.request import RoutingRequest
from router.routing.worker_state import Backlog, PromptCost

BLOCK = 16
# 10 ms a step and 1 ms a token, and 20 ms for a decode step of any size.
TIMINGS = {"prefill_steps": [(10, 0.02), (100, 0.11)], "decode_steps": [(1, 0.02), (8, 0.02)]}


def text(seed, size):
    return tuple(random.Random(seed).choices(range(1000), k=size))


class Cluster:
    """A dispatcher, and workers that are no more than their block pools."""

    def __init__(
        self,
        names="p0 p1 d0",
        blocks=1000,
        caches=True,
        timings=TIMINGS,
        chunk_tokens=1000,
        lookbacks=(),
        **routing,
    ):
        roles = {name: "prefill" if name[0] == "p" else "decode" for name in names.split()}
        registry = WorkerRegistry(
            WorkerEntry(name, role, Address(name, 1)) for name, role in roles.items()
        )
        routing = RoutingSettings(model_identity="model", **routing)
        self.dispatcher = Dispatcher(registry, 100, routing=routing)
        self.pools = {name: BlockPool(blocks) for name in roles}
        self.report = Report(
            "epoch", Capacity(blocks, BLOCK, 64), Counters(), chunk_tokens=chunk_tokens
        )
        self.report = replace(self.report, lookbacks=dict(lookbacks))
        self._ids = map(str, itertools.count())
        for name, pool in self.pools.items():
            self.hear(name, cache=pool.contents() if caches else None, **timings)

    def hear(self, name, **fields):
        self.dispatcher.report(name, replace(self.report, **fields))

    def cache(self, name, tokens, salt="", model="model", skip=0):
        pool, parent = self.pools[name], root_hash(model, salt)
        blocks, _ = pool.allocate(len(tokens) // BLOCK)
        for index, block in enumerate(blocks):
            parent = chain_hash(parent, tokens[index * BLOCK :][:BLOCK])
            if not 0 < index <= skip:
                pool.cache_block(block, parent)
        pool.free(blocks)
        self.dispatcher.tokens(name, Tokens([], pool.changes()))

    def send(self, tokens, now=0, salt="", choices=1, tenant="a", **params):
        self.last = next(self._ids)
        record = ResumeRecord(tokens, SamplingParams(200, **params), cache_salt=salt, tenant=tenant)
        self.dispatcher.submit([self.last, *map(str, range(-choices + 1, 0))], record)
        [route] = [a.workers for a in self.dispatcher.poll(now) if isinstance(a, Placed)]
        return route

    def ask(self, tokens, **options):
        """Where it would go."""
        route = self.send(tokens, **options)
        self.dispatcher.cancel(self.last)
        return route


def test_a_prompt_goes_to_the_worker_with_the_longest_part_of_it():
    cluster, prompt = Cluster("p0 p1 p2 d0"), text(0, 400)
    cluster.cache("p0", prompt[:100])
    cluster.cache("p1", prompt[:300])
    assert {cluster.ask(prompt)[0] for _ in range(4)} == {"p1"}


def test_a_cached_prefix_counts_only_as_far_as_its_last_checkpoint():
    cluster, prompt = Cluster("p0 p1 d0", lookbacks={"state": 1}), text(0, 400)
    keys = block_keys(root_hash("model", ""), prompt, BLOCK)
    for name, tokens, saved_after in (("p0", 160, 160), ("p1", 320, 48)):
        cluster.cache(name, prompt[:tokens])
        state = array("Q", [keys[saved_after // BLOCK - 1] ^ KEY_MASKS["state"]])
        cluster.dispatcher.tokens(name, Tokens([], CacheChanges(state.tobytes())))
    assert {cluster.ask(prompt)[0] for _ in range(4)} == {"p0"}


def test_a_short_prompt_returns_to_its_idle_worker_whatever_the_timings_say():
    cluster, prompt = Cluster(), text(0, BLOCK + 1)
    cluster.cache("p1", prompt)
    cluster.hear("p0", prefill_steps=[(100, 0.11)] * 40)
    cluster.hear("p1", prefill_steps=[(100, 0.55)] * 20)
    assert {cluster.ask(prompt)[0] for _ in range(4)} == {"p1"}


def test_a_tenants_only_prompt_does_not_count_on_waiting_for_another_tenants():
    cluster, prompt = Cluster(chunk_tokens=100), text(0, 800)
    cluster.cache("p0", prompt[:320])
    for name in "wxyz":
        cluster.dispatcher.registry.workers["p0"].backlog.add(name, PromptCost(0.4, 0, []), 0, "a")
    assert [cluster.ask(prompt, tenant=name)[0] for name in "ab"] == ["p1", "p0"]


def behind(queued, chunk_tokens=1000):
    """p0 holds 320 tokens of a prompt of 800, and has others to compute."""
    cluster, prompt, other = Cluster(chunk_tokens=chunk_tokens), text(0, 800), text(1, 4000)
    cluster.cache("p0", prompt[:320])
    cluster.cache("p0", other)
    assert {cluster.send(other + text(size, size))[0] for size in queued} == {"p0"}
    return cluster, prompt


@pytest.mark.parametrize(("queued", "expected"), [([100, 150], "p0"), ([420], "p1")])
def test_a_cached_prefix_is_worth_a_wait_as_long_as_its_computing(queued, expected):
    cluster, prompt = behind(queued)
    assert cluster.ask(prompt)[0] == expected
    assert cluster.ask(prompt, now=0.2)[0] == "p0"  # By then, half of the queue is done.


@pytest.mark.parametrize(("chunk_tokens", "expected"), [(128, "p0"), (1000, "p1")])
def test_a_longer_prompt_in_the_queue_costs_only_the_wait_for_a_chunk(chunk_tokens, expected):
    cluster, prompt = behind([3000], chunk_tokens)
    assert cluster.ask(prompt)[0] == expected


@pytest.mark.parametrize(("ahead", "expected"), [(200, "p0"), (480, "p1")])
def test_a_prompt_may_wait_for_blocks_where_it_is_cached_but_passes_no_other(ahead, expected):
    cluster, prompt = Cluster(blocks=35, chunk_tokens=16, local_prefill_steps=0), text(0, 400)
    cluster.dispatcher.registry.workers["d0"].capacity = Capacity(1000, BLOCK, 64)
    cluster.cache("p0", prompt[:320])
    assert cluster.send(text(1, ahead))[0] == "p0"
    assert cluster.ask(prompt)[0] == expected


def test_a_first_token_ends_a_prompts_place_in_the_queue():
    cluster, prompt = Cluster(), text(0, 100)
    cluster.cache("p0", prompt)
    cluster.send(prompt + text(1, 900))
    key = AttemptId(cluster.last)
    assert cluster.ask(prompt)[0] == "p1"
    cluster.dispatcher.token("p0", Token(key, 0, 5))
    assert cluster.ask(prompt)[0] == "p0"


def test_a_prompt_follows_one_that_is_still_computing_the_same_start():
    cluster, document = Cluster(), text(0, 800)
    cluster.send(text(1, 100))
    busy = cluster.send(document + text(2, 20))[0]
    assert cluster.send(document + text(3, 20))[0] == busy


def test_without_prefix_caching_no_prompt_waits_for_another():
    cluster, document = Cluster(caches=False), text(0, 800)
    assert cluster.send(document)[0] != cluster.send(document)[0]


@pytest.mark.parametrize("other", [{"salt": "theirs"}, {"model": "another"}])
def test_another_tenants_or_models_blocks_attract_nothing(other):
    cluster, prompt = Cluster(), text(0, 400)
    cluster.cache("p0", prompt, **other)
    cluster.cache("p1", prompt[:100])
    assert cluster.ask(prompt)[0] == "p1"
    assert cluster.ask(prompt, salt="theirs")[0] == "p0"


def test_evicted_blocks_and_a_restarted_workers_attract_nothing():
    cluster, prompt = Cluster("p0 p1 p2 d0", blocks=40), text(0, 400)
    for name, size in [("p0", 400), ("p1", 300), ("p2", 200)]:
        cluster.cache(name, prompt[:size])
    cluster.cache("p0", text(1, 600))
    assert cluster.ask(prompt)[0] == "p1"
    cluster.hear("p1", epoch="new", cache=BlockPool(1).contents())
    assert cluster.ask(prompt)[0] == "p2"


def test_a_shared_first_block_does_not_draw_all_new_prompts_to_one_worker():
    cluster, start = Cluster(), text(0, BLOCK)
    cluster.cache("p0", start)
    picks = [cluster.ask(start + text(seed, 400))[0] for seed in range(1, 11)]
    assert picks.count("p1") == 5


def test_a_slow_worker_is_avoided_until_its_record_has_faded():
    cluster = Cluster()
    cluster.hear("p0", prefill_steps=[(100, 0.11)] * 40)
    cluster.hear("p1", prefill_steps=[(100, 0.33)] * 20)
    assert {cluster.ask(text(seed, 400))[0] for seed in range(6)} == {"p0"}
    for name in ["p0", "p1"] * 2000:
        cluster.hear(name)
    assert {cluster.ask(text(seed, 400))[0] for seed in range(6)} == {"p0", "p1"}


def test_decode_goes_where_the_prefix_is_unless_that_worker_is_much_fuller():
    cluster, prompt = Cluster("p0 d0 d1"), text(0, 400)
    cluster.cache("d1", prompt[:200])
    assert [cluster.ask(prompt)[1], cluster.send(prompt)[1]] == ["d1", "d1"]
    assert cluster.send(prompt)[1] == "d0"


@pytest.mark.parametrize(
    ("held", "rest", "steps", "stays"),
    [
        (320, 20, 1, True),
        (320, 21, 1, False),
        (320, 39, 2, True),
        (320, 1, 0, False),
        (16, 12, 1, False),  # Cheap, but not nearly all.
    ],
)
def test_decode_finishes_a_prefill_that_costs_it_no_more_than_a_step(held, rest, steps, stays):
    cluster, prompt = Cluster(local_prefill_steps=steps * 1.01), text(0, held + rest)
    cluster.cache("d0", prompt[:held])
    assert (cluster.ask(prompt) == ("d0",)) == stays


def test_small_prefills_that_come_together_share_that_allowance():
    cluster, history = Cluster(), text(0, 320)
    cluster.cache("d0", history)
    assert [len(cluster.send(history + text(seed, 8))) for seed in (1, 2, 3)] == [1, 1, 2]


def test_decode_takes_no_prefill_without_evidence():
    prompt = text(0, 321)
    unmeasured, gapped, whole = Cluster(timings={}), Cluster(), Cluster()
    unmeasured.cache("d0", prompt)
    gapped.cache("d0", prompt, skip=2)
    whole.cache("d0", prompt)
    assert len(whole.ask(prompt)) == 1
    assert len(unmeasured.ask(prompt)) == len(gapped.ask(prompt)) == 2
    assert len(whole.ask(prompt, prompt_logprobs=1)) == len(whole.ask(prompt, choices=2)) == 2


def test_colocated_workers_follow_a_prefix_until_its_holder_decodes_too_many():
    timings = TIMINGS | {"decode_steps": [(1, 0.02), (11, 0.03)]}
    cluster, start, picks = Cluster("d0 d1", timings=timings), text(0, 320), []
    cluster.cache("d1", start)
    for seed in range(1, 5):
        picks += cluster.send(start + text(seed, 5))
        cluster.dispatcher.token(picks[-1], Token(AttemptId(cluster.last), 0, 5))
    assert picks == ["d1", "d1", "d1", "d0"]


@pytest.mark.parametrize(
    ("policy", "expected"), [("round_robin", "p0 p1 p0 p1"), ("least_loaded", "p0 p1 p1 p1")]
)
def test_the_baselines_ignore_caches(policy, expected):
    cluster, prompt = Cluster(policy=policy), text(0, 900)
    cluster.cache("p0", prompt)
    cluster.cache("d0", prompt)
    assert [cluster.send(prompt[:size])[0] for size in (900, 33, 33, 33)] == expected.split()


@pytest.mark.parametrize("policy", POLICIES)
def test_a_policy_changes_nothing(policy):
    cluster, prompt = Cluster("p0 p1 d0 d1", policy=policy), text(0, 400)
    cluster.cache("p1", prompt[:320])
    cluster.send(text(1, 100))
    registry = cluster.dispatcher.registry
    routes = Routes.find([*registry.workers.values()], set(), 400, 600, may_hand_off=True)
    request = RoutingRequest("new", ResumeRecord(prompt, SamplingParams(200)))
    context = RoutingContext(RoutingSettings(policy), registry.latency, block_hasher("model"), 0)
    before = pickle.dumps(registry)
    decision = POLICIES[policy](request, routes, context)
    assert pickle.dumps(registry) == before
    assert [worker.engine_id for worker in decision.workers] == ["p1", "d1"]
    if policy == "cache_aware":
        assert (decision.cost.tokens, decision.cost.time_s) == (80, pytest.approx(0.09))


def test_a_broken_link_outweighs_any_cache():
    cluster, prompt = Cluster("p0 p1 d0 d1"), text(0, 400)
    cluster.cache("p0", prompt)
    cluster.cache("d0", prompt[:200])
    cluster.dispatcher.link_health.down_links = {("p0", "d0")}
    assert cluster.ask(prompt) == ("p1", "d0")
    cluster.dispatcher.link_health.down_links |= {("p1", "d0")}
    assert cluster.ask(prompt) == ("p0", "d1")


def test_skipping_hopeless_workers_changes_no_decision(monkeypatch):
    def decisions():
        cluster, chance = Cluster("p0 p1 p2 p3 d0 d1 d2 d3", blocks=4000), random.Random(0)
        for index in range(60):
            prompt = text(index % 3, chance.randrange(20, 600)) + text(9 + index, 1 + index)
            cluster.cache(chance.choice([*cluster.pools]), prompt[: chance.randrange(600)])
            yield cluster.send(prompt, now=index / 50)

    pruned = list(decisions())
    monkeypatch.setattr(PrefixLookup, "may_hold", lambda *_: True)
    assert pruned == list(decisions())
    assert len({name for route in pruned for name in route}) == 8


def test_a_backlogs_errors_end_with_the_prompts_that_caused_them():
    backlog = Backlog()
    for name in "abc":
        backlog.add(name, PromptCost(1.0, 0, []), now=0)
    assert [backlog.wait_s(now, 9, 0) for now in (0, 0.5, 50)] == [3, 2.5, pytest.approx(2.1)]
    backlog.remove("a")
    backlog.remove("b")
    assert backlog.wait_s(0.1, 9, 0) == 1
