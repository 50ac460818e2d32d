"""The autoscaler's decisions, under loads that are given in workers."""

import pytest
from msgspec.structs import replace

from engine.protocol.address import Address
from engine.protocol.messages import Headroom
from router.config import RoleLimits, ScalingLimits, ScalingProgress, WorkerEntry
from router.monitor.autoscale import autoscale_families
from router.routing.capacity import workers_for_queue
from tests.router.test_routing import Cluster, text

TICK_S = 0.5
PROMPT_TOKENS = 99  # A worker computes ten of these prompts a second.


class Scaling:
    """A dispatcher, and a supervisor whose new workers take `start_s` to answer."""

    def __init__(self, names="p0 d0", ttft_s=None, **limits):
        self.cluster, self.now = Cluster(names, ttft_s=ttft_s), 0.0
        self.dispatcher, self.registry = self.cluster.dispatcher, self.cluster.dispatcher.registry
        self.autoscaler = self.dispatcher.autoscaler
        self.autoscaler.limits = replace(ScalingLimits(2, 12, start_s=10), **limits)
        self.answers_at, self._prompts = {}, 0.0

    @property
    def size(self):
        return tuple(len(self.registry.replicas(role)) for role in ("prefill", "decode"))

    def run(self, duration_s, prefill=0.0, decode=0.0, obeys=True):
        """Returns each change of size, as its time since this call and the new size."""
        changes, started = [], self.now
        while self.now < started + duration_s:
            self.now += TICK_S
            self._offer(prefill, decode)
            self.dispatcher.review_roles(self.now)
            decision = self.autoscaler.decision
            if obeys and decision.target != decision.current:
                self.resize(**decision.target)
                changes.append((self.now - started, self.size))
        return changes

    def resize(self, **counts):
        old = self.registry.entries
        names = {f"{role[0]}{n}": role for role, count in counts.items() for n in range(count)}
        start_s = self.autoscaler.limits.start_s
        self.answers_at |= {name: self.now + start_s for name in names if name not in old}
        self.registry.replace(WorkerEntry(n, role, Address(n, 1)) for n, role in names.items())
        self.dispatcher.review()

    def lose(self, name, for_s):
        self.dispatcher.lose(name, "it died")
        self.answers_at[name] = self.now + for_s

    def _offer(self, prefill, decode):
        gap_load = decode / max(len(self.registry.answering("decode")), 1)
        for name in self.registry.entries:
            if self.answers_at.get(name, 0) <= self.now:
                self.cluster.hear(name, headroom=Headroom(gap_load=gap_load))
        self._prompts += 10 * prefill * TICK_S
        while self._prompts >= 1:
            self._prompts -= 1
            self.dispatcher.roles.demand.count_prompt(PROMPT_TOKENS)


def sizes(changes):
    return [size for _, size in changes]


def test_each_role_grows_soon_and_shrinks_late_and_a_steady_load_changes_nothing():
    scaling = Scaling()
    changes = scaling.run(300, prefill=3, decode=1.8)
    assert changes[0][0] < 15 and scaling.size == (4, 3)
    assert scaling.run(600, prefill=3, decode=1.8) == []
    changes = scaling.run(300)
    assert changes[0][0] > 60 and scaling.size == (1, 1)


def test_a_burst_adds_no_worker():
    scaling = Scaling()
    assert [scaling.run(3, prefill=4) + scaling.run(60) for _ in range(5)] == [[]] * 5


def test_a_slower_start_makes_it_grow_earlier_and_shrink_later():
    def times_s(start_s):
        scaling = Scaling("p0 p1 p2 p3 d0", start_s=start_s)
        rising = (scaling.run(5, prefill=2 + step / 100, obeys=False) for step in range(200))
        grown = next(
            scaling.now for _ in rising if scaling.autoscaler.decision.target["prefill"] > 4
        )
        scaling.run(60, prefill=3, obeys=False)
        return grown, scaling.run(400)[0][0]

    (quick_up, quick_down), (slow_up, slow_down) = times_s(10), times_s(120)
    assert slow_up < quick_up - 60 and quick_down < 80 and slow_down >= 240


def test_a_tighter_ttft_takes_more_prefill_workers_but_an_impossible_one_not_ever_more():
    def prefills(ttft_s):
        (scaling := Scaling(ttft_s=ttft_s)).run(400, prefill=3)
        return scaling.size[0]

    assert [prefills(ttft_s) for ttft_s in (None, 10, 0.3, 0.001)] == [4, 4, 5, 5]


@pytest.mark.parametrize(("busy", "workers"), [(0.44, 1), (0.46, 2)])
def test_one_worker_is_enough_as_far_as_the_formula_for_one_queue_says(busy, workers):
    # With one worker, busy * exp(-(1 - busy) * 4.9) of the prompts wait over 4.9 s: 3% at 0.45.
    assert workers_for_queue(busy, prompt_s=1, ttft_s=5.9) == workers


def test_a_load_that_keeps_coming_back_soon_stops_moving_workers():
    scaling = Scaling()
    counts = [len(scaling.run(60, prefill=1.2) + scaling.run(100)) for _ in range(10)]
    assert counts[0] == 2 and counts[3:] == [0] * 7 and scaling.size == (2, 1)


