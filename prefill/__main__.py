"""Puts a prefill worker together. Run as a module, it is one rank as a plain process."""

from engine.config import WorkerSettings
from engine.protocol.messages import Prefill
from engine.runner.model_runner import LoadedModel
from engine.runner.warm_up import reserve_pinned_memory
from engine.scheduling.core import EngineCore
from engine.worker.adapter_endpoint import attach_adapter_endpoint
from engine.worker.image_endpoint import attach_image_endpoint
from engine.worker.out_of_memory import advising_on_memory
from engine.worker.rank import Rank
from engine.worker.worker import Worker, run_as_process
from kvtransfer.handoff.connectors import SendConnector
from kvtransfer.handoff.protocol import Read, ToSender
from kvtransfer.handoff.send_endpoint import SendEndpoint
from kvtransfer.store.connector import StoreConnector
from kvtransfer.store.endpoint import StoreEndpoint
from prefill.policy import PrefillPolicy


def start_rank(settings: WorkerSettings, loaded: LoadedModel | None = None) -> Worker:
    """`loaded` is the model of a process that has had the other role."""
    if settings.engine.model.pooling:
        from prefill.pooling import start_pooling_rank  # transformers takes seconds to import.

        return start_pooling_rank(settings)
    rank = Rank(
        settings, loaded, accepted=Prefill | ToSender | Read, receives_kv=bool(settings.kv_pool)
    )
    with advising_on_memory(settings, "made its buffers for KV transfers"):
        rank.attach(handoff := SendEndpoint(rank))
        if store := StoreEndpoint(rank) if settings.kv_pool else None:
            rank.attach(store)
    attach_adapter_endpoint(rank)
    attach_image_endpoint(rank)
    reserve_pinned_memory(settings.engine, rank.runner.runtime)
    if settings.engine.shard.rank:
        return Worker(rank)

    policy, blocks = PrefillPolicy(settings.engine), rank.runner.capacity.blocks
    core = EngineCore(settings, rank.epoch, blocks, rank.counters, policy)
    core.add_connector(SendConnector(core, handoff.fingerprint))
    if store:
        core.add_connector(StoreConnector(core, store.started_connected))
    return Worker(rank, core)


if __name__ == "__main__":
    run_as_process(start_rank)
