"""The two ways in which a step's inputs pass through transformers' modules.

Each takes a batch that is sorted by length. It returns every token's final state, end to end, or
else each input's logit, if the module is an encoder with its classifier.
"""

import itertools
import threading
from collections.abc import Iterator, Sequence
from types import MappingProxyType
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from engine.models.pooling.batch import PoolingBatch
from engine.models.pooling.describe import first_position
from engine.models.transformers_impl.modules import WITHOUT_MASKS, Modules

# In these model types, tokens meet only in plain attention, so inputs can lie end to end. An
# encoder's row names the module after which its classifier reads only an input's first token.
_UNPADDED = MappingProxyType(
    {
        "albert": "encoder",
        "bert": "encoder",
        "camembert": "encoder",
        "distilbert": "transformer",
        "electra": "encoder",
        "roberta": "encoder",
        "xlm-roberta": "encoder",
        "llama": "",
        "mistral": "",
        "qwen2": "",
        "qwen3": "",
    }
)
# A further pass costs about as much as this much padding.
_PADDING_TOKENS = 64


def can_go_unpadded(config: Any, max_model_len: int) -> bool:
    window = getattr(config, "sliding_window", None) or max_model_len
    has_plain_mask = window >= max_model_len and getattr(config, "is_causal", True)
    return config.model_type in _UNPADDED and bool(has_plain_mask)


class Unpadded:
    """The inputs form one row, and only our attention function knows where each of them ends."""

    def __init__(self, module: Any, gives_logits: bool) -> None:
        self._module, self._gives_logits = module, gives_logits
        self._first_position = first_position(module)
        self._modules = Modules(module)
        self._modules.use_attention(WITHOUT_MASKS)
        self._modules.attend = self._attend
        self._running = threading.local()  # Each thread has its own `batch` there.
        if gives_logits:
            encoder = module.base_model.get_submodule(_UNPADDED[module.config.model_type])
            encoder.register_forward_hook(self._keep_first_tokens)

    def __call__(self, batch: PoolingBatch) -> Tensor:
        self._running.batch = batch
        output = self._module(
            input_ids=batch.token_ids[None],
            position_ids=self._position_ids(batch)[None],
            **_other_inputs(self._module.config, batch.token_types[None]),
        )
        result: Tensor = output.logits if self._gives_logits else output.last_hidden_state[0]
        return result

    def _position_ids(self, batch: PoolingBatch) -> Tensor:
        if not self._first_position:
            return batch.positions
        # Such a model does not count its padding token, even within a text.
        padding_id = self._first_position - 1
        counts = (batch.token_ids != padding_id).long()
        totals = counts.cumsum(0)
        before = (totals - counts)[batch.firsts][batch.owners]
        return (totals - before) * counts + padding_id

    def _attend(
        self, module: Any, query: Tensor, key: Tensor, value: Tensor, *mask: Any, **keywords: Any
    ) -> Tensor:
        """Inputs of one length attend in one call."""
        _, heads, tokens, _ = query.shape
        out, start = query.new_empty(1, tokens, heads, value.shape[-1]), 0
        for length, equal in itertools.groupby(self._running.batch.lengths):
            count = length * len(list(equal))
            queries, keys, values = (
                each[0].narrow(1, start, count).unflatten(1, (-1, length)).transpose(0, 1)
                for each in (query, key, value)
            )
            attended = functional.scaled_dot_product_attention(
                queries,
                keys,
                values,
                is_causal=module.is_causal,
                scale=keywords.get("scaling"),
                enable_gqa=key.shape[1] != heads,
            )
            out[0, start : start + count].unflatten(0, (-1, length)).copy_(attended.transpose(1, 2))
            start += count
        return out

    def _keep_first_tokens(self, module: Any, arguments: Any, output: Any) -> Any:
        """The classifier then sees one row for each input."""
        states = output.last_hidden_state[0, self._running.batch.firsts]
        return type(output)(last_hidden_state=states[:, None])


class Padded:
    """Any model can run so. Only inputs of about the same length share a pass."""

    def __init__(self, module: Any, gives_logits: bool) -> None:
        self._module, self._gives_logits = module, gives_logits
        has_sdpa = module._supports_sdpa and not getattr(
            module.config, "attn_logit_softcapping", None
        )
        Modules(module).use_attention("sdpa" if has_sdpa else "eager")

    def __call__(self, batch: PoolingBatch) -> Tensor:
        results, start, config = [], 0, self._module.config
        padding_id = getattr(config, "pad_token_id", None) or 0
        for lengths in _similar_lengths(batch.lengths):
            own = slice(start, start := start + sum(lengths))
            rows, columns = batch.owners[own] - batch.owners[own.start], batch.positions[own]
            token_ids = batch.token_ids.new_full((len(lengths), lengths[-1]), padding_id)
            token_types, mask = torch.zeros_like(token_ids), torch.zeros_like(token_ids)
            token_ids[rows, columns], mask[rows, columns] = batch.token_ids[own], 1
            token_types[rows, columns] = batch.token_types[own]
            output = self._module(
                input_ids=token_ids, attention_mask=mask, **_other_inputs(config, token_types)
            )
            results.append(
                output.logits if self._gives_logits else output.last_hidden_state[rows, columns]
            )
        return torch.cat(results)


def _similar_lengths(lengths: Sequence[int]) -> Iterator[list[int]]:
    group: list[int] = []
    for length in lengths:
        if length * len(group) - sum(group) > _PADDING_TOKENS:
            yield group
            group = []
        group.append(length)
    yield group


def _other_inputs(config: Any, token_types: Tensor) -> dict[str, Any]:
    return {"token_type_ids": token_types} if getattr(config, "type_vocab_size", 0) > 1 else {}
