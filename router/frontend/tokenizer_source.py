"""The tokenizer as grammars need it, the same for the router's checker and for every worker."""

from engine.config import TokenizerSource
from router.config import RouterSettings


def tokenizer_source(settings: RouterSettings) -> TokenizerSource:
    definition = settings.tokenizer.definition
    return TokenizerSource(definition, settings.vocab_size, settings.defaults.eos_token_ids)
