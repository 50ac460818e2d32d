"""One rank of a worker: its part of the model, its threads, and the operations that it carries out.

A rank decides nothing. Steps run on a thread of their own, so messages and frames keep moving
during a step, and a step never waits on the network. With a GPU, that thread only queues steps, and
two more wait for the device: one for steps' results, and one for copies.
"""

import functools
import secrets
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, Generic, Protocol, TypeVar

import psutil
import torch

from engine.backends.registry import backend_info
from engine.backends.runtime import Runtime
from engine.config import WorkerSettings
from engine.protocol.messages import Cancel, Counters, Poll
from engine.runner.model_runner import LoadedModel, ModelRunner, PendingResult
from engine.runner.recorded_steps import OnLayerCached
from engine.scheduling.events import Op, PoisonBlock, Received
from engine.scheduling.lockstep import Votes
from engine.scheduling.output import SchedulerOutput, StepResult
from engine.worker.cpu_yielding import CpuYielding
from engine.worker.loop_queue import LoopQueue
from engine.worker.messenger import Messenger
from engine.worker.out_of_memory import advising_on_memory
from engine.worker.rpc import RpcReply, RpcRequest
from engine.worker.serial_executor import SerialExecutor

T = TypeVar("T")

_IDLE_WAIT_MS = 250  # A deadline may be noticed this late.

# It is given an operation's result, on the loop's thread.
Reply = Callable[[Any], None]
Operations = dict[type[Op], Callable[[Any, Reply], None]]


def ignore(result: object) -> None:
    """Stands for a callback when nobody listens."""


class Endpoint:
    """Serves some of a rank's operations and messages. Each connector has one on every rank."""

    @property
    def operations(self) -> Operations:
        """Gives the handler of each operation. None may block."""
        return {}

    def intercept(self, received: Received) -> bool:
        """Takes a message that is meant for this endpoint, and returns whether it was."""
        return False

    def on_tick(self, now: float) -> None:
        """Comes once a second."""

    def close(self) -> None:
        """Stops whatever runs in the background."""


class Runner(Protocol):
    runtime: Runtime

    def start(self, output: SchedulerOutput, layer_cached: OnLayerCached, /) -> PendingResult: ...


RunnerT = TypeVar("RunnerT", bound=Runner)


