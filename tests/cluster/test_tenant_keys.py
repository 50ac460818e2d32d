"""What the cluster file may say about tenants."""

import pytest

from cluster.config.loader import load_config
from cluster.planning.validation import exposure_warnings, require_consistent
from engine.errors import ConfigError
from router.config import TenantConfig
from router.tenants import TenantTable


def load(tmp_path, router, *overrides):
    (path := tmp_path / "c.yaml").write_text(f"model: org/m\nrouter: {{{router}}}")
    require_consistent(config := load_config(str(path), overrides))
    return config


def test_keys_come_from_the_file_or_else_the_environment(tmp_path, monkeypatch):
    monkeypatch.setenv("KVBATON_API_KEY_A", "unused")
    monkeypatch.setenv("KVBATON_API_KEY_TEAM_B", "from-outside\n")
    tenants = "a: {api_key: 007, tokens_per_minute: 1.5M}, Team-b: , default: {weight: 0.5}"
    override = "router.tenants.Team-b.max-concurrent-requests=4"
    config = load(tmp_path, f"host: 0.0.0.0, tenants: {{{tenants}}}", override)
    assert config.router.tenants == {
        "a": TenantConfig("007", tokens_per_minute=3 << 19),
        "Team-b": TenantConfig("from-outside", max_concurrent_requests=4),
        "default": TenantConfig(weight=0.5),
    }
    assert not any("anyone" in warning for warning in exposure_warnings(config))


def test_every_key_of_a_list_is_valid(tmp_path, monkeypatch):
    monkeypatch.setenv("KVBATON_API_KEY_B", '[b1, "b2"]')
    monkeypatch.setenv("KVBATON_API_KEY_C", "c1,c2")
    config = load(tmp_path, "api_key: [d1, d2], tenants: {a: {api_key: [a1, 007]}, b: , c: }")
    table = TenantTable(config.router)
    owners = {"d1": "default", "d2": "default", "a1": "a", "007": "a", "b1": "b", "b2": "b"}
    owners |= {"c1,c2": "c", "c1": None, "d": None}
    assert {key: table.identify([key.encode()]) for key in owners} == owners


def test_an_empty_list_in_the_environment_does_not_open_the_cluster(tmp_path, monkeypatch):
    monkeypatch.setenv("KVBATON_API_KEY", "[]")
    with pytest.raises(ConfigError, match="KVBATON_API_KEY: its list has no key"):
        load(tmp_path, "")


@pytest.mark.parametrize(
    ("tenants", "message"),
    [
        ("{a: {api_key: sesame}, b: {api_key: sesame}}", "b: it has the same key as .*tenants.a"),
        ("{a: {api_key: [x, sesame]}, b: {api_key: [y, sesame]}}", "b: it has the same key as"),
        ("{a: {api_key: []}}", "expected a key, or a list of at least one"),
        ("{a: {api_key: [sesame, '']}}", "a.api_key: expected some text"),
        ("{a: {api_key: sesame2}}", "same key as router.api_key"),
        ("{a.b: {weight: 2}}", "no key.* set KVBATON_API_KEY_A_B"),
        ("{a: {api_key: }}", "a.api_key: expected a key"),
        ('{a: {api_key: "sesame\\n1"}}', "line break"),
        ("{a-b: {api_key: sesame}, A_b: {api_key: x}}", "only in case or punctuation"),
        ("{default: {api_key: sesame}}", "this tenant's key is router.api_key"),
        ("{a/b: {api_key: sesame}}", "a name has up to 64 letters"),
        ("{a: sesame}", "tenants.a: expected keys below it"),
        ("{a: {api_key:sesame}}", "unknown key"),
        ("sesame", "expected a mapping"),
        ("{a: {api_key: sesame, wieght: 2}}", "Did you mean `weight`"),
        ("{a: {api_key: sesame, weight: 0}}", "weight: expected a number from 0.001.* '0'"),
        ("{a: {api_key: sesame, weight: nan}}", "weight: expected a number"),
        ("{a: {api_key: sesame, tokens_per_minute: 0}}", "expected a whole number from 1"),
    ],
)
def test_a_mistake_is_named_and_the_key_is_not(tmp_path, tenants, message):
    with pytest.raises(ConfigError, match=message) as raised:
        load(tmp_path, f"api_key: sesame2, tenants: {tenants}")
    assert "sesame" not in str(raised.value)
