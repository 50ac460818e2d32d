"""The life of a request to a pooling model, on any of its routes."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
from starlette.requests import Request
from starlette.types import Receive, Scope, Send

from router.api.exchange import Exchange
from router.api.json_pieces import encode_pieces
from router.api.parsing import Refused, parse_body
from router.api.pooling.job import PoolingJob
from router.errors import wrong_route
from router.executor import Checkpoint
from router.frontend.generation import Services
from router.frontend.pooling.processor import PoolingProcessor
from router.frontend.pooling.request import PoolingOptions, TokenizedInput
from router.monitor.timer import RequestTimer

BodyT = TypeVar("BodyT", bound=PoolingOptions)

_REFUSED: Refused = {
    "messages": (),
    "normalize": (),
    "padding": ("do_not_pad",),
    "embed_dtype": ("float32",),
    "endianness": ("native", "little"),
}
_VALUE_BYTES = 12  # A result is held up to three times, in float32.


class Outcome(NamedTuple):
    request_id: str
    model: str
    tokens: int
    results: np.ndarray  # Each input has a row.


class Plan(NamedTuple):
    """What a route makes of its body."""

    inputs: list[TokenizedInput]
    reply: Callable[[Outcome], Any]  # It runs off the event loop too.
    reply_bytes: int  # This covers the reply, and what `reply` keeps of the body.


class PoolingHandler(Generic[BodyT]):
    """The ASGI application of one route."""

    def __init__(
        self,
        body_type: type[BodyT],
        plan: Callable[[BodyT, PoolingProcessor, Checkpoint], Plan],
        services: Services,
    ) -> None:
        self._body_type, self._plan, self._services = body_type, plan, services

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        services = self._services
        exchange = Exchange(Request(scope, receive), send, services)
        request_id, tenant, caller = exchange.request_id, exchange.tenant, exchange.caller
        with contextlib.ExitStack() as admission:
            admission.enter_context(services.stats.counting_refusals(tenant))
            admission.enter_context(services.traces.recording_refusals(caller, request_id, tenant))
            async with exchange.open():
                await exchange.read_body()
                timer = RequestTimer(services.stats, request_id, tenant)
                await services.dispatcher.require_room(tenant)
                job, plan = await exchange.work_on_body(functools.partial(self._prepare, exchange))
                exchange.hold(job.held_bytes + _VALUE_BYTES * job.values + plan.reply_bytes)
                async with job.submit(services, caller) as events:
                    admission.close()
                    await job.run(services, events, timer, caller)

                def encode(checkpoint: Checkpoint) -> list[bytes]:
                    outcome = Outcome(request_id, job.served.names[0], job.tokens, job.results())
                    return encode_pieces(plan.reply(outcome))

                # Encoding a number costs about as much as tokenizing a byte does.
                await exchange.write_json(await services.executor.run(job.values, encode))

    def _prepare(
        self, exchange: Exchange, data: bytes, checkpoint: Checkpoint
    ) -> tuple[PoolingJob, Plan]:
        body = parse_body(data, self._body_type, _REFUSED)
        processor = self._services.models.choose(body.model)
        if not (pooling := processor.pooling):
            lack = "give embeddings or scores. Those need a cluster with `runner: pooling`"
            raise wrong_route(processor.served.names[0], lack)
        plan = self._plan(body, pooling, checkpoint)
        job = PoolingJob(exchange.request_id, pooling, plan.inputs, exchange.tenant, body.priority)
        return job, plan._replace(inputs=[])
