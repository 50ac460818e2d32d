"""The view of a request that a routing policy gets."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from engine.protocol.messages import ResumeRecord


@dataclass(frozen=True, slots=True)
class RoutingRequest:
    request_id: str
    record: ResumeRecord
    output: Sequence[int] = ()  # These tokens have been generated since `record` was submitted.
    # The leader of a choice group must leave its prompt on a prefill worker for the other choices.
    # A prompt that a decode worker has given back must be handed off too.
    must_hand_off: bool = False
    # This keeps the keys of its blocks, by block size. The choices of a prompt share one dict.
    block_keys: dict[int, list[int]] = field(default_factory=dict)

    @property
    def tokens(self) -> int:
        return len(self.record.prompt_ids) + len(self.output)
