"""What both roles' schedulers share: sequences, their blocks, prefill chunks and step results.

A step may be in flight while the next is planned. So a sequence that ends keeps its blocks until
every step that names it has been recorded, and every copy to or from them is done.
"""

from abc import ABC, abstractmethod
from array import array
from collections import deque
from collections.abc import Iterable, Iterator

from engine.config import EngineSettings
from engine.protocol.messages import AttemptId, Counters, Logprob, ResumeRecord, Returned, Token
from engine.scheduling.block_pool import BlockPool, chain_hash, root_hash
from engine.scheduling.output import GrammarMatcher, KVLocation, Row, SchedulerOutput, StepResult
from engine.scheduling.policy import PATIENCE as PATIENCE


class Sequence:
    """One attempt, as a worker holds it."""

    def __init__(self, key: AttemptId, record: ResumeRecord, remote_kv: bool, root: bytes) -> None:
        self.key = key
        self.record = record
        self.remote_kv = remote_kv  # Its KV cache is yet to be sent, or yet to arrive.
        self.tokens = [*record.prompt_ids, *record.output_ids]
        self.prefill_end = len(self.tokens)
        self.blocks: tuple[int, ...] = ()
        self.state = 0
        self.hashes = [root]  # hashes[n] names the first n blocks.
        self.published = 0  # Leading blocks that the prefix cache has been offered.
        self.cached = 0  # Tokens found in the prefix cache.
        self.planned = 0  # Tokens whose KV is written, or will be by a step in flight.
        self.users = 0  # Steps in flight and frame copies that name its blocks.
        self.feed_row = -1  # Of its last sample, among those of its latest step.
        self.draft: list[int] = []  # The guesses that end its latest row.
        self.assumes: list[int] = []  # See Row.
        self.arrived = 0  # The worker's count of prefilled tokens then: a clock for ageing.
        self.matcher: GrammarMatcher | None = (
            None  # The role sets it, once the grammar is compiled.
        )
        self.prompt_logprobs: list[Logprob] | None = [] if record.scores_prompt else None

    @property
    def room(self) -> KVLocation:
        return KVLocation(self.blocks, self.state)

    @property
    def lacks_matcher(self) -> bool:
        return self.matcher is None and bool(self.record.params.grammar)

    def output_position(self, token_index: int) -> int:
        return token_index - len(self.record.prompt_ids)


