"""Ports, cores and memory, planned for machines that we describe."""

import re
import shutil
import socket
import sys
from pathlib import Path
from types import SimpleNamespace

import msgspec
import pytest

from cluster.config.loader import load_config
from cluster.host.machine import Machine, cpu_limits, ephemeral_ports, memory_limits
from cluster.planning.deployment import DeploymentPlan, plan_deployment, plan_resources
from cluster.planning.model.checkpoint import find_checkpoint
from cluster.planning.node import cpu_affinity, ports
from cluster.planning.node.host_memory import token_counts_bytes
from cluster.planning.node.slots import Slots
from cluster.planning.settings import StartupInfo, rank_settings, router_settings
from cluster.planning.transport import choose_transport, transport_within_host
from engine.config import Shard, TokenizerSource, TransportSettings
from engine.errors import ConfigError
from kvtransfer.transports import mooncake_setup
from kvtransfer.transports.registry import PortNeeds, TransportInfo, transport_info
from tests.support import needs
from tests.support.clusters import ROOT, Cluster, free_ports

TWO_CORES = Machine(((0,), (1,)), 8 << 30)


def config(*overrides):
    return load_config(str(ROOT / "deploy/2p1d.yaml"), overrides)


def plan(*overrides, machine=TWO_CORES):
    return plan_deployment(plan_resources(config(*overrides), machine))


def plan_ports(config, mooncake):
    transport = transport_info("mooncake" if mooncake else "zmq")
    return ports.plan_ports(config, Slots.whole(config), transport)


def plan_cores(config, cores):
    return cpu_affinity.plan_cores(config, Slots.whole(config), cores)


@pytest.mark.parametrize(
    ("overrides", "shares"),
    [
        ([], ["28000-28099", "28100-28199", "28400-28499"]),
        (['prefill.kv_port="36000"'], ["36000-36099", "36100-36199", "28400-28499"]),
        (["prefill.kv_port=28000-28020"], ["28000-28009", "28010-28019", "28400-28499"]),
        (["prefill.kv_port=28000-28001"], ["28000", "28001", "28400-28499"]),
        (["prefill.replicas=0", "decode.kv_port=28000"], ["28000-28099"]),
    ],
)
def test_each_worker_takes_a_hundred_ports_or_an_equal_share(overrides, shares):
    assert [str(w.share) for w in plan_ports(config(*overrides), mooncake=False)] == shares


def test_ranks_come_first_in_a_share_and_mooncake_has_the_rest():
    second = plan_ports(config("prefill.tensor_parallel_size=2"), mooncake=True)[1]
    assert (second.engine_id, second.ranks, str(second.transport)) == (
        "prefill-1",
        (28100, 28101),
        "28102-28199",
    )


@pytest.mark.parametrize(
    ("override", "mooncake", "message"),
    [
        ("decode.kv_port=28150-28300", False, "port 28150 .* decode-0, .*overlaps .* prefill-1"),
        ("decode.kv_port=27950", False, "port 28000 .* decode-0, .*overlaps .* prefill-0"),
        ("decode.kv_port=28300", False, "port 28300 .* decode-0, .*overlaps"),
        ("prefill.kv_port=28000-28000", False, "too small: prefill-1 .* port 28000"),
        ("prefill.kv_port=28000-28011", True, "too small: prefill-1 .* 8 for Mooncake"),
        ("prefill.kv_port=65535", False, "too small: prefill-1 .*65336-65535"),
        ("prefill.kv_port=1000", False, "port 1000 .* prefill-0, .* reserved for the system"),
        (
            "kv_transfer.reserved_ports=[80, 28120-28130]",
            False,
            "port 28120 .* prefill-1, .*reserved",
        ),
        ("kv_transfer.reserved_ports=28400", False, "port 28400 .* decode-0, .*reserved"),
        ("router.port=28450", False, "port 28450 .* decode-0, .*router.port"),
    ],
)
def test_a_bad_range_is_refused_with_the_worker_and_the_port(override, mooncake, message):
    with pytest.raises(ConfigError, match=message):
        plan_ports(config(override), mooncake)


