"""What `cluster apply` finds when it compares two plans."""

import os
import shutil

import msgspec
import pytest
from msgspec.structs import replace

from cluster.config.convert import _dotted_keys
from cluster.config.loader import load_config
from cluster.config.schema import ClusterConfig
from cluster.host.machine import Machine
from cluster.planning.changes import KINDS, Kind, compare, kind_of
from cluster.planning.deployment import DeploymentPlan, plan_deployment, plan_resources
from engine.errors import ConfigError
from tests.support.models import edit_config, edit_json

MACHINE = Machine(((0,), (1,)), 8 << 30)


def plan(folder, *overrides, machine=MACHINE):
    return plan_deployment(plan_resources(load_config(str(folder), overrides), machine))


def found(old, new, replicas=None):
    return [(c.key, c.kind, c.description) for c in compare(old, new, replicas).changes]


@pytest.fixture
def folder(tiny, tmp_path):
    return shutil.copytree(tiny, tmp_path / "model")


def test_every_key_has_a_kind_and_every_kind_a_key():
    keys = set(_dotted_keys(ClusterConfig))
    sections = {key.rpartition(".")[0] for key in keys}
    assert [key for key in keys - sections if not kind_of(key)] == []
    assert KINDS.keys() <= keys


def test_the_same_file_is_no_change_whatever_the_host_has_left(tiny):
    overrides = "router.tenants.a.api_key=k", "prefill.kv_port=28000-28099", "slo.ttft=1s"
    stored = msgspec.json.decode(msgspec.json.encode(plan(tiny, *overrides)), type=DeploymentPlan)
    busier = Machine(((0,), (1,), (2,), (3,)), 6 << 30)
    assert found(stored, plan(tiny, *overrides, machine=busier)) == []


@pytest.mark.parametrize(
    ("override", "kind", "description"),
    [
        ("router.max_queued_requests=8", Kind.AT_ONCE, "1024 -> 8"),
        ("router.policy=round_robin", Kind.AT_ONCE, "cache_aware -> round_robin"),
        ("router.request_memory=64MiB", Kind.AT_ONCE, "256 MiB -> 64 MiB"),
        ("chat_template='{{ messages }}'", Kind.AT_ONCE, "added"),
        ("dtype=float32", Kind.AT_ONCE, "unset -> float32 (it comes to the same)"),
        ("decode.replicas=2", Kind.REPLICAS, "1 -> 2"),
        ("decode.max_num_seqs=8", Kind.WORKERS, "unset -> 8"),
        ("decode.kv_port=29000-29099", Kind.WORKERS, "unset -> 29000-29099"),
        ("enable_prefix_caching=false", Kind.WORKERS, "true -> false"),
        ("dtype=bfloat16", Kind.MODEL, "unset -> bfloat16"),
        ("max_model_len=64", Kind.MODEL, "unset -> 64"),
        ("hf_overrides.rms_norm_eps=0.5", Kind.MODEL, "unset -> 0.5"),
        ("router.port=8001", Kind.REFUSED, "8000 -> 8001"),
        ("ray.port=7000", Kind.REFUSED, "6379 -> 7000"),
    ],
)
def test_a_changed_key_is_reported_once_with_its_kind(tiny, override, kind, description):
    key = override.partition("=")[0]
    assert found(plan(tiny), plan(tiny, override)) == [(key, kind, description)]


def test_each_refused_key_is_named(tiny):
    comparison = compare(plan(tiny), plan(tiny, "failover=false", "router.port=8001"))
    with pytest.raises(ConfigError) as raised:
        comparison.require_possible()
    assert [message.partition(":")[0] for message in raised.value.args] == [
        "failover",
        "router.port",
    ]


def test_no_secret_is_described(tiny, monkeypatch):
    old = plan(tiny, "router.tenants.a.api_key=SECRET1", "decode.env.TOKEN=SECRET2")
    monkeypatch.setenv("KVBATON_API_KEY", "SECRET3")
    new = plan(
        tiny,
        "router.tenants.b.api_key=SECRET4",
        "decode.env.TOKEN=SECRET5",
        "router.mcp_servers=http://127.0.0.1:9/SECRET6?key=SECRET7",
    )
    assert {key: description for key, _, description in found(old, new)} == {
        "router.api_key": "1 key added",
        "router.tenants.a": "removed",
        "router.tenants.b": "added",
        "router.mcp_servers": "[] -> [http://127.0.0.1:9/...]",
        "decode.env.TOKEN": "changed",
    }


def test_new_weights_are_seen_even_with_the_old_size_and_time(folder):
    old, weights = plan(folder), folder / "model.safetensors"
    before = weights.stat()
    weights.write_bytes(weights.read_bytes()[:-4] + bytes(4))
    os.utime(weights, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert [change[:2] for change in found(old, plan(folder))] == [("model", Kind.MODEL)]


@pytest.mark.parametrize(
    ("edit", "key", "kind"),
    [
        (lambda f: edit_config(f, rms_norm_eps=0.5), "model", Kind.MODEL),
        (
            lambda f: edit_json(f / "tokenizer_config.json", bos_token="<end>"),
            "tokenizer",
            Kind.MODEL,
        ),
        (
            lambda f: (f / "chat_template.jinja").write_text("{{ 1 }}"),
            "chat_template",
            Kind.AT_ONCE,
        ),
        (lambda f: edit_json(f / "generation_config.json", top_k=3), "model", Kind.AT_ONCE),
        (lambda f: edit_json(f / "generation_config.json", eos_token_id=5), "model", Kind.MODEL),
    ],
)
def test_a_change_to_the_models_files_is_seen(folder, edit, key, kind):
    old = plan(folder)
    edit(folder)
    assert [change[:2] for change in found(old, plan(folder))] == [(key, kind)]


def test_a_hub_revision_that_has_moved_is_another_model(tiny):
    base = plan(tiny)

    def at(commit):
        checkpoint = replace(base.checkpoint, name="org/name", folder=f"/hub/snapshots/{commit}")
        return replace(base, checkpoint=checkpoint)

    moved = "its revision has moved from aaaa to bbbb"
    assert found(at("aaaa"), at("bbbb")) == [("model", Kind.MODEL, moved)]


def test_the_file_undoes_cluster_scale(tiny):
    same = plan(tiny)
    assert found(same, same, {"prefill": 1, "decode": 3}) == [
        ("decode.replicas", Kind.REPLICAS, "3 -> 1")
    ]


@pytest.mark.parametrize(
    ("overrides", "prefill", "decode"),
    [
        ([], 1, 3),
        (["prefill.replicas=2"], 1, 3),
        (["autoscale.max_workers=3"], 1, 2),
        (["autoscale.min_workers=5", "prefill.replicas=3", "decode.replicas=2"], 2, 3),
        (["prefill.replicas=0"], 0, 1),
    ],
)
def test_the_autoscalers_numbers_stay_as_far_as_the_limits_allow(tiny, overrides, prefill, decode):
    old, new = (plan(tiny, "autoscale.max_workers=6", *more) for more in ([], overrides))
    target = compare(old, new, {"prefill": 1, "decode": 3}).replicas
    assert target == {"prefill": prefill, "decode": decode}
    assert found(new, new, target) == []


def test_a_name_that_clients_lose_is_pointed_out(tiny):
    old, more, other = (plan(tiny, f"served_model_name={names}") for names in ("a", "[a, b]", "b"))
    assert found(old, more)[0][2] == "[a] -> [a, b]"
    assert found(old, other)[0][2] == "[a] -> [b] (requests for a will get 404)"
