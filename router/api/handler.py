"""The life of a request that generates text, in any dialect."""

import asyncio
import contextlib
import functools
from collections.abc import Sequence
from typing import Any

from msgspec.structs import replace
from starlette.requests import Request
from starlette.types import Receive, Scope, Send

from router.api.dialect import Dialect, ReplyEncoder, ToolLoop
from router.api.exchange import Exchange
from router.api.writer import ReplyWriter
from router.executor import Checkpoint
from router.frontend.generation import Generation, Services
from router.frontend.image_step import AfterImages, after_images
from router.frontend.input_processor import InputProcessor
from router.images.loader import LoadedImage
from router.monitor.timer import RequestTimer

_Ready = tuple[InputProcessor, Generation, ReplyEncoder]


class GenerateHandler:
    """The ASGI application of one dialect's route."""

    def __init__(self, dialect: Dialect[Any], services: Services) -> None:
        self._dialect, self._services = dialect, services

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        services = self._services
        exchange = Exchange(Request(scope, receive), send, services)
        # In a task of its own, a token wakes the request without passing through the middleware.
        await asyncio.create_task(self._serve(exchange))

    async def _serve(self, exchange: Exchange) -> None:
        services = self._services
        with contextlib.ExitStack() as admission:
            admission.enter_context(services.stats.counting_refusals(exchange.tenant))
            admission.enter_context(
                services.traces.recording_refusals(
                    exchange.caller, exchange.request_id, exchange.tenant
                )
            )
            async with exchange.open():
                await exchange.read_body()
                timer = RequestTimer(services.stats, exchange.request_id, exchange.tenant)
                await services.dispatcher.require_room(exchange.tenant)
                job = functools.partial(self._prepare, exchange)
                ready: _Ready | ToolLoop = await exchange.work_on_body(job)
                if not isinstance(ready, tuple):
                    admission.close()
                    return await ready.serve()  # It takes these steps for each of its generations.
                processor, generation, encoder = ready

                # 3. The request gets the memory for its reply.
                writer = ReplyWriter(exchange, generation, encoder)
                writer.reserve(services.memory)

                # 4. The dispatcher admits it, and sends each choice to workers.
                async with generation.submit(services, processor) as events:
                    admission.close()
                    running = generation.run(
                        services, events, timer, writer.hold_backlog, writer.sink
                    )
                    async with contextlib.aclosing(running) as deltas:
                        # 5. Their tokens come back as deltas, and the dialect makes its reply.
                        await writer.write(deltas)

    def _prepare(
        self, exchange: Exchange, data: bytes, checkpoint: Checkpoint
    ) -> _Ready | ToolLoop | AfterImages[_Ready]:
        """Runs off the event loop. A request that is ready no longer keeps the prompt's text."""
        # 1. The dialect converts its body to the internal request.
        body = self._dialect.parse(data, exchange.tenant)
        if tool_loop := self._dialect.tool_loop(body, exchange, self._services):
            return tool_loop
        request = replace(self._dialect.to_request(body), tenant=exchange.tenant)
        models = self._services.models
        processor, adapter = models.choose_with_adapter(request.model)

        def finish(images: Sequence[LoadedImage], checkpoint: Checkpoint) -> _Ready:
            pools = models.pool_tokens(processor)
            prepared = processor.prepare(request, pools, checkpoint, adapter, images)
            generation = Generation(exchange.request_id, request, prepared, exchange.caller)
            return processor, generation, self._dialect.encoder(body, generation)

        # 2. Images are loaded, the chat is rendered and tokenized, and every limit is checked.
        must_fit = request.truncate_prompt_tokens is None
        wanted = processor.wanted_images(request.prompt, must_fit, adapter)
        return after_images(wanted, finish, checkpoint)
