"""The engine core's own duties. The simulator covers it with connectors and faults."""

import random

from engine.protocol.messages import (
    AttemptId,
    Counters,
    Poll,
    Prefill,
    ResumeRecord,
    SamplingParams,
)
from engine.scheduling.core import EngineCore
from engine.scheduling.events import Received, RunStep, StepEnded
from engine.scheduling.output import StepResult
from prefill.policy import PrefillPolicy
from tests.simulator.shape import Shape


def test_the_router_hears_of_each_step_once_but_not_of_the_cold_first():
    settings = Shape(random.Random(0)).settings("p", "prefill")
    core = EngineCore(settings, "epoch", 100, Counters(), PrefillPolicy(settings.engine))
    poll = Received(b"router", Poll())
    core.step([poll], 0)
    for tokens, elapsed_s in [(1, 0.25), (3, 0.125)]:
        record = ResumeRecord((7,) * tokens, SamplingParams(1), cache_salt=str(tokens))
        actions = core.step([Received(b"router", Prefill(AttemptId("a"), record, False))], 0)
        [output] = [action.output for action in actions if isinstance(action, RunStep)]
        core.step([StepEnded(output, StepResult([0]), elapsed_s)], 0)
    reports = [core.step([poll], now)[0].message for now in (0, 1)]
    assert [report.prefill_steps for report in reports] == [[(3, 0.125)], []]
    assert core.counters.step_s == 0.375
    assert reports[0].capacity.blocks == 100
