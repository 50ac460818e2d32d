"""The real router behind TLS, and the commands that reach it."""

import asyncio
import logging
import re
import socket
import ssl
import subprocess
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace

import httpx
import pytest
import yaml

from benchmarks.heavy_requests import post
from cluster.bench.results import Settings
from cluster.bench.servers.client import Client, open_session
from cluster.bench.servers.targets import Target, cluster_target
from cluster.cli.chat import run_chat
from cluster.cli.trust import curl_target
from cluster.supervisor.state import ClusterError
from router.tls import read_certificate
from tests.support import needs
from tests.support.certificates import write_certificate
from tests.support.clusters import ROOT
from tests.support.stand_in_router import answered, stand_in_router

MAX_CONNECTIONS = 8


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("tls")


@pytest.fixture(scope="module")
def served(folder):
    files = write_certificate(folder)
    with stand_in_router(folder, max_connections=MAX_CONNECTIONS, **files) as served:
        yield served


@pytest.fixture
def state(served, folder):
    certfile = write_certificate(folder)["ssl_certfile"]
    return SimpleNamespace(url=f"https://{served[0]}", api_key=None, ssl_certfile=certfile)


def client_of(state):
    context = ssl.create_default_context(cafile=state.ssl_certfile)
    return httpx.Client(base_url=state.url, verify=context, trust_env=False, timeout=60)


def test_a_large_request_is_streamed_and_plain_http_is_not_served(served, state):
    body = {"prompt": "a" * 100_000, "max_tokens": 50, "stream": True, "user": "b" * (2 << 20)}
    with client_of(state) as http:
        reply = answered(served, lambda: http.post("/v1/completions", json=body))
        assert reply.text.count('"choices"') == 50 and reply.text.endswith("[DONE]\n\n")
        with pytest.raises(httpx.TransportError):
            http.get(f"http://{served[0]}/health")


@pytest.mark.parametrize("hangs_up", [False, True])
def test_a_stream_that_is_not_read_leaves_its_worker(served, state, hangs_up, caplog):
    address, workers = served
    body = {"prompt": [1], "max_tokens": 100_000, "stream": True, "seed": 1}
    context = ssl.create_default_context(cafile=state.ssl_certfile)
    plain = socket.create_connection((address.host, address.port), 60)
    with context.wrap_socket(plain, server_hostname=address.host) as connection:
        connection.sendall(b"".join(post("/v1/completions", body)))
        workers.admit([1])
        for step in range(9_000):
            if 1 not in workers.running:
                break
            workers.step([1] * 10)
            if hangs_up and step == 20:
                connection.close()
        workers.serve_until(lambda: not workers.running)
    assert [each.message for each in caplog.records if each.levelno >= logging.ERROR] == []


def test_a_refusal_below_the_routes_reaches_the_client(state):
    with client_of(state) as http:
        reply = http.get("/health", headers={"x": "a" * 70_000})
    assert reply.json()["error"]["code"] == "head_size_limit"


def test_connections_that_never_shake_hands_make_room_for_others(served, state):
    with ExitStack() as stack:
        first, *_ = (
            stack.enter_context(socket.create_connection((served[0].host, served[0].port), 10))
            for _ in range(MAX_CONNECTIONS)
        )
        assert stack.enter_context(client_of(state)).get("/health").status_code == 200
        assert first.recv(1) == b""


def test_a_renewal_applies_once_both_files_match_and_breaks_no_connection(state, folder, caplog):
    def expiry(http):
        return float(re.search(r"(?m)^kvbaton_tls_cert\S+ (.*)", http.get("/metrics").text)[1])

    new = {key: Path(path) for key, path in write_certificate(folder / "new", days=200).items()}
    with client_of(state) as old, client_of(state) as meanwhile:
        before = expiry(old)
        new["ssl_certfile"].replace(folder / "cert.pem")
        assert expiry(meanwhile) == before and "old certificate stays in use" in caplog.text
        with pytest.raises(ClusterError, match="does not have the certificate"):
            run_chat(state, "Hi", None, {})
        new["ssl_keyfile"].replace(folder / "key.pem")
        with client_of(state) as renewed:
            until = read_certificate(state.ssl_certfile).valid_until.timestamp()
            assert expiry(renewed) == expiry(old) == until > before


@pytest.mark.parametrize("name", ["127.0.0.1", "*.llm.example"])
def test_chat_and_the_printed_curl_command_work_whatever_the_name(served, state, folder, name):
    write_certificate(folder, [name])
    answered(served, lambda: run_chat(state, "Hi", None, {"max_tokens": 3}))
    needs.program("curl")
    command = ["curl", "--noproxy", "*", "-sS", *curl_target(state, "/health")]
    assert subprocess.check_output(command) == b'{"status":"alive"}'


def test_bench_trusts_a_named_clusters_certificate_and_explains_a_urls(state):
    async def find_model(target):
        async with open_session() as session:
            await (client := Client(session, target, Settings())).find_model(None)
        return client.info.model

    assert asyncio.run(find_model(cluster_target("mine", state))) == "m"
    with pytest.raises(ClusterError, match=r"self.signed certificate.*SSL_CERT_FILE"):
        asyncio.run(find_model(Target("other", state.url)))


def test_prometheus_takes_the_lines_for_tls(state, tmp_path):
    text = (ROOT / "deploy/monitoring/prometheus.yml").read_text()
    text = re.sub(r"# (?=scheme:|tls_config:)", "", text)
    config = yaml.safe_load(text.replace("/etc/kvbaton/cert.pem", state.ssl_certfile))
    assert config.pop("rule_files") and config["scrape_configs"][0]["scheme"] == "https"
    (file := tmp_path / "prometheus.yml").write_text(yaml.safe_dump(config))
    needs.program("promtool")
    subprocess.run(["promtool", "check", "config", file], check=True)
