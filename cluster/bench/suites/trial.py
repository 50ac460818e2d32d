"""A cluster that lasts for one measurement, and the questions that a suite asks it."""

import asyncio
import contextlib
import secrets
import time
from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace
from prometheus_client.parser import text_string_to_metric_families

from cluster.bench.results import Settings
from cluster.bench.servers.client import Client, open_session
from cluster.bench.servers.stream import Failure, Stream
from cluster.bench.servers.targets import cluster_target
from cluster.bench.workloads import Request
from cluster.cli.up import launch_supervisor
from cluster.config.schema import ClusterConfig, KVStoreConfig, RayConfig, SpeculativeConfig
from cluster.host.machine import Machine
from cluster.planning.deployment import DeploymentPlan, plan_deployment, plan_resources
from cluster.supervisor.state import ClusterError, State
from engine.config import Slo
from engine.models.hub import fetch_weights


def baseline_config(config: ClusterConfig) -> ClusterConfig:
    """Keeps the cluster on this host, without the features that a suite switches on itself."""
    return replace(
        config,
        name=f"{config.name[:54]}-bench",
        enable_prefix_caching=True,
        elastic=False,
        slo=Slo(),
        ray=RayConfig(),
        kv_pool=KVStoreConfig(),
        router=replace(config.router, policy="cache_aware", local_prefill_steps=0),
        prefill=replace(config.prefill, resources={}),
        decode=replace(config.decode, resources={}, speculative_config=SpeculativeConfig()),
    )


def plan_here(config: ClusterConfig) -> DeploymentPlan:
    return plan_deployment(plan_resources(config, Machine.probe()))


@contextlib.contextmanager
def trial_cluster(config: ClusterConfig) -> Iterator[State]:
    """The cluster ends with this process, however that ends."""
    plan = plan_here(config)
    for source in plan.checkpoint.sources:
        fetch_weights(source.name, Path(source.folder))
    launch = launch_supervisor(plan.resources)
    try:
        launch.send(plan)
        if not launch.follow(lambda state: state.phase == "ready", 0.05):
            raise ClusterError(f"{config.name} was taken down before it was ready")
        yield launch.state
    finally:
        launch.stop(drain=False)


@dataclass(frozen=True)
class Reply:
    first_token_s: float
    times_s: list[float]
    tokens: int
    cached_tokens: int


class Probe:
    def __init__(self, client: Client, timeout_s: float) -> None:
        self.client = client
        self._timeout_s = timeout_s
        self._salt = secrets.token_hex()

    def body(self, request: Request, index: int) -> bytes:
        """Equal arguments make equal prompts."""
        return self.client.body(request, self._salt, index)

    async def ask(self, body: bytes, path: str = "/v1/completions") -> Reply:
        stream, sent_s = Stream(), time.perf_counter()
        async with self.timeout():
            await self.client.complete(body, stream, path)
        times_s, usage = stream.token_times_s(), stream.usage
        cached = usage.prompt_tokens_details and usage.prompt_tokens_details.cached_tokens
        return Reply(times_s[0] - sent_s, times_s, usage.completion_tokens or 0, cached or 0)

    async def metrics(self, role: str, *names: str) -> list[dict[str, float]]:
        """Returns each metric's values by engine id. A name may end in `=` and a label's value."""
        page = (await self.client.get("/metrics")).decode()
        samples = [s for family in text_string_to_metric_families(page) for s in family.samples]
        return [
            {
                sample.labels["engine_id"]: sample.value
                for sample in samples
                if sample.name == f"kvbaton_{name}"
                and {role, label or role} <= set(sample.labels.values())
            }
            for name, _, label in (name.partition("=") for name in names)
        ]

    async def settled(self, role: str, *names: str) -> list[dict[str, float]]:
        await asyncio.sleep(1)  # The router's metrics are at most one second old.
        return await self.metrics(role, *names)

    async def totals(self, role: str, *names: str, at_least: float = 0) -> list[float]:
        """Returns each metric's total over the workers, once the first has reached `at_least`."""
        async with self.timeout():
            while True:
                totals = [sum(each.values()) for each in await self.metrics(role, *names)]
                if totals[0] >= at_least:
                    return totals
                await asyncio.sleep(0.05)

    @contextlib.asynccontextmanager
    async def timeout(self) -> AsyncIterator[None]:
        try:
            async with asyncio.timeout(self._timeout_s):
                yield
        except TimeoutError:
            raise Failure("timeout", f"no answer in {self._timeout_s:g} s") from None


@contextlib.asynccontextmanager
async def probing(state: State, settings: Settings, label: str = "") -> AsyncIterator[Probe]:
    async with open_session() as http:
        client = Client(http, cluster_target(label, state), settings)
        await client.find_model(None)
        await client.warm_up(Request(0, min(32, (client.info.max_model_len or 64) // 2), 4))
        try:
            yield Probe(client, settings.timeout_s)
        except Failure as failure:
            raise ClusterError(
                f"a request of the measurement failed ({failure}). See `cluster logs {state.name}`"
            ) from None
