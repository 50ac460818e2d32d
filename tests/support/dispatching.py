"""A real dispatcher, whose workers only note what they are sent."""

from collections import Counter

from engine.protocol.address import Address
from engine.protocol.messages import (
    CacheChanges,
    Cancel,
    Capacity,
    Counters,
    Decode,
    Report,
    ResumeRecord,
    SamplingParams,
    Token,
)
from router.config import WorkerEntry
from router.dispatch.actions import Interrupted, Send
from router.dispatch.dispatcher import Dispatcher
from router.routing.registry import WorkerRegistry


class Cluster:
    """It has one worker of each role. A choice's id is its request's name and a number."""

    def __init__(
        self, rows=64, blocks=10_000, max_queued=1024, prefills_at_once=True, slots=0, **options
    ):
        roles = {"p": "prefill", "d": "decode"}
        entries = [WorkerEntry(name, role, Address(name, 1)) for name, role in roles.items()]
        self.dispatcher = Dispatcher(WorkerRegistry(entries), max_queued, 60, **options)
        empty = CacheChanges(b"", is_whole=True)
        for name, seqs in (("p", 16), ("d", rows)):
            capacity = Capacity(blocks, 16, seqs)
            report = Report("epoch", capacity, Counters(), cache=empty, adapter_slots=("",) * slots)
            self.dispatcher.report(name, report)
        self._prefills_at_once = prefills_at_once
        self.decoding, self.preempted = {}, []

    @property
    def rows(self):
        return Counter(name.partition("/")[0] for name in self.decoding)

    def queue(self, name, size=20, n=1, prompts=1, now=0, **fields):
        record = ResumeRecord((1,) * size, SamplingParams(400), **fields)
        self.dispatcher.require_capacity(record.tenant, now)
        ids = [f"{name}/{index}" for index in range(prompts * n)]
        self.dispatcher.submit_prompts([(ids[at : at + n], record) for at in range(0, len(ids), n)])

    def send(self, name, **shape):
        """Returns whether the request was placed at once."""
        self.queue(name, **shape)
        self.settle()
        return name in self.rows

    def end(self, choice):
        self.dispatcher.cancel(choice)
        self.settle()

    def step(self, tokens=1):
        """Each running choice gains so many tokens."""
        for name, key in list(self.decoding.items()):
            done = len(self.dispatcher._requests.by_id[name].output)
            for position in range(done, done + tokens):
                self.dispatcher.token("d", Token(key, position, 5))
        self.dispatcher.review()
        self.settle()

    def settle(self):
        while actions := self.dispatcher.poll():
            for action in actions:
                match action:
                    case Send("d", Decode(key, record)):
                        self.decoding[key.request_id] = key
                        if self._prefills_at_once:
                            self.dispatcher.token("d", Token(key, len(record.output_ids), 5))
                    case Send("d", Cancel(key)):
                        del self.decoding[key.request_id]
                    case Interrupted(name, "fair_share" | "priority"):
                        self.preempted.append(name)
