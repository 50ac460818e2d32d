"""Puts the router's real engine client in front of workers that a test has started."""

import asyncio
import contextlib

from engine.models.hf_config import GenerationDefaults
from engine.protocol.messages import ResumeRecord, SamplingParams, Token
from router.config import RouterConfig, RouterSettings, ServedModel, WorkerEntry
from router.dispatch.actions import Failed
from router.workers.client import EngineClient


@contextlib.asynccontextmanager
async def connected_client(prefill, decode):
    """Takes the two workers' addresses. At the end, neither may hold anything."""
    workers = (
        WorkerEntry("prefill-0", "prefill", prefill),
        WorkerEntry("decode-0", "decode", decode),
    )
    model = ("m",), 300, 512, GenerationDefaults(), ""
    always_hands_off = RouterConfig(local_prefill_steps=0, failover_timeout_s=0)
    client = EngineClient(RouterSettings(always_hands_off, (ServedModel(*model),)), workers=workers)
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


async def generate(client, prompt, count=8):
    tokens = []
    record = ResumeRecord(tuple(prompt), SamplingParams(count))
    with client.generate([([str(hash(tuple(prompt)))], record)]) as events:
        while len(tokens) < count:
            match await events.get():
                case Token(token_id=token_id):
                    tokens.append(token_id)
                case Failed(error=error):
                    raise error
    return tokens
