"""The router's two elastic decisions: which prompts it offloads, and which workers change role."""

import pytest
from msgspec.structs import replace

from engine.protocol.messages import AttemptId, Decode, Headroom, Returned
from router.config import RoleLimits
from router.dispatch.actions import Interrupted, Placed, Send
from tests.router.test_routing import Cluster, text

HANDOFF = ("p0", "d0")


def behind(**routing):
    """Returns a cluster whose one prefill worker has a second's worth of prompts."""
    cluster = Cluster("p0 d0", chunk_tokens=100, offloads=True, **routing)
    assert [cluster.send(text(seed, 500)) for seed in (0, 1)] == [HANDOFF] * 2
    return cluster


def test_a_prompt_is_offloaded_only_while_prefill_is_behind():
    assert Cluster("p0 d0", offloads=True).ask(text(2, 500)) == HANDOFF
    assert behind().ask(text(2, 500)) == ("d0",)
    assert behind().ask(text(2, 20)) == HANDOFF  # It overtakes the others.
    assert behind(ttft_s=10).ask(text(2, 500)) == HANDOFF
    strict = Cluster("p0 d0", chunk_tokens=100)
    assert [strict.send(text(seed, 500)) for seed in range(5)] == [HANDOFF] * 5


@pytest.mark.parametrize(("tokens_per_s", "route"), [(0, HANDOFF), (200, HANDOFF), (600, ("d0",))])
def test_a_busy_decode_worker_gets_a_prompt_only_if_it_would_be_sooner(tokens_per_s, route):
    cluster = behind()
    cluster.hear("d0", headroom=Headroom(prompt_tokens_per_s=tokens_per_s))
    assert cluster.ask(text(2, 500)) == route


def test_the_choices_of_one_prompt_stay_on_their_prefill_worker():
    assert behind().send(text(2, 500), choices=3) == HANDOFF


def test_a_prompt_that_is_given_back_is_handed_off():
    cluster = behind()
    cluster.send(text(2, 500))
    cluster.dispatcher.returned("d0", Returned(AttemptId(cluster.last), "gap_limit"))
    actions = cluster.dispatcher.poll(0)
    assert Interrupted(cluster.last, "gap_limit") in actions
    assert Placed(cluster.last, HANDOFF) in actions
    [decode] = [a.message for a in actions if isinstance(a, Send) and isinstance(a.message, Decode)]
    assert decode.handoff_s is None


class Roles:
    """Three workers of each role, under a load that is given in workers."""

    def __init__(self, **limits):
        self.cluster, self.now = Cluster("p0 p1 p2 d0 d1 d2"), 0.0
        self.balancer, self.registry = (
            self.cluster.dispatcher.roles,
            self.cluster.dispatcher.registry,
        )
        self.balancer.limits = RoleLimits(3, **limits)

    def run(self, duration_s, prefill=0.0, decode=0.0, obeys=True):
        """Returns each switch, as its time since this call and the workers that it named."""
        switches, started = [], self.now
        while self.now < started + duration_s:
            self.now += 0.25
            decodes = [name for name, worker in self.registry.workers.items() if worker.decodes]
            for name in decodes:
                self.cluster.hear(name, headroom=Headroom(gap_load=decode / len(decodes)))
            self.balancer.demand.count_prompt(round(250 * prefill))
            self.cluster.dispatcher.review_roles(self.now)
            if obeys and (names := self.balancer.switching):
                switches.append((self.now - started, names))
                self._switch(names)
        return switches

    def _switch(self, names):
        entries = [entry for name, entry in self.registry.entries.items() if name not in names]
        for name in names:
            role = "prefill" if self.registry.entries[name].role == "decode" else "decode"
            number = sum(entry.role == role for entry in entries)
            entries.append(replace(entries[0], engine_id=f"{role[0]}{number}", role=role))
        self.registry.replace(entries)
        self.cluster.dispatcher.review()
        for entry in entries:
            self.cluster.hear(entry.engine_id)


