"""What a prefill worker does with the KV store, on virtual time. No model or store runs.

A block's stand-in KV is the tuple of all tokens up to its end. Each step checks the KV before it.
"""

import random
from collections import deque

import pytest
from msgspec.structs import replace

from engine.config import TransferSettings, WorkerSettings
from engine.protocol.address import Address
from engine.protocol.kv_store import StoreAccess
from engine.protocol.messages import (
    AttemptId,
    Cancel,
    Capacity,
    Counters,
    Poll,
    Prefill,
    ResumeRecord,
    SamplingParams,
    Tokens,
)
from engine.scheduling.core import EngineCore
from engine.scheduling.events import (
    Call,
    CallEnded,
    PoisonBlock,
    Received,
    RunStep,
    Send,
    StepEnded,
)
from engine.scheduling.output import StepResult
from kvtransfer.store.connector import StoreConnector
from kvtransfer.store.ops import CopyIn, CopyOut, Find, Get, Outcome, Probe, Put, Remove
from prefill.policy import PrefillPolicy
from tests.support.models import engine_settings, random_prompt

BLOCK, BLOCK_BYTES = 16, 16 * 1536
POOL_BYTES = 2 << 20  # It takes 68 blocks of a prompt, in pieces of four.
CORRUPT = "corrupt"


