"""The Ray actor that runs one of a cluster's services, such as a rank, and the handle to one.

Actors and placement groups are detached, so they outlive the supervisor that made them. The next
supervisor finds them by name: see detached.py.
"""

import asyncio
import contextlib
import gc
import logging
import os
import pkgutil
import re
import secrets
import socket
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from pathlib import Path
from types import MappingProxyType
from typing import Any, Protocol, Self, TypeVar, TypeVarTuple

from cluster.host.free_ports import claim_router_port
from cluster.host.gpu_probe import VISIBLE_VARIABLE
from cluster.host.hub_settings import apply_hub_settings
from cluster.host.process_setup import (
    keep_torch_from_transformers,
    raise_file_limit,
    return_home,
    start_logging,
)
from cluster.ray_runtime.setup_worker import FORK_VARIABLE, SOCKET_VARIABLE
from cluster.supervisor.state import ClusterError
from engine.errors import ConfigError
from engine.protocol.address import Address
from engine.protocol.messages import Report
from engine.worker.cpu_yielding import SharedCpus
from router.config import ClusterView, DispatcherView, LinkTime, RouterSettings, RouterStatus

log = logging.getLogger(__name__)

_LOADING_SILENCE_S = 60  # An import of torch from a slow disk holds the GIL for long.
_SECRET_VARIABLE = re.compile(r"(^|_)(TOKEN|KEY|SECRET|PASSWORD)(_|$)", re.IGNORECASE)
_ROLES = ("prefill", "decode")
_SEE_TEXT = ("router", "dispatcher")  # The dispatcher keeps the stored responses.
_SERVICES = MappingProxyType(
    {
        "prefill": "prefill.__main__:start_rank",
        "decode": "decode.__main__:start_rank",
        "router": "router.server:Router",
        "dispatcher": "router.dispatcher_server:DispatcherServer",
        "agent": "cluster.host.node_agent:NodeAgent",
        "store": "cluster.host.store_processes:StoreProcesses",
    }
)
_THREADS = 5  # `serve` takes two once a supervisor has been replaced.

T = TypeVar("T")
Arguments = TypeVarTuple("Arguments")


class Service(Protocol):
    """The supervisor calls services through protocols, since their modules are slow to import."""

    def serve(self) -> None: ...
    def stop(self) -> None: ...


class RankService(Service, Protocol):
    def report(self) -> Report: ...
    def step_thread(self) -> int: ...  # On the service, it is an attribute.
    def stop_and_wait(self) -> None: ...
    def share_cpus(self, shared: SharedCpus) -> None: ...


class ConfigurableService(Service, Protocol):
    def reconfigure(self, settings: RouterSettings) -> None: ...


class RouterService(ConfigurableService, Protocol):
    def update(self, dispatcher: Address | None) -> RouterStatus: ...
    def leave(self) -> None: ...


class DispatcherService(ConfigurableService, Protocol):
    def update(self, cluster: ClusterView) -> DispatcherView: ...
    def time_links(self) -> list[LinkTime]: ...


def import_roles() -> None:
    for role in _ROLES:
        pkgutil.resolve_name(_SERVICES[role])


@contextlib.contextmanager
def _logged() -> Iterator[None]:
    """Ray hands the error to the supervisor. Its traceback belongs in this process's log."""
    try:
        yield
    except Exception:
        log.exception("failed")
        raise


class ServeOnce:
    """Runs a service's `serve` once, however many supervisors in turn ask for it."""

    def __init__(self) -> None:
        self._outcome: Future[None] = Future()
        self._next_call: Future[None] | None = None
        self._lock = threading.Lock()

    def __call__(self, serve: Callable[[], None]) -> None:
        """A later call waits for the first one's outcome, or until yet another call comes.

        Its caller has died by then, and the actor has too few threads to keep one for each.
        """
        with self._lock:
            earlier, next_call = self._next_call, Future[None]()
            self._next_call = next_call
        if earlier:
            earlier.set_result(None)
            wait([self._outcome, next_call], return_when=FIRST_COMPLETED)
        else:
            try:
                serve()
                self._outcome.set_result(None)
            except BaseException as error:
                self._outcome.set_exception(error)
        if self._outcome.done():
            self._outcome.result()


