"""The soak of a cluster's operation: each kind of process is killed, and changes are applied."""

import contextlib
import functools
import itertools
import json
import random
import sys
import time
from concurrent.futures import ThreadPoolExecutor

from tests.soak.kills import ONLY_ONCE, Killer
from tests.soak.load import make_cases
from tests.soak.witness import WitnessedLoad
from tests.support.clusters import COMMAND, SHORT_SILENCE_S, Cluster, eventually
from tests.support.hosts import two_hosts, up_with_join
from tests.support.models import write_checkpoint

CHANGES = ("keys and routers", "workers", "broken", "model", "replicas")
SETTINGS = {
    "served_model_name": "soak",
    "max_model_len": 512,
    "silence_timeout_s": SHORT_SILENCE_S,
    "poison_free_blocks": True,
    "router.api_key": "first",
    "router.replicas": 2,
    "prefill.max_num_batched_tokens": 32,
    "decode.block_size": 8,
    "decode.kv_cache_memory_bytes": 1200 * 1536,
}
# The prefill workers get the other host. Those that take resources get no spare process.
ON_TWO_HOSTS = {
    "ray.min_hosts": 2,
    "prefill.replicas": 2,
    "prefill.resources": {"prefill": 1},
    "decode.replicas": 2,
    "kv_pool.size": "16MiB",
}
_BETWEEN_STEPS = 15  # So many requests end after each kill or change, before the next.


class Operator:
    """Applies each change as a user would: with the same file, and more `--set` options."""

    def __init__(self, cluster, load, other_model):
        self._cluster, self._load, self._other_model = cluster, load, other_model
        self._arguments = list(cluster.arguments)

    def change(self, name):
        match name:
            case "keys and routers":
                keys = {"router.tenants.next.api_key": "second", "router.policy": "least_loaded"}
                self._apply(keys | {"router.replicas": 3})
                self._load.key = "second"
                assert len(self._cluster.state()["routers"]) == 3
            case "workers":
                self._apply({"decode.block_size": 16, "prefill.max_num_batched_tokens": 64})
            case "broken":  # No plan can foresee that these workers fail as they start.
                before = self._workers()
                printed = self._apply({"decode.env.TORCH_LOGS": "no such log"}, must_fail=True)
                assert self._workers() == before, printed
            case "model":
                self._load.expect("first", "second")
                self._apply({"model": self._other_model})
                self._load.expect("second")
            case "replicas":
                self._apply({"prefill.replicas": 1, "decode.replicas": 3, "router.replicas": 2})
                state = self._cluster.state()
                assert (len(state["workers"]), len(state["routers"])) == (4, 2)

    def _workers(self):
        return [(each["engine_id"], each["pid"]) for each in self._cluster.state()["workers"]]

    def _apply(self, settings, must_fail=False):
        arguments = list(self._arguments)
        for key, value in settings.items():
            arguments += ["--set", f"{key}={json.dumps(value, default=str)}"]
        result = self._cluster.run("apply", *arguments, check=False)
        printed = result.stdout + result.stderr
        assert bool(result.returncode) == must_fail, printed
        if not must_fail:
            self._arguments = arguments
        return printed


@contextlib.contextmanager
def on_one_host(model, home, settings):
    with Cluster(home, model, settings).up() as cluster:
        yield cluster, None


@contextlib.contextmanager
def on_two_hosts(model, home, settings):
    """Only another host has a node agent of its own, and a `cluster join`."""
    with two_hosts() as (head, other), head.entered(), contextlib.ExitStack() as stack:
        (home / "other").mkdir()
        environment = {"KVBATON_JOIN_TOKEN": "the soak's own token"}
        settings = settings | ON_TWO_HOSTS | {"ray.host": head.address}
        cluster = Cluster(home, model, settings, env=environment)
        node = Cluster(home / "other", "", command=[*other.prefix, COMMAND], env=environment)
        stack.callback(node.run, "down")
        stack.callback(cluster.run, "down")
        joining = up_with_join(cluster, head, node, "--resources", "prefill=4", "--detach")
        printed, _ = joining.communicate(timeout=60)
        assert joining.returncode == 0, printed
        with cluster.connected():
            yield cluster, node


def write_other_model(folder):
    return write_checkpoint(folder, "qwen3")


def steps_of(kills, changes, rounds, disturbed=()):
    """The changes are spread evenly between the kills. A `disturbed` one gets kills of its own."""
    again = [kind for kind in kills if kind not in ONLY_ONCE]
    steps = [("kill", kind) for kind in (*again * (rounds - 1), *kills)]
    gap = len(steps) // (len(changes) + 1)
    for index, change in reversed(list(enumerate(changes, start=1))):
        steps.insert(index * gap, ("apply among kills" if change in disturbed else "apply", change))
    return steps


def soak(models, home, transport, requests, steps, seed=0, hosts=on_two_hosts):
    """`models` are two folders. The cluster starts with the first."""
    first, second = (make_cases(folder, random.Random(seed), count=40) for folder in models)
    cases = [
        (prompt, {"first": answer, "second": other[1]}, sampling)
        for (prompt, answer, sampling), other in zip(first, second, strict=True)
    ]
    assert sum(answers["first"] != answers["second"] for _, answers, _ in cases) > len(cases) / 2
    settings, started = SETTINGS | {"kv_transfer.transport": transport}, time.monotonic()
    with hosts(models[0], home, settings) as (cluster, node):
        load = WitnessedLoad(cluster, cases, seed, key="first", model="first")
        killer = Killer(cluster, random.Random(seed), node)
        change = Operator(cluster, load, models[1]).change
        actions = {"kill": killer.kill, "apply": change}
        actions["apply among kills"] = functools.partial(_among_kills, change, killer, load)
        with load.running():
            for action, subject in steps:
                load.wait_for_more(_BETWEEN_STEPS)
                began = time.monotonic()
                actions[action](subject)
                eventually(lambda: _is_whole(cluster.state()), 120)
                took_s = time.monotonic() - began
                print(f"{action} {subject}: {took_s:.1f} s, {dict(load.outcomes)}", file=sys.stderr)
            load.wait_for_more(_BETWEEN_STEPS)
            load.wait_for(requests)
        cluster.wait_until_clean(timeout_s=15)
        blocks_held = cluster.metric("kvbaton_kv_blocks_held")
    deaths = killer.router_deaths
    return {
        "outcomes": load.outcomes,
        "changes": [subject for action, subject in steps if action != "kill"],
        "kills": killer.kills,
        "unexplained_breaks": [
            str(each) for each in load.breaks if not any(d.explains(each) for d in deaths)
        ],
        "blocks_held": blocks_held,
        "left_running": [p.pid for each in (cluster, node) if each for p in each.processes()],
        "elapsed_s": round(time.monotonic() - started),
    }


def _among_kills(change, killer, load, name):
    with ThreadPoolExecutor(1) as thread:
        applying = thread.submit(change, name)
        for kind in itertools.cycle(("dispatcher", "dispatcher", "dispatcher", "router")):
            load.wait_for_more(_BETWEEN_STEPS)
            if applying.done():
                return applying.result()
            killer.kill(kind)


def _is_whole(state):
    parts = [*state["workers"], *state["routers"], state["dispatcher"], state["kv_pool"]]
    return all(each["state"] == "ready" for each in (*parts, state["supervision"]) if each)


def complaints(result):
    """No error is allowed here. Only the connections of a killed router may break."""
    found = [n for n in result["outcomes"] if not n.startswith(("right", "hung up", "broken"))]
    return found + [k for k in ("unexplained_breaks", "blocks_held", "left_running") if result[k]]
