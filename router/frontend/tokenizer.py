"""The model's tokenizer, loaded once and shared by every request."""

from collections.abc import Collection
from typing import Any

from transformers import AutoTokenizer

from engine.errors import ConfigError
from router.chat.template import ChatTemplate
from router.frontend.detokenizer import Vocabulary


class Tokenizer:
    def __init__(self, folder: str, chat_template: str | None) -> None:
        try:
            hf_tokenizer: Any = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
            self._backend = hf_tokenizer.backend_tokenizer
        except Exception as error:  # Its loaders raise many types, bare Exception among them.
            reason = " ".join(str(error).split())[:300]
            raise ConfigError(f"tokenizer: cannot load the one in {folder}: {reason}") from error
        self._backend.no_truncation()
        self._backend.no_padding()
        self.longest_token = max(map(len, self._backend.get_vocab()))
        self._added = self._backend.get_added_tokens_decoder()
        self._vocabularies: dict[tuple[bool, tuple[int, ...]], Vocabulary] = {}
        self.chat_template = ChatTemplate(hf_tokenizer, chat_template)

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        # The batch form releases the GIL.
        encodings = self._backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        return list(encodings[0].ids)

    def offsets(self, text: str, add_special_tokens: bool) -> list[int]:
        """Returns where each token begins. The tokenizer's own starts may leave out a space."""
        [encoding] = self._backend.encode_batch([text], add_special_tokens=add_special_tokens)
        offsets, reached = [], 0
        for start, end in encoding.offsets:
            offsets.append(min(start, reached) if end > start else reached)
            reached = max(reached, end)
        return offsets

    def names(self, token_ids: list[int]) -> list[str]:
        return [self._backend.id_to_token(token_id) or "" for token_id in token_ids]

    def added_ids(self, texts: Collection[str]) -> dict[str, int]:
        """Returns the ids of those texts that are added tokens."""
        return {token.content: i for i, token in self._added.items() if token.content in texts}

    def spells_added_token(self, text: str) -> bool:
        return any(token.content in text for token in self._added.values() if token.content.strip())

    def decode(self, token_ids: list[int]) -> str:
        """Special tokens are kept. The batch form releases the GIL."""
        return str(self._backend.decode_batch([token_ids], skip_special_tokens=False)[0])

    def definition(self) -> bytes:
        return str(self._backend.to_str()).encode()

    def vocabulary(self, skip_special_tokens: bool, shown: tuple[int, ...] = ()) -> Vocabulary:
        """The tokens in `shown` are never skipped."""
        if (key := (skip_special_tokens, shown)) not in self._vocabularies:
            special = {i for i, token in self._added.items() if token.special}
            hidden = frozenset(special.difference(shown) if skip_special_tokens else ())
            self._vocabularies[key] = Vocabulary(self._backend, hidden)
        return self._vocabularies[key]
