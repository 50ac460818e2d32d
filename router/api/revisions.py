"""The application that a router has built from each revision of its settings.

A new request goes to the latest. An older one lasts until its own requests have ended, so a change
of settings, even of the model, ends no request and closes no connection.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from starlette.types import ASGIApp, Receive, Scope, Send

from router.config import ServedModel
from router.frontend.input_processor import InputProcessor


@dataclass(eq=False)
class Revision:
    app: ASGIApp
    processors: list[InputProcessor]
    requests: int = 0


class Revisions:
    def __init__(self) -> None:
        self._live: tuple[Revision, ...] = ()  # The latest comes last. Threads may read it.

    @property
    def model_versions(self) -> tuple[int, ...]:
        return tuple(sorted({processor.served.version for processor in self._processors()}))

    def find(self, model: ServedModel) -> InputProcessor | None:
        """Loading a tokenizer is slow, so the latest revision passes its own on to the next."""
        latest = self._live[-1].processors if self._live else []
        return next((processor for processor in latest if processor.served == model), None)

    def add(self, revision: Revision) -> None:
        self._live += (revision,)
        self._drop_unused()

    def close(self) -> None:
        for processor in self._processors():
            processor.close()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        revision = self._live[-1]
        revision.requests += 1
        try:
            await revision.app(scope, receive, send)
        finally:
            revision.requests -= 1
            if len(self._live) > 1:
                self._drop_unused()

    def _drop_unused(self) -> None:
        before, (*older, latest) = set(self._processors()), self._live
        self._live = (*(revision for revision in older if revision.requests), latest)
        for processor in before.difference(self._processors()):
            processor.close()

    def _processors(self) -> Iterator[InputProcessor]:
        return (processor for revision in self._live for processor in revision.processors)