def test_a_lasting_load_moves_the_last_workers_of_the_other_role_in_one_go():
    roles = Roles()
    [(after_s, names)] = roles.run(300, prefill=4.2, decode=0.5)
    assert (names, 4 < after_s < 15) == (("d1", "d2"), True)
    # Decode also holds blocks for the prompts in flight: 1.5 of 1,050 tokens for each busy worker.
    reserved = 1.5 * 4.2 * 1050 / 16_000
    expected = {"prefill": 0.85, "decode": 0.5 + reserved}
    assert roles.balancer.loads == pytest.approx(expected, abs=0.02)
    assert [name for _, names in roles.run(300, 0.5, 4.2) for name in sorted(names)[::-1]] == [
        "p4", "p3", "p2", "p1",
    ]  # fmt: skip


@pytest.mark.parametrize(("prefill", "decode"), [(2, 0.1), (0.1, 2), (4, 2.5), (2.5, 4)])
def test_nothing_moves_under_a_light_load_or_from_a_role_that_is_needed(prefill, decode):
    assert Roles().run(300, prefill, decode) == []


def test_bursts_move_nothing_and_a_load_that_swings_fast_is_followed_ever_less():
    roles = Roles()
    assert [roles.run(3, prefill=5) + roles.run(20) for _ in range(10)] == [[]] * 10
    counts = [len(roles.run(20, 4, 0.2) + roles.run(20, 0.2, 4)) for _ in range(20)]
    assert counts[0] >= 2 and sum(counts[5:]) <= 8


def test_the_planned_split_returns_once_the_cluster_is_calm():
    roles = Roles()
    roles.run(60, prefill=4.2)
    [(after_s, names)] = roles.run(600, 0.3, 0.3)
    assert (names, after_s > 120) == (("p3", "p4"), True)


def test_decode_keeps_the_workers_that_the_prompts_in_flight_need():
    roles = Roles(most_prefill=3)
    roles.run(30, prefill=8)
    roles.balancer.limits = RoleLimits(3)
    assert [names for _, names in roles.run(300, prefill=8)] == [("d2",)]


def test_the_supervisors_limits_hold():
    assert [names for _, names in Roles(most_prefill=4).run(300, prefill=6)] == [("d2",)]
    assert Roles(shares_cores=True).run(300, decode=4) == []


@pytest.mark.parametrize(("shares_cores", "load"), [(False, 0.875), (True, 0.0)])
def test_long_steps_add_to_decodes_load_only_where_another_worker_would_help(shares_cores, load):
    roles = Roles(shares_cores=shares_cores, most_decode=3)
    for name in ("d0", "d1", "d2"):
        roles.cluster.hear(name, headroom=Headroom(gap_load=0.5, lone_steps=4))
    for now in (0, 100):
        roles.cluster.dispatcher.review_roles(now)
    assert roles.balancer.loads["decode"] == pytest.approx(load)


def test_a_refused_switch_opens_its_workers_again_at_once():
    roles = Roles()
    roles.run(15, prefill=4.2, obeys=False)
    assert roles.balancer.switching == ("d1", "d2")
    roles.balancer.limits = RoleLimits(3, most_prefill=3)
    assert (roles.run(0.25, prefill=4.2), roles.balancer.leaving) == ([], ())


def test_a_worker_that_is_to_switch_gets_no_requests_until_a_worker_is_lost():
    roles = Roles()
    roles.run(15, prefill=4.2, obeys=False)
    assert {roles.cluster.send(text(seed, 50))[-1] for seed in range(4)} == {"d0"}
    roles.cluster.dispatcher.lose("d0", "it died")
    assert roles.balancer.switching == ()
    roles.run(0.25)
    placed = [a.workers[-1] for a in roles.cluster.dispatcher.poll(0) if isinstance(a, Placed)]
    assert set(placed) == {"d1", "d2"}
