"""The node agent, which reports a node's facts, and watches, pins and ends its processes.

It runs in the supervisor for the supervisor's own node, and as an actor on every other.
"""

import contextlib
import os
import re
import shutil
import tempfile
import threading
import time
from collections.abc import Collection
from pathlib import Path

import psutil

from cluster.config.values import PortRange
from cluster.host.free_ports import check_workers_free, find_dispatcher_port, ports_in_use
from cluster.host.log_files import Position, end_of, logs_in, read_after
from cluster.host.machine import Machine
from cluster.host.pinning import pin
from cluster.host.processes import ProcessId, kill_trees
from cluster.planning.deployment import DeploymentPlan
from cluster.planning.model.weight_sources import WeightSource
from cluster.planning.node.facts import NodeFacts, find_facts
from cluster.planning.node.ports import PartPorts
from cluster.planning.node.slots import generation_of
from engine.backends.cpu.shared_memory import create_memory_file
from engine.models.digests import WeightDigests
from engine.models.hub import fetch_weights, find_model

# `cluster join` names in this variable the folder for the logs of its node's workers.
LOGS_VARIABLE = "KVBATON_NODE_LOGS"


class NodeAgent:
    def __init__(self, logs: Path | None = None, machine: Machine | None = None) -> None:
        # The memory that is available now is the budget for every later plan too.
        self._machine = machine or Machine.probe()
        self._owns_logs = logs is None
        self._logs = logs or Path(tempfile.mkdtemp("", "logs-", os.environ.get(LOGS_VARIABLE)))
        self._processes: dict[str, ProcessId] = {}
        self._log_starts: dict[str, Position] = {}
        self._sent_logs: dict[str, Position] = {}
        self._digests = WeightDigests()
        self._shared_files: dict[str, int] = {}  # The values are descriptors.
        self._sharing = threading.Lock()
        self._memory_kills, self._memory_kill_at = _count_memory_kills(), -float("inf")

    def has_gpus(self, backend: str) -> bool:
        return bool(self._machine.find_gpus(backend).usable)

    def facts(self, plan: DeploymentPlan, backend: str, host: str, store_bytes: int) -> NodeFacts:
        """It fetches a hub model's small files, but not its weights."""
        resources, sources = plan.resources, plan.checkpoint.sources
        folders = {each.folder: str(find_model(each.name, each.commit)) for each in sources}
        return find_facts(
            resources.config,
            backend,
            resources.transport,
            self._machine,
            host,
            store_bytes,
            folders,
        )

    def prepare(self, name: str) -> str:
        """Ends the last process of this name, and returns the path of the log for the next."""
        self.require_ended(name)
        path = self._logs / f"{name}.log"
        self._log_starts[name] = end_of(path)
        return str(path)

    def check_ports(self, host: str, transport: str, ports: PartPorts) -> None:
        check_workers_free(host, transport, [ports])

    def ports_in_use(self, host: str, ports: Collection[int]) -> list[int]:
        return ports_in_use(host, ports)

    def dispatcher_port(self, host: str, taken: list[PortRange]) -> int:
        return find_dispatcher_port(host, taken)

    def new_rendezvous_file(self, name: str) -> str:
        """Returns a path, with no file at it, through which a replica's ranks find each other."""
        (path := self._logs / f"{name}.ranks").unlink(missing_ok=True)
        return str(path)

    def shared_file(self, name: str) -> str:
        """Returns the path of a file in memory, which ends with this agent and its last user."""
        with self._sharing:
            if name not in self._shared_files:
                self._shared_files[name] = self._open_shared_file(name)
        return f"/proc/{os.getpid()}/fd/{self._shared_files[name]}"

    def _open_shared_file(self, name: str) -> int:
        """The processes that this agent has inherited may have the file from the last agent."""
        for process in filter(ProcessId.find, self.processes()):
            for link in Path(f"/proc/{process.pid}/fd").glob("*"):
                with contextlib.suppress(OSError):
                    if os.readlink(link) == f"/memfd:{name} (deleted)":
                        return os.open(link, os.O_RDWR)
        return create_memory_file(name)

    def release_unused(self, weights: Collection[str], generations: Collection[int]) -> None:
        """Keeps only these shared files of weights, and the logs of these generations."""
        with self._sharing:
            for name in [name for name in self._shared_files if name.startswith("weights-")]:
                if name not in weights:
                    os.close(self._shared_files.pop(name))
        for path in self._logs.glob("*"):
            if generation_of(path.name) not in (None, *generations):
                path.unlink(missing_ok=True)

    def hash_weights(self, folder: str) -> dict[str, str]:
        return self._digests.of(Path(folder))

    def require_weights(self, source: WeightSource, digests: dict[str, str] | None) -> None:
        """A worker on other weights would give wrong answers that nobody could notice."""
        fetch_weights(source.name, Path(source.folder))
        if digests:
            self._digests.require(Path(source.folder), digests)

    def processes(self) -> list[ProcessId]:
        return list(self._processes.values())

    def adopt(self, name: str, pid: int) -> ProcessId | None:
        with contextlib.suppress(psutil.Error):
            self._processes[name] = ProcessId.of(psutil.Process(pid))
        return self._processes.get(name)

    def disown(self, name: str) -> None:
        """Forgets a process that lives on under another name."""
        self._processes.pop(name, None)

    def inherit(self, processes: dict[str, ProcessId | None]) -> None:
        """Takes over the processes of an agent that has died."""
        self._processes |= {name: process for name, process in processes.items() if process}
        # A crash that is in a log already may be that of an earlier process.
        self._log_starts |= {name: end_of(self._logs / f"{name}.log") for name in processes}

    def end(self, name: str) -> None:
        """Ray alone cannot be relied on to end a frozen process."""
        process = self._processes.get(name)
        # A call that its caller gave up on may end after the next process has taken the name.
        if process and not kill_trees([process]) and self._processes.get(name) == process:
            self._processes.pop(name, None)

    def require_ended(self, name: str) -> None:
        """A process that is stuck in a driver keeps its ports and its GPU, even when killed."""
        self.end(name)
        if process := self._processes.get(name):
            raise TimeoutError(f"the last process of {name} (pid {process.pid}) has not ended")

    def end_all(self) -> None:
        kill_trees(self.processes())
        if self._owns_logs:
            shutil.rmtree(self._logs, ignore_errors=True)

    def cause_of_death(self, name: str) -> str:
        """The exit status goes to Ray, which does not pass it on, so the log is searched."""
        self._watch_memory()
        with contextlib.suppress(OSError), (self._logs / f"{name}.log").open("rb") as file:
            status, start = os.fstat(file.fileno()), self._log_starts.get(name, Position())
            is_same_file = status.st_ino == start.inode and status.st_size >= start.offset
            file.seek(max(start.offset if is_same_file else 0, status.st_size - (64 << 10)))
            if crash := re.search(rb"Fatal Python error: ([\w -]+)", file.read()):
                return f"it crashed ({crash[1].decode().lower()})"
        if time.monotonic() - self._memory_kill_at < 5:
            return "the system ran out of memory and killed it"
        return "it was killed, or exited by itself"

    def pin(self, name: str, cpus: tuple[int, ...]) -> None:
        if (process := self._processes.get(name)) and process.find():
            pin(process.pid, cpus)

    def poll(self, sent: dict[str, Position] | None) -> dict[str, tuple[bytes, Position]]:
        """Notes out-of-memory kills, and returns each log's next lines beyond `sent`."""
        self._watch_memory()
        if sent is None:
            return {}
        paths = logs_in(self._logs)
        read = {path.name: read_after(path, sent.get(path.name, Position())) for path in paths}
        self._sent_logs = {name: end for name, (_, end) in read.items()}
        return read

    def sent_logs(self) -> dict[str, Position]:
        """Returns where the last `poll` ended, for a supervisor that has not made that call."""
        return self._sent_logs

    def _watch_memory(self) -> None:
        if (kills := _count_memory_kills()) > self._memory_kills:
            self._memory_kills, self._memory_kill_at = kills, time.monotonic()


def _count_memory_kills() -> int:
    with contextlib.suppress(OSError):
        if found := re.search(r"^oom_kill (\d+)", Path("/proc/vmstat").read_text(), re.MULTILINE):
            return int(found[1])
    return 0
