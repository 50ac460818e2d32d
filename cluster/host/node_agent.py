"""What the supervisor needs done on a host: planning, and watching, pinning and ending processes.

It runs in the supervisor for its own host, and as an actor on every other.
"""

import contextlib
import hashlib
import os
import re
import shutil
import tempfile
import time
from pathlib import Path

import msgspec
import psutil

from cluster.config.schema import ClusterConfig
from cluster.host.machine import Machine
from cluster.host.processes import ProcessId, kill_trees
from cluster.planning.cpu_affinity import CpuAffinity, give_way, pin
from cluster.planning.deployment import ResourcePlan, plan_resources, plan_workers
from cluster.planning.ports import WorkerPorts, check_workers_free
from engine.config import WorkerSettings
from engine.errors import ConfigError
from engine.models.hub import fetch_weights, find_model, weight_files
from engine.models.spec import ModelSpec

# Where `cluster join` wants the logs of the workers on its host.
LOGS_VARIABLE = "KVBATON_NODE_LOGS"
_SAMPLES, _SAMPLE_BYTES = 256, 16 << 10
_LOG_BYTES = 4 << 20  # Of one log, in one call.


class ModelOrder(msgspec.Struct, frozen=True):
    """The model as `cluster up` found it."""

    name: str
    spec: ModelSpec
    max_model_len: int
    commit: str | None  # For one from the hub.
    digest: str | None  # For a folder.


def sample_weights(folder: Path) -> str:
    """Tells checkpoints apart from 4 MiB of each file: hashing all would take minutes."""
    digest = hashlib.sha256()
    for path in weight_files(folder):
        try:
            with path.open("rb") as file:
                size = os.fstat(file.fileno()).st_size
                digest.update(f"{path.name} {size}".encode())
                for start in range(0, size, max(_SAMPLE_BYTES, size // _SAMPLES)):
                    digest.update(os.pread(file.fileno(), _SAMPLE_BYTES, start))
        except OSError as error:
            raise ConfigError(f"model: cannot read {path} ({error.strerror})") from error
    return digest.hexdigest()


class NodeAgent:
    def __init__(self, logs: Path | None = None, machine: Machine | None = None) -> None:
        # What is available now is the budget for every later plan too.
        self._machine = machine or Machine.probe()
        self._owns_logs = logs is None
        self._logs = logs or Path(tempfile.mkdtemp("", "logs-", os.environ.get(LOGS_VARIABLE)))
        self._processes: dict[str, ProcessId] = {}
        self._log_starts: dict[str, int] = {}
        self._memory_kills, self._memory_kill_at = _count_memory_kills(), -float("inf")

    def has_gpus(self) -> bool:
        return bool(self._machine.find_gpus().usable)

    def plan(
        self, config: ClusterConfig, transport: str, model: ModelOrder
    ) -> tuple[ResourcePlan, list[WorkerSettings]]:
        """`config` holds this host's workers alone."""
        resources, spec = plan_resources(config, self._machine, transport), model.spec
        if spec.folder:
            spec = msgspec.structs.replace(spec, folder=str(find_model(model.name, model.commit)))
        return resources, plan_workers(resources, self._machine, spec, model.max_model_len)[0]

    def prepare(self, name: str, host: str = "", ports: WorkerPorts | None = None) -> str:
        """Clears the way for a process's start, and returns the path of its log."""
        self.end(name)
        if ports:
            check_workers_free(host, [msgspec.structs.replace(ports, engine_id=name)])
        path = self._logs / f"{name}.log"
        self._log_starts[name] = path.stat().st_size if path.exists() else 0
        return str(path)

    def new_meeting(self, name: str) -> str:
        """The file through which a worker's ranks find each other, cleared of their forerunners."""
        (path := self._logs / f"{name}.ranks").unlink(missing_ok=True)
        return str(path)

    def require_weights(self, model: ModelOrder, folder: str | None) -> None:
        """A worker on other weights would give wrong answers that nobody could notice."""
        if folder:
            fetch_weights(model.name, Path(folder))
            if model.digest and sample_weights(Path(folder)) != model.digest:
                raise ConfigError(
                    f"model: the weights in {folder} are not those that the cluster started with."
                    " Put those back, or start the cluster anew"
                )

    def processes(self) -> list[ProcessId]:
        return list(self._processes.values())

    def adopt(self, name: str, pid: int) -> ProcessId | None:
        with contextlib.suppress(psutil.Error):
            self._processes[name] = ProcessId.of(psutil.Process(pid))
        return self._processes.get(name)

    def inherit(self, processes: dict[str, ProcessId | None]) -> None:
        """From an agent that has died."""
        self._processes |= {name: process for name, process in processes.items() if process}

    def end(self, name: str) -> None:
        """Ray alone cannot be relied on to end a frozen process."""
        if process := self._processes.pop(name, None):
            kill_trees([process])

    def end_all(self) -> None:
        kill_trees(self.processes())
        if self._owns_logs:
            shutil.rmtree(self._logs, ignore_errors=True)

    def cause_of_death(self, name: str) -> str:
        """Its exit status went to Ray, which does not pass it on."""
        self._watch_memory()
        with contextlib.suppress(OSError), (self._logs / f"{name}.log").open("rb") as file:
            file.seek(
                max(self._log_starts.get(name, 0), os.fstat(file.fileno()).st_size - (64 << 10))
            )
            if crash := re.search(rb"Fatal Python error: ([\w -]+)", file.read()):
                return f"it crashed ({crash[1].decode().lower()})"
        if time.monotonic() - self._memory_kill_at < 5:
            return "the system ran out of memory and killed it"
        return "it was killed, or exited by itself"

    def pin(self, name: str, seat: CpuAffinity, yielding_threads: list[int]) -> None:
        if (process := self._processes.get(name)) and process.find():
            pin(process.pid, seat.cpus)
            give_way(process.pid, yielding_threads, seat)

    def tend(self, sent_bytes: dict[str, int] | None) -> dict[str, bytes]:
        """Comes every second. Returns the whole lines that the logs hold beyond `sent_bytes`."""
        self._watch_memory()
        gained = {}
        for path in () if sent_bytes is None else self._logs.glob("*.log"):
            with path.open("rb") as file:
                file.seek((sent_bytes or {}).get(path.name, 0))
                data = file.read(_LOG_BYTES)
            gained[path.name] = data if len(data) == _LOG_BYTES else data[: data.rfind(b"\n") + 1]
        return gained

    def _watch_memory(self) -> None:
        if (kills := _count_memory_kills()) > self._memory_kills:
            self._memory_kills, self._memory_kill_at = kills, time.monotonic()


def _count_memory_kills() -> int:
    with contextlib.suppress(OSError):
        if found := re.search(r"^oom_kill (\d+)", Path("/proc/vmstat").read_text(), re.MULTILINE):
            return int(found[1])
    return 0
