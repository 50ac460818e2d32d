"""The model's tokenizer, loaded once and shared by every request."""

from collections.abc import Collection
from typing import Any

import tokenizers
from transformers import PreTrainedTokenizerBase

from engine.models.tokenizer import TokenizerSpec
from router.chat.image_marks import PLACEHOLDER
from router.chat.templates.default import default_template
from router.chat.templates.images import shows_images
from router.chat.templates.template import ChatTemplate
from router.chat.tools.registry import DSML
from router.frontend.detokenizer import Vocabulary


class Tokenizer:
    def __init__(self, spec: TokenizerSpec, chat_template: str | None) -> None:
        self._backend = tokenizers.Tokenizer.from_buffer(spec.definition)
        self.longest_token = max(map(len, self._backend.get_vocab()))
        self._added = self._backend.get_added_tokens_decoder()
        self._vocabularies: dict[tuple[bool, tuple[int, ...]], Vocabulary] = {}
        published = spec.chat_template or spec.processor_template
        source = default_template(published, has_dsml_token=bool(self.added_ids([DSML])))
        # This class renders templates, and holds no second copy of the vocabulary.
        renderer = PreTrainedTokenizerBase(chat_template=source, **spec.special_tokens)
        self.chat_template = ChatTemplate(renderer, chat_template)
        self._special_tokens = spec.special_tokens
        self._source = chat_template or source
        self._processor_source = None if chat_template else spec.processor_template

    def image_template(self, placeholder: str) -> ChatTemplate:
        """Returns the template for chats with images. As in transformers, the processor's wins.

        It writes a mark for each image, so a placeholder in a client's text is never taken for one.
        """

        def marked(source: Any) -> Any:
            if isinstance(source, dict):
                return {name: marked(text) for name, text in source.items()}
            return source and source.replace(placeholder, PLACEHOLDER)

        def template(source: Any) -> ChatTemplate:
            tokens = marked(self._special_tokens)
            return ChatTemplate(
                PreTrainedTokenizerBase(chat_template=marked(source), **tokens), None
            )

        if self._processor_source and shows_images(own := template(self._processor_source)):
            return own
        return template(self._source)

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

    def layout(self, texts: int) -> list[tuple[int, int, int | None]]:
        """Shows how one or two texts are encoded: each token's id, type and text, if it has one."""
        encoding = self._backend.encode("a", "a" if texts == 2 else None)
        return list(zip(encoding.ids, encoding.type_ids, encoding.sequence_ids, strict=True))

    def names(self, token_ids: list[int]) -> list[str]:
        return [self._backend.id_to_token(token_id) or "" for token_id in token_ids]

    def added_ids(self, texts: Collection[str]) -> dict[str, int]:
        """Returns the ids of those texts that are added tokens."""
        return {token.content: i for i, token in self._added.items() if token.content in texts}

    def special_tokens_in(self, texts: Collection[str]) -> dict[int, str]:
        joined = "\0".join(texts)
        special = ((i, token.content) for i, token in self._added.items() if token.special)
        return {i: content for i, content in special if content in joined} if texts else {}

    def spells_added_token(self, text: str) -> bool:
        return any(token.content in text for token in self._added.values() if token.content.strip())

    def vocabulary(self, skip_special_tokens: bool, shown: tuple[int, ...] = ()) -> Vocabulary:
        """The tokens in `shown` are never skipped."""
        if (key := (skip_special_tokens, shown)) not in self._vocabularies:
            special = {i for i, token in self._added.items() if token.special}
            hidden = frozenset(special.difference(shown) if skip_special_tokens else ())
            self._vocabularies[key] = Vocabulary(self._backend, hidden)
        return self._vocabularies[key]