@pytest.mark.parametrize(
    ("overrides", "ranges"),
    [
        ("prefill.kv_port=36000 decode.kv_port=36200", "26001-26099 26101-26199 26201-26299"),
        ("prefill.kv_port=32600", "32601-32699 22701-22799 28401-28499"),
        ("prefill.kv_port=38400", "32401-32499 32501-32599 28401-28499"),
        ("prefill.kv_port=36000 decode.kv_port=46000", "26001-26099 26101-26199 32001-32099"),
    ],
)
def test_mooncake_gets_free_lower_ports_for_those_that_it_would_ignore(overrides, ranges):
    workers = plan_ports(given := config(*overrides.split()), mooncake=True)
    assert workers[0].ranks == (given.prefill.kv_port,)
    assert [str(worker.transport) for worker in workers] == ranges.split()


def test_ports_that_mooncake_ignores_are_refused_if_no_others_are_free():
    given = config(
        "decode.kv_port=36000", "prefill.replicas=0", "kv_transfer.reserved_ports=9000-33000"
    )
    with pytest.raises(ConfigError, match=r"ignores .* no lower range is free.*28400-28799"):
        plan_ports(given, mooncake=True)


def test_the_whole_context_and_a_text_config_can_be_asked_for_as_in_vllm(tiny):
    overrides = ["max_model_len=-1", "hf_overrides.text_config.max_position_embeddings=9000"]
    assert find_checkpoint(load_config(str(tiny), overrides)).max_model_len == 9000


def test_the_ephemeral_range_gets_a_warning():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    assert ports.ephemeral_warnings(plan_ports(config(), False), ephemeral_ports()) == []
    [warning] = plan_resources(config(f"decode.kv_port={port}"), TWO_CORES).warnings
    assert "decode-0" in warning
    assert "ephemeral" in warning


@pytest.mark.parametrize(
    ("offsets", "message"),
    [
        ([0], "router.port: port {} is in use"),
        ([20], "prefill-1's port {} is in use"),
        (range(31, 39), "decode-0's Mooncake ports {}-"),
    ],
)
def test_ports_in_use_are_named(offsets, message):
    needs.mooncake()
    base = free_ports()
    keys = [f"router.port={base}", f"prefill.kv_port={base + 10}-{base + 29}"]
    keys += [f"decode.kv_port={base + 30}-{base + 39}", "kv_transfer.transport=mooncake"]
    resources = plan_resources(config(*keys), TWO_CORES)
    resources.check_ports_free()
    held = [socket.create_server(("127.0.0.1", base + offset)) for offset in offsets]
    with pytest.raises(ConfigError, match=message.format(base + offsets[0])):
        resources.check_ports_free()
    for listener in held:
        listener.close()


@pytest.mark.parametrize(
    ("cores", "overrides", "prefill", "decode"),
    [
        (2, [], [(1, (0,)), (1, (0,))], [(1, (1,))]),
        (8, [], [(2, (0, 1)), (2, (2, 3))], [(4, (4, 5, 6, 7))]),
        (4, ["decode.threads=1"], [(1, (0,)), (1, (1,))], [(1, (3,))]),
        (
            4,
            ["prefill.threads=1", "decode.replicas=2"],
            [(1, (0,)), (1, (1,))],
            [(1, (2,)), (1, (3,))],
        ),
        (2, ["decode.replicas=2"], [(1, (0,)), (1, (0,))], [(1, (1,)), (1, (1,))]),
        (2, ["prefill.replicas=0"], [], [(2, (0, 1))]),
    ],
)
def test_decode_gets_cores_of_its_own(cores, overrides, prefill, decode):
    planned = plan_cores(config(*overrides), [(cpu,) for cpu in range(cores)])
    assert [(each.threads, each.cpus) for each in planned.prefill] == prefill
    assert [(each.threads, each.cpus) for each in planned.decode] == decode
    assert planned.warning is None


@pytest.mark.parametrize(
    ("cores", "overrides", "prefill", "decode"),
    [
        (2, [], [(1,), (1,)], [(0,)]),
        (4, [], [(1, 2, 3), (0, 2, 3)], [(0, 1)]),
        (4, ["prefill.replicas=1", "prefill.threads=1", "decode.threads=1"], [(3,)], [(0,)]),
        (4, ["elastic=false"], [(), ()], [()]),
        (4, ["prefill.replicas=0", "decode.replicas=2"], [], [(2, 3), (0, 1)]),
        (1, [], [(), ()], [()]),
    ],
)
def test_a_worker_may_borrow_the_cores_of_other_workers_only(cores, overrides, prefill, decode):
    planned = plan_cores(config(*overrides), [(cpu,) for cpu in range(cores)])
    assert [each.spare_cpus for each in planned.prefill] == prefill
    assert [each.spare_cpus for each in planned.decode] == decode


