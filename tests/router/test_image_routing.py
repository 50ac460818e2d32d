"""Where a prompt with images goes, and what it waits for, when few workers hold the tower."""

import pytest
from msgspec.structs import replace

from engine.protocol.messages import (
    AttemptId,
    Counters,
    Headroom,
    PromptImage,
    ResumeRecord,
    Returned,
    SamplingParams,
    Token,
    Tokens,
)
from engine.scheduling.kv.block_pool import block_keys, root_hash
from router.config import RoleLimits, RoutingSettings
from router.dispatch.actions import Failed
from router.routing.image_index import ImageIndex
from router.routing.policy import POLICIES
from tests.router.test_dispatcher import placed, sent
from tests.router.test_routing import BLOCK, Cluster, text

PROMPT = text(0, 400)
CAT, DOG = (PromptImage(name * 32, ((20, 320),), data=name * 6400) for name in (b"c", b"d"))
# An image of 300 tokens takes 30 s, and its tokens then take 0.3 s in the text model.
SLOW_TOWER = Counters(encoded_images=1, encoded_image_tokens=300, image_encode_s=30.0)


class ImageCluster(Cluster):
    def __init__(self, names="p0 p1 d0", towers="p0 p1", wait_s=0, **options):
        self.towers = towers.split()
        super().__init__(names, **options)
        self.dispatcher._route_finder.failover_timeout_s = wait_s

    def hear(self, name, **fields):
        super().hear(name, **{"encodes_images": name in self.towers} | fields)

    def submit(self, name, *images, tokens=PROMPT, max_tokens=200, now=0):
        record = ResumeRecord(tokens, SamplingParams(max_tokens), images=images)
        self.dispatcher.submit([name], record)
        return self.dispatcher.poll(now)

    def route(self, name, *images, **options):
        return placed(self.submit(name, *images, **options))[name]

    def cache_image(self, name, image):
        pool = self.pools[name]
        keys = block_keys(root_hash("model", ""), PROMPT, BLOCK, [image])
        for block, key in zip(pool.allocate(len(keys))[0], keys, strict=True):
            pool.cache_block(block, key.to_bytes(8))
        self.dispatcher.tokens(name, Tokens([], pool.changes()))

    def set_state(self, name, state):
        entries = self.dispatcher.registry.entries
        entries[name] = replace(entries[name], state=state)
        self.dispatcher.review()

    def errors_at(self, now):
        self.dispatcher.review()
        return errors(self.dispatcher.poll(now))


def errors(actions):
    return [f"{a.error.status} {a.error}" for a in actions if isinstance(a, Failed)]


@pytest.mark.parametrize("policy", POLICIES)
def test_only_the_worker_that_encodes_an_image_is_sent_its_file(policy):
    messages = sent(ImageCluster(towers="p1", policy=policy).submit("a", CAT))
    assert {name: each.record.images for name, each in messages.items()} == {
        "p1": (CAT,),
        "d0": (replace(CAT, data=b""),),
    }
    colocated = sent(ImageCluster("d0 d1", towers="d1", policy=policy).submit("a", CAT))
    assert {name: each.record.images for name, each in colocated.items()} == {"d1": (CAT,)}


def test_a_prefix_counts_only_for_the_image_that_it_was_computed_with():
    cluster = ImageCluster()
    cluster.cache_image("p0", CAT)
    cluster.cache_image("p1", DOG)
    for image, worker in [(CAT, "p0"), (CAT, "p0"), (DOG, "p1"), (DOG, "p1")]:
        assert cluster.route("a", image)[0] == worker
        cluster.dispatcher.cancel("a")


def test_an_image_after_other_text_goes_to_the_worker_that_has_its_features():
    cluster = ImageCluster()
    cluster.hear("p0", counters=SLOW_TOWER)
    routes = [cluster.route(str(seed), CAT, tokens=text(seed, 400)) for seed in range(4)]
    assert len(set(routes)) == 1


def test_features_are_forgotten_as_others_come_and_are_not_shared_between_salts():
    index, record = ImageIndex(), ResumeRecord(PROMPT, SamplingParams(1), images=(CAT,))
    index.add(record, 0)
    assert index.tokens_to_encode(record, 0) == 0
    assert index.tokens_to_encode(replace(record, cache_salt="other"), 0) == 300
    for number in range(200):
        index.add(replace(record, images=(replace(DOG, digest=bytes([number])),)), 0)
    assert [index.tokens_to_encode(record, cached) for cached in (319, 320)] == [300, 0]


def test_two_new_images_spread_over_two_workers_although_one_has_their_first_text():
    cluster, late = ImageCluster(), [replace(each, spans=((370, 390),)) for each in (CAT, DOG)]
    cluster.cache("p0", PROMPT[:368])
    cluster.hear("p0", counters=SLOW_TOWER)
    assert [cluster.route(name, each)[0] for name, each in zip("ab", late, strict=True)] == [
        "p0",
        "p1",
    ]


@pytest.mark.parametrize(("towers", "route"), [("p0", ("p0", "d0")), ("p0 d0", ("d0",))])
def test_decode_finishes_or_takes_over_a_prompt_only_if_it_has_the_tower(towers, route):
    finishing = ImageCluster("p0 d0", towers, local_prefill_steps=100)
    finishing.cache_image("d0", CAT)
    assert finishing.route("a", CAT) == route

    offloading = ImageCluster("p0 d0", towers, offloads=True)
    offloading.hear("d0", headroom=Headroom(prompt_tokens_per_s=0))
    offloading.route("long", tokens=text(1, 5000))
    offloading.hear("d0", headroom=Headroom(prompt_tokens_per_s=1000))
    assert (
        offloading.route(
            "a",
            CAT,
        )
        == route
    )


