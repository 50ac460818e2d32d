"""From a body and a prompt's ids to a resume record. Every id and limit is checked here."""

import secrets
from collections.abc import Sequence
from typing import Annotated, Any

import msgspec
from msgspec.structs import replace

from engine.protocol.messages import ResumeRecord, SamplingParams
from router.api.requests import ChatBody, CompletionBody
from router.config import RouterSettings
from router.errors import ApiError, too_long

_DEFAULT_COMPLETION_TOKENS = 16  # OpenAI's.
_GREEDY_BELOW = 1e-5


def sampling_params(
    body: ChatBody | CompletionBody, settings: RouterSettings, grammar: str
) -> SamplingParams:
    """All but `max_tokens`, which may depend on the prompt."""
    defaults, echoes = settings.defaults, isinstance(body, CompletionBody) and body.echo
    if body.token_limit == 0 and not echoes:
        raise ApiError(400, "`max_tokens` must be at least 1, except with `echo`.", "max_tokens")
    require_known(body.stop_token_ids, settings.vocab_size, "stop_token_ids")
    try:
        biases = {int(token_id): bias for token_id, bias in body.logit_bias.items()}
    except ValueError:
        raise ApiError(400, "The keys of `logit_bias` must be token ids.", "logit_bias") from None
    require_known(list(biases), settings.vocab_size, "logit_bias")
    # A grammar has nothing to offer after its end.
    ends = () if body.ignore_eos and not grammar else defaults.eos_token_ids
    if body.min_tokens and len({*body.stop_token_ids, *ends}) == settings.vocab_size:
        raise ApiError(400, "With `min_tokens`, some token must not stop.", "stop_token_ids")

    def given(name: str) -> Any:
        return getattr(defaults if getattr(body, name) is None else body, name)

    return SamplingParams(
        max_tokens=0,
        temperature=0.0 if given("temperature") < _GREEDY_BELOW else given("temperature"),
        top_k=given("top_k") if 0 < given("top_k") < settings.vocab_size else 0,
        top_p=given("top_p"),
        min_p=given("min_p"),
        stop_token_ids=body.stop_token_ids + ends,
        repetition_penalty=given("repetition_penalty"),
        frequency_penalty=body.frequency_penalty,
        presence_penalty=body.presence_penalty,
        min_tokens=body.min_tokens,
        logit_bias=tuple(biases.items()),
        grammar=grammar,
        logprobs=body.alternatives,
        prompt_logprobs=body.alternatives if echoes else None,
    )


def make_record(
    body: ChatBody | CompletionBody,
    prompt_ids: list[int],
    params: SamplingParams,
    settings: RouterSettings,
    prefill_tokens: int | None,
    decode_tokens: int | None,
) -> ResumeRecord:
    """The last two are the most tokens that each role's KV pool can hold."""
    field, size = "messages" if isinstance(body, ChatBody) else "prompt", len(prompt_ids)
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
    room, max_tokens = limit - size, body.token_limit
    if max_tokens is None:
        usual = room if isinstance(body, ChatBody) else min(room, _DEFAULT_COMPLETION_TOKENS)
        max_tokens = max(usual, body.min_tokens)
    if max_tokens > room:
        detail = (
            f"you requested {size + max_tokens} tokens"
            f" ({size} in the prompt, {max_tokens} for the completion)"
        )
        raise too_long(limit, detail, field)
    if body.min_tokens > max_tokens:
        raise ApiError(400, f"`min_tokens` is more than the {max_tokens} allowed.", "min_tokens")
    require_known(prompt_ids, settings.vocab_size, field)
    # Prefill always ends in a token. With `max_tokens: 0`, the client is not shown it.
    seed = secrets.randbits(63) if body.seed is None else body.seed
    params = replace(params, max_tokens=max_tokens or 1, seed=seed)
    return ResumeRecord(tuple(prompt_ids), params, cache_salt=body.cache_salt)


def require_known(token_ids: Sequence[int], vocab_size: int, field: str) -> None:
    known: Any = Annotated[int, msgspec.Meta(ge=0, lt=vocab_size)]
    try:
        if token_ids:
            msgspec.convert(token_ids, list[known])  # Several times as fast as a loop.
    except msgspec.ValidationError:
        wrong = next(token_id for token_id in token_ids if not 0 <= token_id < vocab_size)
        message = f"Token id {wrong} is outside the vocabulary of {vocab_size}."
        raise ApiError(400, message, field) from None
