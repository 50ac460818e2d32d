"""A decode worker's scheduler and its model, stepped by hand without sockets or threads."""

from collections import deque

import torch
from msgspec.structs import replace

from decode.graphs import GraphRunner
from decode.policy import DecodePolicy
from engine.lora.files import read_adapter
from engine.protocol.messages import AttemptId, Counters, ResumeRecord, Returned, SamplingParams
from engine.runner.model_runner import ModelRunner
from engine.sampling.grammar import Grammars
from engine.scheduling.events import ImageEncoded
from engine.scheduling.kv.block_pool import BlockPool
from engine.scheduling.output import Row, SchedulerOutput
from engine.scheduling.scheduler import Scheduler
from tests.support.models import tokenizer_source


def logits_at(settings, token_ids, ends):
    """Feeds the tokens in chunks, and returns the logits at each chunk's end."""
    runner, logits, blocks = ModelRunner(settings), [], tuple(range(16, 0, -1))
    ring = runner.settings.window_blocks(settings.capacity.blocks)
    window_blocks = [1 + index % ring for index in range(16)] if ring else ()
    runner.cache.fill(float("nan"))
    for start, end in zip([0, *ends], ends, strict=False):
        row = Row(AttemptId(""), start, token_ids[start:end], blocks, True, SamplingParams(1), 0, 1)
        row = replace(row, window_blocks=window_blocks)
        output = SchedulerOutput.of([row], settings.capacity.block_size)
        batch = runner.inputs.batch(runner.fill(output))
        logits.append(runner.model.forward(batch, runner.cache.layers, lambda _: None).clone())
    return torch.cat(logits)


class Stepper:
    def __init__(self, settings, backend=None):
        self.runner = ModelRunner(settings, backend)
        self.runner.cache.fill(float("nan"))
        if self.runner.tower:
            self.runner.tower.start(lambda: None)
        self.counters = Counters()
        self.graphs = GraphRunner(self.runner, settings.capture_sizes, self.counters)
        poison, policy = self.runner.cache.poison, DecodePolicy(settings)
        self.pool = BlockPool(settings.capacity.blocks, poison)
        self.scheduler = Scheduler(settings, self.pool, self.counters, policy, poison)
        self.grammars = Grammars(tokenizer_source())
        self.tokens = []  # Of the last `generate`, in full.
        self.drafts = []  # Each is a sequence's tokens, and what its drafter's model proposed then.
        self._depth = 2 if settings.async_scheduling else 1

    def generate(self, requests, adapters=None, images=None, **sampling):
        """`requests` are (prompt, max_tokens). Preempted ones resume when another has ended.

        `adapters` has each request's adapter, or None for the base. `images` has its images.
        """
        outputs, self.tokens = [[] for _ in requests], [[] for _ in requests]
        queued, live, plans, attempt = list(range(len(requests))), 0, deque(), 0
        has_capacity = True
        while queued or live or plans:
            while queued and (has_capacity or not live):
                index, attempt, live = queued.pop(0), attempt + 1, live + 1
                prompt, max_tokens = requests[index]
                params = SamplingParams(max_tokens, **sampling)
                record = ResumeRecord(
                    tuple(prompt),
                    params,
                    tuple(outputs[index]),
                    adapter=adapters and adapters[index],
                    images=images[index] if images else (),
                )
                sequence = self.scheduler.add(AttemptId(str(index), attempt), record, False)
                if params.grammar:
                    sequence.use_grammar(self.grammars.matcher(params.grammar, record.output_ids))
            has_capacity = False
            self.scheduler.admit()
            self._load_adapters()
            self._encode_images()
            while len(plans) < self._depth and (plan := self.scheduler.schedule()):
                plans.append((plan, self.graphs.start(plan)))
            if plans:
                self._record(*plans.popleft())
            for news in self.scheduler.drain():
                index = int(news.key.request_id)
                if isinstance(news, Returned):
                    assert news.cause == "preempted", news
                    queued.append(index)
                    live -= 1
                else:
                    assert news.position == len(outputs[index])
                    outputs[index].append(news.token_id)
                    self.tokens[index].append(news)
                    if news.finish_reason:
                        live, has_capacity = live - 1, True
        assert self.pool.held == 0 and not any(each.pool.held for each in self.scheduler.kv.groups)
        return outputs

    def _load_adapters(self):
        slots = self.runner.loaded.lora
        for load in self.scheduler.adapters.take_loads():
            slots.write(load.slot, slots.shard(read_adapter(load.adapter, slots.targets)))
            self.scheduler.adapters.end_load(load, has_failed=False)

    def _encode_images(self):
        if op := self.scheduler.images.take_encode(self.scheduler.awaits_connector):
            self.scheduler.images.end_encode(ImageEncoded(self.runner.tower.encode(op.image), 0.0))

    def _record(self, plan, pending):
        self.scheduler.record(result := pending())
        for row, draft in zip(plan.rows, result.drafts, strict=False):
            if draft.token_ids and (sequence := self.scheduler.running.get(row.key)):
                self.drafts.append((sequence.tokens.copy(), draft))
