"""One choice of a request, as the dispatcher follows it."""

from array import array
from dataclasses import dataclass, field

from engine.protocol.messages import AttemptId, ResumeRecord


@dataclass(eq=False, slots=True)
class ChoiceGroup:
    """The choices of one prompt. A scout goes first, and the rest follow it to its cache."""

    scout: "Request | None" = None
    waiting: dict["Request", None] = field(default_factory=dict)
    # Where the scout went.
    prefill: str | None = None
    decode: str | None = None


@dataclass(eq=False, slots=True)
class Request:
    key: AttemptId
    record: ResumeRecord  # As submitted; `output` has what came since.
    only: frozenset[str] | None = None
    family: ChoiceGroup | None = None
    output: "array[int]" = field(default_factory=lambda: array("q"))
    # The workers that hold blocks for the current attempt.
    prefill: str | None = None
    decode: str | None = None
    held_output: int = 0  # The length up to which `output` needs no further block on either.
    resumed_at: int = 0  # The length of `output` when the current attempt began.
    # All four since it last proved harmless.
    left: tuple[str | None, ...] = ()  # Its last attempt's workers, where a step may yet name it.
    failed_handoffs: int = 0
    saw_death: bool = False
    # The deaths that it may have caused, as (engine id, epoch).
    strikes: tuple[tuple[str, str], ...] = ()
    struck_at: int = 0  # The roster's count of reports at the last.

    @property
    def tokens(self) -> int:
        return len(self.record.prompt_ids) + len(self.output)

    @property
    def is_placed(self) -> bool:
        return bool(self.prefill or self.decode)
