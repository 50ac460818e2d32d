"""Tokenizes a pooling request. A bad one fails here, before any worker hears of it."""

import functools
import re
from collections.abc import Iterable, Sequence

from engine.models.spec.pooling import PoolingSpec
from router.config import ServedModel
from router.errors import ApiError, over_limit, too_long
from router.executor import Checkpoint
from router.frontend.pooling.formats import (
    Encode,
    Render,
    SpecialTokens,
    Truncation,
    cut_text,
    in_template,
    qwen3_reranker_prompt,
)
from router.frontend.pooling.request import PoolingOptions, ScoringOptions, TokenizedInput
from router.frontend.prompt_limits import PromptLimits, require_few_tokens
from router.frontend.sampling_params import require_known
from router.frontend.tokenizer import Tokenizer

MAX_INPUTS = 2048  # OpenAI has the same limit.


class PoolingProcessor:
    """Its methods run off the event loop."""

    def __init__(self, served: ServedModel, spec: PoolingSpec, tokenizer: Tokenizer) -> None:
        self.served, self.spec, self._tokenizer = served, spec, tokenizer
        self._limits = PromptLimits(tokenizer, served.max_model_len)
        self._single, self._pair = SpecialTokens(tokenizer, 1), SpecialTokens(tokenizer, 2)
        # A tokenizer's own template is usually one for chats, which knows nothing of documents.
        knows_pairs = re.search("['\"]document['\"]", tokenizer.chat_template.source)
        self._has_pair_template = bool(served.chat_template or knows_pairs)

    def embedding_inputs(
        self,
        given: Sequence[str] | Sequence[list[int]],
        options: PoolingOptions,
        field: str,
        check: Checkpoint,
        add_special_tokens: bool = True,
    ) -> list[TokenizedInput]:
        """Token ids are taken as they are."""
        _require_few(len(given), field)
        rules, prompt = self.spec.text, self._prompt(options)
        truncation, encode = self._truncation(options), self._encoder(options, field, check)
        skipped = 0
        if prompt and not rules.pools_prompt:
            skipped = len(encode(prompt)) + (self._single.leading if add_special_tokens else 0)

        def as_given(token_ids: list[int]) -> TokenizedInput:
            kept = min(len(token_ids), truncation.limit or len(token_ids))
            return TokenizedInput(truncation.cut(token_ids, kept))

        def tokenize(text: str | list[int]) -> TokenizedInput:
            if not isinstance(text, str):
                return as_given(text)
            if rules.is_chat:
                render = self._renderer(("user",), prompt, options, check)
                return in_template(render, [text], truncation, self._tokenizer, encode)
            ids = encode(prompt + text)
            own = self._single.around([ids], truncation) if add_special_tokens else as_given(ids)
            return own._replace(skipped_tokens=skipped)

        return self._checked(map(tokenize, given), truncation, field, check)

    def scoring_inputs(
        self, queries: list[str], documents: list[str], options: ScoringOptions, check: Checkpoint
    ) -> list[TokenizedInput]:
        """A model that embeds gets the queries and then the documents. Any other gets pairs."""
        _require_few(len(documents), "documents")
        queries = self._cut(queries, options.max_tokens_per_query, "query", check)
        documents = self._cut(documents, options.max_tokens_per_doc, "documents", check)
        if self.spec.task == "embed":
            return [
                *self.embedding_inputs(queries, options, "query", check),
                *self.embedding_inputs(documents, options, "documents", check),
            ]
        truncation, encode = self._truncation(options), self._encoder(options, "documents", check)
        pairs = zip(queries * (len(documents) // len(queries)), documents, strict=True)
        if render := self._pair_renderer(options, check):
            inputs = (in_template(render, p, truncation, self._tokenizer, encode) for p in pairs)
        else:
            prompt = self._prompt(options)
            encode_query = functools.lru_cache(1)(self._encoder(options, "query", check))
            inputs = (
                self._pair.around([encode_query(prompt + query), encode(document)], truncation)
                for query, document in pairs
            )
        return self._checked(inputs, truncation, "documents", check)

    def _prompt(self, options: PoolingOptions) -> str:
        rules, name = self.spec.text, options.prompt_name
        if name is not None and name not in rules.prompts:
            known = ", ".join(rules.prompts) or "none"
            message = f"This model has no prompt `{name[:200]}`. It has: {known}."
            raise ApiError(400, message, "prompt_name")
        return rules.default_prompt if name is None else rules.prompts[name]

    def _truncation(self, options: PoolingOptions) -> Truncation:
        limit, most = options.truncate_prompt_tokens, self.served.max_model_len
        if limit is not None and not (limit == -1 or 0 < limit <= most):
            message = f"`truncate_prompt_tokens` must be -1, or from 1 to {most}."
            raise ApiError(400, message, "truncate_prompt_tokens")
        return Truncation(most if limit == -1 else limit, options.truncation_side)

    def _encoder(self, options: PoolingOptions, field: str, check: Checkpoint) -> Encode:
        is_cut = options.truncate_prompt_tokens is not None
        encode = self._limits.encode_any if is_cut else self._limits.encode
        lowers = self.spec.text.lowers_case
        return lambda text: encode(text.lower() if lowers else text, False, field, check)

    def _cut(self, texts: list[str], tokens: int, field: str, check: Checkpoint) -> list[str]:
        def cut(text: str) -> str:
            if len(self._limits.encode_any(text, False, field, check)) <= tokens:
                return text
            return cut_text(text, self._tokenizer.offsets(text, False), tokens)

        return list(map(cut, texts)) if tokens else texts

    def _pair_renderer(self, options: ScoringOptions, check: Checkpoint) -> Render | None:
        instruction = options.chat_template_kwargs.get("instruction") or options.instruction
        prompt = str(instruction or self._prompt(options))
        if self._has_pair_template:
            kwargs = {"instruction": instruction} if instruction else {}
            return self._renderer(("query", "document"), prompt, options, check, **kwargs)
        if self.spec.text.is_qwen3_reranker:
            return functools.partial(qwen3_reranker_prompt, prompt)
        return None

    def _renderer(
        self,
        roles: Sequence[str],
        prompt: str,
        options: PoolingOptions,
        check: Checkpoint,
        **more_kwargs: object,
    ) -> Render:
        """As in sentence-transformers, a prompt becomes a system message."""
        stored, template = dict(self.spec.text.template_kwargs), self._tokenizer.chat_template
        ends_open = bool(stored.pop("add_generation_prompt", False))
        kwargs = stored | self.served.default_chat_template_kwargs | more_kwargs
        kwargs |= options.chat_template_kwargs
        system = [{"role": "system", "content": prompt}] if prompt else []

        def render(texts: Sequence[str]) -> str:
            own = [{"role": role, "content": text} for role, text in zip(roles, texts, strict=True)]
            return template.render([*system, *own], kwargs, ends_open, checkpoint=check)

        return render

    def _checked(
        self, inputs: Iterable[TokenizedInput], cut: Truncation, field: str, check: Checkpoint
    ) -> list[TokenizedInput]:
        """`inputs` are made one by one, so the first bad one ends the work."""
        checked, tokens, most = [], 0, self.served.max_model_len
        for index, each in enumerate(inputs):
            if not (length := len(each.token_ids)):
                raise ApiError(400, f"Input {index} has no tokens.", field)
            if cut.limit and length > cut.limit:
                message = f"The model's own tokens around the text are more than {cut.limit}."
                raise ApiError(400, message, "truncate_prompt_tokens")
            if length > most:
                advice = "Shorten it, or send `truncate_prompt_tokens: -1`"
                raise too_long(most, f"input {index} has {length} tokens. {advice}", field)
            require_few_tokens(tokens := tokens + length, field)
            checked.append(each)
            check()
        # One call for all inputs is much cheaper than one for each.
        require_known(
            [i for each in checked for i in each.token_ids], self.served.vocab_size, field
        )
        return checked


def _require_few(count: int, field: str) -> None:
    if not count:
        raise ApiError(400, f"`{field}` is empty.", field)
    if count > MAX_INPUTS:
        message = f"`{field}` has more than {MAX_INPUTS:,} entries. Send fewer at once."
        raise over_limit(400, message, "inputs", field)
