"""The dashboard's data. The dispatcher keeps 15 minutes, so the page opens with a history.

The data never holds a user's text, because the page is open without the API key. It lists only
one tenant's requests, and with `router.tenants` it takes that tenant's key to see them.
"""

import time
from collections import defaultdict, deque
from collections.abc import Collection
from dataclasses import dataclass

import msgspec

from engine.protocol.messages import DEFAULT_TENANT
from router.config import RouterEntry, WorkerEntry
from router.monitor.metrics import Metrics, decode_cache_use
from router.monitor.stats import RECENT_REQUESTS
from router.monitor.timeline import ListedRequest
from router.monitor.workers import bytes_by_source
from router.workers.client import WorkerClient

_HISTORY_S = 900
_RATE_WINDOW_S = 5
_QUANTILE_WINDOW_S = 10
_MOST_NOTICES = 50


class Sample(msgspec.Struct, frozen=True, gc=False):
    at: float  # Every time in a snapshot is Unix time, by the dispatcher's clock.
    output_tokens_per_s: float
    prompt_tokens_per_s: float
    running: int
    waiting: int
    cache_use: float
    first_token_p50_s: float | None
    first_token_p95_s: float | None
    gap_p50_s: float | None
    gap_p99_s: float | None


class Worker(msgspec.Struct, frozen=True):
    name: str
    role: str
    address: str
    state: str
    restarts: int
    requests: int = 0
    cache_use: float = 0.0
    busy: float = 0.0  # The worker spends this share of its time in steps.
    tokens_per_s: float = 0.0
    borrowed_cores: float = 0.0  # Its steps use so many cores of other workers, on average.
    offloaded_tokens_per_s: float = 0.0


class Link(msgspec.Struct, frozen=True):
    prefill: str
    decode: str
    bytes_per_s: float
    is_broken: bool


class Notice(msgspec.Struct, frozen=True):
    at: float
    worker: str
    state: str


class Snapshot(msgspec.Struct, frozen=True):
    now: float
    started_at: float
    name: str
    model: str
    transport: str
    pools: bool
    trouble: str | None  # This says why /ready gives 503.
    totals: dict[str, int]
    role_loads: dict[str, float]
    samples: list[Sample]
    routers: tuple[RouterEntry, ...]
    workers: list[Worker]
    links: list[Link]  # Only busy and broken links are listed.
    has_tenants: bool
    tenant: str | None  # The requests are this tenant's.
    requests: list[ListedRequest]
    notices: list[Notice]


@dataclass(frozen=True)
class _Reading:
    at: float
    counters: dict[tuple[str, ...], float]
    first_tokens: list[int]
    gaps: list[int]