def test_a_workers_ranks_get_equal_parts_of_its_cores():
    cores = [(0, 4), (1, 5), (2, 6), (3, 7)]
    parts = [cpu_affinity.rank_cores((0, 1, 2, 3, 4, 5, 6, 7), cores, rank, 2) for rank in (0, 1)]
    assert parts == [((0, 4), (2, 6)), ((1, 5), (3, 7))]
    assert cpu_affinity.rank_cores((3, 7), cores, 1, 2) == ((3, 7),)


def test_hyperthreads_stay_with_their_core_and_sharing_gets_a_warning():
    planned = plan_cores(config(), [(0, 2), (1, 3)])
    assert (planned.shared, planned.decode[0].cpus, planned.decode[0].threads) == (
        (0, 2),
        (1, 3),
        1,
    )
    assert "share" in plan_cores(config(), [(0,)]).warning
    assert "share" in plan_cores(config("decode.threads=2"), [(0,), (1,)]).warning


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        (
            "0::/pod/app",
            {"pod/cpu.max": "150000 100000", "pod/app/cpu.max": "max 100000"}
            | {"pod/memory.max": "1000", "pod/memory.stat": "anon 100\nfile 800"},
        ),
        (
            "4:memory:/pod\n3:cpu,cpuacct:/pod\n0::/",
            {"cpu,cpuacct/cpu.cfs_quota_us": "150000", "cpu,cpuacct/cpu.cfs_period_us": "100000"}
            | {
                "memory/pod/memory.limit_in_bytes": "1000",
                "memory/pod/memory.stat": "total_rss 100",
            },
        ),
    ],
)
def test_a_containers_limits_count(tmp_path, membership, files):
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content)
    assert (*cpu_limits(tmp_path, membership), *memory_limits(tmp_path, membership)) == (2, 900)


def test_the_shipped_cluster_is_planned_within_4_gb(smollm):
    assert plan().memory_bytes < 4e9


@pytest.mark.parametrize(
    ("overrides", "sizes"),
    [
        (["decode.cudagraph_mode=none"], ()),
        (["decode.max_num_seqs=6"], (1, 2, 4, 6)),
        (["decode.cudagraph_capture_sizes=null", "decode.max_num_seqs=20"], (1, 2, 4, 8, 16, 20)),
    ],
)
def test_capture_sizes_end_at_the_largest_batch(tiny, overrides, sizes):
    assert plan(f"model={tiny}", *overrides).workers[-1].spec.capture_sizes == sizes


@pytest.mark.parametrize(
    ("override", "message"),
    [
        (
            "decode.kv_cache_memory_bytes=64GiB",
            r"decode.kv_cache_memory_bytes: .* needs 6\d.* GiB.* 8 GiB is av",
        ),
        ("hf_overrides.vocab_size=100000000", "model: the plan needs .* smaller model"),
        ("prefill.kv_cache_memory_bytes=512", "512 bytes is too little"),
        ("max_model_len=5000", "Write `max_model_len: 4096`"),
        ("hf_overrides.model_type=bert", "lack the model type 'bert'\n.*need attention to later"),
        ("hf_overrides.num_hidden_layers=1000000000", "<= 1024 .*num_hidden_layers"),
        (f"hf_overrides.vocab_size={10**400}", "<= 4294967296 .*vocab_size"),
        ("backend=cuda", "no backend named 'cuda'.* auto, cpu, reference"),
        ("decode.cudagraph_capture_sizes=[]", "write `cudagraph_mode: NONE`"),
        ("decode.threads=3", "decode.threads: 3 is more than"),
        (
            "decode.tensor_parallel_size=3",
            "3 ranks cannot divide the model's 4 attention heads. Use one of: 1, 2, 4",
        ),
        ("kv_transfer.host=0.0.0.0", "kv_transfer.host: .* cannot be 0.0.0.0"),
        ("kv_transfer.protocol=rdma", "Add `transport: mooncake`"),
    ],
)
def test_a_plan_that_cannot_work_is_refused(tiny, override, message):
    with pytest.raises(ConfigError, match=message):
        plan(f"model={tiny}", override)


