"""Real workers without Ray: every rank is a thread of this process."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

from decode import follower as decode
from engine.config import Shard, TransferSettings, WorkerSettings
from engine.protocol.address import Address
from engine.protocol.messages import Capacity
from prefill import follower as prefill
from tests.support.clusters import free_ports
from tests.support.models import engine_settings


@contextlib.contextmanager
def workers_of(folder, tp_sizes, scratch, **options):
    """A prefill and a decode worker, each as a list of ranks. They differ in block size."""
    base, roles = free_ports(), {"prefill": prefill, "decode": decode}
    settings = []
    for index, (role, block_size) in enumerate([("prefill", 16), ("decode", 8)]):
        own = {"shard": Shard(0, tp_sizes[index]), "capture_sizes": (1, 4) * index}
        engine = engine_settings(folder, Capacity(64, block_size, 4), **own | options)
        transfer = TransferSettings(1, peer_ranks=tp_sizes[1 - index])
        first = WorkerSettings(
            role, role, Address("127.0.0.1", base + 10 * index), engine, transfer
        )
        settings += [first.for_rank(r, str(scratch / role)) for r in range(tp_sizes[index])]
    with ThreadPoolExecutor(len(settings)) as pool:
        ranks = list(pool.map(lambda each: roles[each.role].start_rank(each), settings))
    threads = [threading.Thread(target=rank.serve, daemon=True) for rank in ranks]
    for thread in threads:
        thread.start()
    try:
        yield ranks[: tp_sizes[0]], ranks[tp_sizes[0] :]
    finally:
        for rank, thread in zip(ranks, threads, strict=True):
            rank.stop()
            thread.join(20)
