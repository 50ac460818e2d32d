"""Times a real KV transfer over each link, for `cluster doctor`."""

import asyncio
import secrets
import time

import msgspec

from engine.protocol.messages import ResumeRecord, SamplingParams
from router.config import LinkTime
from router.errors import ApiError
from router.workers.client import WorkerClient

_TOKENS = 513  # The prompt ends one token past a full block, so prefill recomputes only that token.
_TIMEOUT_S = 60
_TIMED_OUT = f"a request did not finish in {_TIMEOUT_S} s"


async def time_links(client: WorkerClient, max_model_len: int) -> list[LinkTime]:
    entries = client.registry.entries.values()
    if client.registry.final_role == "prefill":
        return [await _time_worker(client, entry.engine_id) for entry in entries]
    return [
        await _time_link(client, prefill.engine_id, decode.engine_id, max_model_len)
        for prefill in entries
        for decode in entries
        if (prefill.role, decode.role) == ("prefill", "decode")
        if prefill.generation == decode.generation
    ]


async def _time_worker(client: WorkerClient, name: str) -> LinkTime:
    """A pooling model has no links, so each of its workers gets a request of its own."""
    started = time.monotonic()
    try:
        async with asyncio.timeout(_TIMEOUT_S):
            await client.run_pinned(client.link_health.canary, [name])
    except (ApiError, TimeoutError) as error:
        return LinkTime(name, "", failure=str(error) or _TIMED_OUT)
    return LinkTime(name, "", elapsed_s=time.monotonic() - started)


async def _time_link(
    client: WorkerClient, prefill: str, decode: str, max_model_len: int
) -> LinkTime:
    """The prompt is first put in prefill's cache, so that the time is mostly the transfer's."""
    if absent := [name for name in (prefill, decode) if name not in client.registry.alive]:
        return LinkTime(prefill, decode, failure=f"{absent[0]} does not answer")
    pool_tokens = min(client.registry.alive[name].capacity.tokens for name in (prefill, decode))
    tokens = max(1, min(_TOKENS, pool_tokens - 2, max_model_len - 2))
    record = ResumeRecord((0,) * tokens, SamplingParams(1), cache_salt=secrets.token_hex(8))
    try:
        async with asyncio.timeout(_TIMEOUT_S):
            await client.run_pinned(record, [prefill])
            started = time.monotonic()
            two_tokens = msgspec.structs.replace(record, params=SamplingParams(2))
            await client.run_pinned(two_tokens, [prefill, decode])
    except ApiError as error:
        return LinkTime(prefill, decode, failure=str(error))
    except TimeoutError:
        return LinkTime(prefill, decode, failure=_TIMED_OUT)
    return LinkTime(prefill, decode, tokens, time.monotonic() - started)
