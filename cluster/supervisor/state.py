"""A cluster's private folder: its lock, its logs, and the state that its supervisor publishes."""

import errno
import fcntl
import os
import tempfile
from pathlib import Path
from typing import IO, Literal

import msgspec

from cluster.config import values
from cluster.host.processes import ProcessId, in_session
from engine.errors import ConfigError
from engine.protocol.address import Address
from engine.protocol.messages import Role

STORE_NAME = "the KV store"
FIRST_PROGRESS = "Starting Ray"
_LEAST_ROOM_BYTES = 1 << 20
_NAMED_KEYS = 3


class ClusterError(Exception):
    """A command failed, and not because of what the user wrote."""


ProcessState = Literal["starting", "ready", "draining", "restarting", "failed"]


class ProcessStatus(msgspec.Struct, kw_only=True):
    state: ProcessState = "starting"
    pid: int | None = None
    restarts: int = 0
    detail: str = ""  # It says why the process last died.


class ServerStatus(ProcessStatus, kw_only=True):
    """It describes a router or the dispatcher."""

    name: str
    host: str = ""
    port: int = 0


class GroupStatus(msgspec.Struct):
    """The dispatcher knows an attention group by this name, and reaches its first rank here."""

    engine_id: str
    host: str
    kv_port: int
    pid: int | None = None


class WorkerStatus(ProcessStatus, kw_only=True):
    """It describes a whole replica. `pid`, `host`, `kv_port` and `cpus` are its first rank's."""

    engine_id: str
    role: Role
    host: str = ""
    kv_port: int = 0
    cpus: tuple[int, ...] = ()
    rank_pids: list[int] = []
    rank_hosts: list[str] = []
    groups: list[GroupStatus] = []
    gpu: str | None = None
    gpu_share: float = 0.0


class StoreStatus(ProcessStatus, kw_only=True):
    """The KV store's `pid`, `host` and `port` are those of its master."""

    host: str
    port: int
    size_bytes: int
    pids: dict[str, int] = {}  # The keys are process names.


class AutoscaleStatus(msgspec.Struct):
    min_workers: int
    max_workers: int
    wanted: dict[Role, int]  # The load needs so many replicas.
    held_by: str | None  # It names what keeps the cluster from having them.
    detail: str
    start_s: float  # A worker's last start took this long.


class ChangeStatus(msgspec.Struct):
    """What the latest `cluster apply` is doing, or has done."""

    number: int
    keys: list[str]  # These keys of the cluster file differ.
    applied_before: int  # The controller had applied so many changes when this one began.
    # A change that has `failed` could not be rolled back, so its plan is in force.
    state: Literal["under_way", "applied", "rolled_back", "failed"] = "under_way"
    progress: list[str] = []
    error: str = ""

    @property
    def summary(self) -> str:
        others = len(self.keys) - _NAMED_KEYS
        return ", ".join(self.keys[:_NAMED_KEYS]) + (f" and {others} more" if others > 0 else "")


class SharedRay(msgspec.Struct, frozen=True):
    """Somebody else's Ray, which keeps the cluster's actors until they are removed."""

    address: Address
    credentials: dict[str, str]  # `cluster down` may run without these environment variables.


class State(msgspec.Struct):
    name: str
    supervisor: ProcessId
    ray_folder: str
    url: str
    model: str = ""
    task: Literal["generate", "embed", "score"] = "generate"
    backend: str = ""
    transport: str = ""
    workers: list[WorkerStatus] = []
    routers: list[ServerStatus] = []
    dispatcher: ServerStatus | None = None
    api_key: str | None = None
    ssl_certfile: str | None = None
    drain_timeout_s: float = 0.0
    is_node: bool = False  # If so, this host has only joined the cluster at `url`.
    processes: list[ProcessId] = []
    phase: Literal["starting", "ready", "draining", "failed"] = "starting"
    progress: str = FIRST_PROGRESS
    warnings: list[str] = []
    error: str = ""
    error_is_config: bool = False
    kv_pool: StoreStatus | None = None
    autoscale: AutoscaleStatus | None = None
    change: ChangeStatus | None = None
    standby: ProcessId | None = None  # This process takes over if the supervisor dies.
    replaced: ProcessId | None = None  # This was the first supervisor, if there has been another.
    supervision: ProcessStatus = msgspec.field(default_factory=ProcessStatus)
    namespace: str = ""  # No other cluster's actors are in this namespace of Ray's.
    shared_ray: SharedRay | None = None

    @property
    def first_supervisor(self) -> ProcessId:
        """It tells one run of a cluster from another, and its session has the run's processes."""
        return self.replaced or self.supervisor

    @property
    def is_supervised(self) -> bool:
        return any(each and each.find() for each in (self.supervisor, self.standby))

    @property
    def supervised(self) -> dict[str, ProcessStatus]:
        """Returns all that is restarted, by name."""
        named: dict[str, ProcessStatus] = {worker.engine_id: worker for worker in self.workers}
        named |= {each.name: each for each in (*self.routers, self.dispatcher) if each}
        named["the supervisor"] = self.supervision
        return named | ({STORE_NAME: self.kv_pool} if self.kv_pool else {})

    @property
    def condition(self) -> str:
        has_failures = any(p.state in ("failed", "restarting") for p in self.supervised.values())
        return "degraded" if self.phase == "ready" and has_failures else self.phase


