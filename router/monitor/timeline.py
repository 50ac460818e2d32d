"""What the dashboard shows of one request. `RequestTimer` fills it in."""

from dataclasses import dataclass, field
from typing import Literal

Stage = Literal["queue", "prefill", "transfer", "decode"]


@dataclass(slots=True)
class RequestTimeline:
    """Times are monotonic, and 0 until the event. The stages follow the first choice."""

    request_id: str
    stages: list[tuple[Stage, float]]
    workers: tuple[str, ...] = ()
    outcome: str = "running"
    prompt_tokens: int = 0
    output_tokens: list[int] = field(default_factory=list)  # Each choice has its own count.
    resumes: int = 0
    first_token_at: float = 0.0
    ended_at: float = 0.0
