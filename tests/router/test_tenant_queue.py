"""How the dispatcher shares the workers between tenants, and between priorities."""

from collections import Counter

import pytest

from router.config import RouterConfig, TenantConfig
from router.dispatch.accounts import Account
from router.errors import ApiError
from router.tenants import TenantTable
from tests.support.dispatching import Cluster


def cluster_of(tenants, **options):
    return Cluster(tenants=TenantTable(config_of(tenants)), **options)


def config_of(tenants):
    return RouterConfig(tenants={name: TenantConfig(**each) for name, each in tenants.items()})


def flood(cluster, tenant, count, first=0, **shape):
    for index in range(first, first + count):
        cluster.send(f"{tenant} {index}", tenant=tenant, **shape)


def rows(cluster):
    return Counter(name.split()[0] for name in cluster.decoding)


def refusal(cluster, name, **fields):
    with pytest.raises(ApiError) as raised:
        cluster.send(name, **fields)
    return raised.value.status, raised.value.code, raised.value.retry_after_s


@pytest.mark.parametrize("weight", [0.001, 1, 1000])
def test_a_quiet_tenant_gets_a_row_from_a_flood_at_once(weight):
    cluster = cluster_of({"a": {}, "b": {"weight": weight}}, rows=8)
    flood(cluster, "a", 100)
    for index in range(3):
        cluster.step(100)
        assert cluster.send(f"b {index}", tenant="b")
        assert rows(cluster) == {"a": 7, "b": 1}
        cluster.end(f"b {index}/0")
        assert rows(cluster) == {"a": 8}


def test_a_quiet_tenants_long_prompt_gets_blocks_from_many_short_requests():
    cluster = cluster_of({"a": {}, "b": {}}, blocks=100)
    flood(cluster, "a", 100)
    assert cluster.send("b 0", tenant="b", size=300)
    assert rows(cluster) == {"a": 40, "b": 1}
    assert not cluster.send("b 1", tenant="b", size=900)  # It would then hold more than `a`.


def test_a_second_flood_takes_its_share_of_the_rows_and_no_more():
    cluster = cluster_of({"a": {}, "b": {"weight": 3}}, rows=8)
    flood(cluster, "a", 50)
    flood(cluster, "b", 50)
    assert (rows(cluster), len(cluster.preempted)) == ({"a": 2, "b": 6}, 6)


@pytest.mark.parametrize("idle_rounds", [0, 300])
def test_busy_tenants_get_tokens_by_weight_and_idleness_saves_up_nothing(idle_rounds):
    cluster = cluster_of({"a": {}, "b": {"weight": 3}}, rows=8, max_queued=10_000)
    tokens, sizes = Counter(), {"a": 200, "b": 20}

    def end_one():
        cluster.step()
        name = next(iter(cluster.decoding))
        tokens[name[0]] += cluster.dispatcher._requests.by_id[name].tokens
        cluster.end(name)

    flood(cluster, "a", 500, size=sizes["a"])
    for _ in range(idle_rounds):
        end_one()
    flood(cluster, "b", 900, size=sizes["b"])
    for _ in range(100):  # These were charged before, and count only as they end.
        end_one()
    tokens.clear()
    preempted = len(cluster.preempted)
    for _ in range(700):
        end_one()
    assert tokens["b"] / tokens["a"] == pytest.approx(3, rel=0.1)
    assert len(cluster.preempted) == preempted


def test_a_tenant_gains_nothing_from_answers_that_end_early():
    cluster = cluster_of({"a": {}, "b": {}}, rows=8)
    flood(cluster, "a", 100)
    flood(cluster, "b", 100)
    ended = []
    for _ in range(60):
        ended.append(name := next(iter(cluster.decoding)))
        cluster.end(name)
    assert sum(name[0] == "a" for name in ended) == pytest.approx(30, abs=5)


def test_prompts_that_are_not_yet_computed_count_against_a_tenant_that_came_first():
    cluster = cluster_of({"a": {}, "b": {}}, rows=8, prefills_at_once=False)
    flood(cluster, "a", 8, size=1000)
    flood(cluster, "b", 50, size=1000)
    flood(cluster, "a", 50, first=8, size=1000)
    ended = []
    for _ in range(40):
        ended.append(name := next(iter(cluster.decoding)))
        cluster.end(name)
    assert sum(name[0] == "a" for name in ended) == pytest.approx(20, abs=1)


