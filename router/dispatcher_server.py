"""The dispatcher's process, which decides for all routers. Any thread may call its methods."""

import asyncio
from concurrent.futures import Future

from engine.protocol.address import Address
from router.config import ClusterView, DispatcherView, LinkTime, RouterSettings
from router.process import EventLoop
from router.session.service import SessionService
from router.workers.link_timing import time_links


class DispatcherServer:
    def __init__(self, settings: RouterSettings, address: Address) -> None:
        """With port 0, it listens on any free port."""
        self._settings, self._loop = settings, EventLoop()
        self._service = SessionService(settings, address)
        self.address = self._service.listener.address
        self._stopping: Future[None] = Future()

    def serve(self) -> None:
        """Returns after `stop`. The routers keep the requests that were running."""
        self._loop.run(self._serve())

    def stop(self) -> None:
        if not self._stopping.done():
            self._stopping.set_result(None)

    def update(self, cluster: ClusterView) -> DispatcherView:
        """Takes the list of workers. An answer shows that the event loop runs."""
        return self._loop.call(lambda: self._service.update(cluster))

    def reconfigure(self, settings: RouterSettings) -> None:
        self._loop.call(lambda: self._service.reconfigure(settings))
        self._settings = settings

    def time_links(self) -> list[LinkTime]:
        """Times a transfer over each link."""
        max_model_len = min(model.max_model_len for model in self._settings.models)
        return self._loop.wait_for(time_links(self._service.workers, max_model_len))

    async def _serve(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            serving = tasks.create_task(self._service.run())
            await asyncio.wrap_future(self._stopping)
            serving.cancel()