class ServiceActor:
    """`serve` blocks, so the actor needs more threads for the calls that come during it."""

    def __init__(
        self,
        kind: str,
        log_path: str | None,
        environment: dict[str, str],
        peer_gpus: tuple[str, ...] = (),
    ) -> None:
        return_home()
        self._gpu = os.environ.get(VISIBLE_VARIABLE)
        if self._gpu and peer_gpus:
            # The rank's own comes first, which makes it the current device of every thread and
            # every library.
            os.environ[VISIBLE_VARIABLE] = ",".join(dict.fromkeys((self._gpu, *peer_gpus)))
        os.environ.update(environment)
        self._leave_log = start_logging(
            Path(log_path) if log_path else None, handles_text=kind in _SEE_TEXT
        )
        raise_file_limit()  # Somebody else's Ray may have been started under a low one.
        self._kind = kind
        self._service: Any = None
        self._kept: tuple[Any, ...] = ()  # A rank that changes its role keeps its model here.
        self._serve_once = ServeOnce()
        self._core_table: int | None = None  # This is a descriptor.
        self._port_claim: socket.socket | None = None

    def identify(self) -> tuple[int, str | None]:
        """Returns the process id, and the GPU that Ray has assigned."""
        return os.getpid(), self._gpu

    def use_hub(self, settings: dict[str, str]) -> None:
        apply_hub_settings(settings)

    def keep_core_table(self, path: str) -> None:
        """The kernels only map the table, and a new node agent can find it only if it is open."""
        if self._core_table is None:
            with contextlib.suppress(OSError):
                self._core_table = os.open(path, os.O_RDWR)

    def claim_port(self, address: Address, cluster_id: str) -> None:
        self._port_claim = claim_router_port(address, cluster_id)

    def preload(self, imports: tuple[str, ...]) -> None:
        """Imports what a spare process will need, with the CPU time that nobody else wants."""

        def import_when_idle() -> None:
            if sys.platform == "linux":  # Elsewhere, the priority is the whole process's.
                os.nice(19)
            if self._kind == "spare":
                import_roles()
            else:
                pkgutil.resolve_name(_SERVICES[self._kind])
            for module in imports:
                pkgutil.resolve_name(module)

        gc.disable()
        with ThreadPoolExecutor(1) as own_thread:  # Only root could raise its priority again.
            own_thread.submit(import_when_idle).result()

    def become(self, kind: str, log_path: str) -> None:
        """Prepares a spare process, or a rank that has stopped serving, for `load`."""
        self._leave_log()
        self._leave_log, self._kind = start_logging(Path(log_path), kind in _SEE_TEXT), kind
        if self._service:
            self._kept, self._service = (self._service.loaded_model,), None
            self._serve_once = ServeOnce()
            gc.unfreeze()
            gc.collect()  # The old KV cache must be gone before the new one is sized.

    def load(self, *settings: Any) -> None:
        # Imports and loading make long-lived objects by the million, and no garbage to speak of.
        gc.disable()
        if self._kind not in _ROLES:
            keep_torch_from_transformers()
        with _logged():
            self._service = pkgutil.resolve_name(_SERVICES[self._kind])(*settings, *self._kept)
        # A full collection would otherwise walk them all, in the middle of someone's stream.
        gc.freeze()
        gc.enable()

    def call(self, name: str, *arguments: Any) -> Any:
        """Calls one of the service's methods, or reads one of its attributes."""
        with _logged():
            member = getattr(self._service, name)
            if name == Service.serve.__name__:
                return self._serve_once(member)
            return member(*arguments) if callable(member) else member


class ProcessDied(ClusterError):
    def __init__(self, name: str) -> None:
        super().__init__(f"{name}'s process died")
        self.name = name


def group_prefix() -> str:
    """Ray lists the placement groups of all namespaces together, so ours carry its name."""
    import ray

    return f"{ray.get_runtime_context().namespace}/"


class PlacementGroup:
    """It gets a replica's ranks either all of their GPUs or none, on the nodes of the plan."""

    def __init__(self, node_ids: list[str], needs: dict[str, float]) -> None:
        """Each rank has a bundle with these `needs`, on the node at its place in `node_ids`."""
        import ray

        self.ray_name = group_prefix() + secrets.token_hex(8)
        self.group = ray.util.placement_group(
            [{name: amount for name, amount in needs.items() if amount} for _ in node_ids],
            strategy="STRICT_PACK" if len(set(node_ids)) == 1 else "PACK",
            bundle_label_selector=[{"ray.io/node-id": node_id} for node_id in node_ids],
            name=self.ray_name,
            lifetime="detached",
        )

    @classmethod
    def find(cls, ray_name: str) -> Self:
        """It blocks, and raises ValueError if the group has been removed."""
        import ray

        found = cls.__new__(cls)
        found.ray_name, found.group = ray_name, ray.util.get_placement_group(ray_name)
        return found

    async def remove(self) -> None:
        import ray

        await asyncio.to_thread(ray.util.remove_placement_group, self.group)