def test_the_limits_hold_and_the_metrics_say_so():
    scaling = Scaling("p0 p1 d0", min_workers=3, max_workers=5)
    assert max(map(sum, sizes(scaling.run(200, prefill=6)))) == 5
    scaling.autoscaler.progress = ScalingProgress(ups=2)
    shown = {name: values for name, _, _, values in autoscale_families(scaling.autoscaler)}
    assert shown["kvbaton_autoscale_workers"] == {"prefill": 4, "decode": 1}
    assert shown["kvbaton_autoscale_wanted_workers"]["prefill"] >= 7
    assert shown["kvbaton_autoscale_scalings_total"] == {"up": 2, "down": 0}
    assert [reason for reason, on in shown["kvbaton_autoscale_held"].items() if on] == [
        "max_workers"
    ]
    assert sizes(scaling.run(400))[-1] == (2, 1)


def test_at_the_maximum_one_role_shrinks_before_the_other_grows():
    scaling = Scaling("p0 p1 p2 d0", max_workers=4)
    changes = sizes(scaling.run(200, decode=2))
    assert (changes[0], changes[-1], max(map(sum, changes))) == ((1, 1), (1, 3), 4)


def test_on_shared_cores_only_a_lack_of_rows_adds_a_worker():
    scaling = Scaling("p0 p1 d0", most_for_speed=3)
    assert scaling.run(200, prefill=4, decode=1.2) == []
    assert scaling.autoscaler.decision.hold == "shared_hardware"
    for row in range(60):
        scaling.registry.workers["d0"].hold(str(row), 10)
    assert sizes(scaling.run(60, prefill=4, decode=1.2)) == [(2, 2)]


def test_a_colocated_cluster_grows_with_its_prompts_and_gets_no_prefill_worker():
    scaling = Scaling("d0", min_workers=1)
    assert sizes(scaling.run(300, prefill=2))[-1] == (0, 3)
    assert sizes(scaling.run(300))[-1] == (0, 1)


def test_attention_groups_are_counted_and_closed_as_whole_replicas():
    scaling = Scaling("p0 d0 d1 d2 d3")
    entries = scaling.registry.entries.values()
    scaling.registry.replace(
        replace(e, replica=f"{e.role}{int(e.engine_id[1]) // 2}") for e in entries
    )
    scaling.run(100, decode=1.2, obeys=False)
    assert scaling.autoscaler.decision.target == {"prefill": 1, "decode": 1}
    assert scaling.autoscaler.leaving == ("d2", "d3")


def with_an_answer_on_a_closed_worker():
    scaling = Scaling("p0 d0 d1")
    assert [scaling.cluster.send(text(seed, 50))[-1] for seed in (0, 1)] == ["d0", "d1"]
    assert (scaling.run(65), scaling.autoscaler.leaving) == ([], ("d1",))
    return scaling


def test_a_worker_that_is_to_go_gets_no_requests_and_a_minute_for_its_own():
    scaling = with_an_answer_on_a_closed_worker()
    assert {scaling.cluster.send(text(seed, 50))[-1] for seed in range(2, 6)} == {"d0"}
    [(after_s, size)] = scaling.run(60)
    assert 50 < after_s < 60 and size == (1, 1)


def test_a_worker_that_is_to_go_opens_again_if_it_is_needed_or_another_is_lost():
    scaling = with_an_answer_on_a_closed_worker()
    assert (scaling.run(40, decode=1.2), scaling.autoscaler.leaving) == ([], ())
    scaling = with_an_answer_on_a_closed_worker()
    scaling.lose("d0", for_s=30)
    assert (scaling.run(TICK_S), scaling.autoscaler.leaving) == ([], ())


def test_a_restart_is_waited_for_and_a_worker_that_stays_away_is_made_up_for():
    scaling = Scaling("p0 p1 d0")
    scaling.run(200, prefill=1.4)
    scaling.lose("p0", for_s=40)
    assert scaling.run(200, prefill=1.4) == []
    scaling.lose("p0", for_s=300)
    assert sizes(scaling.run(290, prefill=1.4)) == [(3, 1)]
    assert sizes(scaling.run(200, prefill=1.4)) == [(2, 1)]


def test_workers_that_a_user_adds_stay_for_the_delay():
    scaling = Scaling(scale_down_delay_s=200)
    scaling.run(500)
    scaling.resize(prefill=3, decode=2)
    [(after_s, size)] = scaling.run(500)
    assert (round(after_s, -1), size) == (200, (1, 1))


def test_a_change_of_role_comes_before_a_new_worker():
    scaling = Scaling("p0 d0 d1")
    scaling.dispatcher.roles.limits = RoleLimits(1)
    while not scaling.dispatcher.roles.switching:
        assert scaling.run(TICK_S, prefill=1.4) == []
    assert scaling.dispatcher.roles.switching == ("d1",)


def test_without_limits_there_is_no_decision_and_no_metric():
    dispatcher = Cluster().dispatcher
    dispatcher.review_roles(1000)
    assert dispatcher.autoscaler.decision is None
    assert list(autoscale_families(dispatcher.autoscaler)) == []


def test_a_pooling_cluster_grows_and_shrinks_without_a_decode_worker():
    scaling = Scaling("p0", min_workers=1)
    scaling.registry.final_role = "prefill"
    scaling.run(300, prefill=3)
    assert scaling.size == (4, 0)
    scaling.run(900)
    assert scaling.size == (1, 0)
