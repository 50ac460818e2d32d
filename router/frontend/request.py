"""The one request that every API dialect converts to.

An error from below the API names a field of these types, or `messages` for a whole conversation.
"""

from typing import Annotated, Literal

import msgspec
from msgspec import Meta

from engine.protocol.messages import DEFAULT_TENANT
from router.chat.conversation import Conversation
from router.structured.formats import OutputFormat

RawPrompts = list[str] | list[list[int]]
Priority = Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)]


class SamplingOptions(msgspec.Struct, frozen=True, kw_only=True):
    """A value of None leaves the choice to the model's generation config.

    msgspec checks the ranges only as it converts, so a dialect must not construct this type from
    unchecked values.
    """

    temperature: Annotated[float, Meta(ge=0, le=100)] | None = None
    top_k: Annotated[int, Meta(ge=-1)] | None = None
    top_p: Annotated[float, Meta(ge=0, le=1)] | None = None
    min_p: Annotated[float, Meta(ge=0, le=1)] | None = None
    presence_penalty: Annotated[float, Meta(ge=-2, le=2)] = 0.0
    frequency_penalty: Annotated[float, Meta(ge=-2, le=2)] = 0.0
    repetition_penalty: Annotated[float, Meta(ge=0.01, le=100)] | None = None
    seed: Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)] | None = None
    min_tokens: Annotated[int, Meta(ge=0, le=2**62)] = 0
    stop_token_ids: Annotated[tuple[int, ...], Meta(max_length=256)] = ()
    include_stop_str_in_output: bool = False
    ignore_eos: bool = False
    skip_special_tokens: bool = True


class GenerateRequest(msgspec.Struct, frozen=True, kw_only=True):
    prompt: Conversation | RawPrompts
    model: str = ""
    sampling: SamplingOptions = SamplingOptions()
    n: int = 1  # Each prompt gets this many choices.
    max_tokens: int | None = None  # In a chat, it is cut to the room that is left.
    default_max_tokens: int | None = None  # Without either limit, an answer may fill the context.
    stop: tuple[str, ...] = ()
    logit_bias: dict[int, float] = {}
    output_format: OutputFormat | None = None
    # With a number, each token has its log-probability and this many alternatives.
    logprobs: int | None = None
    echo: bool = False  # The reply repeats the raw prompts, and with `logprobs` it scores them.
    add_special_tokens: bool = False
    # A longer prompt is cut to this many tokens. -1 leaves just the room for `max_tokens`.
    truncate_prompt_tokens: int | None = None
    truncation_side: Literal["left", "right"] = "left"
    include_reasoning: bool = True
    cache_salt: str = ""
    priority: int = 0
    tenant: str = DEFAULT_TENANT  # It comes from the API key, so no dialect sets it.
    stream: bool = False


def prompt_field(prompt: Conversation | RawPrompts | str) -> str:
    """Returns the field that an error about this prompt names."""
    return "messages" if isinstance(prompt, Conversation) else "prompt"
