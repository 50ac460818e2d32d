"""Real clusters, driven as a user would: through the `cluster` command and HTTP."""

import contextlib
import itertools
import json
import os
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import openai
from prometheus_client.parser import text_string_to_metric_families

ROOT = Path(__file__).parents[2]
COMMAND = Path(sys.executable).with_name("cluster")
# Each of pytest-xdist's processes has bases of its own.
_PROCESS = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))
_PROCESSES = int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", "1"))
_bases = itertools.cycle(range(20000, 27000, 100)[_PROCESS::_PROCESSES])


def is_free(port, host="127.0.0.1"):
    with socket.socket() as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            probe.bind((host, port))
        except OSError:
            return False
    return True


def free_ports():
    """The first of a hundred ports that no other test has had."""
    return next(base for base in _bases if all(map(is_free, range(base, base + 100))))


def eventually(condition, timeout_s=30):
    deadline = time.monotonic() + timeout_s
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.05)
    return result


@contextlib.contextmanager
def paused(pid):
    """Holds a worker still, so that a test does not depend on how fast it runs."""
    os.kill(pid, signal.SIGSTOP)
    try:
        yield
    finally:
        os.kill(pid, signal.SIGCONT)


class Refused(Exception):
    """With the HTTP status and the error's message."""


class Cluster:
    def __init__(self, home, target, settings=None, command=(COMMAND,), env=None):
        self.home = home
        self.base = base = free_ports()
        ports = {
            "router.port": base,
            "prefill.kv_port": f"{base + 10}-{base + 69}",
            "decode.kv_port": f"{base + 70}-{base + 99}",
        }
        self.arguments = [str(target)]
        # Or whether a repeated prompt is handed off would depend on this machine's timings.
        for key, value in (ports | {"router.local_prefill_steps": 0} | (settings or {})).items():
            self.arguments += ["--set", f"{key}={json.dumps(value, default=str)}"]
        self._command = list(map(str, command))
        self._options = {"env": os.environ | {"KVBATON_HOME": str(home)} | (env or {}), "cwd": home}
        self._key = (settings or {}).get(
            "router.api_key", (env or {}).get("KVBATON_API_KEY", "none")
        )

    def run(self, *arguments, check=True, **options):
        result = subprocess.run(
            [*self._command, *arguments], capture_output=True, text=True, **self._options | options
        )
        assert not check or result.returncode == 0, result.stdout + result.stderr
        return result

    def spawn(self, *arguments):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        return subprocess.Popen([*self._command, *arguments], **pipes, **self._options)

    @contextlib.contextmanager
    def up(self):
        try:
            self.started = self.run("up", *self.arguments, "--detach")
            with self.connected():
                yield self
        finally:
            self.run("down")

    @contextlib.contextmanager
    def connected(self):
        self.url = self.status()["url"]
        headers = {"Authorization": f"Bearer {self._key}"}
        options = {"headers": headers, "timeout": 120, "trust_env": False}
        with httpx.Client(base_url=self.url, **options) as self.http:
            self.client = openai.OpenAI(base_url=f"{self.url}/v1", api_key=self._key, max_retries=0)
            with self.client:
                yield self

    def status(self):
        return json.loads(self.run("status", "--json").stdout)

    def state(self):
        """From the file, because `status` takes half a second."""
        [path] = self.home.glob("*/state.json")
        return json.loads(path.read_text())

    def process(self, name):
        state = self.state()
        return ({w["engine_id"]: w for w in state["workers"]} | {"router": state["router"]})[name]

    def pid(self, name):
        return self.process(name)["pid"]

    def wait_for_restart(self, name, old_pid):
        def is_back():
            process = self.process(name)
            return process["state"] == "ready" and process["pid"] != old_pid and process

        return eventually(is_back, 120)

    def stream(self, prompt, max_tokens, **fields):
        """Yields token ids. An error, before or within the stream, is raised."""
        body = {"prompt": prompt, "max_tokens": max_tokens, "temperature": 0, "ignore_eos": True}
        body |= {"stream": True, "return_token_ids": True} | fields
        with self.http.stream("POST", "/v1/completions", json=body) as response:
            self.last_request_id = response.headers["x-request-id"]
            if response.status_code != 200:
                raise Refused(response.status_code, json.loads(response.read())["error"]["message"])
            for line in filter(None, response.iter_lines()):
                if line == "data: [DONE]":
                    return
                if "error" in (event := json.loads(line.removeprefix("data: "))):
                    raise Refused(200, event["error"]["message"])
                yield from event["choices"][0]["token_ids"]

    def complete(self, prompt, max_tokens, **fields):
        body = {"prompt": prompt, "max_tokens": max_tokens, "temperature": 0, "ignore_eos": True}
        response = self.http.post(
            "/v1/completions", json=body | {"return_token_ids": True} | fields
        )
        assert response.status_code == 200, response.text
        return response.json()

    def tokens(self, prompt, max_tokens, **fields):
        return self.complete(prompt, max_tokens, **fields)["choices"][0]["token_ids"]

    def tokens_at_once(self, requests, **fields):
        with ThreadPoolExecutor(len(requests)) as pool:
            return list(pool.map(lambda request: self.tokens(*request, **fields), requests))

    def metric(self, name, **labels):
        """The sum over the samples that have these labels. There must be one."""
        values = [
            sample.value
            for family in text_string_to_metric_families(self.http.get("/metrics").text)
            for sample in family.samples
            if sample.name == name and labels.items() <= sample.labels.items()
        ]
        assert values, f"no sample of {name} has {labels}"
        return sum(values)

    def settled(self, name, **labels):
        """A worker's metric once nothing runs. They may be up to a second old."""
        self.wait_until_clean()
        time.sleep(1)
        return self.metric(name, **labels)

    def wait_until_clean(self, timeout_s=8):
        gauges = ["vllm:num_requests_running", "vllm:num_requests_waiting"]
        gauges += ["kvbaton_kv_blocks_held", "kvbaton_kv_transfers_open"]
        # Shorter than the handoff's timeout, so that no deadline can have done the cleaning.
        eventually(lambda: not any(map(self.metric, gauges)), timeout_s)