def _private_opener(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)


def cannot_write(folder: Path | str, error: OSError, variable: str) -> ClusterError:
    """`variable` is the environment variable that chooses the folder."""
    is_full = error.errno in (errno.ENOSPC, errno.EDQUOT)
    fix = "Free some space there, or point" if is_full else "Point"
    return ClusterError(f"cannot write {folder} ({error.strerror}). {fix} {variable} elsewhere")


def require_room(folder: Path | str, variable: str) -> None:
    """Only a real write finds out about quotas and inodes too."""
    try:
        with tempfile.TemporaryFile(dir=folder) as probe:
            probe.write(bytes(_LEAST_ROOM_BYTES))
    except OSError as error:
        raise cannot_write(folder, error, variable) from error


def state_root() -> Path:
    if home := os.environ.get("KVBATON_HOME"):
        return Path(home).expanduser().absolute()
    return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state") / "kvbaton"


class StateFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.name = path.name
        self.logs = path / "logs"
        # This file tells a launcher, and a new supervisor, that the cluster is to stop.
        self.stop_marker = path / "stopped"
        self.detach_marker = path / "detached"  # With this file, it outlives its launcher.
        self.record_file = path / "record.json"  # A new supervisor reads it: see records.py.
        self._file = path / "state.json"

    @classmethod
    def named(cls, name: str) -> "StateFolder":
        try:
            return cls(state_root() / values.name(name))
        except values.BadValue as error:
            raise ConfigError(f"{name!r} is not a cluster's name: expected {error}") from None

    @classmethod
    def all(cls) -> list["StateFolder"]:
        # Someone may have removed a running cluster's logs, to make room.
        marks = (*state_root().glob("*/logs"), *state_root().glob("*/state.json"))
        return [cls(path) for path in sorted({mark.parent for mark in marks})]

    def lock(self) -> IO[bytes]:
        """Claims the name, for as long as any process keeps the returned file open."""
        try:
            self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
            self.path.chmod(0o700)
            self.logs.mkdir(mode=0o700, exist_ok=True)
            (self.path / "lock").touch(0o600)
            file = (self.path / "lock").open("wb")
        except OSError as error:
            raise self.cannot_write(error) from error
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            file.close()
            raise ClusterError(
                f"a cluster named {self.name} is already running. Stop it with"
                f" `cluster down {self.name}`, or add `--set name=OTHER` and other ports"
            ) from None
        return file

    def read(self) -> State | None:
        try:
            return msgspec.json.decode(self._file.read_bytes(), type=State)
        except (OSError, msgspec.DecodeError):
            return None

    def running(self) -> State | None:
        state = self.read()
        return state if state and state.is_supervised else None

    def processes(self, state: State) -> list[ProcessId]:
        """Returns the cluster's live processes on this host, whether recorded in time or not."""
        found = (state.supervisor, *state.processes, *in_session(state.first_supervisor, self.path))
        return list({process.pid: process for process in found if process.find()}.values())

    @property
    def has_state(self) -> bool:
        return self._file.exists()

    def write(self, state: State) -> None:
        self.save(self._file, state)

    def save(self, path: Path, value: msgspec.Struct) -> None:
        draft = path.with_suffix(".new")
        try:
            with open(draft, "wb", opener=_private_opener) as file:
                file.write(msgspec.json.encode(value))
            draft.replace(path)
        except OSError as error:
            raise self.cannot_write(error) from error

    def require_room(self) -> None:
        require_room(self.path, "KVBATON_HOME")

    def cannot_write(self, error: OSError) -> ClusterError:
        return cannot_write(self.path, error, "KVBATON_HOME")

    def forget_records(self) -> None:
        self.record_file.unlink(missing_ok=True)

    def forget(self) -> None:
        self._file.unlink(missing_ok=True)
