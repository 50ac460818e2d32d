"""The real router in a thread of this process, in front of stand-in workers."""

import contextlib
import random
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

from benchmarks.stand_in import StandIns
from engine.models.hf_config import GenerationDefaults
from engine.models.tokenizer import read_tokenizer
from engine.protocol.address import Address
from router.config import RouterConfig, RouterSettings, ServedModel
from router.server import Router
from tests.support.clusters import free_ports
from tests.support.models import VOCAB, byte_tokenizer


@contextlib.contextmanager
def stand_in_router(folder, collector=None, **config):
    """Yields the router's address, and the workers. The context has 128k tokens."""
    base, switch_interval_s = free_ports(), sys.getswitchinterval()
    byte_tokenizer().save_pretrained(folder)
    address, script = Address("127.0.0.1", base), random.Random(0).choices(range(VOCAB), k=999)
    with contextlib.closing(StandIns(base + 1, script)) as workers:
        model = ("m",), VOCAB, 1 << 17, GenerationDefaults(), read_tokenizer(folder)
        config = RouterConfig(host=address.host, port=address.port, drain_timeout_s=0, **config)
        # The workers answer only while a test serves them, so their silence means nothing.
        options = {"silence_timeout_s": 3600, "collector": collector}
        settings = RouterSettings(config, (ServedModel(*model),), **options)
        router = workers.router = Router(settings, workers.entries)
        serving = threading.Thread(target=router.serve)
        serving.start()
        try:
            workers.pass_canary()
            assert router.ready.wait(60)
            yield address, workers
        finally:
            router.stop()
            serving.join()
            sys.setswitchinterval(switch_interval_s)


def answered(served, work):
    """Runs `work` while the workers answer every request."""
    _, workers = served
    with ThreadPoolExecutor() as pool:
        result = pool.submit(work)
        while not result.done():
            workers.serve(1)
            running = workers.running.items()
            workers.step([s for s, (order, at) in running if at < order.record.params.max_tokens])
    workers.serve_until(lambda: not workers.running)
    return result.result()
