"""The replies of completions, chats and /v1/models. A field that is UNSET is left out."""

from typing import Literal

from msgspec import UNSET, Struct, UnsetType

from router.frontend.output_processor import FinishReason


class PromptTokensDetails(Struct):
    cached_tokens: int


class CompletionTokensDetails(Struct):
    reasoning_tokens: int


class TokenUsage(Struct):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: PromptTokensDetails
    completion_tokens_details: CompletionTokensDetails | UnsetType = UNSET


class CompletionLogprobs(Struct):
    tokens: list[str] = []
    token_logprobs: list[float | None] = []
    top_logprobs: list[dict[str, float] | None] = []
    text_offset: list[int] = []


class CompletionChoice(Struct):
    index: int
    text: str
    logprobs: CompletionLogprobs | None
    finish_reason: FinishReason | None
    token_ids: list[int] | UnsetType = UNSET
    prompt_token_ids: tuple[int, ...] | UnsetType = UNSET


class Alternative(Struct, gc=False):
    token: str
    logprob: float
    bytes: list[int]


class TokenLogprob(Alternative, gc=False):
    top_logprobs: list[Alternative]


class ChatLogprobs(Struct):
    content: list[TokenLogprob]


class FunctionCall(Struct):
    arguments: str
    name: str | UnsetType = UNSET


class CustomCall(Struct):
    name: str
    input: str


class MessageToolCall(Struct):
    function: FunctionCall | UnsetType = UNSET
    # Only a stream has the index. There, the id and the type come only with a call's start.
    index: int | UnsetType = UNSET
    id: str | UnsetType = UNSET
    type: Literal["function", "custom"] | UnsetType = UNSET
    custom: CustomCall | UnsetType = UNSET


class Message(Struct):
    role: Literal["assistant"] | UnsetType = UNSET
    content: str | UnsetType | None = UNSET
    # Clients look for the reasoning under either name.
    reasoning: str | UnsetType = UNSET
    reasoning_content: str | UnsetType = UNSET
    tool_calls: list[MessageToolCall] | UnsetType = UNSET
    function_call: FunctionCall | UnsetType = UNSET  # It answers a request with `functions`.


class ChatChoice(Struct, kw_only=True):
    index: int
    message: Message | UnsetType = UNSET
    delta: Message | UnsetType = UNSET
    logprobs: ChatLogprobs | None = None
    finish_reason: FinishReason | Literal["function_call"] | None = None
    token_ids: list[int] | UnsetType = UNSET


class Completion(Struct):
    id: str
    object: str
    created: int
    model: str
    choices: list[CompletionChoice] = []
    usage: TokenUsage | UnsetType | None = UNSET


class ChatCompletion(Struct):
    id: str
    object: str
    created: int
    model: str
    choices: list[ChatChoice] = []
    usage: TokenUsage | UnsetType | None = UNSET
    prompt_token_ids: tuple[int, ...] | UnsetType = UNSET


class Model(Struct):
    id: str
    object: Literal["model"]
    created: int
    owned_by: str
    max_model_len: int
    parent: str | None = None  # An adapter has its base model here.


class ModelList(Struct):
    object: Literal["list"]
    data: list[Model]
