"""Puts together the worker of a pooling model. It has no cache, and hands nothing off."""

import functools

from engine.config import WorkerSettings
from engine.protocol.messages import Prefill
from engine.runner.pooling_runner import PoolingRunner
from engine.scheduling.core import EngineCore
from engine.worker.rank import BaseRank
from engine.worker.worker import Worker
from prefill.policy import PoolingPolicy


def start_pooling_rank(settings: WorkerSettings) -> Worker:
    engine = settings.engine
    rank = BaseRank(settings, functools.partial(PoolingRunner, engine), accepted=Prefill)
    policy = PoolingPolicy(engine)
    return Worker(
        rank, EngineCore(settings, rank.epoch, engine.capacity.blocks, rank.counters, policy)
    )
