"""Tenants as their clients meet them, through the real router."""

import logging
import re
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from msgspec.structs import replace

from router.config import RouterConfig, TenantConfig
from router.tenants import TenantTable, commands_key
from tests.support.stand_in_router import answered, stand_in_router

TENANTS = {
    "a": TenantConfig("key-a"),
    "b": TenantConfig("key-b"),
    "single": TenantConfig("key-single", max_concurrent_requests=1),
    "slow": TenantConfig("key-slow", tokens_per_minute=6),
}
CHAT = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 3}
BODIES = {
    "/v1/completions": {"prompt": "Hi", "max_tokens": 3},
    "/v1/chat/completions": CHAT,
    "/v1/responses": {"input": "Hi", "max_output_tokens": 3},
    "/v1/messages": CHAT,
}


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tokenizer")
    with stand_in_router(folder, api_key="key-default", tenants=TENANTS) as served:
        yield served


@pytest.fixture
def http(served):
    with httpx.Client(base_url=f"http://{served[0]}", trust_env=False, timeout=60) as client:
        yield client


@pytest.fixture
def ask(served, http):
    def ask(tenant, path="/v1/completions", /, **fields):
        body = BODIES[path] | fields
        return answered(served, lambda: http.post(path, json=body, headers=key(tenant, path)))

    return ask


@pytest.fixture
def records(served, monkeypatch):
    """Has the resume record of each request that reaches the decode worker."""
    seen, take = [], served[1]._take

    def noting(listener, message):
        if type(message).__name__ == "Decode":
            seen.append(message.record)
        take(listener, message)

    monkeypatch.setattr(served[1], "_take", noting)
    return seen


def key(tenant, path=""):
    if path == "/v1/messages":
        return {"x-api-key": f"key-{tenant}"}
    return {"Authorization": f"Bearer key-{tenant}"}


def metric(http, name, **labels):
    lines = re.findall(rf"(?m)^kvbaton_{name}\{{(.*)\}} (.*)", http.get("/metrics").text)
    wanted = [f'{label}="{value}"' for label, value in labels.items()]
    [value] = (value for given, value in lines if all(each in given for each in wanted))
    return float(value)


@pytest.mark.parametrize("path", BODIES)
def test_each_dialect_charges_the_keys_tenant_and_takes_a_priority(http, ask, records, path):
    before = [metric(http, "tenant_tokens_total", tenant=name) for name in "ab"]
    assert ask("a", path, priority=-3, tenant="b").status_code == 200
    [record] = records
    assert (record.tenant, record.priority) == ("a", -3)
    after = [metric(http, "tenant_tokens_total", tenant=name) for name in "ab"]
    assert after == [before[0] + len(record.prompt_ids) + 3, before[1]]
    assert ask("nobody", path).status_code == 401
    assert ask("a", path, priority="high").status_code == 400


def test_no_cache_salt_reaches_another_tenants_cache(ask, records):
    ask("a")
    ask("a")
    own = records[0].cache_salt
    for tenant in ("b", "default"):
        for salt in ("", own, "a", f"../{own}"):
            ask(tenant, cache_salt=salt)
    salts = [record.cache_salt for record in records]
    assert salts[1] == own and len(set(salts)) == len(salts) - 1


def test_a_stored_response_is_only_its_tenants(http, ask):
    response = ask("a", "/v1/responses").json()
    path, item = f"/v1/responses/{response['id']}", response["output"][0]["id"]
    references = [{"previous_response_id": response["id"]}, {"input": [{"id": item}]}]
    for tenant, statuses in (("b", [400, 400, 404, 404]), ("a", [200] * 4)):
        replies = [ask(tenant, "/v1/responses", **fields) for fields in references]
        replies += [http.request(verb, path, headers=key(tenant)) for verb in ("GET", "DELETE")]
        assert [reply.status_code for reply in replies] == statuses


def test_the_dashboard_lists_only_the_requests_of_the_keys_tenant(http, ask):
    ids = {name: ask(name).headers["x-request-id"] for name in ("a", "b", "default")}
    for name in (*ids, "nobody"):
        shown = http.get("/dashboard/data", headers=key(name)).text
        assert [each for each in ids if ids[each] in shown] == [name] * (name in ids)


def test_a_request_beyond_the_concurrency_limit_gets_429_and_is_no_overload(served, http):
    def post(path, **fields):
        return http.post(path, json=BODIES[path] | fields, headers=key("single", path))

    with ThreadPoolExecutor() as pool:
        first = pool.submit(post, "/v1/completions", seed=7)
        served[1].admit([7])
        refusals = [post(path) for path in BODIES]
        assert metric(http, "tenant_concurrent_requests", tenant="single") == 1
        assert answered(served, first.result).status_code == 200
    for reply in refusals:
        assert (reply.status_code, reply.headers["retry-after"]) == (429, "1")
        assert reply.json()["error"]["type"] == "rate_limit_error"
    counted = {"tenant": "single", "reason": "tenant_requests_limit"}
    assert metric(http, "tenant_requests_refused_total", **counted) == len(BODIES)
    assert metric(http, "requests_refused_total", status="429") == 0
    assert answered(served, lambda: post("/v1/completions")).status_code == 200


def test_a_tenant_beyond_its_rate_is_told_when_to_come_back(ask):
    assert ask("slow", prompt=[1] * 63).status_code == 200
    reply = ask("slow")
    assert (reply.status_code, reply.json()["error"]["code"]) == (429, "tenant_tokens_limit")
    assert 540 < int(reply.headers["retry-after"]) <= 601  # It is 60 tokens over.


def test_the_log_names_the_tenant_and_nothing_shows_a_key(http, ask, caplog):
    caplog.set_level(logging.DEBUG, "router")
    shown = [ask(name).text for name in ("a", "nobody")]
    shown += [http.get(path, headers=key("a")).text for path in ("/metrics", "/dashboard/data")]
    assert " tenant=a" in caplog.text
    assert "key-" not in "".join([caplog.text, *shown])


def test_keys_are_replaced_while_the_router_serves(served, ask):
    settings, rotated = served[1].settings, RouterConfig(tenants={"a": TenantConfig("key-new")})
    served[1].reconfigure(replace(settings, config=rotated))
    try:
        assert [ask(name).status_code for name in ("a", "default", "new")] == [401, 401, 200]
    finally:
        served[1].reconfigure(settings)


def test_the_commands_have_a_key_of_their_own_where_only_tenants_have_keys():
    config = RouterConfig(tenants=TENANTS)
    table, own = TenantTable(config, "secret"), commands_key(config, "secret")
    keys = (own, commands_key(config, "another secret"), "secret", "")
    assert [table.identify([each.encode()]) for each in keys] == ["default", None, None, None]
    assert commands_key(RouterConfig(), "secret") is None