def test_a_named_transport_never_falls_back(monkeypatch):
    needs.mooncake()
    monkeypatch.setattr(mooncake_setup, "rdma_devices", list)
    with pytest.raises(ConfigError, match="no RDMA device"):
        plan("kv_transfer={transport: mooncake, protocol: rdma}")
    monkeypatch.setitem(sys.modules, "mooncake.engine", None)
    with pytest.raises(ConfigError, match=r"Mooncake does not load.*mooncake-cpu"):
        plan("kv_transfer.transport=mooncake")


def test_a_cluster_without_handoffs_ignores_the_transports_protocol(tiny):
    rdma = "kv_transfer={transport: mooncake, protocol: rdma}"
    [worker] = plan(f"model={tiny}", "prefill.replicas=0", rdma).workers
    assert worker.spec.transfer_settings().transport == TransportSettings("zmq")


def test_an_open_router_gets_a_warning_and_workers_stay_on_loopback():
    resources = plan_resources(config("router.host=0.0.0.0"), TWO_CORES)
    assert (resources.layout.facts.host, resources.url) == ("127.0.0.1", "http://127.0.0.1:8000")
    assert "router.api_key" in resources.warnings[0]


def test_each_rank_has_a_port_and_a_part_of_mooncakes_and_of_the_threads():
    ranked = config("decode.tensor_parallel_size=16", "decode.kv_port=28400")
    assert str(plan_ports(ranked, mooncake=True)[-1].share) == "28400-28543"
    needs.mooncake()
    three = ["decode.tensor_parallel_size=3", "kv_transfer.transport=mooncake"]
    planned = plan(*three, machine=Machine(tuple((c,) for c in range(12)), 16 << 30))
    startup = StartupInfo("secret", TokenizerSource(b"{}", 9, (1,)))
    *prefills, ranks = (rank_settings(planned, w, startup, "file") for w in planned.workers)
    assert {rank.tp_sizes for worker in (*prefills, ranks) for rank in worker} == {(1, 3)}
    addresses = tuple(rank.address for rank in ranks)
    assert [r.engine.shard for r in ranks] == [Shard(r, 3, "file", addresses) for r in range(3)]
    assert [(rank.secret, rank.tokenizer.vocab_size) for rank in ranks] == [
        ("secret", 9),
        ("secret", 0),
        ("secret", 0),
    ]
    assert [(rank.address.port, rank.engine.threads) for rank in ranks] == [
        (28400, 2),
        (28401, 2),
        (28402, 2),
    ]
    transports = [rank.transfer.transport for rank in ranks]
    ends = [(transport.first_port, transport.last_port) for transport in transports]
    assert ends == [(28403, 28434), (28435, 28466), (28467, 28499)]


def test_a_transports_row_is_all_that_the_port_plan_needs():
    other = TransportInfo("other", "Other", "", PortNeeds(least=3, ignored=range(29000, 29010)))

    def planned(kv_port):
        given = config("prefill.replicas=0", f"decode.kv_port={kv_port}")
        return ports.plan_ports(given, Slots.whole(given), other)

    assert str(planned("28400-28403")[0].transport) == "28401-28403"
    with pytest.raises(ConfigError, match=r"needs 4 \(1 for its ranks, 3 for Other\)"):
        planned("28400-28402")
    assert str(planned("29000")[0].transport) == "28001-28099"


def test_the_files_keys_reach_the_settings_of_every_process(tiny):
    planned = plan(f"model={tiny}", "silence_timeout_s=3", "router.keep_alive_s=7")
    router = router_settings(planned, "secret")
    assert (router.silence_timeout_s, router.config.keep_alive_s) == (3, 7)
    [worker] = rank_settings(planned, planned.workers[0], StartupInfo("secret"), "")
    assert (worker.silence_timeout_s, worker.dispatcher_timeout_s) == (3, 5)


