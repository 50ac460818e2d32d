"""Real clusters, driven as a user would: through HTTP and the `cluster` command."""

import contextlib
import itertools
import json
import os
import random
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import openai
import psutil
import zmq
from prometheus_client.parser import text_string_to_metric_families

from engine.protocol.address import Address

ROOT = Path(__file__).parents[2]
COMMAND = Path(sys.executable).with_name("cluster")
# For tests that wait for a silence to be noticed. A busy machine stalls a process for far less.
SHORT_SILENCE_S = 4
# Each of pytest-xdist's processes has bases of its own.
_PROCESS = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))
_PROCESSES = int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", "1"))
_OWN_BASES = range(20000, 27000, 100)[_PROCESS::_PROCESSES]
# They are shuffled, so that two test runs on one machine seldom pick the same at once.
_bases = itertools.cycle(random.sample(_OWN_BASES, len(_OWN_BASES)))
_BUSY_GAUGES = (
    "vllm:num_requests_running",
    "vllm:num_requests_waiting",
    "kvbaton_kv_blocks_held",
    "kvbaton_kv_transfers_open",
)


def is_free(port, host="127.0.0.1"):
    with socket.socket() as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            probe.bind((host, port))
        except OSError:
            return False
    return True


def free_ports():
    """Returns the first of a hundred ports that no other test has had."""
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


@contextlib.contextmanager
def full_disk(state_folder):
    """Every write of this cluster's state fails, as on a full disk."""

    def has_linked():
        with contextlib.suppress(FileExistsError):  # A write is under way.
            draft.symlink_to("/dev/full")
        return draft.is_symlink()

    draft = state_folder / "state.new"
    eventually(has_linked)
    try:
        yield
    finally:
        draft.unlink()


class Refused(Exception):
    """A request got an error. The arguments are the HTTP status and the error's message."""


def _total(samples, name, labels):
    values = [s.value for s in samples if s.name == name and labels.items() <= s.labels.items()]
    assert values, f"no sample of {name} has {labels}"
    return sum(values)


class ClusterClient:
    """The HTTP side of a cluster, whoever starts its processes.

    A subclass provides `process(name)`, with the `pid`, `host` and `kv_port` of `status --json`.
    """

    def __init__(self, settings):
        self.base = base = free_ports()
        defaults = {
            "router.port": base,
            "prefill.kv_port": f"{base + 10}-{base + 69}",
            "decode.kv_port": f"{base + 70}-{base + 99}",
            # With the defaults, this machine's timings decide whether a prompt is handed off.
            "router.local_prefill_steps": 0,
            "elastic": False,
        }
        self.overrides = [
            f"{key}={json.dumps(value, default=str)}"
            for key, value in (defaults | settings).items()
        ]
        self._key = settings.get("router.api_key", "none")

    @contextlib.contextmanager
    def connected_to(self, url):
        self.url = url
        headers = {"Authorization": f"Bearer {self._key}"}
        self.http = httpx.Client(base_url=url, headers=headers, timeout=120, trust_env=False)
        self.client = openai.OpenAI(base_url=f"{url}/v1", api_key=self._key, max_retries=0)
        with self.http, self.client:
            yield self

    def pid(self, name):
        return self.process(name)["pid"]

    def stream(self, prompt, max_tokens, **fields):
        """Yields token ids. An error, before or within the stream, is raised."""
        body = {"prompt": prompt, "max_tokens": max_tokens, "temperature": 0, "ignore_eos": True}
        body |= {"stream": True, "return_token_ids": True} | fields
        with self.http.stream("POST", "/v1/completions", json=body) as response:
            self.last_request_id = response.headers["x-request-id"]
            if response.status_code != 200:
                raise Refused(response.status_code, json.loads(response.read())["error"]["message"])
            for line in (line for line in response.iter_lines() if line.startswith("data: ")):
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

    def metric_families(self):
        return text_string_to_metric_families(self.http.get("/metrics").text)

    def samples(self):
        return [sample for family in self.metric_families() for sample in family.samples]

    def metric(self, name, **labels):
        """Adds up the samples that have these labels. There must be at least one."""
        return _total(self.samples(), name, labels)

    def settled(self, name, **labels):
        """Reads a worker's metric once it counts every request that has ended."""
        self.wait_until_clean()
        return self.metric(name, **labels)

    def wait_until_clean(self, timeout_s=8):
        """The default is below the handoff's timeout, so no deadline can have done the cleaning."""

        def is_clean():
            samples = self._fresh_samples()
            return not any(_total(samples, gauge, {}) for gauge in _BUSY_GAUGES)

        eventually(is_clean, timeout_s)

    def _fresh_samples(self):
        """Returns metrics that every live worker reported after this call began.

        The router serves each worker's latest report, and reports carry no time. So each worker is
        sent one unsigned message, and a report that counts it as rejected must be a new one.
        """

        def rejections(samples):
            name = "kvbaton_rejected_messages_total"
            return {(s.labels["engine_id"], s.value) for s in samples if s.name == name}

        def newer_samples():
            samples = self.samples()
            return before.isdisjoint(rejections(samples)) and samples

        before = rejections(self.samples())
        with zmq.Context() as context, contextlib.ExitStack() as stack:
            for engine_id, _ in before:
                worker = self.process(engine_id)
                address = Address(worker["host"], worker["kv_port"])
                sender = stack.enter_context(context.socket(zmq.DEALER))
                sender.linger, sender.ipv6 = 0, address.is_ipv6
                sender.connect(f"tcp://{address}")
                sender.send(b"unsigned")
            return eventually(newer_samples)


