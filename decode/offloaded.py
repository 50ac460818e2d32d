"""The prompts that a decode worker has taken from prefill workers that are behind.

Such a prompt goes back to the dispatcher if the worker's answers leave it too little of each step.
`cluster plan` shares this rule.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass

from engine.protocol.messages import AttemptId


@dataclass
class _Prompt:
    tokens: int
    handoff_s: float  # The prefill workers were expected to need this long.
    is_behind: bool = False
    behind_s: float = 0.0


class OffloadedPrompts:
    def __init__(self) -> None:
        self._prompts: dict[AttemptId, _Prompt] = {}

    def __contains__(self, key: AttemptId) -> bool:
        return key in self._prompts

    def __len__(self) -> int:
        return len(self._prompts)

    def add(self, key: AttemptId, tokens: int, handoff_s: float) -> None:
        self._prompts[key] = _Prompt(tokens, handoff_s)

    def forget(self, key: AttemptId) -> None:
        self._prompts.pop(key, None)

    def add_step(self, elapsed_s: float) -> None:
        for prompt in self._prompts.values():
            if prompt.is_behind:
                prompt.behind_s += elapsed_s

    def to_return(
        self, tokens_left: Iterable[tuple[AttemptId, int]], tokens_per_s: float
    ) -> list[AttemptId]:
        """Takes the prompts in their order, and returns those that a handoff would serve sooner.

        One that has not begun leaves at once. The more of one is done, the longer it waits for the
        steps to have room again.
        """
        returned, ahead = [], 0
        for key, left in tokens_left:
            if prompt := self._prompts.get(key):
                needs_s = (ahead + left) / tokens_per_s if tokens_per_s else math.inf
                prompt.is_behind = needs_s > prompt.handoff_s
                done = 1 - left / prompt.tokens
                if prompt.is_behind and prompt.behind_s >= done * prompt.handoff_s:
                    returned.append(key)
                    continue
            ahead += left
        return returned
