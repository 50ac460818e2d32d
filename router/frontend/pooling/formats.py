"""How one text, or a query and a document, become a model's input of at most so many tokens.

Only the texts are ever cut, since a model reads its result at the tokens around them.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from router.frontend.pooling.request import Side, TokenizedInput
from router.frontend.tokenizer import Tokenizer

Encode = Callable[[str], list[int]]  # It adds no special tokens.
Render = Callable[[Sequence[str]], str]

# Qwen3-Reranker was trained on this prompt, which its model card gives.
_QWEN3_OPENING = "<|im_start|>system"
_QWEN3_PROMPT = (
    _QWEN3_OPENING + "\nJudge whether the Document meets the requirements based on the Query and"
    ' the Instruct provided. Note that the answer can only be "yes" or "no".<|im_end|>\n'
    "<|im_start|>user\n<Instruct>: {}\n<Query>: {}\n<Document>: {}<|im_end|>\n"
    "<|im_start|>assistant\n<think>\n\n</think>\n\n"
)
_QWEN3_INSTRUCTION = "Given a web search query, retrieve relevant passages that answer the query"


class Truncation(NamedTuple):
    limit: int | None  # Without one, nothing is cut.
    side: Side = "right"

    def cut(self, token_ids: list[int], kept: int) -> list[int]:
        return token_ids[:kept] if self.side == "right" else token_ids[len(token_ids) - kept :]


class SpecialTokens:
    """What a tokenizer puts before, between and after so many texts."""

    def __init__(self, tokenizer: Tokenizer, texts: int) -> None:
        self._parts: list[list[int]] = [[] for _ in range(texts + 1)]
        self._first_types = 0  # So many of these tokens have the token type 0.
        self._has_types, place = False, 0
        for token_id, token_type, text in tokenizer.layout(texts):
            if text is None:
                self._parts[place].append(token_id)
                self._first_types += 0 if token_type else 1
            else:
                place, self._has_types = text + 1, bool(token_type)
        self._count, self.leading = sum(map(len, self._parts)), len(self._parts[0])

    def around(self, texts: Sequence[list[int]], truncation: Truncation) -> TokenizedInput:
        if truncation.limit is not None:
            kept = _longest_first(list(map(len, texts)), truncation.limit - self._count)
            texts = list(map(truncation.cut, texts, kept))
        token_ids = list(self._parts[0])
        for text, after in zip(texts, self._parts[1:], strict=True):
            token_ids += text + after
        second_start = self._first_types + len(texts[0]) if self._has_types else 0
        return TokenizedInput(token_ids, second_start)


def in_template(
    render: Render,
    texts: Sequence[str],
    truncation: Truncation,
    tokenizer: Tokenizer,
    encode: Encode,
) -> TokenizedInput:
    """Tokens may merge where a text meets the template, so a cut may take several tries."""
    token_ids = encode(render(texts))
    if truncation.limit is None or len(token_ids) <= truncation.limit:
        return TokenizedInput(token_ids)
    offsets = [tokenizer.offsets(text, False) for text in texts]
    room = sum(counts := list(map(len, offsets)))
    while room > 0 and (excess := len(token_ids) - truncation.limit) > 0:
        kept = _longest_first(counts, room := room - excess)
        parts = zip(texts, offsets, kept, strict=True)
        token_ids = encode(render([cut_text(*part, truncation.side) for part in parts]))
    return TokenizedInput(token_ids)


def cut_text(text: str, offsets: list[int], tokens: int, side: Side = "right") -> str:
    """`offsets` says where each of the text's tokens begins."""
    if tokens >= len(offsets):
        return text
    if side == "right":
        return text[: offsets[tokens]]
    return text[offsets[-tokens] :] if tokens else ""


def qwen3_reranker_prompt(instruction: str, texts: Sequence[str]) -> str:
    query, document = texts
    if query.startswith(_QWEN3_OPENING):  # Many of vLLM's clients write the prompt themselves.
        return query + document
    return _QWEN3_PROMPT.format(instruction or _QWEN3_INSTRUCTION, query, document)


def _longest_first(lengths: list[int], room: int) -> list[int]:
    """Returns how many tokens each of one or two texts keeps, as transformers' tokenizers do."""
    room = max(room, 0)
    if len(lengths) == 1 or sum(lengths) <= room:
        return [min(length, room) for length in lengths]
    shorter = min(*lengths, room // 2)
    return [shorter, room - shorter] if lengths[0] <= lengths[1] else [room - shorter, shorter]
