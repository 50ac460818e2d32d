"""One cluster, whose processes die, are drained and change in number while it serves."""

import functools
import itertools
import json
import os
import random
import re
import shutil
import signal
import stat
import time
from pathlib import Path
from types import SimpleNamespace

import httpx
import psutil
import pytest
import zmq

from cluster.supervisor import control
from cluster.supervisor.state import ClusterError, StateFolder
from engine.protocol import wire
from engine.protocol.messages import Capacity, Poll
from tests.soak.load import Load, make_cases
from tests.support import needs
from tests.support.clusters import ROOT, Cluster, Refused, eventually, paused
from tests.support.models import engine_settings, random_prompt
from tests.support.stepping import Stepper

SEEDED = {
    "temperature": 1,
    "top_k": 50,
    "seed": 5,
    "frequency_penalty": 0.1,
    "repetition_penalty": 1.2,
}
BACKEND = """
import os, time
from engine.backends.info import BackendInfo

INFO = BackendInfo("fragile:create")

def create(options):
    from engine.backends.cpu.backend import cpu_backend

    backend = cpu_backend(options)
    embed = backend.matmul.embed

    def fragile_embed(out, weight, token_ids):
        prompts = bytes(min(token_id, 255) for token_id in token_ids.tolist())
        if b"crash" in prompts:
            os.abort()
        if b"stick" in prompts and not os.path.exists("stuck"):
            open("stuck", "w").close()
            time.sleep(1000)
        embed(out, weight, token_ids)

    backend.matmul.embed = fragile_embed
    return backend
"""


@pytest.fixture(scope="module")
def cluster(tiny, tmp_path_factory):
    """It is 1P1D with ports for two of each, on a backend that some prompts break."""
    needs.mooncake()
    home = tmp_path_factory.mktemp("home")
    (plugin := home / "plugin/fragile-1.dist-info").mkdir(parents=True)
    (plugin / "METADATA").write_text("Name: fragile\nVersion: 1")
    (plugin / "entry_points.txt").write_text("[kvbaton.backends.v2]\nfragile = fragile:INFO")
    (plugin.parent / "fragile.py").write_text(BACKEND)
    paths = os.pathsep.join([str(plugin.parent), os.environ.get("PYTHONPATH", "")])
    settings = {
        "model": shutil.copytree(tiny, home / "model"),
        "served_model_name": "tiny",
        "backend": "fragile",
        "kv_transfer.transport": "mooncake",
        "prefill.replicas": 1,
        "prefill.kv_port": "27000-27199",
        "prefill.step_timeout_s": 4,
        "decode.kv_port": "27200-27399",
        "decode.log_steps": True,
        "decode.kv_cache_memory_bytes": "32MiB",
    }
    environment = {"PYTHONPATH": paths, "KVBATON_API_KEY": "from-the-environment"}
    with Cluster(home, ROOT / "deploy/2p1d.yaml", settings, env=environment).up() as cluster:
        yield cluster
        cluster.wait_until_clean()


def undisturbed(tiny, prompt, count, **sampling):
    settings = engine_settings(tiny, Capacity(256, 16, 1), max_model_len=4096, capture_sizes=(1,))
    return Stepper(settings).generate([(prompt, count)], **sampling)[0]


def choices_of(chunks):
    choices = [chunk.choices[0] for chunk in chunks]
    return sorted(choices, key=lambda choice: choice.index)


def test_streams_wait_for_the_only_decode_workers_restart(cluster, tiny):
    resumed = functools.partial(
        cluster.metric, "kvbaton_requests_resumed_total", cause="worker_lost"
    )
    resumed_before, restarts = resumed(), cluster.process("decode-0")["restarts"] + 1
    flags = {"type": "array", "items": {"enum": ["on", "off"]}, "minItems": 150, "maxItems": 150}
    fields = {"guided_json": flags, "min_p": 0.01, "min_tokens": 9, "logit_bias": {5: 1}} | SEEDED
    options = {"n": 2, "echo": True, "logprobs": 2, "max_tokens": 2000, "extra_body": fields}
    create = functools.partial(cluster.client.completions.create, model="", stream=True, **options)
    everything = choices_of(create(prompt="Flags"))
    expected, pid = undisturbed(tiny, [1, 2], 3000, **SEEDED), cluster.pid("decode-0")
    stream = cluster.stream([1, 2], 3000, **SEEDED)
    tokens, request_id = list(itertools.islice(stream, 5)), cluster.last_request_id
    begun = list(itertools.islice(chunks := create(prompt="Flags"), 20))
    os.kill(pid, signal.SIGKILL)
    eventually(lambda: cluster.http.get("/ready").status_code == 503)
    live = eventually(
        lambda: (d := httpx.get(f"{cluster.url}/dashboard/data").json())["trouble"] and d
    )
    assert live["workers"][-1]["state"] in ("not answering", "restarting")
    assert cluster.tokens([1, 2], 9, **SEEDED) == expected[:9]  # A new request waits too.
    assert tokens + list(stream) == expected
    assert choices_of([*begun, *chunks]) == everything
    assert len(json.loads("".join(c.text for c in everything if c.index == 1)[5:])) == 150
    assert resumed() == resumed_before + 3
    assert cluster.wait_for_restart("decode-0", pid)["restarts"] == restarts
    assert cluster.metric("kvbaton_worker_restarts_total", engine_id="decode-0") == restarts
    assert "Earlier, decode-0 died: it was killed" in cluster.run("status").stdout

    stages = cluster.run("logs", "--request", f"cmpl-{request_id}").stdout
    for stage in (
        "router-0 +arrived",
        "dispatcher +sent to",
        "decode-0 was lost",
        r"decode-0 +\(try 2\) has its KV",
        "ended",
    ):
        assert re.search(stage, stages), stages
    assert "step: 1 decode rows" in cluster.run("logs", "--worker", "decode-0").stdout


