"""Puts a decode worker together. Run as a module, it is one rank as a plain process."""

from decode.graphs import GraphRunner
from decode.policy import DecodePolicy
from engine.config import WorkerSettings
from engine.protocol.messages import Decode
from engine.runner.model_runner import LoadedModel
from engine.scheduling.core import EngineCore
from engine.worker.rank import Rank
from engine.worker.worker import Worker, run_as_process
from kvtransfer.handoff.connectors import ReceiveConnector
from kvtransfer.handoff.protocol import Bytes, ToReceiver
from kvtransfer.handoff.receive_endpoint import ReceiveEndpoint


def start_rank(settings: WorkerSettings, loaded: LoadedModel | None = None) -> Worker:
    """`loaded` is the model of a process that has had the other role."""
    rank = Rank(settings, loaded, accepted=Decode, replies=ToReceiver | Bytes, receives_kv=True)
    # The graphs come before the transport, since nothing else may touch the device in a capture.
    graphs = GraphRunner(rank.runner, settings.engine.capture_sizes, rank.counters)
    rank.start_step = graphs.start
    rank.attach(handoff := ReceiveEndpoint(rank))
    if settings.engine.shard.rank:
        return Worker(rank)

    policy, blocks = DecodePolicy(settings.engine), rank.runner.capacity.blocks
    core = EngineCore(settings, rank.epoch, blocks, rank.counters, policy, len(graphs))
    core.add_connector(ReceiveConnector(core, handoff.fingerprint))
    return Worker(rank, core)


if __name__ == "__main__":
    run_as_process(start_rank)
