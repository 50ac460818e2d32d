"""Timing a real KV transfer between two workers, for `cluster doctor`."""

import asyncio
import secrets
import time

import msgspec

from engine.protocol.messages import ResumeRecord, SamplingParams
from router.config import LinkTime
from router.errors import ApiError
from router.workers.client import EngineClient

_TOKENS = 513  # One past a whole block, so that prefill has only that one to compute again.
_TIMEOUT_S = 60


async def time_links(fleet: EngineClient, max_model_len: int) -> list[LinkTime]:
    entries = fleet.registry.entries.values()
    return [
        await _time_link(fleet, prefill.engine_id, decode.engine_id, max_model_len)
        for prefill in entries
        for decode in entries
        if (prefill.role, decode.role) == ("prefill", "decode")
    ]


async def _time_link(
    fleet: EngineClient, prefill: str, decode: str, max_model_len: int
) -> LinkTime:
    """The prompt is first put in prefill's cache, so that the time is mostly the transfer's."""
    if absent := [name for name in (prefill, decode) if name not in fleet.registry.alive]:
        return LinkTime(prefill, decode, failure=f"{absent[0]} does not answer")
    pools = [fleet.registry.alive[name].capacity.tokens for name in (prefill, decode)]
    tokens = max(1, min(_TOKENS, *(size - 2 for size in (*pools, max_model_len))))
    record = ResumeRecord((0,) * tokens, SamplingParams(1), cache_salt=secrets.token_hex(8))
    try:
        async with asyncio.timeout(_TIMEOUT_S):
            await fleet.complete(record, [prefill])
            started = time.monotonic()
            two_tokens = msgspec.structs.replace(record, params=SamplingParams(2))
            await fleet.complete(two_tokens, [prefill, decode])
    except (ApiError, TimeoutError) as error:
        return LinkTime(prefill, decode, failure=str(error) or f"no room or end in {_TIMEOUT_S} s")
    return LinkTime(prefill, decode, tokens, time.monotonic() - started)
