"""The options that every pooling route has, and an input as the model takes it."""

from typing import Annotated, Any, Literal, NamedTuple

import msgspec
from msgspec import Meta

from router.frontend.request import Priority

Side = Literal["left", "right"]
_TokenLimit = Annotated[int, Meta(ge=0, le=1 << 30)]


class PoolingOptions(msgspec.Struct, frozen=True, kw_only=True):
    model: str = ""
    # A longer input is cut to this many tokens. -1 stands for the model's limit.
    truncate_prompt_tokens: Annotated[int, Meta(ge=-1, le=1 << 30)] | None = None
    truncation_side: Side = "right"
    use_activation: bool | None = None  # A vector's is normalising, and a score's often a sigmoid.
    prompt_name: str | None = None  # It names one of the checkpoint's prompts.
    chat_template_kwargs: dict[str, Any] = {}
    priority: Priority = 0


class ScoringOptions(PoolingOptions, frozen=True, kw_only=True):
    max_tokens_per_query: _TokenLimit = 0  # 0 is no limit.
    max_tokens_per_doc: _TokenLimit = 0
    instruction: str | None = None


class TokenizedInput(NamedTuple):
    token_ids: list[int]
    second_start: int = 0  # Unless it is 0, the tokens from here on have the token type 1.
    skipped_tokens: int = 0  # The pooling leaves out so many at the start.
