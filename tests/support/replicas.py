"""Replicas whose ranks divide the experts, with every rank as a thread of this process."""

import asyncio
import contextlib
import random
import tempfile
import threading
from concurrent.futures import FIRST_EXCEPTION, Future, wait

from msgspec.structs import replace

from decode.graphs import GraphRunner
from engine.config import Replica, Shard, TransferSettings, WorkerSettings
from engine.models.divided_experts import divide_experts
from engine.protocol.address import Address
from engine.protocol.messages import AttemptId, Capacity, Counters, SamplingParams
from engine.runner.model_runner import ModelRunner
from engine.scheduling.output import Row, SchedulerOutput, scratch_row
from router.config import WorkerEntry
from tests.support.clusters import free_ports
from tests.support.engine_client import DirectClient, generate
from tests.support.models import engine_settings
from tests.support.ranks import serving


def divided(engine, groups, tp_size, rendezvous_file, eplb=None, leaders=()):
    """Returns the settings of each of a replica's ranks, group by group."""
    redundant = eplb.num_redundant_experts if eplb else 0
    model = divide_experts(engine.model, groups * tp_size, redundant)
    return [
        replace(
            engine,
            model=model,
            shard=Shard(rank, tp_size, str(rendezvous_file)),
            replica=Replica(group, groups, leaders, divides_experts=True, eplb=eplb),
        )
        for group in range(groups)
        for rank in range(tp_size)
    ]


class Deployment:
    """A prefill and a decode replica, each as its ranks' workers, behind a dispatcher."""

    def __init__(self, workers, loop):
        self.prefill, self.decode = (
            [each for each in workers if each.settings.role == role]
            for role in ("prefill", "decode")
        )
        self._firsts, self._loop = [each.settings for each in workers if each.core], loop
        loop.run(asyncio.wait_for(self._connect(), 60))

    def generate(self, prompts, count):
        async def ask():
            return await asyncio.gather(*(generate(self._client, p, count) for p in prompts))

        return self._loop.run(asyncio.wait_for(ask(), 120))

    async def _connect(self):
        firsts = self._firsts
        entries = tuple(WorkerEntry(s.engine_id, s.role, s.address, replica=s.role) for s in firsts)
        self._client = client = DirectClient(entries, elastic=False)
        self._connections = asyncio.create_task(client.run())
        await client.open()
        while not all(client.link_health.is_checked(entry.engine_id) for entry in entries):
            await asyncio.sleep(0.02)
        assert not client.link_health.failures()


def counters(replica):
    """Returns each attention group's counters."""
    return [worker.counters for worker in replica if worker.core]


@contextlib.contextmanager
def deployed(folder, scratch, prefill, decode, eplb=None, **options):
    """`prefill` and `decode` are each a DP size and a TP size."""
    base, settings = free_ports(), []
    for role, (groups, tp_size), peer, block_size, first_port in (
        ("prefill", prefill, decode, 16, base),
        ("decode", decode, prefill, 8, base + 50),
    ):
        own = {"capture_sizes": (1, 4, 16)} if role == "decode" else {"speculative_tokens": 0}
        engine = engine_settings(folder, Capacity(64, block_size, 4), **options | own)
        leaders = tuple(Address("127.0.0.1", first_port + 10 * group) for group in range(groups))
        transfer = TransferSettings(peer[0], peer_ranks=peer[1])
        for each in divided(engine, groups, tp_size, scratch / role, eplb, leaders):
            name, leader = f"{role}-{each.replica.group}", leaders[each.replica.group]
            address = leader.shifted(each.shard.rank)
            settings.append(WorkerSettings(name, role, address, each, transfer))
    with serving(settings) as workers, asyncio.Runner() as loop:
        yield Deployment(workers, loop)


def _on_ranks(call, *arguments):
    """The threads are daemons, since one rank's error may leave the others waiting for good."""

    def run(result, *own):
        try:
            result.set_result(call(*own))
        except Exception as error:
            result.set_exception(error)

    results = [Future() for _ in arguments[0]]
    for each in zip(results, *arguments, strict=True):
        threading.Thread(target=run, args=each, daemon=True).start()
    wait(results, 120, FIRST_EXCEPTION)
    ended, _ = wait(results, 10)
    for result in ended:
        result.result()
    return [result.result(0) for result in results]


class SteppedReplica:
    """A replica's runners and graphs, stepped by hand. Each group has at most one step's rows."""

    def __init__(self, engine, groups, tp_size=1, eplb=None, prepare=None, backend=None):
        """`prepare` is given each runner before it captures. `backend` makes a rank's backend."""

        def start(settings):
            runner = ModelRunner(settings, backend and backend())
            if prepare:
                prepare(runner)
            return runner, GraphRunner(runner, settings.capture_sizes, Counters())

        with tempfile.TemporaryDirectory() as scratch:
            settings = divided(engine, groups, tp_size, f"{scratch}/rendezvous", eplb)
            self.runners, self._graphs = zip(*_on_ranks(start, settings), strict=True)
        self.experts = [runner.loaded.experts for runner in self.runners]
        self.groups, self._block_size = groups, engine.capacity.block_size

    def step(self, *rows_by_group):
        """Returns each group's logits. A group with no rows takes a dummy step."""
        outputs = [
            SchedulerOutput.of(rows or [scratch_row()], self._block_size).with_input(
                is_dummy=not rows
            )
            for rows in rows_by_group
        ]
        sizes = [output.size for output in outputs]

        def run(runner, graphs):
            output = outputs[runner.settings.replica.group].with_input(sizes=sizes)
            graphs.start(output)()
            return runner.model.logits[: sum(output.model_input.sample_counts)].clone()

        logits = _on_ranks(run, self.runners, self._graphs)
        return logits[:: len(logits) // len(outputs)]

    @property
    def placements(self):
        """Returns each layer's placement, on which all ranks must agree."""
        first, *others = ([layer.placement for layer in each.layers] for each in self.experts)
        assert all(other == first for other in others)
        return first


def row(token_ids, start=0, request_row=1, samples=0):
    """Returns a part of a request, which has eight blocks of its own. One token is a decode row."""
    blocks, is_prefill = range(8 * request_row - 7, 8 * request_row + 1), len(token_ids) > 1
    fields = (start, token_ids, tuple(blocks), is_prefill, SamplingParams(1), samples, request_row)
    return Row(AttemptId(str(request_row)), *fields, window_blocks=tuple(blocks))


def reshuffle(current, loads, ranks):
    """Is a policy that moves nearly every expert, and changes which ones have copies."""
    chance = random.Random(str(current))
    placement = [
        *range(len(loads)),
        *chance.choices(range(len(loads)), k=len(current) - len(loads)),
    ]
    chance.shuffle(placement)
    return tuple(placement)
