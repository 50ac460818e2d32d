"""A cluster file's processes as plain children, with no Ray and no supervisor.

The settings are the ones that `cluster up` plans. Workers are forked from one process that has
imported torch, so a start costs a few seconds. Nothing is pinned to cores or restarted by itself.
"""

import contextlib
import multiprocessing
import secrets
import sys

from msgspec.structs import replace

from cluster.config.loader import load_config
from cluster.host.machine import Machine
from cluster.planning.deployment import plan_deployment, plan_resources
from cluster.planning.model.pooling import with_runner
from cluster.planning.node.slots import GROUP_MARK, ROLES
from cluster.planning.settings import StartupInfo, rank_settings, router_settings
from engine.protocol.address import Address
from router.config import ClusterView, RouterEntry, WorkerEntry
from router.frontend.tokenizer_source import tokenizer_source
from tests.support import plain_process
from tests.support.clusters import ClusterClient, eventually

_START_TIMEOUT_S = 200


def planned(target, overrides, folder):
    """Returns the router's settings, and the settings of each attention group's ranks."""
    config = with_runner(load_config(str(target), overrides))
    plan = plan_deployment(plan_resources(config, Machine.probe()))
    router = router_settings(plan, secrets.token_hex(32))
    startup = StartupInfo(router.secret, tokenizer_source(router.model))
    workers = {}
    for each in plan.workers:
        for rank in rank_settings(plan, each, startup, str(folder / f"{each.engine_id}.ranks")):
            workers.setdefault(rank.engine_id, []).append(rank)
    return router, workers


def _replica_of(name):
    return name.partition(GROUP_MARK)[0]


class _Child:
    """The parent's end of one process."""

    def __init__(self, role, settings, log_path, *more):
        # The router must not inherit torch, because it runs without it in production.
        context = multiprocessing.get_context("forkserver" if role in ROLES else "spawn")
        context.set_forkserver_preload(["prefill.__main__", "decode.__main__"])
        self._log_path = log_path
        self._pipe, other_end = context.Pipe()
        arguments = (role, (settings, *more), log_path, other_end)
        self.process = context.Process(target=plain_process.serve, args=arguments)
        with other_end:
            self.process.start()

    def receive(self):
        with contextlib.suppress(EOFError):
            if self._pipe.poll(_START_TIMEOUT_S):
                return self._pipe.recv()
        raise AssertionError(f"{self._log_path.stem} is silent:\n{self._log_path.read_text()}")

    def call(self, method, *arguments):
        self._pipe.send((method, arguments))
        return self.receive()

    def kill(self):
        if self.process.exitcode:  # Pytest shows this beside the test that fails for it.
            print(self._log_path.read_text()[-4000:], file=sys.stderr)
        self.process.kill()
        self.process.join()
        self._pipe.close()


class PlainCluster(ClusterClient):
    """Takes the same file and settings as `Cluster`. Each process's log is `home/NAME.log`."""

    def __init__(self, home, target, settings=None):
        super().__init__(settings or {})
        self.home = home
        self._router, self._workers = planned(target, self.overrides, home)
        self._entries = {
            name: WorkerEntry(name, ranks[0].role, ranks[0].address, replica=_replica_of(name))
            for name, ranks in self._workers.items()
        }
        self._children = {}

    @contextlib.contextmanager
    def up(self):
        try:
            self._children["router"] = [_Child("router", self._router, self.home / "router.log")]
            log_path, anywhere = self.home / "dispatcher.log", Address("127.0.0.1", 0)
            self._children["dispatcher"] = [_Child("dispatcher", self._router, log_path, anywhere)]
            for name in dict.fromkeys(map(_replica_of, self._workers)):
                self._start_replica(name)
            self._wait_until_ready(self._children)
            with self.connected_to(f"http://{self._router.address}"):
                yield self
        finally:
            for name in list(self._children):
                self._kill(name)

    def restart(self, *names):
        """Kills replicas and starts them again, as the supervisor would after their death."""
        old = {group: entry for group, entry in self._entries.items() if entry.replica in names}
        for group, entry in old.items():
            self._kill(group)
            self._entries[group] = replace(entry, state="starting")
        self._tell_router()
        for name in names:
            self._start_replica(name)
        for group, entry in old.items():
            counts = {"starts": entry.starts + 1, "restarts": entry.restarts + 1}
            self._entries[group] = replace(entry, **counts)
        self._wait_until_ready(old)

    def process(self, name):
        address = (self._router if name == "router" else self._entries[name]).address
        pid = self._children[name][0].process.pid
        return {"pid": pid, "host": address.host, "kv_port": address.port}

    def _start_replica(self, name):
        (self.home / f"{name}.ranks").unlink(missing_ok=True)
        for group, ranks in self._workers.items():
            if _replica_of(group) == name:
                log_path = self.home / f"{group}.log"
                self._children[group] = [_Child(rank.role, rank, log_path) for rank in ranks]

    def _kill(self, name):
        for child in self._children.pop(name):
            child.kill()

    def _tell_router(self):
        [router], [dispatcher] = self._children["router"], self._children["dispatcher"]
        workers, routers = list(self._entries.values()), (RouterEntry("router-0", True),)
        view = dispatcher.call("update", ClusterView(workers, routers=routers))
        return view, router.call("update", dispatcher.call("address"))

    def _wait_until_ready(self, started):
        """A cluster is ready once a real handoff has passed over every link."""

        def is_ready():
            view, router = self._tell_router()
            assert view.failures == []
            return router.is_open and set(view.checked) == set(self._workers)

        for name in started:
            for child in self._children[name]:
                child.receive()
        eventually(is_ready, _START_TIMEOUT_S)