def test_without_a_prefill_worker_it_waits_and_text_goes_ahead():
    cluster = ImageCluster("p0 d0", wait_s=10)
    cluster.set_state("p0", "starting")
    assert cluster.submit("a", CAT) == []
    assert cluster.route("text") == ("d0",)
    assert cluster.errors_at(9) == []
    cluster.set_state("p0", "serving")
    cluster.hear("p0")
    assert placed(cluster.dispatcher.poll(9)) == {"a": ("p0", "d0")}


@pytest.mark.parametrize(
    ("trouble", "fails_at", "cause"),
    [
        ("starting", 10, "none is available. It has waited 10 s."),
        ("failed", 0, "none is available. See `cluster status`."),
        ("link", 10, "none has a working link to a decode worker. It has waited 10 s."),
    ],
)
def test_the_wait_for_a_tower_ends_with_its_cause(trouble, fails_at, cause):
    cluster = ImageCluster("p0 d0", wait_s=10)
    if trouble == "link":
        cluster.dispatcher.link_health.down_links.add(("p0", "d0"))
    else:
        cluster.set_state("p0", trouble)
    seen = {0: errors(cluster.submit("a", CAT))} | {now: cluster.errors_at(now) for now in (9, 10)}
    error = f"503 Only a prefill worker can encode this request's images, and {cause}"
    assert {now: each for now, each in seen.items() if each} == {fails_at: [error]}


def test_a_prompt_that_no_prefill_worker_can_hold_fails_at_once():
    cluster = ImageCluster("p0 d0", wait_s=10)
    cluster.hear("p0", epoch="new", capacity=replace(cluster.report.capacity, blocks=10))
    [error] = errors(cluster.submit("a", CAT))
    assert "the largest holds only 160 of its 400 tokens" in error


def test_failing_handoffs_end_in_an_error_unless_decode_has_the_tower():
    def outcomes(towers, attempts):
        cluster = ImageCluster("p0 d0", towers)
        cluster.submit("a", CAT)
        for attempt in range(attempts):
            cluster.dispatcher.returned("d0", Returned(AttemptId("a", attempt), "handoff", "lost"))
            actions = cluster.dispatcher.poll()
            yield placed(actions).get("a") or errors(actions)

    assert list(outcomes("p0 d0", 2)) == [("p0", "d0"), ("d0",)]
    *retries, [error] = outcomes("p0", 5)
    assert retries == [("p0", "d0")] * 4
    assert "failed 5 times in a row (d0 reports a failed handoff: lost)" in error


def test_a_resume_goes_through_a_prefill_worker_with_the_file():
    cluster = ImageCluster("p0 d0 d1")
    _, decode = cluster.route("a", CAT)
    for position in range(5):
        cluster.dispatcher.token(decode, Token(AttemptId("a"), position, 7))
    cluster.dispatcher.lose(decode, "drained", has_died=False)
    record = sent(cluster.dispatcher.poll())["p0"].record
    assert (record.images, record.output_ids) == ((CAT,), (7,) * 5)


def test_an_image_that_kills_two_prefill_workers_is_not_tried_again():
    cluster = ImageCluster("p0 p1 p2 d0", "p0 p1 p2", wait_s=10)
    actions = cluster.submit("a", CAT)
    for _ in range(2):
        cluster.dispatcher.lose(placed(actions)["a"][0], "killed")
        for name in list(cluster.dispatcher.registry.alive):
            cluster.hear(name)
        actions = cluster.dispatcher.poll()
    [error] = cluster.errors_at(2)
    assert error.startswith("500 Two workers died as they took up this request")


def test_a_large_file_uses_up_the_placement_budget():
    cluster = ImageCluster()
    cluster.dispatcher._tokens_left = 10_000
    cluster.route("a", CAT)
    assert not cluster.dispatcher.is_out_of_budget
    cluster.route("b", replace(DOG, data=bytes(1 << 20)))
    assert cluster.dispatcher.is_out_of_budget


def test_the_demand_counts_the_towers_time_for_images_that_no_prefix_covers():
    def demand(cached_tokens, counters=SLOW_TOWER):
        cluster = ImageCluster(timings={})
        cluster.hear("p0", counters=counters)
        (measured := cluster.dispatcher.roles.demand).measure(0, 1e-9, 0)
        prefill, _ = cluster.route("a", CAT)
        cluster.dispatcher.token(prefill, Token(AttemptId("a"), 0, 7, cached_tokens=cached_tokens))
        measured.measure(1000, 1e-9, 0)
        return 1000 * measured.prefill

    assert [demand(cached) for cached in (0, 304, 320)] == pytest.approx([30, 30, 0])
    assert demand(0, replace(SLOW_TOWER, image_cache_hits=2)) == pytest.approx(10)


def test_a_steady_stream_of_slow_images_gets_a_worker_from_decode_and_prefill_keeps_its_last():
    cluster = ImageCluster("p0 d0 d1", timings={})
    cluster.hear("p0", counters=replace(SLOW_TOWER, image_encode_s=4.0))
    roles, leaving = cluster.dispatcher.roles, set()
    roles.limits = RoleLimits(planned_prefill=1)
    for tick in range(1500):
        if tick < 200 and tick % 20 == 0:
            roles.demand.count_images(ResumeRecord(PROMPT, SamplingParams(1), images=(CAT,)))
        cluster.dispatcher.review_roles(tick / 5)
        leaving.update(roles.leaving)
    assert leaving == {"d1"}


def test_a_models_hasher_is_dropped_once_its_workers_are_gone():
    dispatcher = ImageCluster().dispatcher
    for version in range(1, 4):
        dispatcher.reconfigure(100, 0, RoutingSettings(), {version: f"model {version}"})
    assert dispatcher._hashers.keys() == {0, 3}
