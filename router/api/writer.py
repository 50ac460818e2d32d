"""Writes a generation's reply, streamed or whole, and accounts for the memory that it takes."""

import asyncio
from collections.abc import AsyncGenerator

from router.api.dialect import ReplyEncoder
from router.api.exchange import Exchange
from router.errors import ApiError
from router.frontend.event_reader import DeltaSink
from router.frontend.generation import Generation
from router.frontend.output_processor import OutputDelta
from router.memory import MemoryBudget

_Deltas = AsyncGenerator[OutputDelta, None]

_BACKLOG_BYTES = 1 << 20  # This covers the tokens that wait for a client, and the socket's buffer.
_CHOICES_PER_TURN = 256


class ReplyWriter:
    __slots__ = (
        "_chunks",
        "_encoder",
        "_exchange",
        "_generation",
        "_holds_backlog",
        "_spare_bytes",
    )

    def __init__(self, exchange: Exchange, generation: Generation, encoder: ReplyEncoder) -> None:
        self._exchange, self._generation, self._encoder = exchange, generation, encoder
        self._chunks = exchange.chunks
        self._spare_bytes = 0  # So much has been reserved for the reply, and not used yet.
        self._holds_backlog = False

    def reserve(self, memory: MemoryBudget) -> None:
        """Refuses a reply that could not be held, and reserves as much as is certain to come."""
        request, records = self._generation.request, self._generation.prepared.records
        scored = sum(len(record.prompt_ids) for record in records if record.scores_prompt)
        asked = certain = 0
        if not request.stream:
            most = request.n * sum(record.params.max_tokens for record in records)
            least = request.n * len(records) * request.sampling.min_tokens
            certain = most if request.sampling.ignore_eos else least
            # Without `max_tokens`, the answers seldom fill the context, so they are let start.
            asked = certain if request.max_tokens is None else most
        token_bytes = self._encoder.token_bytes
        advice = "Stream it, or ask for fewer choices, tokens or log-probabilities."
        memory.require_fits((scored + asked) * token_bytes, "The reply", advice)
        self._spare_bytes = (scored + certain) * token_bytes
        held_bytes = self._generation.held_bytes + self._encoder.held_bytes
        self._exchange.hold(held_bytes + self._spare_bytes)

    def hold_backlog(self) -> None:
        """The client has stopped reading."""
        if not self._holds_backlog:
            self._holds_backlog = True
            self._exchange.hold_or_end(_BACKLOG_BYTES)

    @property
    def sink(self) -> DeltaSink:
        """Nearly all deltas go here. `write` gets the others, since they may have to wait."""
        return self._stream_at_once if self._generation.request.stream else self._keep_at_once

    async def write(self, deltas: _Deltas) -> None:
        await (self._write_stream if self._generation.request.stream else self._write_whole)(deltas)

    def _keep_at_once(self, delta: OutputDelta) -> bool:
        self._use(self._encoder.add(delta))
        return True

    def _stream_at_once(self, delta: OutputDelta) -> bool:
        if not self._chunks.has_room():
            return False
        for piece in self._encode(delta):
            self._chunks.add(piece)
        return True

    async def _write_whole(self, deltas: _Deltas) -> None:
        async for delta in deltas:
            if delta.token.position == 0:
                await self._add_prompt(delta)
            self._use(self._encoder.add(delta))
        await self._exchange.write_json(self._encoder.whole())

    async def _write_stream(self, deltas: _Deltas) -> None:
        exchange, encoder = self._exchange, self._encoder
        # The headers wait for the first token, so that an early failure gets a real status.
        exchange.keep_alive()
        try:
            delta, count = await anext(deltas), 0
        except ApiError as error:
            if not exchange.has_replied:
                raise
            exchange.log_error(error)
            return await exchange.write(encoder.stream_start() + encoder.stream_end(error), True)
        await exchange.begin_stream()
        pieces = [encoder.stream_start()]
        try:
            while True:
                if is_first := delta.token.position == 0:
                    await self._add_prompt(delta)
                pieces += self._encode(delta)
                if self._generation.is_over:
                    break
                if is_first:  # It may repeat the whole prompt.
                    await exchange.write_pieces(pieces)
                elif pieces:
                    await exchange.write(b"".join(pieces))
                pieces, count = [], count + 1
                # A backlog's deltas come without a wait, so the writer has to pause itself.
                if not is_first or count % _CHOICES_PER_TURN == 0:
                    await asyncio.sleep(0)
                delta = await anext(deltas)
            pieces.append(encoder.stream_end(None))
        except ApiError as error:
            exchange.log_error(error)
            pieces.append(encoder.stream_end(error))
        await deltas.aclose()  # A slow reader must not keep the workers busy.
        await exchange.write_pieces(pieces, is_last=True)

    def _encode(self, delta: OutputDelta) -> list[bytes]:
        if self._encoder.keeps_streamed_reply:
            self._use(len(delta.text) + self._encoder.token_bytes)
        return self._encoder.stream_delta(delta)

    async def _add_prompt(self, first: OutputDelta) -> None:
        for size_bytes in self._encoder.add_prompt(first):
            self._use(size_bytes)
            await asyncio.sleep(0)

    def _use(self, size_bytes: int) -> None:
        if size_bytes > self._spare_bytes:
            self._exchange.hold(size_bytes - self._spare_bytes)
        self._spare_bytes = max(self._spare_bytes - size_bytes, 0)
