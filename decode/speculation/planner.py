"""Decides what a drafter's model does after each of a decode worker's steps.

It makes as many passes as are expected to pay, by the measured costs and acceptance. Without any,
MTP and EAGLE still write their KV, since the hidden states that it comes from are gone after the
step. A draft model sits the step out, and catches up later.
"""

from msgspec.structs import replace

from decode.speculation.budget import Speculation
from decode.speculation.catch_up import CatchUp
from decode.speculation.model_drafter import Acceptance, ModelDrafter
from engine.config import EngineSettings
from engine.protocol.messages import AttemptId
from engine.scheduling.draft_planner import DraftPlanner, Step
from engine.scheduling.kv.manager import KVCacheManager
from engine.scheduling.output import Draft, Drafting, Row, SchedulerOutput
from engine.scheduling.scheduler import Scheduler
from engine.scheduling.sequence import Sequence

_LEAST_PROBED_CHANCE = 0.5


class DecodeDraftPlanner(DraftPlanner):
    def __init__(self, settings: EngineSettings, speculation: Speculation) -> None:
        assert settings.model.drafter
        self._settings, self._speculation = settings, speculation
        self.acceptance = Acceptance()
        is_draft_model = settings.model.drafter.method == "draft_model"
        self._catch_up = CatchUp(settings.capacity.block_size) if is_draft_model else None
        self._has_probe = False  # The latest drafts were made only so that a step is timed.
        # `choose` leaves these for `plan`.
        self._passes, self._has_prompts = 0, False
        self._limits: dict[AttemptId, int] = {}
        self._lagging_rows: list[Row] = []

    def verification_time(self, tokens: int) -> float:
        """Estimates the step that verifies the latest drafts. A probe's tokens count as free."""
        return 1.0 if self._has_probe else self._speculation.costs.step(tokens)

    def forget(self, key: AttemptId) -> None:
        if self._catch_up:
            self._catch_up.forget(key)

    def choose(
        self, scheduler: Scheduler, decoding: list[Sequence], has_prompts: bool, is_short: bool
    ) -> None:
        """Chooses the passes, and gives rows blocks for them, unless the worker `is_short` of any.

        The rows already have the drafts that they verify.
        """
        rows = len(scheduler.running) if has_prompts else len(decoding)
        self._passes = self._choose_passes(rows, scheduler.other_rows) if rows else 0
        self._has_prompts, self._limits, self._lagging_rows = has_prompts, {}, []
        if not self._passes or has_prompts or is_short:
            return
        wanting = [sequence for sequence in decoding if _can_take_drafts(sequence)]
        if self._catch_up:
            wanting = self._caught_up(self._catch_up, wanting, rows)
        may_borrow = scheduler.can_lend(len(wanting), self._passes)
        for sequence in wanting:
            end = sequence.num_computed_tokens + 1 + len(sequence.draft)
            limit = min(end + self._passes, _last_input(sequence), self._settings.max_model_len)
            if not (may_borrow and scheduler.extend(sequence, limit)):
                limit = min(limit, len(sequence.blocks) * scheduler.capacity.block_size)
            self._limits[sequence.key] = limit

    def plan(self, step: Step) -> Drafting | None:
        self.acceptance.fade()
        for sequence, _ in step:
            self._drafter(sequence).withdraw()
        if self._catch_up and not self._track(self._catch_up, step):
            return None
        drafting = super().plan(step)
        assert drafting
        if self._limits:
            limits = [self._limits.get(row.key, 0) for _, row in step]
            drafting = replace(drafting, passes=self._passes, limits=limits)
        if self._lagging_rows:
            lagging = SchedulerOutput.of(self._lagging_rows, self._settings.capacity.block_size)
            drafting = replace(drafting, catch_up=lagging.model_input)
        return drafting

    def record(self, kv: KVCacheManager, sequence: Sequence, row: Row, draft: Draft) -> None:
        """The draft's blocks are kept, because the drafter's KV for it is in them."""
        # The device accepts a token even if the sample after it has failed, and the host does not.
        if len(sequence.tokens) == row.start + 2 + draft.accepted:
            self.offer(sequence, draft)
        kv.keep_tokens(sequence, len(sequence.tokens) + len(draft.token_ids))

    def offer(self, sequence: Sequence, draft: Draft) -> None:
        """Offers the next step the draft that follows a sequence's last token."""
        is_greedy = not sequence.record.params.temperature
        drafter = self._drafter(sequence)
        drafter.replace(draft.token_ids, draft.probabilities, self.acceptance, is_greedy)
        if self._catch_up and draft.token_ids:
            self._catch_up.advance(sequence, len(sequence.tokens))

    def free_look_ahead(self, scheduler: Scheduler) -> bool:
        """Gives up the drafts that hold blocks of their own, and returns whether any came free."""
        if scheduler.awaits_drafts:
            return False
        held = scheduler.pool.held
        for sequence in scheduler.running.values():
            tokens = max(sequence.num_computed_tokens, sequence.prefill_end) + 1
            if len(sequence.blocks) > scheduler.capacity.blocks_for(tokens):
                scheduler.kv.keep_tokens(sequence, tokens)
                self._drafter(sequence).withdraw()
        return scheduler.pool.held < held

    def on_step_timed(
        self, output: SchedulerOutput, other_rows: int, target_s: float, draft_s: float
    ) -> None:
        drafting, rows = output.model_input.drafting, len(output.rows)
        if not output.decode_only or (drafting and drafting.catch_up):
            return
        if (tokens := self._speculation.paid_tokens(rows, output.tokens, other_rows)) is None:
            return
        self._speculation.costs.add_step(rows, tokens, target_s)
        if drafting and drafting.passes and draft_s:
            self._speculation.costs.add_pass(rows, draft_s / drafting.passes)

    def _choose_passes(self, rows: int, other_rows: int) -> int:
        """Returns the passes that pay, or else perhaps one as a probe.

        What a token costs a mixture of experts depends on its routing and its ranks, and only a
        step with drafts shows it. So for a while, every other step drafts against the estimate.
        """
        speculation, chance = self._speculation, self.acceptance.rate
        passes = speculation.best_passes(rows, other_rows, chance)
        self._has_probe = (
            self._settings.model.is_moe
            and chance >= _LEAST_PROBED_CHANCE
            and not (passes or self._has_probe)
            and 2 * rows <= self._settings.max_verified_tokens
            and speculation.paid_tokens(rows, 2 * rows, other_rows) is not None
            and speculation.costs.take_probe()
        )
        return 1 if self._has_probe else passes

    def _drafter(self, sequence: Sequence) -> ModelDrafter:
        drafter = self._speculation.drafter(sequence)
        assert isinstance(drafter, ModelDrafter)
        return drafter

    def _caught_up(self, catch_up: CatchUp, sequences: list[Sequence], rows: int) -> list[Sequence]:
        """Plans about one step's time of catching up, and returns those that then lack nothing."""
        costs, ready = self._speculation.costs, []
        budget = min(
            int(costs.step(rows) / costs.pass_share) + rows, self._settings.max_step_tokens
        )
        lags = {each.key: catch_up.lag(each, each.num_computed_tokens) for each in sequences}
        for sequence in sorted(sequences, key=lambda each: lags[each.key]):
            lag, left = lags[sequence.key], _last_input(sequence) - sequence.num_computed_tokens
            # An answer that is about to end would not win the time back.
            count = min(lag, budget) if lag * costs.pass_share <= left else 0
            if count:
                self._lagging_rows.append(catch_up.row(sequence, count))
                budget -= count
            if count == lag:
                ready.append(sequence)
        return ready

    def _track(self, catch_up: CatchUp, step: Step) -> bool:
        """Notes which rows a draft model computes. Returns whether it has any work in the step."""
        # Unless it drafts, it runs over the step's own rows.
        follows = bool(self._lagging_rows or (self._passes and self._has_prompts))
        for sequence, row in step:
            if self._limits:
                # Which of a draft's tokens count is known only with the step's result.
                catch_up.skip(sequence, row)
            elif follows and not catch_up.lag(sequence, row.start):
                catch_up.advance(sequence, row.end - row.drafted)
            else:
                catch_up.skip(sequence, row)
        return follows or bool(self._limits)


def _last_input(sequence: Sequence) -> int:
    """Returns how many tokens have KV once the sequence has sampled its last."""
    return len(sequence.record.prompt_ids) + sequence.record.params.max_tokens - 1


def _can_take_drafts(sequence: Sequence) -> bool:
    has_room = sequence.num_computed_tokens + 2 < _last_input(sequence)
    return has_room and (not sequence.matcher or sequence.matcher.can_look_ahead)