class Cluster(ClusterClient):
    """A cluster that the `cluster` command starts on Ray."""

    def __init__(self, home, target, settings=None, command=(COMMAND,), env=None):
        super().__init__(settings or {})
        env = env or {}
        self.home = home
        self.arguments = [str(target)]
        for override in self.overrides:
            self.arguments += ["--set", override]
        self._command = list(map(str, command))
        self._options = {"env": os.environ | {"KVBATON_HOME": str(home)} | env, "cwd": home}
        self._key = env.get("KVBATON_API_KEY", self._key)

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

    def connected(self):
        return self.connected_to(self.state()["url"])

    def status(self):
        return json.loads(self.run("status", "--json").stdout)

    def state(self):
        """Reads the supervisor's state file, because `cluster status` takes half a second."""
        [path] = self.home.glob("*/state.json")
        return json.loads(path.read_text())

    def process(self, name):
        state = self.state()
        groups = [group for worker in state["workers"] for group in worker["groups"]]
        named = {each["engine_id"]: each for each in (*groups, *state["workers"])}
        named |= {each["name"]: each for each in (*state["routers"], state["dispatcher"]) if each}
        return named["router-0" if name == "router" else name]

    def processes(self):
        """Finds them by their working folder, and not through the cluster's own records."""
        folders = {str(logs.parent) for logs in self.home.glob("*/logs")}
        return [p for p in psutil.process_iter(["cwd"]) if p.info["cwd"] in folders]

    def leftovers(self):
        """Lists the cluster's processes and listening addresses. After `down` there are none."""
        listening = [s.laddr for s in psutil.net_connections() if s.status == psutil.CONN_LISTEN]
        return self.processes() + [a for a in listening if 0 <= a.port - self.base < 100]

    def replace_supervisor(self):
        """Kills the supervisor, and returns once the next has adopted the cluster."""
        os.kill(old := self.state()["supervisor"][0], signal.SIGKILL)
        eventually(lambda: self.state()["supervision"]["pid"] not in (old, None), 120)

    def end_supervision(self):
        """Kills the supervisor and its standby, before either can replace the other."""
        both = [self.state()[key][0] for key in ("supervisor", "standby")]
        for number, pid in itertools.product((signal.SIGSTOP, signal.SIGKILL), both):
            os.kill(pid, number)

    def wait_for_restart(self, name, old_pid):
        def is_back():
            process = self.process(name)
            return process["state"] == "ready" and process["pid"] != old_pid and process

        return eventually(is_back, 120)
