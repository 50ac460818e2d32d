"""From a parsed body to a resume record. Every id and limit is checked here, before any worker."""

import secrets
from collections.abc import Sequence
from typing import Annotated, Any

import msgspec

from engine.messages import ResumeRecord, SamplingParams
from router.api.schema import ChatBody, CompletionBody
from router.errors import ApiError, too_long
from router.settings import RouterSettings
from router.tokenizer import Tokenizer

_DEFAULT_COMPLETION_TOKENS = 16  # OpenAI's.
_GREEDY_BELOW = 1e-5


def require_model(name: str, settings: RouterSettings) -> None:
    if name and name not in settings.model_names:
        served = ", ".join(settings.model_names)
        message = f"The model `{name[:200]}` does not exist. This server has: {served}."
        raise ApiError(404, message, "model", "model_not_found")


def tokenize(body: ChatBody | CompletionBody, tokenizer: Tokenizer, limit: int) -> list[int]:
    prompt: str | list[int]
    if isinstance(body, ChatBody):
        if len(body.messages) > limit:  # Rendering them all would take seconds.
            raise too_long(limit, f"your chat has {len(body.messages)} messages", "messages")
        prompt = tokenizer.render_chat(
            [message.for_template() for message in body.messages],
            body.add_generation_prompt and not body.continue_final_message,
            body.continue_final_message,
            body.chat_template_kwargs,
        )
    else:
        prompt = body.single_prompt()
    if isinstance(prompt, str):
        return tokenizer.encode(prompt, body.add_special_tokens, limit, _prompt_field(body))
    return prompt


def make_record(
    body: ChatBody | CompletionBody,
    prompt_ids: list[int],
    settings: RouterSettings,
    prefill_tokens: int | None,
    decode_tokens: int | None,
) -> ResumeRecord:
    """The last two are the most tokens that each role's KV pool can hold."""
    field, size = _prompt_field(body), len(prompt_ids)
    if not prompt_ids:
        raise ApiError(400, "The prompt is empty.", field)
    limit = min(settings.max_model_len, decode_tokens or settings.max_model_len)
    if size >= limit:
        raise too_long(
            limit, f"your prompt has {size} tokens, which leaves none to answer in", field
        )
    if prefill_tokens and size > prefill_tokens:
        detail = f"your prompt has {size} tokens, more than a prefill worker's KV cache holds"
        raise too_long(prefill_tokens, detail, field)
    room = limit - size
    default = room if isinstance(body, ChatBody) else min(room, _DEFAULT_COMPLETION_TOKENS)
    max_tokens = body.max_completion_tokens or body.max_tokens or default
    if max_tokens > room:
        detail = (
            f"you requested {size + max_tokens} tokens"
            f" ({size} in the prompt, {max_tokens} for the completion)"
        )
        raise too_long(limit, detail, field)
    _require_known(prompt_ids, settings.vocab_size, field)
    if body.stop_token_ids:
        _require_known(body.stop_token_ids, settings.vocab_size, "stop_token_ids")

    defaults = settings.defaults
    temperature = defaults.temperature if body.temperature is None else body.temperature
    top_k = defaults.top_k if body.top_k is None else body.top_k
    params = SamplingParams(
        max_tokens=max_tokens,
        temperature=0.0 if temperature < _GREEDY_BELOW else temperature,
        top_k=top_k if 0 < top_k < settings.vocab_size else 0,
        top_p=defaults.top_p if body.top_p is None else body.top_p,
        seed=secrets.randbits(63) if body.seed is None else body.seed,
        stop_token_ids=body.stop_token_ids + (() if body.ignore_eos else defaults.eos_token_ids),
        repetition_penalty=body.repetition_penalty,
        frequency_penalty=body.frequency_penalty,
        presence_penalty=body.presence_penalty,
    )
    return ResumeRecord(tuple(prompt_ids), params, cache_salt=body.cache_salt)


def _require_known(token_ids: Sequence[int], vocab_size: int, field: str) -> None:
    known: Any = Annotated[int, msgspec.Meta(ge=0, lt=vocab_size)]
    try:
        msgspec.convert(token_ids, list[known])  # Several times as fast as a loop.
    except msgspec.ValidationError:
        wrong = next(token_id for token_id in token_ids if not 0 <= token_id < vocab_size)
        message = f"Token id {wrong} is outside the vocabulary of {vocab_size}."
        raise ApiError(400, message, field) from None


def _prompt_field(body: ChatBody | CompletionBody) -> str:
    return "messages" if isinstance(body, ChatBody) else "prompt"
