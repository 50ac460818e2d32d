"""A prefill worker's real engine core, with prompts for a decode worker that has frozen."""

import random

import pytest
from msgspec.structs import replace

from engine.config import TransferSettings
from engine.protocol.messages import (
    AttemptId,
    Capacity,
    Counters,
    Poll,
    Prefill,
    ResumeRecord,
    Returned,
    SamplingParams,
)
from engine.scheduling.core import EngineCore
from engine.scheduling.events import Received, RunStep, Send, StepEnded
from engine.scheduling.output import StepResult
from kvtransfer.handoff.connectors import SendConnector
from kvtransfer.handoff.protocol import Fingerprint
from kvtransfer.handoff.sender import STALL_S
from prefill.policy import PrefillPolicy
from tests.simulator.shape import Shape


class PrefillWorker:
    """It has four request rows, and blocks for 40 tokens. No decode worker ever asks it for KV."""

    def __init__(self):
        settings = Shape(random.Random(0)).settings("prefill", "prefill")
        engine = replace(settings.engine, capacity=Capacity(10, 4, 4))
        settings = replace(settings, engine=engine, transfer=TransferSettings(1))
        self.core = EngineCore(settings, "epoch", 10, Counters(), PrefillPolicy(engine))
        self.core.add_connector(SendConnector(self.core, Fingerprint.of(settings, "zmq", "xxh3")))
        self.core.step([Received(b"router", Poll())], 0)
        self.computed, self.returned = set(), set()

    def take(self, name, tokens, now):
        record = ResumeRecord((ord(name),) * tokens, SamplingParams(9))
        events = [Received(b"router", Prefill(AttemptId(name), record, True))]
        while events:
            actions, events = self.core.step(events, now), []
            for action in actions:
                match action:
                    case RunStep(output):
                        self.computed |= {row.key.request_id for row in output.rows}
                        events.append(StepEnded(output, StepResult([1] * len(output.rows)), 0.1))
                    case Send(message=Returned(key, "handoff")):
                        self.returned.add(key.request_id)


@pytest.mark.parametrize(
    ("stalled", "tokens", "returned"),
    [("ab", 16, "ab"), ("abc", 4, "abc"), ("ab", 4, "")],
    ids=["blocks run out", "rows run out", "there is room"],
)
def test_a_stalled_handoff_gives_way_only_when_the_worker_is_full(stalled, tokens, returned):
    worker = PrefillWorker()
    for name in stalled:
        worker.take(name, tokens, 0)
    worker.take("z", tokens, STALL_S)
    assert worker.computed == {*stalled, "z"}
    assert worker.returned == set(returned)


def test_a_full_worker_keeps_the_handoffs_that_have_not_stalled():
    worker = PrefillWorker()
    for name in "abcd":
        worker.take(name, 16, 0.9 * STALL_S * (name == "d"))
    assert worker.returned == set()
