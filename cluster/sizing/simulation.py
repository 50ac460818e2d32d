"""Replays one workload, with the real dispatcher in front of simulated workers."""

import functools
import itertools
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import msgspec

from cluster.bench.figures import has_missed, measure
from cluster.bench.results import Figures, Record, Settings
from cluster.bench.workloads import Request
from cluster.sizing.blocks import block_hashes
from cluster.sizing.costs import Costs
from cluster.sizing.hardware import Clock, Device
from cluster.sizing.worker import Attempt, Worker
from engine.config import Slo
from engine.protocol.address import Address
from engine.protocol.messages import (
    Cancel,
    Decode,
    Message,
    Prefill,
    ResumeRecord,
    Returned,
    Role,
    SamplingParams,
    Token,
    Tokens,
)
from engine.scheduling.kv.block_pool import block_key
from router.config import RoleLimits, RoutingSettings, ScalingLimits, WorkerEntry
from router.dispatch.actions import Failed, Placed, Send
from router.dispatch.dispatcher import Dispatcher
from router.routing.registry import WorkerRegistry
from router.routing.request import RoutingRequest

_REPORT_S = 0.25
# If an average prompt has more blocks than this, larger blocks are simulated, to save time.
_MOST_BLOCKS = 48
_SWITCH_S = 3.0  # A worker that changes its role serves nothing for this long.


@dataclass(frozen=True)
class Layout:
    prefill: int
    decode: int
    # Each worker, prefill first, names the device that it shares and that device's number of cores
    # or GPUs. If this is empty, each worker has hardware of its own.
    devices: tuple[tuple[str, float], ...] = ()

    def __str__(self) -> str:
        return f"{self.prefill}P{self.decode}D" if self.prefill else f"{self.decode} colocated"

    def units(self, costs: Costs) -> float:
        return self.prefill * costs.prefill.units + self.decode * costs.decode.units


class Elasticity(msgspec.Struct, frozen=True):
    """What moves in a simulated cluster, other than the prompts that the dispatcher offloads."""

    slo: Slo = Slo()
    switches_roles: bool = False
    lends_cores: bool = False  # Then all workers are on one host.
    autoscale: ScalingLimits | None = None  # Each new worker gets hardware of its own.


@dataclass(frozen=True)
class Outcome:
    layout: Layout
    figures: Figures
    is_whole: bool  # It is False if the replay was stopped because too many requests had missed.
    busiest_share: float  # The busiest worker computed this share of the prefilled tokens.
    most_live: int  # At most this many requests were live at once.
    cache_blocks: int  # The workers that prefill have this many blocks together.
    block_size: int
    offloaded_share: float = 0.0  # Decode workers took this share of the prefilled tokens.
    role_switches: int = 0
    # Each is a time, and the number of workers from then on. Those that start count too.
    sizes: tuple[tuple[float, int], ...] = ()
    duration_s: float = 0.0

    @property
    def worker_s(self) -> float:
        spans = itertools.pairwise([*self.sizes, (self.duration_s, 0)])
        return sum(count * (end_s - start_s) for (start_s, count), (end_s, _) in spans)


