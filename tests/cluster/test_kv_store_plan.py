"""The KV store's ports and memory in the plan, and what is refused."""

import re
import socket

import pytest

from cluster.cli.plan_display import show_plan
from cluster.config.loader import load_config
from cluster.host.machine import Machine
from cluster.planning import kv_store
from cluster.planning.deployment import plan_deployment, plan_resources
from cluster.planning.node.ports import plan_ports
from cluster.planning.node.slots import Part, Slots
from cluster.planning.placement import Placement
from cluster.planning.settings import StartupInfo, rank_settings
from engine.errors import ConfigError
from engine.protocol.address import Address
from kvtransfer.transports import mooncake_setup
from kvtransfer.transports.registry import transport_info
from tests.support import needs
from tests.support.clusters import ROOT, free_ports

MACHINE = Machine(((0,), (1,)), 8 << 30)


@pytest.fixture
def planned(tiny):
    needs.mooncake()

    def make(*overrides):
        config = load_config(str(ROOT / "deploy/2p1d-pool.yaml"), [f"model={tiny}", *overrides])
        resources = plan_resources(config, MACHINE)
        return resources, plan_deployment(resources)

    return make


def test_the_plan_shows_every_port_and_counts_the_memory(planned, capsys):
    options = "kv_transfer.transport=mooncake", "prefill.tensor_parallel_size=2"
    resources, plan = planned(*options)
    show_plan(plan, Placement.of(plan))
    printed = capsys.readouterr().out
    assert "master 28800, its HTTP 28801, holder 28802-28899" in printed
    assert re.search("prefill-1 +28100-28199 +28100-28101 +28102-28191 +28192-28199", printed)
    startup = StartupInfo("", store_master=Address("10.0.0.1", 28800))
    stores = [rank_settings(plan, worker, startup, "")[0].kv_pool for worker in plan.workers]
    assert [store and (str(store.master), store.first_port) for store in stores] == [
        ("10.0.0.1:28800", 28092),
        ("10.0.0.1:28800", 28192),
        None,
    ]
    resources, without = planned(*options, "kv_pool.size=null")
    assert (resources.store_ports, resources.assignments[0].ports.store) == (None, None)
    assert plan.memory_bytes - without.memory_bytes == (1024 + 160 + 4 * 100) << 20


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("prefill.replicas=0", "kv_pool: .*prefill.replicas is 0"),
        ("enable_prefix_caching=false", "kv_pool: .*enable_prefix_caching is false"),
        ("kv_pool.size=0", "kv_pool.size: 0 bytes is too little: Mooncake needs 16 MiB"),
        ("kv_pool.size=16MiB prefill.block_size=1024", "kv_pool.size: .*1.5 MiB.*`size: 30MiB`"),
        ("kv_pool.size=1TiB", "kv_pool.size: 1024 GiB does not fit"),
        ("kv_pool.size=7GiB", "kv_pool.size: the KV store needs 7.2 GiB .* 8 GiB is available"),
        ("kv_pool.port=28800-28808", "kv_pool.port: 28800-28808 is too small"),
        ("kv_pool.port=1000", "kv_pool.port: .*below 1024"),
        ("kv_pool.port=40000", "kv_pool.port: .*Mooncake ignores"),
        ("kv_pool.port=28750", r"kv_pool.port: .*overlaps decode.kv_port \(28400-28799\)"),
        ("router.port=28801", "kv_pool.port: .*overlaps router.port"),
        ("kv_transfer.reserved_ports=28899", "kv_pool.port: .*overlaps kv_transfer.reserved"),
        ("prefill.kv_port=28000-28007", "prefill.kv_port: .*too small.*4 for kv_pool"),
    ],
)
def test_what_cannot_work_is_refused_by_name(planned, overrides, message):
    with pytest.raises(ConfigError, match=f"^{message}"):
        planned(*overrides.split())


def test_a_recurrent_model_needs_saved_states_and_room_for_them(planned, checkpoint):
    model = f"model={checkpoint('qwen3_next')[0]}"
    assert planned(model)[1].workers[0].engine_settings().state_checkpoints == 64
    with pytest.raises(ConfigError, match=r"^kv_pool: .* Raise prefill.max_state_checkpoints"):
        planned(model, "prefill.max_state_checkpoints=0")
    wide = (f"hf_overrides.linear_{name}_head_dim=256" for name in ("key", "value"))
    more = "hf_overrides.linear_num_value_heads=16", "load_format=dummy", "kv_pool.size=16MiB"
    with pytest.raises(ConfigError, match=r"^kv_pool.size: .* a checkpoint takes 8.1 MiB"):
        planned(model, *wide, *more)


def test_a_missing_mooncake_is_named(planned, monkeypatch):
    monkeypatch.setattr(kv_store, "master_program", lambda: None)
    with pytest.raises(ConfigError, match=r"^kv_pool: this Mooncake has no mooncake_master"):
        planned()
    monkeypatch.setattr(mooncake_setup, "missing_reason", lambda: "Mooncake does not load")
    with pytest.raises(ConfigError, match=r"^kv_pool: Mooncake does not load"):
        planned()


def test_a_pool_shorter_than_a_prompt_or_open_to_other_hosts_gets_a_warning(planned):
    resources, plan = planned(
        "kv_pool.size=16MiB", "hf_overrides.num_hidden_layers=30", "ray.host=127.0.0.1"
    )
    assert "holds about 864 tokens" in plan.warnings[0]
    assert any(warning.startswith("kv_pool: on several hosts") for warning in resources.warnings)


def test_a_taken_port_is_found_before_anything_starts(planned):
    base = free_ports()
    ports = f"router.port={base}", f"kv_pool.port={base + 80}-{base + 99}"
    ranges = f"prefill.kv_port={base + 10}-{base + 49}", f"decode.kv_port={base + 50}-{base + 59}"
    resources, _ = planned(*ports, *ranges)
    resources.check_ports_free()
    with (
        socket.create_server(("127.0.0.1", base + 81)),
        pytest.raises(ConfigError, match=f"^kv_pool.port: the master's port {base + 81} is in use"),
    ):
        resources.check_ports_free()


def test_a_base_port_leaves_room_for_more_workers_of_many_ranks():
    ranks = "prefill.kv_port=27000", "prefill.tensor_parallel_size=8"
    config = load_config(str(ROOT / "deploy/2p1d-pool.yaml"), ranks)
    mooncake = transport_info("mooncake")
    size = len(plan_ports(config, Slots.whole(config), mooncake)[0].share.ports)
    wider = Slots.whole(config).adding("prefill", Part("prefill-2", tuple(range(8))))
    added = plan_ports(config, wider, mooncake, {"prefill": size})[2]
    assert (added.engine_id, str(added.share)) == ("prefill-2", "27208-27311")
