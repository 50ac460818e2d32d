"""The order of a measurement: meet the servers, warm them up, and let them take turns."""

import asyncio
import secrets
from collections.abc import Iterator, Sequence

from cluster.bench.output.progress import Progress
from cluster.bench.results import Result, Run
from cluster.bench.servers.client import Client, open_session
from cluster.bench.servers.stream import Failure
from cluster.bench.servers.targets import Target
from cluster.bench.sweep import Search, allowed_misses
from cluster.bench.turn import Turn
from cluster.bench.workloads import Workload, cut_to_fit
from cluster.cli import display
from engine.errors import ConfigError

# OpenMP threads spin for 200 ms after their last work, on cores that the next server may share.
_HANDOVER_S = 0.25


class Session:
    """Adds to `result` as it goes, so that an interruption loses only the running turn."""

    def __init__(self, result: Result, progress: Progress) -> None:
        self._result = result
        self._settings = result.settings
        self._progress = progress
        self._clients: list[Client] = []
        # The salt ignores the seed, or a second measurement would find its prompts in a cache.
        self._salt = secrets.token_hex()

    async def run(
        self, targets: Sequence[Target], model: str | None, workloads: Sequence[Workload]
    ) -> None:
        async with open_session() as http:
            self._clients = [Client(http, target, self._settings) for target in targets]
            self._result.servers = [client.info for client in self._clients]
            for client in self._clients:
                await client.find_model(model)
            workloads = [self._fit(workload) for workload in workloads]
            for client in self._clients:
                self._progress.begin(f"warming up {client.info.label}")
                await client.warm_up(workloads[0].requests[0])
                await self._settle(client)
            for workload in workloads:
                if self._settings.sweep and workload.rate_per_s:
                    await self._sweep(workload, workload.rate_per_s)
                else:
                    for repetition in range(self._settings.repeat):
                        for client in self._in_turn(repetition):
                            await self._take_turn(client, workload, repetition)
                            await self._settle(client)
        self._result.complete = not any(server.lost for server in self._result.servers)

    def _fit(self, workload: Workload) -> Workload:
        """Cuts the requests to the smallest context, so that every server gets the same ones."""
        limits = [(s.max_model_len, s.label) for s in self._result.servers if s.max_model_len]
        if not limits:
            return workload
        limit, label = min(limits)
        sizes = [request.prompt_tokens + request.output_tokens for request in workload.requests]
        too_long = sum(size > limit for size in sizes)
        if too_long and workload.name != "trace":
            raise ConfigError(
                f"{workload.name} needs a context of {max(sizes)} tokens, and {label} has {limit}."
                " Lower --prompt-tokens or --output-tokens, or raise its max_model_len"
            )
        if too_long:
            self._warn(
                f"{too_long} of the trace's {len(sizes)} requests exceed the {limit} tokens of"
                f" {label}, and are cut to fit for every server. Lower --length-scale to avoid that"
            )
        return cut_to_fit(workload, limit)

    async def _sweep(self, workload: Workload, start_per_s: float) -> None:
        # Arrivals that fit in this time are one burst, and a higher rate would change nothing.
        burst_s = min(self._settings.ttft_s / 2, 1)
        ceiling_per_s = (len(workload.requests) - 1) / burst_s
        max_misses = allowed_misses(len(workload.requests))
        searches = {
            client: Search(start_per_s, ceiling_per_s, self._settings.repeat)
            for client in self._clients
        }
        try:
            rounds = 0
            while any(searches[client].rate_per_s for client in self._in_turn(0)):
                for client in self._in_turn(rounds):
                    search = searches[client]
                    if search.rate_per_s:
                        point = workload.at_rate(search.rate_per_s)
                        run = await self._take_turn(client, point, search.repetition, max_misses)
                        await self._settle(client)
                        if not client.info.lost:
                            search.record(run)
                rounds += 1
        finally:
            self._result.sweeps += [
                search.conclusion(client.info.label, workload.name)
                for client, search in searches.items()
            ]

    def _in_turn(self, rounds: int) -> Iterator[Client]:
        """Each round starts with another server."""
        first = rounds % len(self._clients)
        return (c for c in self._clients[first:] + self._clients[:first] if not c.info.lost)

    async def _take_turn(
        self, client: Client, workload: Workload, repetition: int, max_misses: int | None = None
    ) -> Run:
        salt = f"{self._salt} {workload.name} {workload.rate_per_s} {repetition}"
        self._progress.begin_turn(client.info.label, workload, repetition)
        turn = Turn(client, workload, self._settings, salt)
        run = await turn.run(repetition, max_misses, self._progress.update)
        self._result.runs.append(run)
        self._progress.end_turn(run)
        return run

    async def _settle(self, client: Client) -> None:
        label = client.info.label
        try:
            if not await client.wait_until_idle():
                self._warn(f"{label} stayed busy between turns. Does something else use it?")
        except Failure as failure:
            client.info.lost = str(failure)
        if len(self._clients) > 1:
            await asyncio.sleep(_HANDOVER_S)

    def _warn(self, warning: str) -> None:
        if warning not in self._result.warnings:
            self._result.warnings.append(warning)
            display.warn([warning])
