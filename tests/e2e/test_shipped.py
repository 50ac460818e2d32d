"""The cluster of the README: deploy/2p1d.yaml as it is, on Ray, with the real model."""

import json

import psutil
import pytest

from tests.support.clusters import ROOT, Cluster
from tests.support.models import SMOLLM

QUESTION, ANSWER = "What is the capital of France?", "The capital of France is Paris."


@pytest.fixture(scope="module")
def cluster(smollm, tmp_path_factory):
    home, as_shipped = tmp_path_factory.mktemp("home"), {"elastic": True}
    with Cluster(home, ROOT / "deploy/2p1d.yaml", as_shipped).up() as cluster:
        yield cluster
        assert cluster.settled("kvbaton_worker_up") == 3
        assert cluster.metric("kvbaton_worker_restarts_total") == 0
        assert cluster.metric("kvbaton_router_restarts_total") == 0


def test_up_says_where_the_cluster_is_and_how_to_ask_it(cluster):
    for shown in (cluster.url, "prefill-1", "decode-0", f"curl {cluster.url}/v1/chat"):
        assert shown in cluster.started.stdout


def test_it_streams_a_real_answer_to_the_official_client(cluster):
    graph_steps = cluster.settled("kvbaton_decode_steps_total", mode="graph")
    stream = cluster.client.chat.completions.create(
        model=SMOLLM, messages=[{"role": "user", "content": QUESTION}], temperature=0, stream=True
    )
    choices = [chunk.choices[0] for chunk in stream]
    assert "".join(choice.delta.content for choice in choices) == ANSWER
    assert choices[-1].finish_reason == "stop"
    steps = cluster.settled("kvbaton_decode_steps_total", mode="graph") - graph_steps
    assert steps == len(choices) - 1
    assert cluster.metric("kvbaton_prefill_tokens_total", role="decode") == 0
    assert cluster.metric("kvbaton_kv_transfer_bytes_total", transport="ipc") > 30 * 23040


def test_it_calls_a_tool(cluster):
    city = {"properties": {"city": {"type": "string", "maxLength": 20}}, "required": ["city"]}
    reply = cluster.client.chat.completions.create(
        model=SMOLLM,
        messages=[{"role": "user", "content": "What is the weather in Paris?"}],
        tools=[{"type": "function", "function": {"name": "weather", "parameters": city}}],
        tool_choice="required",
        parallel_tool_calls=False,
        temperature=0,
    )
    [call] = reply.choices[0].message.tool_calls
    assert call.function.name == "weather"
    assert json.loads(call.function.arguments) == {"city": "Paris"}


def test_the_chat_command_takes_an_option_or_its_input(cluster):
    options = ["--temperature", "0", "--max-tokens", "40"]
    assert cluster.run("chat", "-m", QUESTION, *options).stdout == f"{ANSWER}\n"
    assert cluster.run("chat", *options, input=f"{QUESTION}\n").stdout == f"{ANSWER}\n"
    refused = cluster.run("chat", "-m", "1 " * 4096, check=False)
    assert (refused.returncode, "maximum context length" in refused.stderr) == (1, True)


def test_the_logs_command_shows_one_process_or_all(cluster):
    request_id = cluster.complete("Hi", 2)["id"].removeprefix("cmpl-")
    assert request_id in cluster.run("logs", "--worker", "router").stdout
    assert "decode-0   | " in cluster.run("logs").stdout


def test_only_the_router_has_a_tokenizer_and_it_has_no_torch(cluster):
    def libraries(name):
        paths = " ".join(area.path for area in psutil.Process(cluster.pid(name)).memory_maps())
        return [library for library in ("libtorch", "tokenizers") if library in paths]

    assert libraries("router") == ["tokenizers"]
    assert "tokenizers" not in libraries("dispatcher")
    for name in ("prefill-0", "prefill-1", "decode-0"):
        assert libraries(name) == ["libtorch"]


def test_each_worker_listens_on_its_planned_port_and_ray_on_loopback(cluster):
    status = cluster.status()
    assert (status["backend"], status["transport"]) == ("cpu", "ipc")
    shown = [(w["engine_id"], w["state"], w["kv_port"] - cluster.base) for w in status["workers"]]
    assert shown == [
        ("prefill-0", "ready", 10),
        ("prefill-1", "ready", 40),
        ("decode-0", "ready", 70),
    ]
    for worker in status["workers"]:
        sockets = psutil.Process(worker["pid"]).net_connections()
        listening = {s.laddr for s in sockets if s.status == psutil.CONN_LISTEN}
        listening.remove(("127.0.0.1", worker["kv_port"]))
        [rays] = listening
        assert rays.ip.endswith("127.0.0.1")


@pytest.mark.skipif(
    not psutil.LINUX or len(psutil.Process().cpu_affinity()) < 2, reason="cannot pin"
)
def test_only_steps_visit_another_roles_cores_and_no_worker_has_a_low_priority(cluster):
    workers = cluster.status()["workers"]
    supervisor = psutil.Process(workers[0]["pid"]).parent().parent()
    pids = [worker["pid"] for worker in workers]
    others = [p for p in [supervisor, *supervisor.children(recursive=True)] if p.pid not in pids]
    assert len(others) >= 6

    def threads(process):
        return [psutil.Process(thread.id) for thread in process.threads()]

    cluster.tokens([7] * 20, 3)
    for process in others:
        assert not {cpu for t in threads(process) for cpu in t.cpu_affinity()} & set(
            workers[-1]["cpus"]
        )
    all_cpus = {cpu for worker in workers for cpu in worker["cpus"]}
    for worker in workers:
        main, *rest = threads(psutil.Process(worker["pid"]))
        assert {thread.nice() for thread in (main, *rest)} == {psutil.Process().nice()}
        assert main.cpu_affinity() == worker["cpus"]
        # There is a helper for each core, and the step thread may have moved too.
        visitors = [thread for thread in rest if set(thread.cpu_affinity()) - set(worker["cpus"])]
        assert len(visitors) <= len(all_cpus) - len(worker["cpus"]) + 1
    assert visitors
