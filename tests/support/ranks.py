"""Real workers without Ray: every rank is a thread of this process."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

from decode.__main__ import start_rank as start_decode
from engine.config import Shard, TransferSettings, TransportSettings, WorkerSettings
from engine.protocol.address import Address
from engine.protocol.messages import Capacity
from prefill.__main__ import start_rank as start_prefill
from tests.support.clusters import free_ports
from tests.support.drafters import with_method
from tests.support.models import engine_settings


def start_rank(settings, loaded=None):
    return {"prefill": start_prefill, "decode": start_decode}[settings.role](settings, loaded)


@contextlib.contextmanager
def serving(settings, loaded=None):
    """Starts a rank for each of the settings, and yields them in that order."""
    with ThreadPoolExecutor(len(settings)) as pool:
        ranks = list(pool.map(start_rank, settings, loaded or [None] * len(settings)))
    threads = [threading.Thread(target=rank.serve, daemon=True) for rank in ranks]
    for thread in threads:
        thread.start()
    try:
        yield ranks
    finally:
        for rank, thread in zip(ranks, threads, strict=True):
            rank.stop()
            thread.join(20)


@contextlib.contextmanager
def workers_of(
    folder,
    tp_sizes,
    scratch,
    loaded=None,
    kv_pool=None,
    drafter=None,
    transport="ipc",
    settings_of=engine_settings,
    **options,
):
    """A prefill and a decode worker, each as a list of ranks. They differ in block size.

    `loaded` has a model for each rank, prefill's first. `drafter` is a method, and any folder.
    """
    base, settings = free_ports(), []
    for index, (role, block_size) in enumerate([("prefill", 16), ("decode", 8)]):
        transfer = TransferSettings(
            1, transport=TransportSettings(transport), peer_ranks=tp_sizes[1 - index]
        )
        for rank in range(tp_sizes[index]):
            shard = Shard(rank, tp_sizes[index], str(scratch / role))
            own = {"shard": shard, "capture_sizes": (1, 4) if role == "decode" else ()}
            store = kv_pool if role == "prefill" else None
            own["uses_store"] = bool(store)
            engine = settings_of(folder, Capacity(64, block_size, 4), **own | options)
            if drafter:
                engine = with_method(engine, *drafter, tokens=3 if role == "decode" else 0)
            address = Address("127.0.0.1", base + 10 * index + rank)
            settings.append(WorkerSettings(role, role, address, engine, transfer, kv_pool=store))
    with serving(settings, loaded) as ranks:
        yield ranks[: tp_sizes[0]], ranks[tp_sizes[0] :]
