"""What the cluster file may say about tenants."""

import pytest

from cluster.config.loader import load_config
from cluster.planning.validation import exposure_warnings, require_consistent
from engine.errors import ConfigError
from router.config import TenantConfig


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


@pytest.mark.parametrize(
    ("tenants", "message"),
    [
        ("{a: {api_key: sesame}, b: {api_key: sesame}}", "b: it has the same key as .*tenants.a"),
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