def test_a_tenant_that_falls_far_behind_takes_rows_from_long_answers():
    cluster = cluster_of({"a": {}, "b": {}}, rows=8, slack_tokens=500)
    flood(cluster, "a", 20)
    flood(cluster, "b", 20, size=500)
    while names := [name for name in cluster.decoding if name[0] == "b"]:
        cluster.end(names[0])
    assert rows(cluster) == {"a": 8}
    cluster.step(250)
    assert rows(cluster)["b"] > 0


def test_a_full_queue_refuses_only_the_tenants_that_have_their_share_of_it():
    cluster = cluster_of({"a": {}, "b": {}}, rows=1, max_queued=9)
    flood(cluster, "a", 10)
    assert refusal(cluster, "a 10", tenant="a") == (429, None, 1)
    flood(cluster, "b", 3)  # The default tenant has a share too.
    assert refusal(cluster, "b 3", tenant="b") == (429, None, 1)


def test_a_request_counts_once_toward_the_concurrency_limit_until_its_last_choice_ends():
    cluster = cluster_of({"a": {"max_concurrent_requests": 2}})
    flood(cluster, "a", 2, n=2)
    cluster.end("a 0/0")
    assert refusal(cluster, "a 2", tenant="a") == (429, "tenant_requests_limit", 1)
    assert cluster.send("other")
    cluster.end("a 0/1")
    assert cluster.send("a 2", tenant="a")


def test_the_token_rate_counts_running_answers_and_says_how_long_to_wait():
    cluster = cluster_of({"a": {"tokens_per_minute": 120}})
    cluster.send("a 0", tenant="a", size=100, now=1000)
    cluster.step(99)
    assert refusal(cluster, "a 1", tenant="a", now=1000)[:2] == (429, "tenant_tokens_limit")
    cluster.end("a 0/0")
    assert refusal(cluster, "a 1", tenant="a", now=1000)[2] == 41  # It is 80 tokens over.
    assert refusal(cluster, "a 1", tenant="a", now=1039)[2] == 2
    assert cluster.send("a 1", tenant="a", now=1041)


def test_an_idle_hour_allows_only_a_minutes_tokens():
    cluster = cluster_of({"a": {"tokens_per_minute": 100}})
    flood(cluster, "a", 5, now=3600)
    assert refusal(cluster, "a 5", tenant="a", now=3600)[1] == "tenant_tokens_limit"


def test_new_limits_apply_at_once_and_a_removed_tenants_requests_go_on():
    cluster = cluster_of({"a": {}, "b": {}}, rows=2)
    flood(cluster, "a", 1)
    flood(cluster, "b", 2)
    cluster.dispatcher.tenants.replace(config_of({"a": {"max_concurrent_requests": 1}}))
    assert refusal(cluster, "a 1", tenant="a")[1] == "tenant_requests_limit"
    cluster.end("a 0/0")
    assert rows(cluster) == {"b": 2}


def test_a_tenant_is_charged_by_the_block_and_not_by_the_token(monkeypatch):
    cluster, charges = Cluster(), []
    cluster.send("a")
    monkeypatch.setattr(Account, "charge", lambda self, request: charges.append(request))
    cluster.step(320)
    assert len(charges) == 320 // 16


def test_a_lower_priority_value_goes_first_and_preempts_the_highest():
    cluster = Cluster(rows=2)
    for name, priority in {"late": 9, "usual": 0, "last": 10, "later": 9, "urgent": -1}.items():
        cluster.send(name, priority=priority)
    assert (set(cluster.rows), cluster.preempted) == ({"usual", "urgent"}, ["late/0"])
    for ended, placed in (("usual", "late"), ("late", "later"), ("later", "last")):
        cluster.end(f"{ended}/0")
        assert set(cluster.rows) == {"urgent", placed}


def test_a_request_with_many_choices_keeps_them_against_a_higher_priority_value():
    cluster = Cluster(rows=4)
    cluster.send("many", n=4)
    assert not cluster.send("late", priority=1)


def test_priority_takes_nothing_from_another_tenant():
    cluster = cluster_of({"a": {}, "b": {}}, rows=4)
    flood(cluster, "a", 4, priority=100)
    flood(cluster, "b", 4, priority=-100)
    assert rows(cluster) == {"a": 2, "b": 2}
