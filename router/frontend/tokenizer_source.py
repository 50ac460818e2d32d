"""The tokenizer as grammars need it, the same for the router's checker and for every worker."""

from pathlib import Path

from engine.config import TokenizerSource
from router.config import RouterSettings


def tokenizer_source(settings: RouterSettings) -> TokenizerSource:
    path = Path(settings.tokenizer_folder, "tokenizer.json")
    if path.is_file():
        definition = path.read_bytes()
    else:
        from router.frontend.tokenizer import Tokenizer  # This import takes seconds.

        definition = Tokenizer(settings.tokenizer_folder, None).definition()
    return TokenizerSource(definition, settings.vocab_size, settings.defaults.eos_token_ids)
