"""Finds each kind of a cluster's processes, kills it, and waits for whatever follows."""

import collections
import json
import os
import signal
import time
from pathlib import Path

import psutil

from tests.soak.witness import RouterDeath
from tests.support.clusters import eventually

# Nothing restarts the last two, and starts are slower without a fork server.
KINDS = (
    "prefill", "decode", "router", "dispatcher", "supervisor", "standby", "node agent", "spare",
    "frozen router", "frozen dispatcher", "spare dispatcher", "pool-master", "pool-holder",
    "fork server", "join",
)  # fmt: skip
ONLY_ONCE = KINDS[-2:]


class Killer:
    def __init__(self, cluster, chance, node=None):
        """`node` is the host that has joined the cluster, if one has."""
        self._cluster, self._chance, self._node = cluster, chance, node
        self.kills, self.router_deaths = collections.Counter(), []

    def kill(self, kind):
        self.kills[kind] += 1
        number = signal.SIGSTOP if kind.startswith("frozen") else signal.SIGKILL
        match kind.removeprefix("frozen "):
            case "prefill" | "decode":
                workers = [w for w in self._cluster.state()["workers"] if w["role"] == kind]
                self._restart(self._chance.choice(workers)["engine_id"], number)
            case "dispatcher":
                self._restart("dispatcher", number)
            case "router":
                self._kill_router(number)
            case "supervisor":
                self._cluster.replace_supervisor()
            case "standby":
                self._replace(lambda: self._cluster.state()["standby"][0])
            case "node agent":
                self._replace(self._agent_pid)
            case "pool-master" | "pool-holder":
                self._replace(lambda: self._cluster.state()["kv_pool"]["pids"].get(kind))
            case "spare":  # A spare's death shows only when it is needed.
                os.kill(eventually(lambda: self._spare_pid("spare"), 120), number)
                self.kill("decode")
            case "spare dispatcher":
                os.kill(eventually(lambda: self._spare_pid("spare-dispatcher"), 120), number)
                self.kill("dispatcher")
            case "fork server":
                os.kill(self._fork_server_pid(), number)
                self.kill("decode")
            case "join":
                os.kill(self._node.state()["supervisor"][0], number)

    def _restart(self, name, number):
        os.kill(pid := self._cluster.pid(name), number)
        self._cluster.wait_for_restart(name, pid)

    def _replace(self, find_pid):
        os.kill(old := eventually(find_pid), signal.SIGKILL)
        eventually(lambda: find_pid() not in (old, None), 120)

    def _kill_router(self, number):
        """It stops the router first, to see which connections are that router's."""
        pids = {router["name"]: router["pid"] for router in self._cluster.state()["routers"]}
        name = self._chance.choice(list(pids))
        victim = psutil.Process(pids.pop(name))
        eventually(lambda: self._clients_ports(victim.pid))
        self.router_deaths.append(death := RouterDeath(time.monotonic()))
        victim.suspend()
        eventually(lambda: victim.status() == psutil.STATUS_STOPPED)
        death.own_ports = self._clients_ports(victim.pid)
        death.others_ports = frozenset().union(*map(self._clients_ports, pids.values()))
        victim.send_signal(number)
        # Its sockets close only with its last thread.
        eventually(lambda: not psutil.pid_exists(victim.pid), 60)
        death.ended_at = time.monotonic()
        self._cluster.wait_for_restart(name, victim.pid)

    def _clients_ports(self, pid):
        sockets = psutil.Process(pid).net_connections("tcp")
        served = (each for each in sockets if each.raddr and each.laddr.port == self._cluster.base)
        return frozenset(each.raddr.port for each in served)

    def _recorded(self):
        """Returns the pids of each node's processes by name, with the head first."""
        [path] = self._cluster.home.glob("*/record.json")
        nodes = json.loads(path.read_text())["nodes"]
        return [{name: p[0] for name, p in node["processes"].items() if p} for node in nodes]

    def _spare_pid(self, name):
        pid = self._recorded()[0].get(name)
        return pid if pid and psutil.pid_exists(pid) else None

    def _agent_pid(self):
        """The agent is the one actor on the other host that is not a fork."""
        for process in self._node.processes():
            try:
                is_actor = process.name().startswith("ray::Service")
                if is_actor and "libtorch" not in Path(f"/proc/{process.pid}/maps").read_text():
                    return process.pid
            except (psutil.Error, OSError):
                continue
        return None

    def _fork_server_pid(self):
        servers = [p for p in self._cluster.processes() if "fork_server" in " ".join(p.cmdline())]
        return min(servers, key=psutil.Process.create_time).pid
