"""A worker's sequences and their blocks. It plans each step by a policy, and records its result.

A step may be in flight while the next is planned. So a sequence that ends keeps its blocks until
every step that names it has been recorded, and every copy to or from them is done.

A row may end in a draft, and then gains a token for each draft token that equals the sample before
it. A step that is planned while a draft is in flight assumes that all of it is accepted. If it is
not, the later row is void: its samples are dropped, and its slots are written again.

A drafter with a model proposes each row's next draft at the end of a step, so nothing is planned
while such a step is in flight. It writes its own KV into blocks past the row's end.
"""

from collections import deque
from collections.abc import Iterable, Iterator
from typing import Protocol

from msgspec.structs import replace

from engine.config import IMAGE_CACHE_BYTES, EngineSettings
from engine.protocol.messages import AttemptId, Counters, Headroom, ResumeRecord, Returned, Token
from engine.scheduling.adapter_slots import AdapterSlots
from engine.scheduling.connector import KVConnector
from engine.scheduling.draft_planner import DraftPlanner
from engine.scheduling.image_features import ImageFeatureCache
from engine.scheduling.kv.block_pool import BlockPool, root_hash
from engine.scheduling.kv.cache_group import Poison
from engine.scheduling.kv.manager import KVCacheManager
from engine.scheduling.output import SCRATCH_ROW, Row, SchedulerOutput, StepResult, scratch_row
from engine.scheduling.policy import PendingPrompt, PrefillSpeed, prompt_order
from engine.scheduling.sequence import Sequence
from engine.scheduling.tenant_shares import TenantShares


class Policy(Protocol):
    """A role's way to fill a step: see prefill/policy.py and decode/policy.py."""

    decodes: bool  # Whether a sequence goes on here after its first token.

    @property
    def draft_planner(self) -> DraftPlanner | None:
        """Is None unless the drafter has a model."""

    def admit(self, scheduler: "Scheduler") -> None:
        """Gives blocks to the waiting sequences that need them before any step."""

    def choose(self, scheduler: "Scheduler") -> list[tuple[Sequence, int]]:
        """Returns the next step's sequences, each with its number of tokens before any draft."""

    def forget(self, key: AttemptId) -> None:
        """Drops whatever it keeps for an attempt that has ended."""

    def on_step_timed(self, output: SchedulerOutput, elapsed_s: float) -> None:
        """Hears how long a step took."""

    def headroom(self, scheduler: "Scheduler") -> Headroom:
        """Returns what the dispatcher is told of the room for offloaded prompts."""


