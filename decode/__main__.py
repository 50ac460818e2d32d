"""Puts a decode worker together. Run as a module, it is one rank as a plain process."""

from decode.graphs import GraphRunner
from decode.policy import DecodePolicy
from engine.config import WorkerSettings
from engine.protocol.messages import Decode
from engine.runner.model_runner import LoadedModel
from engine.runner.warm_up import reserve_pinned_memory
from engine.scheduling.core import EngineCore
from engine.worker.adapter_endpoint import attach_adapter_endpoint
from engine.worker.image_endpoint import attach_image_endpoint
from engine.worker.out_of_memory import advising_on_memory
from engine.worker.rank import Rank
from engine.worker.worker import Worker, run_as_process
from kvtransfer.handoff.connectors import ReceiveConnector
from kvtransfer.handoff.protocol import Bytes, ToReceiver
from kvtransfer.handoff.receive_endpoint import ReceiveEndpoint


def start_rank(settings: WorkerSettings, loaded: LoadedModel | None = None) -> Worker:
    """`loaded` is the model of a process that has had the other role."""
    rank = Rank(settings, loaded, accepted=Decode, replies=ToReceiver | Bytes, receives_kv=True)
    # The graphs come before the transport, since nothing else may touch the device in a capture.
    with advising_on_memory(settings, "captured its graphs", "list fewer cudagraph_capture_sizes"):
        graphs = GraphRunner(rank.runner, settings.engine.capture_sizes, rank.counters)
    rank.start_step = graphs.start
    with advising_on_memory(settings, "made its buffers for KV transfers"):
        rank.attach(handoff := ReceiveEndpoint(rank))
    attach_adapter_endpoint(rank)
    attach_image_endpoint(rank)
    reserve_pinned_memory(settings.engine, rank.runner.runtime)
    if settings.engine.shard.rank:
        return Worker(rank)

    policy, blocks = DecodePolicy(settings.engine), rank.runner.capacity.blocks
    core = EngineCore(settings, rank.epoch, blocks, rank.counters, policy, len(graphs))
    core.add_connector(ReceiveConnector(core, handoff.fingerprint))
    return Worker(rank, core)


if __name__ == "__main__":
    run_as_process(start_rank)
