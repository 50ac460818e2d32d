"""How many prompt tokens a decode worker can add to a step, within the limit on an answer's gaps.

It learns that from the worker's own steps. `cluster plan` shares it.
"""

import math
from collections import deque

from engine.protocol.messages import Headroom
from engine.scheduling.step_time import LeastSquaresFit

_DERIVED_LIMIT_STEPS = 2  # Without `slo.itl`, the limit is this many lone steps.
# No limit is lower than this many lone steps, or prompts would wait until no answer runs.
_LEAST_LIMIT_STEPS = 1.5
_AIM = 0.9  # Steps vary, and a gap also holds the time between them.
_LONE_STEPS, _DECODE_STEPS, _MIXED_STEPS = 128, 64, 16  # It remembers so many of each kind.
_GROWTH = 1.25  # A step takes at most this many times the prompt tokens of any recent one.
# What prompt tokens cost is forgotten after so many steps without any, and then tried again.
_STALE_STEPS = 500


class GapBudget:
    def __init__(self, itl_s: float | None, free_tokens: float) -> None:
        """`free_tokens` is the backend's hint, which serves until a prompt has been timed."""
        self._itl_s, self._free_tokens = itl_s, free_tokens
        self._lone_steps_s: deque[float] = deque(maxlen=_LONE_STEPS)
        self._decode = LeastSquaresFit(_DECODE_STEPS, 0.0, is_mostly_fixed=True)
        self._prompt_token_s = math.inf  # This is the least that a step of prompts alone has taken.
        self._stale_at = 0
        self._forget_mixed_steps()

    @property
    def lone_s(self) -> float:
        """Returns the time of a step for one answer. Those that were disturbed do not count."""
        times_s = sorted(self._lone_steps_s)
        return times_s[len(times_s) // 4] if times_s else self._decode.model.at(1)

    @property
    def limit_s(self) -> float:
        lone_s = self.lone_s
        return max(self._itl_s or _DERIVED_LIMIT_STEPS * lone_s, _LEAST_LIMIT_STEPS * lone_s)

    def add_step(self, decode_tokens: int, prompt_tokens: int, elapsed_s: float) -> None:
        # Prompts may be in every step, so at first one with very few stands for a decode step.
        is_first = decode_tokens and not self._decode.steps and prompt_tokens <= self._free_tokens
        if is_first or not prompt_tokens:
            self._decode.add(decode_tokens, elapsed_s)
            if decode_tokens == 1 or elapsed_s < self.lone_s:  # The first may have been slow ones.
                self._lone_steps_s.append(elapsed_s)
            if self._decode.steps > self._stale_at:
                self._forget_mixed_steps()
        elif self._decode.steps and (decode_tokens or prompt_tokens <= self._largest_lone_chunk()):
            added_s = elapsed_s - self._rows_s(decode_tokens)
            self._added.add(prompt_tokens, max(added_s, elapsed_s / 100))
            self._recent_tokens.append(prompt_tokens)
            self._stale_at = self._decode.steps + _STALE_STEPS
        else:
            self._prompt_token_s = min(self._prompt_token_s, elapsed_s / prompt_tokens)

    def prompt_tokens(self, rows: int) -> int:
        """Returns how many fit into a step beside so many decode rows."""
        slack_s = _AIM * self.limit_s - self._rows_s(rows)
        if slack_s <= 0 or not self.lone_s:
            return 0
        if not self._added.steps:
            token_s = min(2 * self._prompt_token_s, self.lone_s / self._free_tokens)
            return max(int(slack_s / token_s), 1)
        added = self._added.model
        if added.at(self._most_tokens) <= slack_s:
            return self._most_tokens
        return int((slack_s - added.fixed_s) / added.token_s) if slack_s > added.fixed_s else 0

    def cut(self, tokens: int, budget: float, rows: int, taken: int, is_offloaded: bool) -> int:
        """Cuts a chunk to what is left of a step's `budget`, of which others have `taken` some.

        If the first prompt has nowhere else to go, or nothing else would run, it gets at least the
        tokens that cost a step hardly more than one does.
        """
        least = 0 if taken or (is_offloaded and rows) else self._free_tokens
        return int(min(tokens, max(budget - taken, least)))

    def prompt_tokens_per_s(self, rows: int) -> float:
        """It is infinite while the chunks still grow, since only trying shows their end."""
        if not (tokens := self.prompt_tokens(rows)):
            return 0.0
        is_growing = not self._added.steps or tokens == self._most_tokens
        return math.inf if is_growing else tokens / (_AIM * self.limit_s)

    def headroom(self, rows: int, has_answers: bool) -> Headroom:
        lone_s, limit_s = self.lone_s, self.limit_s
        tokens_per_s = self.prompt_tokens_per_s(rows) if has_answers else math.inf
        if not (rows and lone_s):
            return Headroom(limit_s, prompt_tokens_per_s=tokens_per_s)
        step_s = max(self._decode.model.at(rows), lone_s)
        return Headroom(
            limit_s, (step_s - lone_s) / (limit_s - lone_s), step_s / lone_s, tokens_per_s
        )

    @property
    def _most_tokens(self) -> int:
        return int(_GROWTH * max(self._recent_tokens)) + 1

    def _rows_s(self, rows: int) -> float:
        return self._decode.model.at(max(rows, 1))  # A step without rows reads the weights too.

    def _largest_lone_chunk(self) -> float:
        """Returns the most tokens that a step without rows has if the gap limit has cut it."""
        return max(self.prompt_tokens(0), self._free_tokens)

    def _forget_mixed_steps(self) -> None:
        self._added = LeastSquaresFit(_MIXED_STEPS, 0.0, is_mostly_fixed=False)
        self._recent_tokens: deque[int] = deque(maxlen=_MIXED_STEPS)
        self._stale_at = self._decode.steps + _STALE_STEPS
