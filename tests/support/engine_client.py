"""Puts the real dispatcher in front of workers that a test has started."""

import asyncio
import contextlib

from engine.models.hf_config import GenerationDefaults
from engine.protocol.messages import ResumeRecord, SamplingParams, Token
from router.config import ClusterView, RouterConfig, RouterSettings, ServedModel, WorkerEntry
from router.dispatch.actions import Failed, Send, request_id_of
from router.workers.client import WorkerClient


class DirectClient(WorkerClient):
    """Its requests need no router, and always take the handoff."""

    def __init__(self, workers, **settings):
        config = RouterConfig(local_prefill_steps=0, failover_timeout_s=0)
        model = ServedModel(("m",), 300, 512, GenerationDefaults(), "")
        super().__init__(RouterSettings(config, (model,), **settings), self._sort)
        self.readers = {}
        self.update(ClusterView(list(workers)))

    def _sort(self, actions):
        for action in actions:
            if isinstance(action, Send) or request_id_of(action) not in self.readers:
                yield action
            else:
                self.readers[request_id_of(action)].put_nowait(action)


@contextlib.asynccontextmanager
async def connected_client(prefill, decode):
    """Takes the two workers' addresses. At the end, neither may hold anything."""
    workers = (
        WorkerEntry("prefill-0", "prefill", prefill),
        WorkerEntry("decode-0", "decode", decode),
    )
    client = DirectClient(workers)
    async with asyncio.timeout(120), asyncio.TaskGroup() as tasks:
        connections = tasks.create_task(client.run())
        await client.open()
        yield client
        # After a failed handoff, the link gets a canary.
        while (
            client.dispatcher.running or client.dispatcher.queued or client.link_health.down_links
        ):
            await asyncio.sleep(0.02)
        await asyncio.sleep(0.6)
        reports = client.registry.alive.values()
        assert [(report.blocks_held, report.transfers_open) for report in reports] == [(0, 0)] * 2
        connections.cancel()


async def generate(client, prompt, count=8, adapter=None, images=()):
    tokens = []
    name = str(hash(tuple(prompt)))
    events = client.readers[name] = asyncio.Queue()
    client.dispatcher.submit(
        [name], ResumeRecord(tuple(prompt), SamplingParams(count), adapter=adapter, images=images)
    )
    try:
        client.act()
        while len(tokens) < count:
            match await events.get():
                case Token(token_id=token_id):
                    tokens.append(token_id)
                case Failed(error=error):
                    raise error
    finally:
        del client.readers[name]
        client.dispatcher.cancel(name)
        client.act()
    return tokens
