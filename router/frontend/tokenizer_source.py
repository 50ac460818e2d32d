"""The tokenizer as grammars need it, the same for the router's checker and for every worker."""

from engine.config import TokenizerSource
from router.config import ServedModel


def tokenizer_source(model: ServedModel) -> TokenizerSource:
    definition = model.tokenizer.definition
    return TokenizerSource(definition, model.vocab_size, model.defaults.eos_token_ids)
