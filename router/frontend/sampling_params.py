"""From a request and a prompt's ids to a resume record. Its limits are checked here."""

import secrets
from collections.abc import Sequence
from typing import Annotated, Any

import msgspec
from msgspec.structs import replace

from engine.protocol.messages import ResumeRecord, SamplingParams
from router.chat.conversation import Conversation
from router.config import ServedModel
from router.errors import ApiError, too_long
from router.frontend.request import GenerateRequest, prompt_field

_GREEDY_BELOW = 1e-5


def sampling_params(
    request: GenerateRequest, model: ServedModel, eos_token_ids: tuple[int, ...]
) -> SamplingParams:
    """`make_record` sets `max_tokens` and the seed, which differ from prompt to prompt."""
    defaults, options = model.defaults, request.sampling
    if request.max_tokens == 0 and not request.echo:
        raise ApiError(400, "`max_tokens` must be at least 1, except with `echo`.", "max_tokens")
    require_known(options.stop_token_ids, model.vocab_size, "stop_token_ids")
    require_known(list(request.logit_bias), model.vocab_size, "logit_bias")
    ends = () if options.ignore_eos else eos_token_ids
    stop_ids = {*options.stop_token_ids, *eos_token_ids}
    if options.min_tokens and len(stop_ids) == model.vocab_size:
        raise ApiError(400, "With `min_tokens`, some token must not stop.", "stop_token_ids")

    def given(name: str) -> Any:
        return getattr(defaults if getattr(options, name) is None else options, name)

    return SamplingParams(
        max_tokens=0,
        temperature=0.0 if given("temperature") < _GREEDY_BELOW else given("temperature"),
        top_k=given("top_k") if 0 < given("top_k") < model.vocab_size else 0,
        top_p=given("top_p"),
        min_p=given("min_p"),
        stop_token_ids=options.stop_token_ids + ends,
        repetition_penalty=given("repetition_penalty"),
        frequency_penalty=options.frequency_penalty,
        presence_penalty=options.presence_penalty,
        min_tokens=options.min_tokens,
        logit_bias=tuple(request.logit_bias.items()),
        logprobs=request.logprobs,
        prompt_logprobs=request.logprobs if request.echo else None,
    )


def make_record(
    request: GenerateRequest,
    prompt_ids: tuple[int, ...],
    params: SamplingParams,
    model: ServedModel,
    prefill_tokens: int | None,
    decode_tokens: int | None,
) -> ResumeRecord:
    """`prefill_tokens` and `decode_tokens` are the most that each role's block pool can hold."""
    field, size, options = prompt_field(request.prompt), len(prompt_ids), request.sampling
    if not prompt_ids:
        raise ApiError(400, "The prompt is empty.", field)
    limit = min(model.max_model_len, decode_tokens or model.max_model_len)
    if size >= limit:
        raise too_long(
            limit, f"your prompt has {size} tokens, which leaves none to answer in", field
        )
    if prefill_tokens and size > prefill_tokens:
        detail = f"your prompt has {size} tokens, more than a prefill worker's KV cache holds"
        raise too_long(prefill_tokens, detail, field)
    tokens_left, max_tokens = limit - size, request.max_tokens
    if max_tokens is None:
        usual = min(tokens_left, request.default_max_tokens or tokens_left)
        max_tokens = max(usual, options.min_tokens)
    elif isinstance(request.prompt, Conversation):  # Editors send a large number as a mere cap.
        max_tokens = min(max_tokens, max(tokens_left, options.min_tokens))
    if max_tokens > tokens_left:
        detail = (
            f"you requested {size + max_tokens} tokens"
            f" ({size} in the prompt, {max_tokens} for the completion)"
        )
        raise too_long(limit, detail, field)
    if options.min_tokens > max_tokens:
        raise ApiError(400, f"`min_tokens` is more than the {max_tokens} allowed.", "min_tokens")
    seed = secrets.randbits(63) if options.seed is None else options.seed
    # Prefill always ends in a token. With `max_tokens: 0`, the client is not shown it.
    params = replace(params, max_tokens=max_tokens or 1, seed=seed)
    # No tenant's name has a slash, so no `cache_salt` can give one tenant another's salt.
    salt = f"{request.tenant}/{request.cache_salt}"
    return ResumeRecord(
        prompt_ids, params, cache_salt=salt, tenant=request.tenant, priority=request.priority
    )


def require_known(token_ids: Sequence[int], vocab_size: int, field: str) -> None:
    known: Any = Annotated[int, msgspec.Meta(ge=0, lt=vocab_size)]
    try:
        if token_ids:
            msgspec.convert(token_ids, list[known])  # This is several times as fast as a loop.
    except msgspec.ValidationError:
        wrong = next(token_id for token_id in token_ids if not 0 <= token_id < vocab_size)
        message = f"Token id {wrong} is outside the vocabulary of {vocab_size}."
        raise ApiError(400, message, field) from None