class LiveView:
    def __init__(self, client: WorkerClient, metrics: Metrics) -> None:
        self._client, self._metrics, self._stats = client, metrics, metrics.stats
        self._registry = client.registry
        self._started_at = time.time()
        self._to_unix = self._started_at - time.monotonic()
        self._readings = deque([self._read()], maxlen=_QUANTILE_WINDOW_S + 1)
        self._samples: deque[Sample] = deque(maxlen=_HISTORY_S)
        self._states: dict[str, str] = {}
        self._notices: deque[Notice] = deque(maxlen=_MOST_NOTICES)
        # Each tenant has its latest requests by their ids, and each of those has its router.
        self._requests: defaultdict[str, dict[str, tuple[ListedRequest, str]]] = defaultdict(dict)

    def add(self, router: str, requests: Collection[ListedRequest]) -> None:
        for request in requests:
            self._requests[request.tenant][request.id] = request, router
        for tenant in {request.tenant for request in requests}:
            by_arrival = sorted(self._requests[tenant].items(), key=lambda e: e[1][0].stages[0][1])
            self._requests[tenant] = dict(by_arrival[-RECENT_REQUESTS:])

    def sample(self, routers: Collection[str]) -> None:
        """Is called once a second. The requests of any other router have ended with it."""
        for listed in self._requests.values():
            for request, router in list(listed.values()):
                if router not in routers and not request.ended_at:
                    ended = msgspec.structs.replace(request, outcome="error", ended_at=time.time())
                    listed[request.id] = ended, router
        stats, dispatcher, oldest = self._stats, self._client.dispatcher, self._readings[0]
        self._readings.append(self._read())
        at = self._readings[-1].at + self._to_unix
        self._samples.append(
            Sample(
                at=at,
                output_tokens_per_s=self._rate("", "output"),
                prompt_tokens_per_s=self._rate("", "prompt"),
                running=dispatcher.running,
                waiting=dispatcher.queued,
                cache_use=decode_cache_use(self._registry),
                first_token_p50_s=stats.first_token.quantile(0.5, oldest.first_tokens),
                first_token_p95_s=stats.first_token.quantile(0.95, oldest.first_tokens),
                gap_p50_s=stats.gap.quantile(0.5, oldest.gaps),
                gap_p99_s=stats.gap.quantile(0.99, oldest.gaps),
            )
        )
        states = {name: self._state(entry) for name, entry in self._registry.entries.items()}
        for name, state in (dict.fromkeys(self._states, "removed") | states).items():
            # A worker answers a moment after it has started.
            is_coming = state == "not answering" and self._states.get(name) != "ready"
            if state != self._states.get(name) and not is_coming:
                self._notices.append(Notice(at, name, state))
        self._states = states

    def snapshot(self, after: float, tenant: str | None) -> Snapshot:
        """Includes only the samples that are later than `after`."""
        has_tenants = self._client.dispatcher.tenants.has_tenants
        tenant = tenant if has_tenants else DEFAULT_TENANT
        settings, stats, registry = self._metrics.settings, self._stats, self._registry
        totals = stats.totals()
        down_links = self._client.link_health.down_links
        links = (
            Link(source, name, self._rate(name, "from", source), (source, name) in down_links)
            for name, worker in registry.workers.items()
            if worker.decodes
            for source in bytes_by_source(registry, name)
        )
        return Snapshot(
            now=time.monotonic() + self._to_unix,
            started_at=self._started_at,
            name=settings.cluster_name,
            model=settings.model.names[0],
            transport=settings.transport,
            pools=bool(settings.model.pooling),
            trouble=self._client.unready_reason(),
            totals={
                "finished": totals.outcomes["stop"] + totals.outcomes["length"],
                "failed": totals.outcomes["error"],
                "refused": sum(stats.refusals.values()),
                "resumed": sum(stats.resumes.values()),
                "prompt_tokens": totals.prompt_tokens,
                "cached_tokens": totals.cached_tokens,
                "role_switches": registry.role_switches,
            },
            role_loads=self._client.dispatcher.roles.loads,
            samples=[sample for sample in self._samples if sample.at > after],
            routers=self._metrics.cluster.routers,
            workers=[self._worker(entry) for entry in registry.entries.values()],
            links=[link for link in links if link.bytes_per_s or link.is_broken],
            has_tenants=has_tenants,
            tenant=tenant,
            requests=[request for request, _ in self._requests.get(tenant or "", {}).values()],
            notices=list(self._notices),
        )

    def _read(self) -> _Reading:
        stats, totals, registry = self._stats, self._stats.totals(), self._registry
        counters: dict[tuple[str, ...], float] = {
            ("", "output"): totals.generation_tokens,
            ("", "prompt"): totals.prompt_tokens,
        }
        for name, report in registry.alive.items():
            counts, decodes = report.counters, registry.workers[name].decodes
            counters[name, "busy"] = counts.step_s
            counters[name, "borrowed"] = counts.borrowed_core_s
            counters[name, "offloaded"] = counts.offloaded_tokens
            counters[name, "tokens"] = counts.decode_rows if decodes else counts.prefill_tokens
            for source, size in bytes_by_source(registry, name).items() if decodes else ():
                counters[name, "from", source] = size
        first_tokens, gaps = list(stats.first_token.counts), list(stats.gap.counts)
        return _Reading(time.monotonic(), counters, first_tokens, gaps)

    def _rate(self, *key: str) -> float:
        readings = [r for r in list(self._readings)[-_RATE_WINDOW_S - 1 :] if key in r.counters]
        if len(readings) < 2:
            return 0.0
        first, last = readings[0], readings[-1]
        # A restarted worker counts from 0.
        return max(last.counters[key] - first.counters[key], 0) / (last.at - first.at)

    def _state(self, entry: WorkerEntry) -> str:
        if entry.engine_id in self._client.dispatcher.roles.leaving:
            return "changing role"
        if entry.engine_id in self._client.dispatcher.closed:
            return "draining"
        if entry.state == "serving":
            return "ready" if entry.engine_id in self._registry.alive else "not answering"
        has_served = entry.starts > 1 or self._states.get(entry.engine_id, "starting") != "starting"
        return "restarting" if entry.state == "starting" and has_served else entry.state

    def _worker(self, entry: WorkerEntry) -> Worker:
        name = entry.engine_id
        worker = Worker(name, entry.role, str(entry.address), self._state(entry), entry.restarts)
        if not (report := self._registry.alive.get(name)):
            return worker
        return msgspec.structs.replace(
            worker,
            requests=self._registry.workers[name].requests,
            cache_use=report.blocks_held / report.capacity.blocks,
            busy=min(self._rate(name, "busy"), 1.0),
            tokens_per_s=self._rate(name, "tokens"),
            borrowed_cores=self._rate(name, "borrowed"),
            offloaded_tokens_per_s=self._rate(name, "offloaded"),
        )
