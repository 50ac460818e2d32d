import random
from types import SimpleNamespace

from engine.protocol.messages import AttemptId, Counters, Poll, SamplingParams
from engine.scheduling.output import Row, SchedulerOutput
from kvtransfer.handoff.protocol import Fingerprint
from prefill.core import PrefillCore
from tests.simulator.shape import Shape


def test_the_router_hears_of_each_step_once_but_not_of_the_cold_first():
    settings, reports = Shape(random.Random(0)).settings("p", "prefill"), []
    process = SimpleNamespace(settings=settings, epoch="e", counters=Counters(), scrub=None)
    process.send = lambda peer, report: reports.append(report)
    role = PrefillCore(process, Fingerprint.of(settings, "stand-in", "hash"))
    for tokens, elapsed_s in [(1, 0.25), (3, 0.125)]:
        row = Row(AttemptId("a"), 0, [0] * tokens, (), True, SamplingParams(1), 0)
        role.timed(SchedulerOutput((row,)), elapsed_s)
    for now in (0, 1):
        role.take(b"router", Poll(), now)
    assert [report.prefill_steps for report in reports] == [[(3, 0.125)], []]
    assert role.counters.step_s == 0.375