class Scheduler:
    def __init__(
        self,
        settings: EngineSettings,
        pool: BlockPool,
        counters: Counters,
        policy: Policy,
        poison: Poison | None = None,
    ) -> None:
        """`poison` serves the pools of windowed and recurrent layers, as `pool`'s own serves it."""
        self.kv = KVCacheManager(settings, pool, poison)
        self.pool, self.counters, self.policy = pool, counters, policy
        self.capacity = replace(settings.capacity, blocks=pool.size)
        lora = settings.model.lora
        self.adapters = AdapterSlots(lora.slots if lora else 0, settings.shard.ranks)
        self.images = ImageFeatureCache(IMAGE_CACHE_BYTES, counters)
        self.connectors: list[KVConnector] = []
        self.waiting: dict[AttemptId, Sequence] = {}
        self.running: dict[AttemptId, Sequence] = {}  # The oldest comes first.
        self.other_rows = 0  # In lockstep, the busiest other group has about so many in a step.
        self._settings = settings
        self._can_cache_prefixes = settings.can_cache_prefixes
        self._free_rows = list(range(self.capacity.max_num_seqs, SCRATCH_ROW, -1))
        self._leaving: set[Sequence] = set()
        self._in_flight: deque[list[tuple[Sequence, Row]]] = deque()
        self._outputs: list[Token | Returned] = []
        self._draft_planner = policy.draft_planner
        self._last_step_drafts = False
        self._last_tokens_left = 0  # See `prompt_order`.
        self._shares = TenantShares(settings.max_num_batched_tokens)
        self._speed = PrefillSpeed(settings.slo.ttft)

    @property
    def steps_in_flight(self) -> int:
        return len(self._in_flight)

    @property
    def awaits_drafts(self) -> bool:
        """Whether the next step depends on what a drafter's model does in a step in flight."""
        return self._last_step_drafts and bool(self._in_flight)

    def has(self, key: AttemptId) -> bool:
        return key in self.waiting or key in self.running

    def add(self, key: AttemptId, record: ResumeRecord, remote_kv: bool) -> Sequence:
        # Without prefix caching, only a choice group caches blocks, and only for itself.
        salt = record.cache_salt if self._settings.enable_prefix_caching else record.choice_group
        root = root_hash(self._settings.model.identity, salt, record.adapter)
        is_wanted = self._settings.enable_prefix_caching or bool(record.choice_group)
        caching = self.capacity.block_size, is_wanted and self._can_cache_prefixes
        arrived = self.counters.prefill_tokens
        is_bidirectional = self._settings.bidirectional_tokens > 0
        sequence = Sequence(key, record, remote_kv, root, arrived, *caching, is_bidirectional)
        self.waiting[key] = sequence
        return sequence

    def end(self, key: AttemptId) -> None:
        """Lets go of an attempt, if it is still here."""
        self.policy.forget(key)
        self.images.forget(key)
        for connector in self.connectors:
            connector.on_ended(key)
        self.waiting.pop(key, None)
        if sequence := self.running.pop(key, None):
            self._leaving.add(sequence)
            self._free_if_unpinned(sequence)

    def abort(self, returned: Returned) -> None:
        """Ends an unfinished attempt, and tells the dispatcher why."""
        self.end(returned.key)
        self._outputs.append(returned)

    def admit(self) -> None:
        self.policy.admit(self)

    def schedule(self) -> SchedulerOutput | None:
        if self.awaits_drafts:
            return None
        step, samples = [], 0
        self.kv.plan(chosen := self.policy.choose(self))
        for sequence, count in chosen:
            row = sequence.next_row(count)
            step.append((sequence, row))
            sequence.pins += 1
            if row.samples is not None:
                samples += 1 + row.drafted
                sequence.feed_row = samples - 1
        if not step:
            return None
        lefts = (sequence.prefill_end - row.start for sequence, row in step if row.is_prefill)
        self._last_tokens_left = next(lefts, self._last_tokens_left)
        self._in_flight.append(step)
        output = SchedulerOutput.of([row for _, row in step], self.capacity.block_size)
        if self.adapters.size:
            output = output.with_input(adapter_slots=[each.adapter_slot for each, _ in step])
        if not self._draft_planner:
            return output
        drafting = self._draft_planner.plan(step)
        verifies = any(row.drafted for row in output.rows)
        self._last_step_drafts = verifies or bool(drafting and drafting.passes)
        return output.with_input(drafting=drafting) if drafting else output

    def schedule_dummy(self) -> SchedulerOutput:
        """Plans a step that has no request. It too must be recorded."""
        self._in_flight.append([])
        self._last_step_drafts = False
        output = SchedulerOutput.of([scratch_row()], self.capacity.block_size)
        return output.with_input(is_dummy=True)

    def record(self, result: StepResult) -> None:
        """Takes the result of the oldest step in flight."""
        end = 0
        for index, (sequence, row) in enumerate(self._in_flight.popleft()):
            first, end = end, end + row.sample_count
            sequence.pins -= 1
            if row.is_prefill:
                self.counters.prefill_tokens += len(row.token_ids)
                self._shares.charge(sequence.record, len(row.token_ids))
                if sequence.handoff_s is not None:
                    self.counters.offloaded_tokens += len(row.token_ids)
            if sequence in self._leaving:
                self.kv.record(sequence, row, is_running=False)
                self._free_if_unpinned(sequence)
                continue
            is_void = row.assumes and len(sequence.tokens) <= row.start
            if not is_void:
                self._record_row(sequence, row, result, first)
            self.kv.record(sequence, row, is_running := sequence.key in self.running)
            if self._draft_planner and result.drafts and is_running:
                self._draft_planner.record(self.kv, sequence, row, result.drafts[index])
            elif (row.drafted or is_void) and is_running:
                self._free_draft_blocks(sequence)

    def on_step_timed(self, output: SchedulerOutput, elapsed_s: float, draft_s: float = 0) -> None:
        """A drafter's model took `draft_s` of the time."""
        self._speed.add_step(output.prompt_tokens, elapsed_s)
        target_s = elapsed_s - draft_s
        if self._draft_planner and target_s > 0:
            self._draft_planner.on_step_timed(output, self.other_rows, target_s, draft_s)
        # The policy wants to know what rows cost beside a prompt, and there they do not draft.
        is_apart = output.decode_only and target_s > 0
        self.policy.on_step_timed(output, target_s if is_apart else elapsed_s)

    def drain(self) -> list[Token | Returned]:
        """Returns what the dispatcher has yet to hear."""
        outputs, self._outputs = self._outputs, []
        return outputs

    # Policies use these.

    def allocate(self, sequence: Sequence, tokens: int) -> bool:
        """Admits a waiting sequence with blocks for `tokens`, cached ones where there are any."""
        if not (self._free_rows and self.adapters.has_room(sequence.record.adapter)):
            return False
        if not self.kv.allocate(sequence, tokens, self.prefix(sequence), self._is_remote(sequence)):
            return False
        sequence.request_row = self._free_rows.pop()
        self.adapters.acquire(sequence)
        sequence.num_computed_tokens = sequence.cached_blocks * self.capacity.block_size
        sequence.cached_tokens = sequence.num_computed_tokens
        self.counters.prefix_hit_tokens += sequence.cached_tokens
        self.running[sequence.key] = self.waiting.pop(sequence.key)
        if sequence.images and not self._is_remote(sequence):
            self.images.admit(sequence)
        for connector in self.connectors:
            connector.on_admitted(sequence)
        return True

    def extend(self, sequence: Sequence, tokens: int) -> bool:
        """Gives a running sequence blocks for `tokens` in all, if there are enough."""
        return self.kv.extend(sequence, tokens)

    def can_lend(self, rows: int, tokens: int) -> bool:
        """Returns whether so many rows may each borrow blocks for so many draft tokens.

        Each sequence must still be able to have one more block of its own.
        """
        spare = self.pool.size - self.pool.held - len(self.running)
        return spare >= rows * self.capacity.blocks_for(tokens)

    def short_first(self, sequences: Iterable[Sequence]) -> list[Sequence]:
        """Returns those with a prompt left to compute, in the order in which to compute them."""

        def pending(sequence: Sequence) -> PendingPrompt:
            done = sequence.num_computed_tokens
            if sequence.key in self.waiting:
                found = [connector.external_blocks(sequence) for connector in self.connectors]
                found.append(self.cached_prefix(sequence))
                done = max(found) * self.capacity.block_size
            # A bulk request can put a prompt in every row, and a newcomer must pass them all.
            weight = self.capacity.max_num_seqs if sequence.record.is_bulk else 1
            is_resumed = bool(sequence.record.output_ids)
            return PendingPrompt(sequence.arrived, sequence.prefill_end - done, weight, is_resumed)

        unfinished = [
            s
            for s in sequences
            if s.num_computed_tokens < s.prefill_end
            and not (s.awaits_grammar or self._awaits_load(s))
        ]
        turns = self._shares.sort_keys([sequence.record for sequence in unfinished])
        if not unfinished:
            return []
        order = prompt_order(
            [pending(s) for s in unfinished],
            self._last_tokens_left,
            self.counters.prefill_tokens,
            self._speed.ttft_tokens,
        )
        return [unfinished[index] for index in sorted(order, key=turns.__getitem__)]

    def is_held_back(self, sequence: Sequence) -> bool:
        return self._awaits_load(sequence) or self.awaits_connector(sequence)

    def awaits_connector(self, sequence: Sequence) -> bool:
        return any(connector.holds_back(sequence) for connector in self.connectors)

    def expects_blocks(self) -> bool:
        """Returns whether blocks may come free when a step or copy in flight ends."""
        rows = (row for step in self._in_flight for _, row in step)
        is_speculating = self.awaits_drafts or any(row.drafted or row.assumes for row in rows)
        return bool(self._leaving) or is_speculating

    # Connectors use these.

    def pin(self, key: AttemptId) -> Sequence:
        """Keeps a running sequence's blocks from any other until `unpin`, even if it ends."""
        sequence = self.running[key]
        sequence.pins += 1
        return sequence

    def unpin(self, sequence: Sequence) -> None:
        sequence.pins -= 1
        if sequence in self._leaving:
            self._free_if_unpinned(sequence)

    def prefix(self, sequence: Sequence) -> Iterator[bytes]:
        """Yields the hashes of the leading blocks that a sequence may take from a cache."""
        size = self.capacity.block_size
        reusable = (sequence.prefill_end - 1) // size  # The last token is computed for its logits.
        if sequence.record.scores_prompt and not self._is_remote(sequence):
            reusable = 0  # Scoring needs every token's logits.
        return (sequence.block_hash(index, size) for index in range(reusable))

    def cached_prefix(self, sequence: Sequence) -> int:
        """Returns how many leading blocks a waiting sequence would take from the cache."""
        return self.kv.reusable(sequence, self.prefix(sequence), self._is_remote(sequence))

    def load_blocks(self, sequence: Sequence, blocks: int) -> None:
        """Notes that a connector has filled so many more of a prompt's blocks.

        If the model has windows or states, it must have cached a checkpoint at their end.
        """
        sequence.num_computed_tokens += blocks * self.capacity.block_size
        sequence.cached_tokens = sequence.num_computed_tokens
        self.kv.start_at(sequence, sequence.num_computed_tokens // self.capacity.block_size)
        self.kv.cache_blocks(sequence, sequence.num_computed_tokens)

    def start_decoding(self, key: AttemptId, first: Token) -> None:
        """Notes that a prompt's whole KV cache has arrived, with the token that follows it."""
        sequence = self.running[key]
        sequence.remote_kv = False
        sequence.num_computed_tokens = sequence.prefill_end
        self.kv.cache_blocks(sequence, sequence.prefill_end)
        position = sequence.output_position(sequence.prefill_end)
        reason = sequence.record.finish_reason(position, first.token_id)
        self._append(sequence, replace(first, key=key, position=position, finish_reason=reason))

    def _record_row(self, sequence: Sequence, row: Row, result: StepResult, first: int) -> None:
        """`first` is the index of the row's first sample in the result."""
        if row.matcher and (failure := result.grammar_failures.get(row.key)):
            self.abort(failure)
        elif row.samples is not None and result.token_ids[first] < 0:
            self.abort(Returned(row.key, "error", "the model's logits are not finite"))
        elif row.is_prefill:
            self._record_chunk(sequence, row, result, first)
        else:
            self._accept(sequence, result, first)
            if row.drafted:
                self._verify_draft(sequence, row, result, first)

    def _record_chunk(self, sequence: Sequence, row: Row, result: StepResult, sample: int) -> None:
        self.kv.cache_blocks(sequence, row.end)
        for connector in self.connectors:
            connector.on_chunk_computed(sequence, row.end)
        if row.targets and sequence.prompt_logprobs is not None:
            sequence.prompt_logprobs += result.prompt_logprobs[row.key]
        if row.samples is None:
            return
        if not self.policy.decodes:  # A slow handoff must not keep other adapters out.
            self.adapters.release(sequence)
        token = replace(
            self._token(sequence, result, sample),
            cached_tokens=sequence.cached_tokens,
            prompt_logprobs=sequence.prompt_logprobs,
            waited_s=sequence.waited_s,
            pooled=result.pooled[sample] if result.pooled else None,
        )
        for connector in self.connectors:
            connector.on_first_token(token)
        self._append(sequence, token)
        if not (token.finish_reason or sequence.remote_kv or self.policy.decodes):
            self.end(sequence.key)

    def _verify_draft(self, sequence: Sequence, row: Row, result: StepResult, first: int) -> None:
        for sample, draft_id in enumerate(row.draft, first + 1):
            if sequence.key not in self.running:
                return
            # A sample that failed is drawn again by the next row, which reports the failure.
            if draft_id != sequence.tokens[-1] or result.token_ids[sample] < 0:
                sequence.num_computed_tokens = len(sequence.tokens) - 1
                return
            self.counters.spec_accepted_tokens += 1
            self._accept(sequence, result, sample)

    def _accept(self, sequence: Sequence, result: StepResult, sample: int) -> None:
        """Takes the sample that follows a decoding sequence's last token."""
        if len(sequence.tokens) % self.capacity.block_size == 0:
            self.kv.cache_blocks(sequence, len(sequence.tokens))
        self._append(sequence, self._token(sequence, result, sample))

    def _token(self, sequence: Sequence, result: StepResult, sample: int) -> Token:
        position = sequence.output_position(len(sequence.tokens))
        token_id = result.token_ids[sample]
        reason = sequence.record.finish_reason(position, token_id)
        return Token(sequence.key, position, token_id, reason, logprob=result.logprobs.get(sample))

    def _append(self, sequence: Sequence, token: Token) -> None:
        sequence.tokens.append(token.token_id)
        self._outputs.append(token)
        if token.finish_reason:
            self.end(sequence.key)

    def _awaits_load(self, sequence: Sequence) -> bool:
        return sequence.awaits_adapter or self.images.is_awaited_by(sequence)

    def _is_remote(self, sequence: Sequence) -> bool:
        """Returns whether another worker computes its prompt."""
        return self.policy.decodes and sequence.remote_kv

    def _free_draft_blocks(self, sequence: Sequence) -> None:
        """Frees the blocks that only rejected draft tokens needed, unless a step writes there."""
        ends = [row.end for step in self._in_flight for owner, row in step if owner is sequence]
        self.kv.keep_tokens(sequence, max([len(sequence.tokens), *ends]))

    def _free_if_unpinned(self, sequence: Sequence) -> None:
        if sequence.pins == 0:
            self._leaving.remove(sequence)
            self.kv.free(sequence)
            self.adapters.release(sequence)
            self._free_rows.append(sequence.request_row)
