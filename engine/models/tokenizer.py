"""Reads a tokenizer's files into one value, from which every process builds its tokenizer.

A cluster reads the files once, so that no restart can pick up other ones. transformers takes
seconds to import, so each function imports it only when it is called.
"""

import contextlib
import json
from pathlib import Path
from typing import Any

import msgspec

from engine.errors import ConfigError
from engine.models import kimi_tokenizer
from engine.models.hub import read_json

_SAMPLE = "The cat sat on the mat"
_ADVICE = "Set `tokenizer` to a folder or hub name that has a tokenizer.json"


class TokenizerSpec(msgspec.Struct, frozen=True):
    definition: bytes = b""  # It has tokenizer.json's format, and every file's added tokens.
    special_tokens: dict[str, str] = {}  # A chat template knows them by their keys.
    chat_template: str | dict[str, str] | None = None  # Several templates have a name each.
    eos_token_id: int | None = None
    warnings: tuple[str, ...] = ()
    processor_template: str | None = None  # A model that sees images may have a second one.


def read_tokenizer(folder: Path, vocab_size: int | None = None) -> TokenizerSpec:
    """An added token beyond the model's `vocab_size` has no embedding, so it stays plain text."""
    loaded = _load(folder) if (folder / "tokenizer.json").is_file() else _convert(folder)
    backend = loaded.backend_tokenizer
    backend.no_truncation()
    backend.no_padding()
    if getattr(backend.model, "dropout", None):  # It would split each prompt at random.
        backend.model.dropout = None
    definition = backend.to_str()
    if vocab_size and backend.get_vocab_size() > vocab_size:
        content = json.loads(definition)
        content["added_tokens"] = [t for t in content["added_tokens"] if t["id"] < vocab_size]
        definition = json.dumps(content)
    special = {key: t for key, t in loaded.special_tokens_map.items() if isinstance(t, str)}
    if "eos_token" not in special:
        special = _default_special_tokens(folder, backend) | special
    return TokenizerSpec(
        definition.encode(),
        special,
        loaded.chat_template,
        backend.token_to_id(special["eos_token"]) if "eos_token" in special else None,
        _renumbered_tokens(folder, backend),
        _processor_template(folder),
    )


def _processor_template(folder: Path) -> str | None:
    """transformers' processors read these files, and its tokenizers do not."""
    for name in ("chat_template.json", "processor_config.json"):
        with contextlib.suppress(ConfigError):  # The tokenizer's own template may be enough.
            if isinstance(template := read_json(folder / name).get("chat_template"), str):
                return template
    return None


def _load(folder: Path) -> Any:
    """The class that tokenizer_config.json names would replace tokenizer.json's rules by its own.

    Those need not fit: DeepSeek's byte-level tokenizers name Llama's SentencePiece class.
    """
    from transformers import PreTrainedTokenizerFast

    try:
        return PreTrainedTokenizerFast.from_pretrained(folder)
    except Exception as error:  # The tokenizers library raises a bare Exception.
        raise ConfigError(f"tokenizer: cannot load the one in {folder}: {_brief(error)}") from error


def _convert(folder: Path) -> Any:
    """The older files hold only a vocabulary, so the named class has to supply the rules."""
    from transformers import AutoTokenizer

    problem = f"tokenizer: {folder} has no tokenizer.json, and"
    try:
        loaded: Any = (
            kimi_tokenizer.convert(folder)
            if kimi_tokenizer.is_kimi(folder)
            else AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        )
        backend = loaded.backend_tokenizer
        returned = backend.decode(backend.encode(_SAMPLE, add_special_tokens=False).ids)
    except Exception as error:
        reason = f"its other files cannot be converted ({_brief(error)})"
        if "tiktoken" in str(error):  # transformers tries that format last, whatever the file is.
            reason = "its tokenizer.model cannot be read as a SentencePiece model"
        raise ConfigError(f"{problem} {reason}. {_ADVICE}") from error
    if returned.strip() not in (_SAMPLE, _SAMPLE.lower()):  # BERT's may know no capitals.
        raise ConfigError(
            f"{problem} the class {type(loaded).__name__} does not fit its vocabulary: it turns"
            f" {_SAMPLE!r} into {returned!r}. {_ADVICE}"
        )
    return loaded


def _default_special_tokens(folder: Path, backend: Any) -> dict[str, str]:
    """Some checkpoints, such as GPT-2's, leave their special tokens to the tokenizer's class."""
    from transformers import AutoTokenizer

    with contextlib.suppress(Exception):  # A class that cannot load has nothing to add.
        named = AutoTokenizer.from_pretrained(folder, trust_remote_code=False).special_tokens_map
        return {key: text for key, text in named.items() if backend.token_to_id(text) is not None}
    return {}


def _renumbered_tokens(folder: Path, backend: Any) -> tuple[str, ...]:
    """transformers gives a token that tokenizer.json lacks the next free id, whatever is listed."""
    path = folder / "tokenizer_config.json"
    listed = read_json(path).get("added_tokens_decoder", {}) if path.is_file() else {}
    for listed_id, token in listed.items():
        if (actual := backend.token_to_id(token["content"])) != int(listed_id):
            return (
                f"tokenizer: {path} gives {token['content']!r} the id {listed_id}, which does not"
                f" fit the vocabulary. It has the id {actual}, as in transformers",
            )
    return ()


def _brief(error: Exception) -> str:
    return " ".join(str(error).split())[:300]