class Scheduler(ABC):
    def __init__(self, settings: EngineSettings, pool: BlockPool, counters: Counters) -> None:
        self._settings = settings
        self._capacity = settings.capacity
        self._pool = pool
        self._counters = counters
        # A state stands for a whole prefix, so blocks without it are of no use to another sequence.
        self._has_states = settings.model.state_bytes > 0
        self._free_states = list(range(self._capacity.max_num_seqs, 0, -1))
        self.waiting: dict[AttemptId, Sequence] = {}
        self.running: dict[AttemptId, Sequence] = {}  # Oldest first.
        self._leaving: set[Sequence] = set()
        self._in_flight: deque[list[tuple[Sequence, Row]]] = deque()
        self._outbox: list[Token | Returned] = []

    @abstractmethod
    def _choose(self) -> list[tuple[Sequence, int]]:
        """The next step's sequences, each with its number of tokens before any draft."""

    def _computes_prompt(self, sequence: Sequence) -> bool:
        return True

    @property
    def steps_in_flight(self) -> int:
        return len(self._in_flight)

    def has(self, key: AttemptId) -> bool:
        return key in self.waiting or key in self.running

    def add(self, key: AttemptId, record: ResumeRecord, remote_kv: bool) -> Sequence:
        # Without prefix caching, only a family publishes blocks, and only to itself.
        salt = record.cache_salt if self._settings.enable_prefix_caching else record.family
        root = root_hash(self._settings.model.identity, salt)
        sequence = self.waiting[key] = Sequence(key, record, remote_kv, root)
        sequence.arrived = self._counters.prefill_tokens
        return sequence

    def end(self, key: AttemptId) -> None:
        """Lets go of an attempt, if it is still here."""
        self.waiting.pop(key, None)
        if sequence := self.running.pop(key, None):
            self._leaving.add(sequence)
            self._release_if_unused(sequence)

    def hold(self, key: AttemptId) -> Sequence:
        """Keeps a running sequence's blocks from any other until `unpin`, even if it ends."""
        sequence = self.running[key]
        sequence.users += 1
        return sequence

    def unpin(self, sequence: Sequence) -> None:
        sequence.users -= 1
        if sequence in self._leaving:
            self._release_if_unused(sequence)

    def abort(self, returned: Returned) -> None:
        self.end(returned.key)
        self._outbox.append(returned)

    def drain(self) -> list[Token | Returned]:
        """What the router has yet to hear."""
        outbox, self._outbox = self._outbox, []
        return outbox

    def schedule(self) -> SchedulerOutput | None:
        step = []
        samples = 0
        for sequence, count in self._choose():
            row = self._row(sequence, count)
            step.append((sequence, row))
            sequence.planned = row.end
            sequence.users += 1
            if row.samples is not None:
                samples += row.sample_count
                sequence.feed_row = samples - 1
        if not step:
            return None
        self._in_flight.append(step)
        return SchedulerOutput(tuple(row for _, row in step))

    def record(self, result: StepResult) -> None:
        """Takes the result of the oldest step in flight."""
        end = 0
        for sequence, row in self._in_flight.popleft():
            first, end = end, end + row.sample_count
            sequence.users -= 1
            if row.is_prefill:
                self._counters.prefill_tokens += len(row.token_ids)
            if sequence in self._leaving:
                self._release_if_unused(sequence)
            else:
                self._take(sequence, row, result, first)

    def _take(self, sequence: Sequence, row: Row, result: StepResult, first: int) -> None:
        """Takes a row's result. Its samples begin at `first`."""
        if row.matcher and (failure := result.grammar_failures.get(row.key)):
            self.abort(Returned(row.key, "grammar", failure))
        elif row.samples is not None and result.token_ids[first] < 0:
            self.abort(Returned(row.key, "error", "the model's logits are not finite"))
        else:
            self._publish(sequence, row.end - row.drafted)
            if row.targets and sequence.prompt_logprobs is not None:
                sequence.prompt_logprobs += result.prompt_logprobs[row.key]
            if row.samples is not None:
                self._append(sequence, self._token(sequence, row, result, first))

    def _row(self, sequence: Sequence, count: int) -> Row:
        start, end = sequence.planned, sequence.planned + count
        known, record = start < len(sequence.tokens), sequence.record
        samples = sequence.output_position(end) if end >= sequence.prefill_end else None
        is_penalised = samples is not None and record.params.has_penalty
        history = array("i", sequence.tokens[: end - 1] + sequence.assumes) if is_penalised else ()
        return Row(
            key=sequence.key,
            start=start,
            token_ids=(sequence.tokens[start:end] if known else [0]) + sequence.draft,
            blocks=sequence.blocks,
            is_prefill=start < sequence.prefill_end,
            params=record.params,
            samples=samples,
            feed_row=-1 if known else sequence.feed_row,
            history=history,
            matcher=sequence.matcher,
            state=sequence.state,
            targets=record.prompt_ids[start + 1 : end + 1] if record.scores_prompt else (),
            drafted=len(sequence.draft),
            assumes=sequence.assumes,
        )

    def _token(self, sequence: Sequence, row: Row, result: StepResult, sample: int) -> Token:
        position = sequence.output_position(len(sequence.tokens))
        token_id = result.token_ids[sample]
        return Token(
            key=sequence.key,
            position=position,
            token_id=token_id,
            finish_reason=sequence.record.finish_reason(position, token_id),
            cached_tokens=sequence.cached if row.is_prefill else 0,
            logprob=result.logprobs.get(sample),
            prompt_logprobs=sequence.prompt_logprobs if row.is_prefill else None,
        )

    def _append(self, sequence: Sequence, token: Token) -> None:
        sequence.tokens.append(token.token_id)
        self._outbox.append(token)
        if token.finish_reason:
            self.end(sequence.key)

    def _admit(self, sequence: Sequence, tokens: int) -> bool:
        """Gives a waiting sequence blocks for `tokens`, cached ones where there are any."""
        if len(self.running) >= self._capacity.max_num_seqs or not self._free_states:
            return False
        claimed = self._pool.claim(self._capacity.blocks_for(tokens), self._prefix(sequence))
        if claimed is None:
            return False
        blocks, sequence.published = claimed
        sequence.blocks = tuple(blocks)
        if self._has_states:
            sequence.state = self._free_states.pop()
        sequence.cached = sequence.planned = sequence.published * self._capacity.block_size
        self._counters.prefix_hit_tokens += sequence.cached
        self.running[sequence.key] = self.waiting.pop(sequence.key)
        return True

    def _short_first(self, sequences: Iterable[Sequence]) -> list[Sequence]:
        """Those with a prompt left to compute, in the order to do it."""

        def due(sequence: Sequence) -> int:
            done = sequence.planned
            if sequence.key in self.waiting:
                done = len(self._pool.find(self._prefix(sequence))) * self._capacity.block_size
            return sequence.arrived + PATIENCE * (sequence.prefill_end - done)

        return sorted(
            (s for s in sequences if s.planned < s.prefill_end and not s.lacks_matcher), key=due
        )

    def _prefix(self, sequence: Sequence) -> Iterator[bytes]:
        # The last token is always computed, for its logits. To be scored, all of them are.
        reusable = (sequence.prefill_end - 1) // self._capacity.block_size
        if sequence.record.scores_prompt and self._computes_prompt(sequence):
            reusable = 0
        return (self._hash(sequence, index) for index in range(reusable))

    def _hash(self, sequence: Sequence, index: int) -> bytes:
        size, hashes = self._capacity.block_size, sequence.hashes
        for block in range(len(hashes) - 1, index + 1):
            hashes.append(
                chain_hash(hashes[-1], sequence.tokens[block * size : (block + 1) * size])
            )
        return hashes[index + 1]

    def _publish(self, sequence: Sequence, computed: int) -> None:
        is_wanted = self._settings.enable_prefix_caching or sequence.record.family
        if is_wanted and not self._has_states:
            for index in range(sequence.published, computed // self._capacity.block_size):
                self._pool.publish(sequence.blocks[index], self._hash(sequence, index))
                sequence.published = index + 1

    def _release_if_unused(self, sequence: Sequence) -> None:
        if sequence.users == 0:
            self._leaving.remove(sequence)
            self._pool.release(sequence.blocks)
            if self._has_states:
                self._free_states.append(sequence.state)
