"""Converts Kimi's tokenizer, which is published as a tiktoken vocabulary and code of its own.

That code is never run. All that it adds to the vocabulary is a rule that splits text into words.
"""

import base64
from pathlib import Path
from typing import Any

from engine.models.hub import read_json

VOCABULARY = "tiktoken.model"

_CAPITAL = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_SMALL = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_BEFORE, _CONTRACTION = r"[^\r\n\p{L}\p{N}]?", "(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
WORDS = (
    rf"[\p{{Han}}]+|{_BEFORE}{_CAPITAL}*{_SMALL}+{_CONTRACTION}"
    rf"|{_BEFORE}{_CAPITAL}+{_SMALL}*{_CONTRACTION}"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_RESERVED_TOKENS = 256  # They follow the vocabulary, and tokenizer_config.json names some of them.


def is_kimi(folder: Path) -> bool:
    """Other models' tiktoken files go with other rules."""
    path = folder / "tokenizer_config.json"
    if not (path.is_file() and (folder / VOCABULARY).is_file()):
        return False
    code = str(read_json(path).get("auto_map"))
    return "tokenization_kimi" in code or "tokenization_moonshot" in code


def convert(folder: Path) -> Any:
    from tokenizers import AddedToken
    from transformers import PreTrainedTokenizerFast
    from transformers.convert_slow_tokenizer import TikTokenConverter

    lines = filter(None, map(bytes.split, (folder / VOCABULARY).read_bytes().splitlines()))
    ranks = {base64.b64decode(token): int(rank) for token, rank in lines}
    converter: Any = TikTokenConverter(pattern=WORDS)
    converter.load_tiktoken_bpe = lambda _: ranks  # Its own needs tiktoken, for these two lines.
    backend, config = converter.converted(), read_json(folder / "tokenizer_config.json")
    listed = config.get("added_tokens_decoder", {})
    for token_id in range(len(ranks), len(ranks) + _RESERVED_TOKENS):
        token = listed.get(str(token_id), {"content": f"<|reserved_token_{token_id}|>"})
        is_special = token.get("special", True)
        backend.add_tokens([AddedToken(token["content"], normalized=False, special=is_special)])
    template = folder / "chat_template.jinja"
    return PreTrainedTokenizerFast(
        tokenizer_object=backend,
        chat_template=template.read_text("utf-8")
        if template.is_file()
        else config.get("chat_template"),
        **{key: config[key] for key in ("bos_token", "eos_token", "pad_token") if key in config},
    )
