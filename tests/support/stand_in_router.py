"""Real routers and a real dispatcher in threads of this process, before stand-in workers."""

import contextlib
import random
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

from benchmarks.stand_in import StandIns
from engine.models.hf_config import GenerationDefaults
from engine.models.tokenizer import read_tokenizer
from engine.protocol.address import Address
from engine.protocol.messages import Prefill
from router.config import ClusterView, RouterConfig, RouterSettings, ServedModel
from router.dispatcher_server import DispatcherServer
from router.server import Router
from tests.support.clusters import free_ports
from tests.support.models import VOCAB, byte_tokenizer


class Served(StandIns):
    """The stand-in workers, with what is in front of them. The test is their supervisor."""

    def __init__(self, port, script):
        super().__init__(port, script)
        self.settings, self.dispatcher, self.routers = None, None, []
        self._threads, self._restarts = {}, -1
        self.prefilled = None  # This is the record of the latest prompt.
        self._prefilled_keys = set()

    def has_kv(self, order):
        """A prompt with large files reaches prefill later than its `Decode` reaches decode."""
        return not order.source or order.key in self._prefilled_keys

    def start_dispatcher(self, passes_canary=True):
        self.dispatcher = self._start(DispatcherServer(self.settings, Address("127.0.0.1", 0)))
        self._restarts += 1
        self.dispatcher.update(ClusterView(list(self.entries), dispatcher_restarts=self._restarts))
        for router in self.routers:
            router.update(self.dispatcher.address)
        if passes_canary:
            self.pass_canary()

    def start_router(self, settings=None):
        self.routers.append(router := self._start(Router(settings or self.settings)))
        self.serve_until(lambda: router.update(self.dispatcher.address).is_open)
        return router

    def reconfigure(self, settings):
        self.settings = settings
        for service in (self.dispatcher, *self.routers):
            service.reconfigure(settings)

    def stop(self, service):
        service.stop()
        self._threads.pop(service).join()
        if service in self.routers:
            self.routers.remove(service)

    def has_ended(self, service):
        return not self._threads[service].is_alive()

    def close(self):
        for service in reversed(list(self._threads)):
            self.stop(service)
        super().close()

    def _take(self, listener, message):
        if isinstance(message, Prefill):
            self.prefilled = message.record
            self._prefilled_keys.add(message.key)
        super()._take(listener, message)

    def _start(self, service):
        self._threads[service] = threading.Thread(target=service.serve)
        self._threads[service].start()
        return service


@contextlib.contextmanager
def stand_in_router(folder, collector=None, model=None, **config):
    """Yields the router's address, and the workers. The default model's context has 128k tokens."""
    base, switch_interval_s = free_ports(), sys.getswitchinterval()
    address, script = Address("127.0.0.1", base), random.Random(0).choices(range(VOCAB), k=999)
    if not model:
        byte_tokenizer().save_pretrained(folder)
        model = ServedModel(("m",), VOCAB, 1 << 17, GenerationDefaults(), read_tokenizer(folder))
    config = RouterConfig(host=address.host, port=address.port, drain_timeout_s=0, **config)
    try:
        with contextlib.closing(Served(base + 1, script)) as workers:
            # The workers answer only while a test serves them, so their silence means nothing.
            options = {"silence_timeout_s": 3600, "collector": collector}
            workers.settings = RouterSettings(config, (model,), **options)
            workers.start_dispatcher()
            workers.start_router()
            yield address, workers
    finally:
        sys.setswitchinterval(switch_interval_s)


def answered(served, work):
    """Runs `work` while the workers answer every request."""
    _, workers = served
    with ThreadPoolExecutor() as pool:
        result = pool.submit(work)
        while not result.done():
            workers.serve(1)
            running = [each for each in workers.running.items() if workers.has_kv(each[1][0])]
            workers.step([s for s, (order, at) in running if at < order.record.params.max_tokens])
    workers.serve_until(lambda: not workers.running)
    return result.result()
