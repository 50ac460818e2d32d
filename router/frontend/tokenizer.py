"""From text and chats to token ids."""

from collections.abc import Collection
from typing import Any

from transformers import AutoTokenizer

from engine.errors import ConfigError
from router.errors import ApiError
from router.frontend.detokenizer import Vocabulary

# Arguments of transformers' own function. Through them a client could run its own template.
_RESERVED_KWARGS = frozenset(
    [
        "add_generation_prompt",
        "chat_template",
        "continue_final_message",
        "conversation",
        "messages",
        "return_assistant_tokens_mask",
        "tokenize",
    ]
)


class Tokenizer:
    def __init__(self, folder: str, chat_template: str | None) -> None:
        try:
            self._tokenizer: Any = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
            self._backend = self._tokenizer.backend_tokenizer
        except Exception as error:  # Its loaders raise many types, bare Exception among them.
            reason = " ".join(str(error).split())[:300]
            raise ConfigError(f"tokenizer: cannot load the one in {folder}: {reason}") from error
        self._backend.no_truncation()
        self._backend.no_padding()
        self.longest_token = max(map(len, self._backend.get_vocab()))
        self._added = self._backend.get_added_tokens_decoder()
        self._vocabularies: dict[tuple[bool, tuple[int, ...]], Vocabulary] = {}
        if chat_template:
            self._tokenizer.chat_template = chat_template
            self._check_template()
        self.template_source = str(self._tokenizer.chat_template)

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        # The batch form releases the GIL.
        encodings = self._backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        return list(encodings[0].ids)

    def offsets(self, text: str, add_special_tokens: bool) -> list[int]:
        """Where each token begins. Not by its own start, which may leave out a space."""
        [encoding] = self._backend.encode_batch([text], add_special_tokens=add_special_tokens)
        offsets, reached = [], 0
        for start, end in encoding.offsets:
            offsets.append(min(start, reached) if end > start else reached)
            reached = max(reached, end)
        return offsets

    def names(self, token_ids: list[int]) -> list[str]:
        return [self._backend.id_to_token(token_id) or "" for token_id in token_ids]

    def added_ids(self, texts: Collection[str]) -> dict[str, int]:
        """Those of the texts that are tokens of their own."""
        return {token.content: i for i, token in self._added.items() if token.content in texts}

    def spells_added_token(self, text: str) -> bool:
        return any(token.content in text for token in self._added.values() if token.content.strip())

    def decode(self, token_ids: list[int]) -> str:
        """With special tokens. The batch form releases the GIL."""
        return str(self._backend.decode_batch([token_ids], skip_special_tokens=False)[0])

    def definition(self) -> bytes:
        return str(self._backend.to_str()).encode()

    def vocabulary(self, skip_special_tokens: bool, shown: tuple[int, ...] = ()) -> Vocabulary:
        """`shown` are never skipped."""
        if (key := (skip_special_tokens, shown)) not in self._vocabularies:
            special = {i for i, token in self._added.items() if token.special}
            hidden = frozenset(special.difference(shown) if skip_special_tokens else ())
            self._vocabularies[key] = Vocabulary(self._backend, hidden)
        return self._vocabularies[key]

    def render_chat(
        self,
        messages: list[dict[str, Any]],
        add_generation_prompt: bool,
        continue_final_message: bool,
        kwargs: dict[str, Any],
    ) -> str:
        template = self._tokenizer.chat_template
        if not template:
            raise ApiError(
                400,
                "This model has no chat template. Use /v1/completions, or set `chat_template` in"
                " the cluster file.",
                "messages",
            )
        if reserved := sorted(_RESERVED_KWARGS & kwargs.keys()):
            raise ApiError(400, f"`{reserved[0]}` cannot be set here.", "chat_template_kwargs")
        if "developer" not in str(template):
            messages = [m | {"role": "system"} if m["role"] == "developer" else m for m in messages]
        try:
            text = self._tokenizer.apply_chat_template(
                messages,
                tokenize=False,
                add_generation_prompt=add_generation_prompt,
                continue_final_message=continue_final_message,
                **kwargs,
            )
        except Exception as error:  # A template is a program, and may raise anything.
            raise ApiError(400, f"The chat template failed: {error}", "messages") from error
        return str(text)

    def _check_template(self) -> None:
        try:
            self.render_chat([{"role": "user", "content": "Hello"}], True, False, {})
        except ApiError as error:
            raise ConfigError(f"chat_template: {error.__cause__}") from error