class BaseRank(Generic[RunnerT]):
    """All that a rank has whatever its runner is. A pooling model needs no more."""

    def __init__(
        self,
        settings: WorkerSettings,
        load: Callable[[], RunnerT],
        accepted: Any,
        replies: Any = RpcReply,
    ) -> None:
        """Takes the unions of a role's messages: on the kv_port, and on links that it dials."""
        self.settings = settings
        self.epoch = secrets.token_hex(8)
        self.counters = Counters()
        self.loop_queue = LoopQueue()
        # It listens before the weights load, so that a port that is taken fails the start at once.
        accepted |= RpcRequest if settings.engine.shard.rank else Poll | Cancel | Votes
        self.messenger = Messenger(
            settings, self.epoch, self.counters, accepted, replies | RpcReply
        )
        self.messenger.wake_on(self.loop_queue.fileno())
        self.is_running = True
        self.operations: Operations = {}
        self._endpoints: list[Endpoint] = []
        self._tick_at = 0.0

        others = _thread_ids()
        torch.set_num_threads(settings.engine.threads)
        self._steps = SerialExecutor("step", self.loop_queue, may_wait=True)
        self.runner = _load(settings, load, self._steps)
        self._borrowed_s = self.runner.runtime.borrowed_core_s()  # That was in an earlier role.
        # A role may put something in the runner's place here, as decode does with its graphs.
        self.start_step: Callable[[SchedulerOutput, OnLayerCached], PendingResult]
        self.start_step = self.runner.start
        self.step_thread = _call_on(self._steps, threading.get_native_id)
        self.yielding = CpuYielding(_thread_ids() - others)
        self.runner.runtime.call_between_kernels(self.yielding.check)
        self._results = SerialExecutor("results", self.loop_queue, self.runner.runtime.is_async)
        self.copies = SerialExecutor("copies", self.loop_queue, self.runner.runtime.is_async)

    def attach(self, endpoint: Endpoint) -> None:
        self._endpoints.append(endpoint)
        self.operations |= endpoint.operations

    def receive(self, may_wait: bool = True) -> list[Received]:
        """Waits for something to happen, and returns the messages that no endpoint has taken."""
        messages = [
            received
            for received in self.messenger.receive(_IDLE_WAIT_MS if may_wait else 0)
            if not any(endpoint.intercept(received) for endpoint in self._endpoints)
        ]
        for call in self.loop_queue.take():
            call()
        if (now := time.monotonic()) >= self._tick_at:
            self._tick_at = now + 1
            self._update_counters()
            self.messenger.close_idle_links(now)
            for endpoint in self._endpoints:
                endpoint.on_tick(now)
        return messages

    def call(self, op: Op, reply: Reply | None) -> None:
        self.operations[type(op)](op, reply or ignore)

    def run_step(
        self,
        output: SchedulerOutput,
        watched_layers: frozenset[int],
        on_layer: Callable[[int], None],
        on_result: Callable[[StepResult], None],
    ) -> None:
        """Queues a step. The loop's thread hears of its watched layers, and then of its result."""

        def layer_cached(layer: int) -> None:
            if layer in watched_layers:
                # The device must have written the layer, or a frame could be packed too early.
                written = self.runner.runtime.record_event()
                self._results.submit(written, lambda _: on_layer(layer))
            self.yielding.check()  # Not every runtime makes calls between its kernels.

        self._steps.submit(
            lambda: self._results.submit(self.start_step(output, layer_cached), on_result)
        )

    def between_steps(self, work: Callable[[], None], then: Reply) -> None:
        """Queues work on the device that follows the steps so far, and precedes all later ones."""
        self._steps.submit(work, then)

    def stop(self) -> None:
        """May be called from any thread."""
        self.loop_queue.post(lambda: setattr(self, "is_running", False))

    def close(self) -> None:
        for executor in (self._steps, self._results, self.copies):
            executor.close()
        for endpoint in reversed(self._endpoints):
            endpoint.close()
        self.messenger.close()
        self.loop_queue.close()

    def _update_counters(self) -> None:
        self.counters.borrowed_core_s = self.runner.runtime.borrowed_core_s() - self._borrowed_s


class Rank(BaseRank[ModelRunner]):
    """A rank of a model that generates text."""

    def __init__(
        self,
        settings: WorkerSettings,
        loaded: LoadedModel | None,
        accepted: Any,
        replies: Any = RpcReply,
        *,
        receives_kv: bool,
    ) -> None:
        load = functools.partial(ModelRunner, settings.engine, loaded=loaded)
        super().__init__(settings, load, accepted, replies)
        self.operations[PoisonBlock] = self._poison
        if settings.engine.poison_free_blocks:
            self.runner.cache.fill(torch.nan)
        elif receives_kv:
            self.runner.cache.populate()

    def _update_counters(self) -> None:
        super()._update_counters()
        if experts := self.runner.loaded.experts:
            experts.report(self.counters)

    def _poison(self, op: PoisonBlock, reply: Reply) -> None:
        self.runner.cache.poison(op.block, op.group)


def _load(settings: WorkerSettings, load: Callable[[], RunnerT], steps: SerialExecutor) -> RunnerT:
    """A GPU warms up on the step thread, since each thread has its own cuBLAS and cuDNN state."""
    try:
        is_async = backend_info(settings.engine.backend).is_async
        with advising_on_memory(settings, "loaded"):
            return _call_on(steps, load) if is_async else load()
    except Exception:
        steps.close()
        raise


def _call_on(executor: SerialExecutor, call: Callable[[], T]) -> T:
    """Waits for the call, and raises its error on this thread."""
    outcome: Future[T] = Future()

    def run() -> None:
        try:
            outcome.set_result(call())
        except BaseException as error:
            outcome.set_exception(error)

    executor.submit(run)
    return outcome.result()


def _thread_ids() -> set[int]:
    """Returns the system's ids of this process's threads."""
    return {thread.id for thread in psutil.Process().threads()} if psutil.LINUX else set()
