"""The process that owns a cluster: its private Ray, its actors, and the state that it publishes."""

import logging
import os
import queue
import shutil
import signal
import sys
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec
import psutil

from cluster.actors import Host
from cluster.cores import give_way, pin
from cluster.gpu_memory import require_length
from cluster.gpus import start_order
from cluster.orders import DETACH
from cluster.plan import Outline, Plan
from cluster.private_ray import start_private_ray
from cluster.processes import descendants, kill_trees
from cluster.startup import start_logging
from cluster.state import ClusterError, State, StateFolder
from engine.errors import ConfigError

log = logging.getLogger("cluster.supervisor")

_ROUTER = "router"
_TICK_S = 0.05
_ACTOR_START_TIMEOUT_S = 300


class _Stopped(Exception):
    """The cluster was told to stop."""


class Supervisor:
    def __init__(self, folder: StateFolder, state: State, outline: Outline) -> None:
        self._folder = folder
        self._state = state
        self._outline = outline
        self._workers = {worker.engine_id: worker for worker in state.workers}
        self._actors: dict[str, Any] = {}
        self._serving: dict[str, Any] = {}  # Each actor's `serve` call.
        self._plans: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        self._stopping = False
        self._home = os.path.expanduser("~")  # Ray gets another.

    def run(self) -> None:
        threading.Thread(target=self._take_orders, daemon=True).start()
        try:
            self._start_actors()
            self._load()
            self._open()
            self._watch()
            self._drain()
        except _Stopped:
            pass
        except Exception as error:
            log.exception("the cluster failed")
            self._state.phase, self._state.error = "failed", str(error)
            self._state.error_is_config = isinstance(error, ConfigError)
            self._publish()
        finally:
            kill_trees([*self._state.processes, *descendants(psutil.Process())])
            shutil.rmtree(self._state.ray_folder, ignore_errors=True)

    def _take_orders(self) -> None:
        for line in sys.stdin.buffer:
            if line == DETACH:
                return
            self._plans.put(line)
        self._stopping = True

    def _start_actors(self) -> None:
        outline, gpus = self._outline, self._outline.gpus
        actors, cards = len(outline.ports) + 1, gpus.cards if gpus else ()
        start_private_ray(self._folder.path, self._state.ray_folder, actors, cards)
        # After Ray, which sets a handler of its own.
        signal.signal(signal.SIGTERM, lambda *_: setattr(self, "_stopping", True))
        self._publish("Starting the workers")
        shares = [seat.share for seat in gpus.seats] if gpus else [0.0] * len(outline.ports)
        for index in start_order(shares):
            ports = outline.ports[index]
            self._start_actor(
                ports.engine_id, ports.role, outline.section(ports).env, shares[index]
            )
        self._start_actor(_ROUTER, _ROUTER, {}, 0)
        calls = {name: actor.prepare.remote() for name, actor in self._actors.items()}
        for name, pid in self._results(calls, _ACTOR_START_TIMEOUT_S):
            if worker := self._workers.get(name):
                worker.pid, worker.rank_pids = pid, [pid]
            self._publish()

    def _start_actor(self, name: str, role: str, env: dict[str, str], gpus: float) -> None:
        import ray

        options: dict[str, Any] = {"num_cpus": 0.5, "num_gpus": gpus, "max_concurrency": 3}
        if env:  # Some variables count only at a process's start.
            options["runtime_env"] = {"env_vars": env}
        log_path = str(self._folder.logs / f"{name}.log")
        actor_class: Any = ray.remote(Host).options(**options)
        actor = self._actors[name] = actor_class.remote(role, log_path, {"HOME": self._home} | env)
        if gpus:  # One at a time, so that Ray fills the cards in the planned order.
            for _, card in self._results({name: actor.card.remote()}, _ACTOR_START_TIMEOUT_S):
                self._workers[name].gpu, self._workers[name].gpu_share = card, gpus

    def _load(self) -> None:
        while self._plans.empty():
            self._pause()
        plan = msgspec.json.decode(self._plans.get(), type=Plan)
        settings: dict[str, Any] = {w.engine_id: w for w in plan.workers} | {_ROUTER: plan.router}
        calls = {name: actor.load.remote(settings[name]) for name, actor in self._actors.items()}
        self._publish("Loading the model")
        pools = []
        for name, report in self._results(calls):
            self._serving[name] = self._actors[name].serve.remote()
            if report:
                pools.append((settings[name], report.capacity.tokens))
                if settings[name].engine.capture_sizes and not report.graphs:
                    self._state.warnings.append(
                        f"backend: {self._outline.backend} cannot capture graphs, so {name} runs"
                        " every step eagerly"
                    )
                loaded = len(self._serving.keys() - {_ROUTER})
                self._publish(f"Loading the model ({loaded} of {len(self._workers)} workers done)")
        require_length(pools)

    def _open(self) -> None:
        self._publish("Trying a request")
        calls = self._serving | {"": self._actors[_ROUTER].wait_until_ready.remote()}
        next(self._results(calls, _ACTOR_START_TIMEOUT_S))
        # Only now: loading should have every core.
        for process in self._state.processes:
            if all(process.pid != worker.pid for worker in self._state.workers):
                pin(process.pid, self._outline.cores.shared)
        pin(os.getpid(), self._outline.cores.shared)
        for worker, seat in zip(self._state.workers, self._outline.seats, strict=True):
            assert worker.pid is not None
            pin(worker.pid, seat.cpus)
            if worker.role == "prefill" and not self._outline.gpus:
                call = self._actors[worker.engine_id].compute_threads.remote()
                give_way(self._result(worker.engine_id, call), seat)
            worker.state = "ready"
        self._state.phase = "ready"
        self._publish("Serving")

    def _watch(self) -> None:
        import ray

        while not self._stopping:
            ray.wait(list(self._serving.values()), timeout=0.25)
            for name in self._finished(self._serving):
                try:
                    self._result(name, self._serving.pop(name))
                except ClusterError as error:
                    if name == _ROUTER:
                        raise
                    log.error("%s", error)
                    self._workers[name].state, self._workers[name].detail = "failed", str(error)
                    ray.kill(self._actors[name])
                    self._publish()

    def _drain(self) -> None:
        import ray

        self._state.phase = "draining"
        for name in self._serving.keys() - {_ROUTER}:
            self._workers[name].state = "draining"
        self._publish("Draining")
        self._actors[_ROUTER].stop.remote()
        ray.wait([self._serving[_ROUTER]], timeout=self._state.drain_timeout_s + 5)

    def _results(
        self, calls: dict[str, Any], timeout_s: float = float("inf")
    ) -> Iterator[tuple[str, Any]]:
        """Each call's result as it comes. The first failure is raised."""
        pending, deadline = dict(calls), time.monotonic() + timeout_s
        while pending:
            if time.monotonic() > deadline:
                raise ClusterError(f"{self._state.progress} took more than {timeout_s:g} s")
            self._pause()
            for name in self._finished(pending):
                yield name, self._result(name or _ROUTER, pending.pop(name))

    @staticmethod
    def _finished(calls: dict[str, Any]) -> list[str]:
        import ray

        done, _ = ray.wait(list(calls.values()), num_returns=len(calls), timeout=0)
        return [name for name, call in calls.items() if call in done]

    def _result(self, name: str, call: Any) -> Any:
        import ray

        see = f"See `cluster logs {self._state.name} --worker {name}`"
        try:
            return ray.get(call)
        except ray.exceptions.RayTaskError as error:
            if isinstance(error.cause, ConfigError):
                raise error.cause from None
            raise ClusterError(f"{name} failed: {str(error.cause).rstrip('.')}. {see}") from error
        except ray.exceptions.RayError as error:
            raise ClusterError(f"{name}'s process died. {see}") from error

    def _pause(self) -> None:
        if self._stopping:
            raise _Stopped
        time.sleep(_TICK_S)

    def _publish(self, progress: str | None = None) -> None:
        if progress:
            self._state.progress = progress
            log.info("%s", progress)
        # Kept after their parents die, when they can no longer be found as descendants.
        known = {process.pid: process for process in self._state.processes if process.find()}
        known |= {process.pid: process for process in descendants(psutil.Process())}
        self._state.processes = list(known.values())
        self._folder.write(self._state)


def main() -> None:
    """Runs in the cluster's state folder."""
    start_logging()
    folder = StateFolder(Path.cwd())
    outline = msgspec.json.decode(sys.stdin.buffer.readline(), type=Outline)
    state = folder.read()
    assert state is not None
    Supervisor(folder, state, outline).run()
    # Ray is gone, and its exit handlers would wait for it.
    os._exit(1 if state.error else 0)


if __name__ == "__main__":
    main()
