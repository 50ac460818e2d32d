"""One attempt at a request, as a worker holds it."""

from array import array

from msgspec.structs import replace

from engine.protocol.messages import AttemptId, Logprob, PromptImage, ResumeRecord
from engine.scheduling.kv.block_pool import chain_hash, images_by_block
from engine.scheduling.kv.checkpoints import WantedCheckpoints
from engine.scheduling.output import NO_ADAPTER, SCRATCH_ROW, GrammarMatcher, KVLocation, Row
from engine.scheduling.prompt_images import PromptImages


class Sequence:
    def __init__(
        self,
        key: AttemptId,
        record: ResumeRecord,
        remote_kv: bool,
        root_hash: bytes,
        arrived: int,
        block_size: int,
        caches_prefix: bool,
        has_bidirectional_images: bool = False,
    ) -> None:
        self.key = key
        self.record = record
        self.remote_kv = remote_kv  # Its KV cache is yet to be sent, or yet to arrive.
        self.arrived = arrived  # The worker had prefilled so many tokens by then.
        self.waiting_since: float | None = None  # It is set until its prompt's first step here.
        self.waited_s = 0.0
        self.handoff_s: float | None = None  # See Decode.
        self.tokens = [*record.prompt_ids, *record.output_ids]
        self.prefill_end = len(self.tokens)
        self.request_row = SCRATCH_ROW  # It gets its own when it is admitted.
        # Steps in flight refer to this array, so it is replaced and never changed in place.
        self.blocks = array("i")
        # These are the windowed layers' blocks, by the same indices. It holds only the later ones.
        self.window_blocks = array("i")
        self.first_window_block = 0
        self.first_own_window_block = 0  # From this one on, it writes the whole of each.
        # Its next row starts from this saved state, and saves one after each of these ends.
        self.first_state = 0
        self.saved_states: dict[int, int] = {}
        self.caches_prefix = caches_prefix
        self.checkpoints = WantedCheckpoints(self.prefill_end, block_size)
        self.cached_blocks = 0  # The prefix cache has been offered so many leading blocks.
        self.cached_tokens = 0  # It did not have to compute so many tokens.
        # The KV of so many tokens is written, or will be by a step in flight.
        self.num_computed_tokens = 0
        self.pins = 0  # So many steps in flight and copies name its blocks.
        self.feed_row = -1  # This indexes its last sample, among those of its latest step.
        self.draft: list[int] = []  # These draft tokens end its latest row.
        self.assumes: list[int] = []  # See Row.
        self.matcher: GrammarMatcher | None = None
        self.awaits_grammar = bool(record.params.grammar)
        self.adapter_slot = NO_ADAPTER
        self.awaits_adapter = False  # It has its slot, into which the adapter is being loaded.
        self.images = (
            PromptImages(record.images, has_bidirectional_images) if record.images else None
        )
        self.prompt_logprobs: list[Logprob] | None = [] if record.scores_prompt else None
        self._prompt_end = len(record.prompt_ids)
        self._has_penalty = record.params.has_penalty
        self._hashes = [root_hash]  # Entry n names the first n blocks.
        self._hashed_images = images_by_block(record.images, block_size)
        # These say what its request row holds, once the steps in flight have run.
        self._known_blocks = self._known_window_blocks = 0
        self._counted_tokens = 0
        self._has_sampled = False

    @property
    def location(self) -> KVLocation:
        return KVLocation(tuple(self.blocks), self.request_row, tuple(self.window_blocks))

    def output_position(self, token_index: int) -> int:
        return token_index - self._prompt_end

    def use_grammar(self, matcher: GrammarMatcher) -> None:
        self.matcher, self.awaits_grammar = matcher, False

    def missing_images(self) -> list[PromptImage]:
        return self.images.missing(self.num_computed_tokens) if self.images else []

    def fit_chunk(self, count: int) -> int:
        """Returns the least number of tokens, from `count` on, that its next chunk may have."""
        start = self.num_computed_tokens
        return self.images.chunk_end(start + count) - start if self.images else count

    def add_blocks(self, blocks: list[int]) -> None:
        self.blocks = self.blocks + array("i", blocks)

    def keep_blocks(self, count: int) -> "array[int]":
        """Keeps so many leading blocks, and returns the others."""
        self.blocks, dropped = self.blocks[:count], self.blocks[count:]
        self._known_blocks = min(self._known_blocks, count)
        return dropped

    def keep_window_blocks(self, count: int) -> "array[int]":
        self.window_blocks, dropped = self.window_blocks[:count], self.window_blocks[count:]
        self._known_window_blocks = min(self._known_window_blocks, count)
        return dropped

    def block_hash(self, index: int, block_size: int) -> bytes:
        hashes = self._hashes
        for block in range(len(hashes) - 1, index + 1):
            tokens = self.tokens[block * block_size : (block + 1) * block_size]
            hashes.append(chain_hash(hashes[-1], tokens, self._hashed_images.get(block, b"")))
        return hashes[index + 1]

    def next_row(self, count: int) -> Row:
        """Plans `count` more tokens and the draft. The row must then be run, in its turn."""
        start, end = self.num_computed_tokens, self.num_computed_tokens + count
        is_known, is_prefill = start < len(self.tokens), start < self.prefill_end
        samples = end - self._prompt_end if end >= self.prefill_end else None
        history: list[int] | tuple[()] = ()
        if self._has_penalty and samples is not None:
            history = self.tokens[self._counted_tokens : end - 1 if samples else end]
            self._counted_tokens += len(history)
        is_scored = is_prefill and self.prompt_logprobs is not None
        row = Row(
            key=self.key,
            start=start,
            token_ids=(self.tokens[start:end] if is_known else [0]) + self.draft,
            blocks=self.blocks,
            is_prefill=is_prefill,
            params=self.record.params,
            samples=samples,
            request_row=self.request_row,
            known_blocks=self._known_blocks,
            is_first_sample=not self._has_sampled,
            history=history,
            feed_row=-1 if is_known else self.feed_row,
            matcher=self.matcher,
            targets=self.record.prompt_ids[start + 1 : end + 1] if is_scored else (),
            drafted=len(self.draft),
            assumes=self.assumes,
            window_blocks=self.window_blocks,
            known_window_blocks=self._known_window_blocks,
            first_state=self.first_state,
            saved_states=tuple(self.saved_states.items()),
        )
        if images := self.images:
            positions = images.rope_positions(start, row.end)
            row = replace(row, images=images.runs(start, end), rope_positions=positions)
            if samples is not None:
                images.features.clear()
        self.saved_states.clear()  # The row holds these states now, and its first one.
        self.first_state, self._known_window_blocks = 0, len(self.window_blocks)
        self.num_computed_tokens = end + len(self.draft)
        self._known_blocks, self._has_sampled = len(self.blocks), samples is not None
        return row