class Simulation:
    def __init__(
        self,
        costs: Costs,
        routing: RoutingSettings,
        layout: Layout,
        requests: Sequence[Request],
        limits: Settings,
        elasticity: Elasticity = Elasticity(),
    ) -> None:
        """The requests must fit `costs.longest_tokens`."""
        self._costs, self._layout, self._requests, self._limits = costs, layout, requests, limits
        self._block_size = _block_size(costs, requests)
        self._clock, self._elasticity = Clock(), elasticity
        self._workers = self._make_workers()  # A worker that changes its role gets a new name.
        self._registry = WorkerRegistry(map(_entry, self._workers.values()))
        self._dispatcher = Dispatcher(self._registry, len(requests), 0, routing, self._keys)
        if elasticity.switches_roles:
            self._dispatcher.roles.limits = RoleLimits(layout.prefill)
        self._dispatcher.autoscaler.limits = elasticity.autoscale
        self._sizes = [(0.0, len(self._workers))]
        for name, worker in self._workers.items():
            self._dispatcher.report(name, worker.report(is_first=True))
        self._live: dict[str, _LiveRequest] = {}
        self._records: list[Record] = []
        self._missed = self._most_live = self._role_switches = 0
        self._is_polling = False

    def run(self, max_misses: int | None = None) -> Outcome:
        for index, request in enumerate(self._requests):
            due_s = request.arrival_s + self._costs.intake.at(request.prompt_tokens)
            self._clock.at(due_s, functools.partial(self._arrive, index, request))
        if self._elasticity.autoscale:
            self._poll()
        while (max_misses is None or self._missed <= max_misses) and self._clock.advance():
            self._act()
        caching = [*self._workers.values()][: self._layout.prefill or None]
        counters = [worker.counters for worker in self._workers.values()]
        prefilled = [each.prefill_tokens for each in counters]
        return Outcome(
            self._layout,
            measure(self._records, self._limits),
            is_whole=len(self._records) == len(self._requests),
            busiest_share=max(prefilled) / sum(prefilled),
            most_live=self._most_live,
            cache_blocks=sum(worker.capacity.blocks for worker in caching),
            block_size=self._block_size,
            offloaded_share=sum(each.offloaded_tokens for each in counters) / sum(prefilled),
            role_switches=self._role_switches,
            sizes=tuple(self._sizes),
            duration_s=self._records[-1].end_s,
        )

    def on_tokens(self, worker: Worker, tokens: list[Token], times_s: Sequence[float]) -> None:
        self._dispatcher.tokens(worker.name, Tokens(tokens, worker.pool.changes()))
        for token in tokens[len(times_s) - 1 :: len(times_s)]:
            live = self._live.get(token.key.request_id)
            if live and token.position == len(live.times_s) + len(times_s) - 1:
                if not live.times_s:
                    live.cached_tokens = token.cached_tokens
                live.times_s += times_s
                if token.finish_reason:
                    worker.end(token.key)
                    self._end(token.key.request_id)
            if not worker.decodes and not (live and live.is_handed_off):
                worker.end(token.key)

    def on_returned(self, worker: Worker, returned: Returned) -> None:
        self._dispatcher.returned(worker.name, returned)

    def on_prefilled(self, worker: Worker, attempt: Attempt, first: Token) -> None:
        decode = self._workers[self._live[first.key.request_id].route[-1]]
        if not (receiving := decode.running.get(first.key)):
            return

        def land() -> None:
            worker.end(first.key)
            if first.key in decode.running:
                decode.join(first)

        # Frames leave while later ones are computed.
        transfer = self._costs.transfer
        sent_at = attempt.admitted_at + transfer.at(attempt.prefill_end - receiving.cached)
        self._clock.at(max(sent_at, self._clock.now + transfer.fixed_s), land)

    def _make_workers(self) -> dict[str, Worker]:
        layout, costs, workers = self._layout, self._costs, {}
        devices: dict[str, Device] = {}
        for index in range(layout.prefill + layout.decode):
            decodes, name = index >= layout.prefill, str(index)
            own_units = (costs.decode if decodes else costs.prefill).units
            device_name, units = layout.devices[index] if layout.devices else (name, own_units)
            if self._elasticity.lends_cores:
                device_name, units = "host", layout.units(costs)
            device = devices.setdefault(device_name, Device(self._clock, units))
            workers[name] = self._make_worker(name, decodes, device)
        return workers

    def _make_worker(self, name: str, decodes: bool, device: Device) -> Worker:
        slo, borrows_cores = self._elasticity.slo, self._elasticity.lends_cores
        return Worker(
            name,
            decodes,
            self._costs,
            self._block_size,
            self._clock,
            device,
            self,
            slo,
            borrows_cores,
        )

    def _switch_roles(self, names: Sequence[str]) -> None:
        old = [self._workers[name] for name in names]
        self._replace(names, [(not each.decodes, each.device) for each in old], _SWITCH_S)
        self._role_switches += len(names)

    def _scale(self, target: Mapping[Role, int], start_s: float) -> None:
        leaving, new = list[str](), list[tuple[bool, Device]]()
        for role, count in target.items():
            replicas, decodes = self._registry.replicas(role), role == "decode"
            units = (self._costs.decode if decodes else self._costs.prefill).units
            leaving += [name for (name,) in replicas[count:]]
            new += [(decodes, Device(self._clock, units)) for _ in range(len(replicas), count)]
        self._replace(leaving, new, start_s)
        self._sizes.append((self._clock.now, len(self._registry.entries)))
        if self._elasticity.switches_roles:
            self._dispatcher.roles.limits = RoleLimits(target["prefill"])

    def _replace(
        self, leaving: Sequence[str], new: Sequence[tuple[bool, Device]], start_s: float
    ) -> None:
        """Each of `new` says whether a worker decodes, and where. It serves after `start_s`."""
        first = len(self._workers)
        added = [self._make_worker(str(first + index), *each) for index, each in enumerate(new)]
        self._workers |= {worker.name: worker for worker in added}
        staying = [entry for name, entry in self._registry.entries.items() if name not in leaving]
        self._registry.replace([*staying, *map(_entry, added)])
        self._dispatcher.review()

        def start() -> None:
            for worker in added:
                self._dispatcher.report(worker.name, worker.report(is_first=True))

        self._clock.at(self._clock.now + start_s, start)

    def _arrive(self, index: int, request: Request) -> None:
        reuses_prefixes = self._costs.reuses_prefixes
        hashes = block_hashes(request, index, self._block_size) if reuses_prefixes else []
        self._live[str(index)] = _LiveRequest(request, hashes)
        self._most_live = max(self._most_live, len(self._live))
        record = ResumeRecord((0,) * request.prompt_tokens, SamplingParams(request.output_tokens))
        self._dispatcher.submit([str(index)], record)
        if not self._is_polling:
            self._poll()

    def _keys(self, request: RoutingRequest, block_size: int) -> list[int]:
        hashes = self._live[request.request_id].hashes
        return list(map(block_key, hashes[: (request.tokens - 1) // block_size]))

    def _poll(self) -> None:
        for name in list(self._registry.alive):
            self._dispatcher.report(name, self._workers[name].report())
        scaling, is_over = self._elasticity.autoscale, len(self._records) == len(self._requests)
        if self._elasticity.switches_roles or scaling:
            self._dispatcher.review_roles(self._clock.now)
            decision = self._dispatcher.autoscaler.decision
            if names := self._dispatcher.roles.switching:
                self._switch_roles(names)
            elif scaling and decision and decision.target != decision.current and not is_over:
                self._scale(decision.target, scaling.start_s)
        # A cluster that autoscales also changes while it is idle.
        self._is_polling = not is_over if scaling else bool(self._live)
        if self._is_polling:
            self._clock.at(self._clock.now + _REPORT_S, self._poll)

    def _act(self) -> None:
        while actions := self._dispatcher.poll(self._clock.now):
            for action in [action for action in actions if type(action) is not Token]:
                match action:
                    case Send(name, message):
                        self._deliver(self._workers[name], message)
                    case Placed(request_id, route):
                        self._live[request_id].route = route
                    case Failed(request_id, error):
                        self._end(request_id, f"HTTP {error.status}")

    def _deliver(self, worker: Worker, message: Message) -> None:
        if isinstance(message, Cancel):
            return worker.end(message.key)
        assert isinstance(message, Prefill | Decode)
        remote_kv = message.hand_off if isinstance(message, Prefill) else bool(message.source)
        record, hashes = message.record, self._live[message.key.request_id].hashes
        tokens = len(record.prompt_ids) + len(record.output_ids)
        handoff_s = message.handoff_s if isinstance(message, Decode) else None
        worker.add(Attempt(message.key, record, hashes, remote_kv, tokens, tokens, handoff_s))

    def _end(self, request_id: str, error: str | None = None) -> None:
        live = self._live.pop(request_id)
        request = live.request
        record = Record(
            arrival_s=request.arrival_s,
            sent_s=request.arrival_s,
            end_s=self._clock.now,
            measures=request.measures,
            prompt_tokens=request.prompt_tokens,
            asked_tokens=request.output_tokens,
            output_tokens=len(live.times_s),
            cached_tokens=live.cached_tokens,
            token_times_s=live.times_s,
            error=error,
        )
        self._records.append(record)
        self._missed += has_missed(record, self._limits)


class _LiveRequest:
    def __init__(self, request: Request, hashes: list[bytes]) -> None:
        self.request, self.hashes = request, hashes
        self.route: tuple[str, ...] = ()
        self.times_s: list[float] = []
        self.cached_tokens = 0

    @property
    def is_handed_off(self) -> bool:
        return len(self.route) == 2


def _entry(worker: Worker) -> WorkerEntry:
    role: Role = "decode" if worker.decodes else "prefill"
    return WorkerEntry(worker.name, role, Address(worker.name, 1))


def _block_size(costs: Costs, requests: Sequence[Request]) -> int:
    """Returns the block size to simulate, at which the longest request still fits."""
    size = costs.prefill.block_size
    mean = statistics.mean(request.prompt_tokens for request in requests)
    longest = max(request.prompt_tokens + request.output_tokens for request in requests)

    def fits(block_size: int) -> bool:
        roles = costs.prefill, costs.decode
        return all(role.capacity(block_size).tokens >= longest for role in roles)

    while mean / size > _MOST_BLOCKS and size < requests[0].block_tokens and fits(2 * size):
        size *= 2
    while not fits(size):  # The two roles may have different block sizes.
        size -= 1
    return size
