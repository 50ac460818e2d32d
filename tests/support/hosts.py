"""Two hosts on this machine: network namespaces with one cable between them, and no other route."""

import contextlib
import ctypes
import os
import subprocess

from cluster.config.values import RAY_PORT
from tests.support import needs
from tests.support.clusters import eventually, is_free

_NETWORK = 0x40000000  # CLONE_NEWNET


def _ip(*arguments):
    subprocess.run(["ip", *arguments], check=True)


class Host:
    def __init__(self, name, address):
        self.name, self.address = name, address
        self.prefix = ["ip", "netns", "exec", name]

    @contextlib.contextmanager
    def entered(self):
        """This thread, and whatever it starts, is then on this host."""
        setns = ctypes.CDLL(None).setns
        with open("/proc/thread-self/ns/net") as own, open(f"/run/netns/{self.name}") as other:
            assert setns(other.fileno(), _NETWORK) == 0
            try:
                yield
            finally:
                assert setns(own.fileno(), _NETWORK) == 0

    def limit_rate(self, rate):
        """Limits the rate at which this host sends. None lifts the limit."""
        limit = ["tbf", "rate", rate, "burst", "16kb", "latency", "1s"] if rate else []
        command = ["qdisc", "add" if rate else "del", "dev", "cable", "root", *limit]
        subprocess.run([*self.prefix, "tc", *command], check=True)

    def pids(self):
        listed = subprocess.run(["ip", "netns", "pids", self.name], capture_output=True, text=True)
        return set(map(int, listed.stdout.split()))

    @contextlib.contextmanager
    def unplugged(self):
        _ip("-n", self.name, "link", "set", "cable", "down")
        try:
            yield
        finally:
            _ip("-n", self.name, "link", "set", "cable", "up")


@contextlib.contextmanager
def two_hosts():
    needs.namespaces()
    first, second = hosts = [Host(f"kvbaton-{os.getpid()}-{n}", f"10.77.0.{n}") for n in (1, 2)]
    with contextlib.ExitStack() as stack:
        for host in hosts:
            _ip("netns", "add", host.name)
            stack.callback(_ip, "netns", "delete", host.name)
        peer = ["peer", "name", "cable", "netns", second.name]
        _ip("-n", first.name, "link", "add", "cable", "type", "veth", *peer)
        for host in hosts:
            _ip("-n", host.name, "address", "add", f"{host.address}/24", "dev", "cable")
            for device in ("lo", "cable"):
                _ip("-n", host.name, "link", "set", device, "up")
        yield hosts


def up_with_join(cluster, head, node, *options):
    """Starts a cluster that waits for a second host, and returns that host's `cluster join`."""
    starting = cluster.spawn("up", *cluster.arguments, "--detach")
    eventually(lambda: not is_free(RAY_PORT, head.address), 60)
    joined = node.spawn("join", f"{head.address}:{RAY_PORT}", *options)
    printed, _ = starting.communicate(timeout=240)
    assert starting.returncode == 0, printed
    return joined