def test_a_request_that_kills_two_workers_is_failed_and_the_others_go_on(cluster, tiny):
    expected = undisturbed(tiny, [3], 3000)
    pids = {name: cluster.pid(name) for name in ("prefill-0", "decode-0")}
    bystander = cluster.stream([3], 3000)
    tokens = list(itertools.islice(bystander, 5))
    with pytest.raises(Refused, match=r"500.*Two workers died"):
        list(cluster.stream(list(b"crash"), 5))
    assert tokens + list(bystander) == expected
    for name, pid in pids.items():
        assert "it crashed (aborted)" in cluster.wait_for_restart(name, pid)["detail"]


def test_a_step_that_never_ends_restarts_its_worker(cluster, oracle):
    pid, prompt = cluster.pid("prefill-0"), list(b"stick")
    assert cluster.tokens(prompt, 5) == oracle.greedy(prompt, 5)
    assert "a step has not ended in 4 s" in cluster.wait_for_restart("prefill-0", pid)["detail"]


def test_a_dead_router_is_restarted_and_its_requests_are_dropped(cluster, oracle):
    router, decode = cluster.pid("router"), cluster.pid("decode-0")
    # No process may read these again, in this test or in the restarts and scaling that follow.
    for path in [*cluster.home.glob("model/*.json"), cluster.home / "model/chat_template.jinja"]:
        path.write_text("replaced")
    with paused(decode):
        next(stream := cluster.stream([4], 4000))
        os.kill(router, signal.SIGKILL)
        with pytest.raises(httpx.TransportError):
            list(stream)
    cluster.wait_for_restart("router", router)
    cluster.wait_until_clean()
    assert cluster.tokens([4], 5) == oracle.greedy([4], 5)
    assert cluster.pid("decode-0") == decode
    chat = {"messages": [{"role": "user", "content": "Hi"}], "guided_choice": ["positive"]}
    reply = cluster.http.post("/v1/chat/completions", json=chat).json()
    assert reply["choices"][0]["message"]["content"] == "positive"


def test_a_stream_outlives_the_standby_and_the_supervisor(cluster, tiny):
    """The tests that follow this one use the supervisor that has adopted the cluster."""

    def shared_files(name):
        links = Path(f"/proc/{cluster.pid(name)}/fd").iterdir()
        return {link.stat().st_ino for link in links if "memfd:" in str(link.resolve())}

    expected, before = undisturbed(tiny, [6], 300), cluster.status()
    resumed, files = cluster.metric("kvbaton_requests_resumed_total"), shared_files("prefill-0")
    os.kill(standby := before["supervisor"]["standby_pid"], signal.SIGKILL)
    eventually(lambda: cluster.state()["standby"][0] != standby)
    with paused(cluster.pid("decode-0")):
        tokens = [next(stream := cluster.stream([6], 300))]
        os.kill(before["supervisor"]["pid"], signal.SIGKILL)
    assert tokens + list(stream) == expected
    cluster.run("scale", "--decode", "1")  # It waits for the new supervisor.
    after = cluster.status()
    old, new = before.pop("supervisor"), after.pop("supervisor")
    assert after == before
    assert (new["detail"], new["restarts"]) == (f"the supervisor (pid {old['pid']}) died", 1)
    assert cluster.metric("kvbaton_requests_resumed_total") == resumed
    cluster.run("drain", "--worker", "prefill-0")
    assert shared_files("prefill-0") == files