class Actor:
    """A handle to a ServiceActor. Ray's errors become ConfigError or ClusterError."""

    def __init__(
        self,
        name: str,
        kind: str,
        place: str | tuple[PlacementGroup, int],
        log_path: str | None = None,
        environment: dict[str, str] | None = None,
        peer_gpus: tuple[str, ...] = (),
        imports: tuple[str, ...] = (),
        wants_fork: bool = False,
        **options: Any,
    ) -> None:
        """`place` is a node's id, or a placement group and the index of a bundle in it.

        A fork server makes the `imports` before it forks, so that later forks have them too.
        """
        import ray
        from ray.util import scheduling_strategies as strategies

        self.name, self.ray_name = name, f"{kind}-{secrets.token_hex(8)}"
        options = {"num_cpus": 0, "max_concurrency": _THREADS} | options
        options |= {"name": self.ray_name, "lifetime": "detached"}
        environment = environment or {}
        # Some variables count only at a process's start. But Ray logs these, so no key may be one.
        if early := {k: v for k, v in environment.items() if not _SECRET_VARIABLE.search(k)}:
            options["runtime_env"] = {"env_vars": early}
        # A fork has imported torch already, so it would miss a variable or a GPU of its own.
        wants_fork = wants_fork or kind in (*_ROLES, "spare", "dispatcher")
        can_fork = wants_fork and not (environment or options.get("num_gpus"))
        if can_fork and SOCKET_VARIABLE in os.environ:
            options["runtime_env"] = {"env_vars": {FORK_VARIABLE: " ".join(imports)}}
        if isinstance(place, str):
            options["scheduling_strategy"] = strategies.NodeAffinitySchedulingStrategy(place, False)
        else:
            group, index = place[0].group, place[1]
            options["scheduling_strategy"] = strategies.PlacementGroupSchedulingStrategy(
                group, index
            )
        actor_class: Any = ray.remote(ServiceActor).options(**options)
        self._handle = actor_class.remote(kind, log_path, environment, peer_gpus)

    @classmethod
    def find(cls, ray_name: str) -> Self:
        """It blocks, and raises ValueError if the actor has died."""
        import ray

        found = cls.__new__(cls)
        found.name, found.ray_name, found._handle = ray_name, ray_name, ray.get_actor(ray_name)
        return found

    async def identify(self) -> tuple[int, str | None]:
        found: tuple[int, str | None] = await self._result(self._handle.identify.remote())
        return found

    async def use_hub(self, settings: dict[str, str]) -> None:
        """Call it before `load`. Ray neither logs nor stores the arguments of a call."""
        await self._result(self._handle.use_hub.remote(settings))

    async def keep_core_table(self, path: str) -> None:
        await self._result(self._handle.keep_core_table.remote(path))

    async def claim_port(self, address: Address, cluster_id: str) -> None:
        await self._result(self._handle.claim_port.remote(address, cluster_id))

    async def preload(self, imports: tuple[str, ...]) -> None:
        await self._result(self._handle.preload.remote(imports))

    async def become(self, name: str, kind: str, log_path: str) -> None:
        self.name = name
        await self._result(self._handle.become.remote(kind, log_path))

    async def load(self, *settings: Any) -> None:
        """Loading may take any time, as long as the process answers meanwhile."""
        loading = asyncio.ensure_future(self._result(self._handle.load.remote(*settings)))
        try:
            while not (await asyncio.wait([loading], timeout=2))[0]:
                async with asyncio.timeout(_LOADING_SILENCE_S):
                    await self.identify()
            loading.result()
        except TimeoutError:
            raise ClusterError(f"{self.name} froze as it loaded") from None
        finally:
            loading.cancel()

    async def call(self, method: Callable[[Any, *Arguments], T], *arguments: *Arguments) -> T:
        """`method` is unbound, as in `RouterService.update`. Only its name is sent."""
        result: T = await self._result(self._handle.call.remote(method.__name__, *arguments))
        return result

    async def ask(self, method: Callable[[Any], T]) -> T:
        """Is `call` for the time before it serves, when nothing else would notice a freeze."""
        try:
            async with asyncio.timeout(_LOADING_SILENCE_S):
                return await self.call(method)
        except TimeoutError:
            raise ClusterError(f"{self.name} froze as it loaded") from None

    async def kill(self) -> None:
        import ray

        await asyncio.to_thread(ray.kill, self._handle)

    async def _result(self, reference: Any) -> Any:
        import ray

        try:
            return await reference
        except ray.exceptions.RayTaskError as error:
            if isinstance(error.cause, ConfigError):
                raise ConfigError(str(error.cause)) from None
            raise ClusterError(f"{self.name} failed: {str(error.cause).rstrip('.')}") from error
        except ray.exceptions.RayError as error:
            log.info("Ray says of %s: %s", self.name, str(error).splitlines()[-1][:200])
            raise ProcessDied(self.name) from error