class Worker:
    def __init__(self, engine, store, always_fetch):
        access = StoreAccess(POOL_BYTES, Address("", 0), 0, 0, always_fetch=always_fetch)
        self.settings = WorkerSettings(
            "prefill-0", "prefill", None, engine, TransferSettings(1), kv_pool=access
        )
        self.counters, self.store, self.store_room = Counters(), store, float("inf")
        self.kv, self.buffer, self.prompts, self.cached = {}, [], {}, {}
        self.steps, self.op, self.history = deque(), None, []
        self.now, self.token_s, self.block_s = 0.0, 1e-3, 1e-3
        blocks, policy = engine.capacity.blocks, PrefillPolicy(engine)
        self.core = EngineCore(self.settings, "epoch", blocks, self.counters, policy)
        self.core.add_connector(StoreConnector(self.core, is_up=False))
        self.counts = self.counters.kv_store
        self.take(Poll())
        self.settle()

    def happen(self, *events):
        for action in self.core.step(events, self.now):
            match action:
                case Call(op=PoisonBlock(block)):
                    self.kv.pop(block, None)
                case Call(_, op, then):
                    assert self.op is None
                    self.op = op, then
                    self.history.append(type(op))
                case RunStep(output):
                    self.steps.append(output)
                case Send(message=Tokens(tokens)):
                    self.cached |= {token.key.request_id: token.cached_tokens for token in tokens}

    def take(self, message):
        self.happen(Received(b"router", message))

    def add(self, name, prompt, salt="", **params):
        self.prompts[name] = salt, *prompt
        record = ResumeRecord(tuple(prompt), SamplingParams(1, **params), cache_salt=salt)
        self.take(Prefill(AttemptId(name), record, False))

    def wait(self, seconds):
        self.now += seconds
        self.happen()

    def step(self):
        plan = self.steps.popleft()
        for row in plan.rows:
            for index, block in enumerate(row.blocks[: -(-row.end // BLOCK)]):
                right = self.prompts[row.key.request_id][: 1 + min(row.end, (index + 1) * BLOCK)]
                if index < row.start // BLOCK:
                    assert self.kv[block] == right
                self.kv[block] = right
        scores = {row.key: [] for row in plan.rows}
        result = StepResult(
            [0] * sum(row.sample_count for row in plan.rows), prompt_logprobs=scores
        )
        self.happen(StepEnded(plan, result, self.token_s * plan.tokens))

    def answer(self, outcome=None):
        (order, then), self.op = self.op, None
        self.happen(CallEnded(then, outcome or self._carry_out(order)))

    def answer_until(self, kind, count=1):
        """Leaves that order under way."""
        start = len(self.history) - bool(self.op)
        while self.history[start:].count(kind) < count:
            self.answer() if self.op else self.step()

    def settle(self):
        while self.op or self.steps:
            self.answer() if self.op else self.step()
        assert self.core.pool.held == 0
        assert not (self.counts.is_up and self.counts.pending_blocks)

    def serve(self, prompt, **options):
        """The tokens that it did not compute."""
        self.add(name := f"request {len(self.prompts)}", prompt, **options)
        self.settle()
        return self.cached[name]

    def _carry_out(self, order):
        match order:
            case Find(hashes):
                return Outcome(tuple(i for i, h in enumerate(hashes) if h not in self.store))
            case Get(hashes):
                self.now += self.block_s * len(hashes)
                self.buffer = [self.store.get(h) for h in hashes]
                bad = tuple(i for i, kv in enumerate(self.buffer) if kv in (None, CORRUPT))
                return Outcome(bad, "corrupt" if bad and self.buffer[bad[0]] else None)
            case Put(hashes):
                if len(self.store) + len(hashes) > self.store_room:
                    return Outcome(tuple(range(len(hashes))), "full")
                self.store.update(zip(hashes, self.buffer, strict=True))
            case Remove(hashes):
                for block_hash in hashes:
                    self.store.pop(block_hash, None)
            case CopyIn(blocks):
                self.kv.update(zip(blocks, self.buffer, strict=False))
            case CopyOut(blocks):
                self.buffer = [self.kv.get(block, ("scrubbed",)) for block in blocks]
        return Outcome()


@pytest.fixture(scope="module")
def engine(tiny):
    return engine_settings(
        tiny, Capacity(100, BLOCK, 8), max_num_batched_tokens=64, poison_free_blocks=True
    )


@pytest.fixture
def store():
    return {}


@pytest.fixture
def start(engine, store):
    def make(blocks=100, always_fetch=True):
        capacity = Capacity(blocks, BLOCK, 8)
        return Worker(replace(engine, capacity=capacity), store, always_fetch)

    return make


PROMPT = random_prompt(200, 0)  # Twelve blocks, and eight tokens.


@pytest.fixture
def pooled(start):
    """A new worker, when another has published PROMPT."""
    start().serve(PROMPT)
    return start()


def test_a_fetched_prefix_counts_for_the_pool_and_then_for_the_local_cache(pooled):
    assert [pooled.serve(PROMPT), pooled.serve(PROMPT)] == [192, 192]
    assert (pooled.counts.hit_tokens, pooled.counters.prefix_hit_tokens) == (192, 192)
    assert (pooled.counts.fetched_bytes, pooled.counts.published_bytes) == (12 * BLOCK_BYTES, 0)
    assert pooled.counters.prefill_tokens == 16


def test_only_what_the_local_cache_lacks_is_fetched_and_only_what_the_pool_lacks_is_put(pooled):
    assert pooled.serve(PROMPT[:70]) == 64
    assert pooled.serve(PROMPT[:150] + random_prompt(50, 1)) == 144
    assert (pooled.counts.hit_tokens, pooled.counters.prefix_hit_tokens) == (144, 64)
    assert pooled.counts.published_bytes == 3 * BLOCK_BYTES


def test_the_last_token_other_salts_and_scored_prompts_are_computed(pooled, start):
    assert pooled.serve(PROMPT, salt="other") == 0
    assert pooled.serve(PROMPT, prompt_logprobs=1) == 0
    assert start().serve(PROMPT[:192]) == 176


def test_a_block_that_is_evicted_after_the_lookup_leaves_a_partial_hit(pooled, store):
    pooled.add("a", PROMPT)
    pooled.answer_until(Get)
    del store[list(store)[6]]
    pooled.settle()
    assert (pooled.cached["a"], len(store)) == (96, 12)


def test_corrupt_blocks_are_replaced_after_one_recompute(pooled, store, start):
    store.update(dict.fromkeys(list(store)[5:], CORRUPT))
    assert (pooled.serve(PROMPT), pooled.counts.failures["corrupt"]) == (80, 1)
    assert start().serve(PROMPT) == 192


def test_equal_prompts_fetch_once_and_compute_once(pooled):
    cold = random_prompt(200, 1)
    for name, prompt in {"a": PROMPT, "b": PROMPT, "c": cold, "d": cold}.items():
        pooled.add(name, prompt)
    pooled.settle()
    assert pooled.cached == {"a": 192, "b": 192, "c": 0, "d": 192}
    assert pooled.counts.hit_tokens == 192


def test_a_pooled_prompt_passes_a_shorter_one_and_steps_go_on_during_its_fetch(pooled):
    pooled.add("cold", random_prompt(190, 1))
    pooled.answer()
    pooled.add("pooled", PROMPT)
    pooled.answer()
    pooled.step()
    assert isinstance(pooled.op[0], Get) and pooled.steps
    while pooled.op:
        pooled.answer()
    pooled.settle()
    assert list(pooled.cached) == ["pooled", "cold"]


@pytest.mark.parametrize(("during", "held"), [(Find, 0), (Get, 0), (CopyIn, 13)])
def test_a_cancel_frees_blocks_as_soon_as_no_copy_names_them(pooled, during, held):
    pooled.add("a", PROMPT)
    pooled.answer_until(during)
    pooled.take(Cancel(AttemptId("a")))
    assert pooled.core.pool.held == held
    orders = len(pooled.history)
    pooled.settle()
    assert (pooled.history[orders:], pooled.cached, pooled.counts.hit_tokens) == ([], {}, 0)


@pytest.mark.parametrize(("during", "count", "cached"), [(Find, 1, 0), (Get, 2, 64)])
def test_a_silent_pool_costs_one_timeout_and_is_skipped_until_it_answers(
    pooled, during, count, cached
):
    pooled.add("a", PROMPT)
    pooled.answer_until(during, count)
    pooled.wait(0.9)
    assert not pooled.steps
    pooled.wait(0.2)
    pooled.add("b", random_prompt(50, 1))
    while pooled.steps:
        pooled.step()
    assert pooled.cached == {"a": cached, "b": 0}
    assert (pooled.counts.is_up, pooled.counts.failures["timeout"]) == (False, 1)
    pooled.answer()  # Too late.
    assert pooled.op is None
    pooled.wait(0.3)
    pooled.answer(Outcome((), "error"))
    pooled.wait(0.3)
    assert pooled.op is None
    pooled.wait(0.3)
    pooled.answer()
    assert (pooled.counts.is_up, pooled.counts.skipped_as_down) == (True, 1)


def test_an_idle_worker_notices_an_outage_and_publishes_after_it(start, store):
    (worker := start()).wait(1.1)
    assert isinstance(worker.op[0], Probe)
    worker.answer(Outcome((), "error"))
    assert (worker.counts.is_up, worker.counts.failures["error"]) == (False, 1)
    worker.serve(PROMPT)
    assert (len(store), worker.counts.pending_blocks) == (0, 12)
    worker.wait(0.3)
    worker.settle()
    assert len(store) == 12


def test_a_slow_pool_is_given_up_within_a_fetch_and_tried_again_later(start):
    prompts = [random_prompt(330, seed) for seed in range(3)]
    for prompt in prompts:
        start().serve(prompt)
    worker = start(always_fetch=False)
    worker.serve(random_prompt(64, "timing"))
    worker.block_s = 2 * BLOCK * worker.token_s
    assert [worker.serve(prompt) for prompt in prompts[:2]] == [3 * 4 * BLOCK, 0]
    assert worker.counts.skipped_as_slower == 2
    worker.block_s /= 4
    worker.wait(31)
    assert worker.serve(prompts[2]) == 320


def test_publishing_waits_for_the_first_token_and_holds_no_block(start):
    (worker := start()).add("a", PROMPT)
    worker.answer()
    while worker.steps:
        assert worker.op is None
        worker.step()
    worker.answer_until(CopyOut)
    assert (worker.core.pool.held, worker.counts.pending_blocks) == (0, 12)


def test_a_prompt_that_crowds_the_cache_is_published_as_it_is_computed(start, store):
    (worker := start(blocks=13)).add("a", PROMPT)
    worker.answer_until(Put)
    assert worker.cached == {}
    worker.settle()
    assert len(store) == 12


def test_a_block_that_is_evicted_during_its_copy_is_not_published(start, store):
    (worker := start(blocks=2)).add("a", PROMPT[:20])
    worker.answer_until(CopyOut)
    [block] = worker.op[0].blocks
    # The last two share a step, so the last evicts the block, and then caches it in the same place.
    for name, prompt in {"b": [1], "c": [2], "d": PROMPT[:16]}.items():
        worker.add(name, prompt)
    worker.step()
    assert block not in worker.kv
    while worker.steps:
        worker.step()
    assert worker.kv[block] == ("", *PROMPT[:16])
    worker.answer()
    assert Put not in worker.history


def test_publishing_is_bounded_by_the_cache_the_pool_and_its_room(start, store):
    worker = start(blocks=20)
    worker.wait(1.1)  # Its probe stays unanswered, so nothing is published.
    for name in "abcde":
        worker.add(name, random_prompt(100, name), prompt_logprobs=1)
        while worker.steps:
            worker.step()
    assert (worker.counts.pending_blocks, worker.counts.dropped_blocks) == (18, 12)
    (worker := start()).serve(random_prompt(1500, 0))
    assert len(store) == 68
    worker.store_room = 72
    worker.serve(PROMPT)
    assert (worker.counts.failures["full"], worker.counts.dropped_blocks) == (1, 8)


def test_any_order_of_events_ends_every_request_with_the_right_kv(start, store):
    stems, hits = [random_prompt(200, seed) for seed in range(3)], 0
    for seed in range(150):
        chance = random.Random(seed)
        worker, cancelled = start(chance.choice([14, 30]), chance.random() < 0.5), set()
        for number in range(200):
            roll = chance.random()
            if roll < 0.08:
                prompt = chance.choice(stems)[: chance.randrange(200)] + [number] * 9
                worker.add(str(number), prompt, chance.choice(["", "salt"]))
            elif roll < 0.11 and worker.prompts:
                cancelled.add(name := chance.choice(list(worker.prompts)))
                worker.take(Cancel(AttemptId(name)))
            elif roll < 0.14 and store:
                store[damaged := chance.choice(list(store))] = CORRUPT
                if chance.random() < 0.5:
                    del store[damaged]
            elif roll < 0.18:
                worker.wait(chance.choice([0.3, 1.1]))
            elif roll < 0.2 and worker.op and not isinstance(worker.op[0], CopyIn | CopyOut):
                worker.answer(Outcome((), "error"))
            elif roll < 0.7 and worker.op:
                worker.answer()
            elif worker.steps:
                worker.step()
        worker.settle()
        assert worker.cached.keys() | cancelled == worker.prompts.keys(), seed
        hits += worker.counts.hit_tokens
    assert hits > 10_000