def test_a_plan_reaches_the_supervisor_unchanged(tiny):
    planned = plan(f"model={tiny}", "decode.speculative_config.method=suffix")
    assert msgspec.json.decode(msgspec.json.encode(planned), type=DeploymentPlan) == planned


def test_the_first_rank_alone_holds_token_counts(tiny):
    spec = plan(f"model={tiny}", "decode.tensor_parallel_size=2").workers[-1].spec
    sizes = [token_counts_bytes(spec.engine_settings(rank)) for rank in (0, 1)]
    assert sizes == [65 * spec.model.vocab_size * 4, 0]


def test_the_deepseek_example_is_planned_from_its_config_alone(tmp_path):
    shutil.copy(Path(__file__).with_name("deepseek-v3.json"), tmp_path / "config.json")
    check = ["check", ROOT / "deploy/deepseek-v3.yaml", "--set", f"model={tmp_path}"]
    cluster = Cluster(tmp_path, tmp_path)
    shown = cluster.run(*check, "--set", f"router.port={cluster.base}")
    for fact in (
        # There are 671 billion weights. Without multi-token prediction, their files take 627 GiB.
        r"646\.7 GiB: 642\.1 GiB in fp8 in groups of 128, 4\.6 GiB in bfloat16",
        r"68\.6 KiB a token, as latents",  # 61 layers of 576 values.
        r"prefill +2 +28000-28007 +8 x 81\.8 GiB +64 +8 GPUs of 9\d",
    ):
        assert re.search(fact, shown.stdout), shown.stdout
    assert "has no weights or tokenizer yet" in shown.stderr


def test_saved_states_give_way_where_only_the_rest_of_the_plan_fits(checkpoint):
    overrides = f"model={checkpoint('qwen3_next')[0]}", "max_model_len=512"
    roomy = plan(*overrides)
    assert [each.spec.state_checkpoints for each in roomy.workers] == [64, 64, 256]
    tight = plan(*overrides, machine=Machine(TWO_CORES.cores, roomy.memory_bytes - 1))
    assert [each.spec.state_checkpoints for each in tight.workers] == [0, 0, 0]
    assert "no prefix caching" in tight.warnings[-1]
    with pytest.raises(ConfigError, match="max_state_checkpoints, or max_num_seqs"):
        asked = "decode.max_state_checkpoints=100000", "decode.max_num_seqs=64"
        plan(*overrides, *asked, machine=Machine(TWO_CORES.cores, roomy.memory_bytes))


def test_windowed_layers_leave_their_memory_to_the_others(checkpoint):
    overrides = f"model={checkpoint('gemma2')[0]}", "decode.kv_cache_memory_bytes=64MiB"
    worker = plan(*overrides, "decode.max_num_seqs=4").workers[-1]
    engine, blocks = worker.engine_settings(), worker.capacity.blocks
    assert engine.window_blocks(blocks) == 4 * (2 + 2) + 2 * 256 // 16
    assert blocks == ((64 << 20) - 48 * 16 * 1024) // (16 * 512)


@pytest.mark.parametrize(
    ("keys", "transport", "within_host"),
    [
        ([], "ipc", ""),
        (["prefill.replicas=0"], "ipc", ""),
        (["kv_transfer.transport=zmq"], "zmq", ""),
        (["ray.host=127.0.0.1"], "zmq", "ipc"),
        (["ray.host=127.0.0.1", "kv_transfer.transport=zmq"], "zmq", ""),
    ],
)
def test_auto_takes_ipc_within_a_host(keys, transport, within_host, monkeypatch):
    monkeypatch.setitem(sys.modules, "mooncake.engine", None)
    config = load_config(str(ROOT / "deploy/2p1d.yaml"), keys)
    assert choose_transport(config)[0].name == transport
    assert transport_within_host(config) == within_host


def test_ipc_is_refused_where_it_cannot_work(monkeypatch):
    with pytest.raises(ConfigError, match=r"ipc works only within a host.*`transport: auto`"):
        plan("kv_transfer.transport=ipc", "ray.address=127.0.0.1:6379")
    monkeypatch.setattr("kvtransfer.transports.registry.sys", SimpleNamespace(platform="darwin"))
    assert plan().resources.transport == "zmq"
    with pytest.raises(ConfigError, match=r"IPC needs Linux. Write `transport: zmq`"):
        plan("kv_transfer.transport=ipc")