def test_scaling_and_draining_under_load_fail_no_request(cluster, tiny):
    def workers():
        return [(w["engine_id"], w["kv_port"], w["state"]) for w in cluster.status()["workers"]]

    load = Load(cluster, make_cases(tiny, random.Random(0), 20), 0, clients=3)
    first = workers()
    with load.running():
        cluster.run("scale", "--prefill", "2", "--decode", "2")
        added = [("prefill-1", 27100, "ready"), ("decode-1", 27300, "ready")]
        assert workers() == [first[0], added[0], first[1], added[1]]
        eventually(
            lambda: cluster.metric("kvbaton_kv_transfer_bytes_total", engine_id="decode-1") > 1e5
        )
        full = cluster.run("scale", "--decode", "3", check=False)
        assert (full.returncode, "27200-27399 is full" in full.stderr) == (2, True)
        os.kill(pid := cluster.pid("decode-0"), signal.SIGKILL)
        eventually(lambda: cluster.process("decode-0")["state"] == "restarting")
        with pytest.raises(ClusterError, match="would leave no decode worker that is ready"):
            control.ask(StateFolder(cluster.home / "2p1d").read(), control.Scale(None, 1))
        cluster.wait_for_restart("decode-0", pid)
        pids = [cluster.pid(name) for name in ("prefill-0", "prefill-1", "decode-1")]
        cluster.run("scale", "--prefill", "0", "--decode", "1")
        assert workers() == first[1:]
        eventually(lambda: not any(map(psutil.pid_exists, pids)))
        pid = cluster.pid("decode-0")
        cluster.run("drain", "--worker", "decode-0")
        assert cluster.pid("decode-0") != pid
        cluster.run("scale", "--prefill", "1")
    assert set(load.outcomes) == {"right", "hung up"}
    assert workers() == first
    assert "OOM" not in (cluster.home / "2p1d/logs/supervisor.log").read_text()
    assert cluster.run("drain", "--worker", "decode-1", check=False).returncode == 2


def test_a_worker_does_not_restart_on_other_weights(cluster):
    def decodes_dead_sockets():
        connections = psutil.Process(cluster.pid("decode-0")).net_connections()
        return [c for c in connections if c.status in (psutil.CONN_CLOSE_WAIT, psutil.CONN_CLOSE)]

    path, pid = cluster.home / "model/model.safetensors", cluster.pid("prefill-0")
    weights = path.read_bytes()
    path.write_bytes(weights[:-4] + b"\0\0\0\0")
    os.kill(pid, signal.SIGKILL)
    eventually(
        lambda: "not those that the cluster started" in cluster.process("prefill-0")["detail"]
    )
    refused = cluster.run("scale", "--prefill", "2", check=False)
    assert (refused.returncode, "not those that" in refused.stderr) == (2, True)
    assert len(cluster.status()["workers"]) == 2
    path.write_bytes(weights)
    cluster.wait_for_restart("prefill-0", pid)
    # Mooncake leaves its sockets to a dead peer open until decode replaces its engine.
    eventually(lambda: not decodes_dead_sockets())


def test_a_worker_takes_no_message_without_the_clusters_secret(cluster, oracle):
    before, prompt = cluster.settled("kvbaton_rejected_messages_total"), random_prompt(9, "secret")
    with zmq.Context() as context, context.socket(zmq.DEALER) as stranger:
        stranger.connect("tcp://127.0.0.1:27200")
        stranger.send(wire.encode(Poll()))
        eventually(lambda: cluster.metric("kvbaton_rejected_messages_total") == before + 1)
        assert not stranger.poll(200)
    assert cluster.tokens(prompt, 5) == oracle.greedy(prompt, 5)


def test_the_key_comes_from_the_environment_and_the_files_are_private(cluster):
    assert cluster.http.get("/v1/models", headers={"Authorization": "none"}).status_code == 401
    folder = cluster.home / "2p1d"
    paths = [folder, Path(cluster.state()["ray_folder"]), *folder.glob("logs/*")]
    paths += [folder / name for name in ("state.json", "lock", "ray-home/auth_token")]
    paths += [folder / "record.json"]
    assert {stat.S_IMODE(path.stat().st_mode) for path in paths} == {0o700, 0o600}


def assert_no_log_holds(cluster, *secrets):
    """Ray's own files count too, and its token is one more secret."""
    [logs], rays_folder = cluster.home.glob("*/logs"), Path(cluster.state()["ray_folder"])
    files = [path for path in (*logs.iterdir(), *rays_folder.rglob("*")) if path.is_file()]
    assert {"router-0.log", "dispatcher.log", "gcs_server.out"} <= {path.name for path in files}
    for secret in (*secrets, (logs.parent / "ray-home/auth_token").read_text()):
        assert [path.name for path in files if secret.encode() in path.read_bytes()] == []


