"""The life of a request that generates text, in any dialect."""

import asyncio
import contextlib
from typing import Any

from starlette.requests import Request
from starlette.types import Receive, Scope, Send

from router.api.dialect import Dialect
from router.api.parsing import BodyReader
from router.api.writer import ReplyWriter
from router.frontend.generation import Generation, Services
from router.monitor.timer import RequestTimer


class GenerateHandler:
    """The ASGI application of one dialect's route."""

    def __init__(self, dialect: Dialect[Any], services: Services, bodies: BodyReader) -> None:
        self._dialect, self._services, self._bodies = dialect, services, bodies

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # In a task of its own, a token wakes the request without passing through the middleware.
        await asyncio.create_task(self._serve(Request(scope, receive), send))

    async def _serve(self, http: Request, send: Send) -> None:
        """An ApiError that is raised before the reply has begun becomes the reply."""
        dialect, services, metrics = self._dialect, self._services, self._services.metrics
        request_id, writer = http.scope["request_id"], ReplyWriter(http, send)

        # 1. The dialect converts its body to the internal request.
        with metrics.counting_refusals():
            body, request = await self._bodies.read(http, dialect.parse)
        timer = RequestTimer(metrics, request_id)

        async with writer.until_hang_up():
            # 2. The chat is rendered, the prompts are tokenized, and every limit is checked.
            with metrics.counting_refusals():
                prepared = await services.input_processor.prepare(request)

            # 3. The dispatcher sends each choice to workers, whose tokens come back as deltas.
            generation = Generation(request_id, request, prepared)
            async with contextlib.aclosing(generation.run(services, timer)) as deltas:
                # 4. The dialect converts the deltas to its reply.
                encoder = dialect.encoder(body, generation)
                if request.stream:
                    await writer.write_stream(generation, deltas, encoder)
                else:
                    await writer.write_whole(generation, deltas, encoder)