def test_no_log_holds_a_prompt_or_a_key(cluster):
    prompt = "a-private-prompt"
    cluster.complete(prompt, 3, stop=prompt, guided_regex=f"{prompt}.*")
    assert cluster.http.post("/v1/completions", json={"prompt": prompt, "n": prompt}).is_error
    assert_no_log_holds(cluster, prompt, "from-the-environment")


def test_bench_measures_the_running_cluster_with_fresh_prompts(cluster, tmp_path):
    # Even at an eighth of its length, the second row needs more than the context.
    rows = [(0, 1024, [1, 2]), (100, 40_000, [3])]
    trace, saved = tmp_path / "trace.jsonl", tmp_path / "result.json"
    trace.write_text(
        "\n".join(
            json.dumps({"timestamp": at, "input_length": n, "output_length": 64, "hash_ids": ids})
            for at, n, ids in rows
        )
    )
    options = "--workload batch --requests 2 --output-tokens 8 --length-scale 0.125 --repeat 2"
    limits = "--ttft 100s --itl 100s"
    shown = cluster.run("bench", *f"{options} {limits}".split(), "--trace", trace, "--json", saved)

    result = json.loads(saved.read_text())
    batch, replay = (summary["figures"] for summary in result["summaries"])
    assert (result["servers"][0]["model"], result["complete"]) == ("tiny", True)
    assert (batch["attainment"], batch["prompt_tokens"]) == (1, 4 * 256)
    assert (replay["attainment"], replay["prompt_tokens"]) == (1, 2 * (128 + 4088))
    for run in result["runs"]:
        # The tiny model's tokens often complete no character, and each still has its time.
        assert [len(request["token_times_s"]) for request in run["requests"]] == [8] * 2
        assert run["figures"]["cached_tokens"] == 0
    assert "1 of the trace's 2 requests exceed the 4096 tokens" in shown.stderr


def test_another_cluster_comes_and_goes_beside_it_and_keeps_its_key_secret(cluster, tiny, oracle):
    pids = [cluster.pid(name) for name in ("router", "prefill-0", "decode-0")]
    (home := cluster.home / "elsewhere").mkdir()

    def stream_after_a_pause(*arguments, **fields):
        time.sleep(0.25)  # Otherwise this client would take a core from the other cluster's start.
        return cluster.stream(*arguments, **fields)

    paced = SimpleNamespace(stream=stream_after_a_pause)
    load = Load(paced, make_cases(tiny, random.Random(0), 5), 0, clients=1)
    settings = {
        "model": tiny,
        "router.api_key": "s3cret",
        "decode.kv_cache_memory_bytes": 160 * 1536,
        "decode.env.HF_TOKEN": "a-workers-own-token",
    }
    with load.running(), Cluster(home, ROOT / "deploy/colocated.yaml", settings).up() as other:
        assert other.tokens([5], 5) == oracle.greedy([5], 5)
        assert "the block pool holds 160 tokens" in other.started.stderr
        printed = [other.started, other.run("status", "--json"), other.run("logs")]
        assert not any("s3cret" in result.stdout for result in printed)
        other.run("chat", "-m", "hi", "--max-tokens", "2")  # It finds the key by itself.
        assert_no_log_holds(other, "s3cret", "a-workers-own-token")
    assert set(load.outcomes) - {"hung up"} == {"right"}
    assert cluster.tokens([5], 5) == oracle.greedy([5], 5)
    assert [cluster.pid(name) for name in ("router", "prefill-0", "decode-0")] == pids


def test_workers_outlive_the_fork_server_and_restart_without_it(cluster, oracle):
    workers = {psutil.Process(cluster.pid(name)) for name in ("prefill-0", "decode-0")}
    [server] = {worker.parent() for worker in workers}
    assert "cluster.ray_runtime.fork_server" in server.cmdline()
    serving = {*workers, psutil.Process(cluster.pid("dispatcher"))}
    eventually(lambda: len(set(server.children()) - serving) == 2)
    for process in (*set(server.children()) - serving, server):  # Both spares go with it.
        process.kill()
    prompt = random_prompt(40, "orphan")
    assert cluster.tokens(prompt, 5) == oracle.greedy(prompt, 5)
    cluster.run("drain", "--worker", "prefill-0")
    assert psutil.Process(cluster.pid("prefill-0")).parent().name() == "raylet"
    assert cluster.tokens(prompt, 5) == oracle.greedy(prompt, 5)
