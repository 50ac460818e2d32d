"""Compares a model's logits over our attention with those of plain transformers.

Planning does so with stand-in weights in float32, and each worker with its own weights and kernels.
"""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache

from engine.backends.arguments import Batch
from engine.backends.base import Backend
from engine.models.spec import KVSpec
from engine.models.spec.transformers import AttentionCall
from engine.models.transformers_impl.attention import PagedAttention
from engine.models.transformers_impl.modules import WITHOUT_MASKS, Modules

# Two prompts share three steps. These are the bounds of each one's chunks.
_CHUNK_BOUNDS = ((0, 2, 11, 12), (0, 3, 4, 12))
_PROMPT_TOKENS, _PLAIN_PREFILL_TOKENS = 12, 4
BLOCK_SIZE = 16
_LEAST_TOLERANCE = 1e-3
_NOISE_MARGIN = 5


def distances(values: Tensor, expected: Tensor) -> Tensor:
    """Returns the spread of each row's errors, as a share of that of its expected values.

    An error that all of a row's logits share changes no probability, so it does not count.
    """
    values, expected = values.float(), expected.float()
    return ((values - expected).std(-1) / expected.std(-1)).nan_to_num(torch.inf, torch.inf)


class Comparison:
    """It takes transformers' logits when it is made, so the weights may be packed afterwards."""

    def __init__(self, modules: Modules, vocab_size: int, backend: Backend) -> None:
        self._modules, self._backend = modules, backend
        generator = torch.Generator().manual_seed(0)
        shape = len(_CHUNK_BOUNDS), _PROMPT_TOKENS
        self._prompts = torch.randint(vocab_size, shape, generator=generator).to(backend.device)

        def jitter(module: object, arguments: object, embeddings: Tensor) -> Tensor:
            signs = torch.randn(embeddings.shape, generator=generator).sign().to(embeddings)
            return embeddings * (1 + signs * torch.finfo(backend.options.dtype).eps)

        # Only the eager attention has all of a model's options, but it can overflow in float16.
        for implementation in ("eager", "sdpa") if modules.model._supports_sdpa else ("eager",):
            modules.use_attention(implementation)
            self._expected = self._plain_logits()
            # How far rounding moves the logits depends on the model as much as on the dtype. So it
            # is measured, by changing the last bit of the embeddings.
            with modules.model.get_input_embeddings().register_forward_hook(jitter):
                noise = self._distance(self._plain_logits())
            self._tolerance = max(_LEAST_TOLERANCE, _NOISE_MARGIN * noise)
            if self._tolerance < torch.inf:
                break
        modules.use_attention(WITHOUT_MASKS)

    def difference(self, calls: Sequence[AttentionCall], specs: Sequence[KVSpec]) -> str | None:
        """Returns None if the logits agree."""
        backend = self._backend
        if self._tolerance == torch.inf:
            return "plain transformers' own logits are not finite"
        attention = PagedAttention(calls, backend, BLOCK_SIZE)
        blocks = len(_CHUNK_BOUNDS)
        caches = [backend.attention.allocate_cache(spec, blocks, BLOCK_SIZE) for spec in specs]
        logits = torch.empty_like(self._expected)
        for chunks in zip(*map(itertools.pairwise, _CHUNK_BOUNDS), strict=True):
            batch, rows = step_of(self._prompts, chunks)
            states = attention.run(self._modules, batch, caches, lambda _: None)
            logits[rows, batch.positions] = self._modules.logits(states).float()
        if (distance := self._distance(logits)) <= self._tolerance:
            return None
        return (
            f"the logits differ from plain transformers' by {distance:.2g} of their spread, and"
            f" rounding explains at most {self._tolerance:.2g}"
        )

    @torch.no_grad()
    def _plain_logits(self) -> Tensor:
        """transformers' own cache is used, because a model may read it in a way of its own."""
        model = self._modules.model
        cache = self._modules.cache_argument(DynamicCache(config=model.config))
        chunks = self._prompts.tensor_split([_PLAIN_PREFILL_TOKENS], dim=1)
        return torch.cat([model(input_ids=chunk, **cache).logits for chunk in chunks], 1).float()

    def _distance(self, logits: Tensor) -> float:
        """The worst few tokens are left out, because rounding may have changed their experts."""
        # Some models rule tokens out, with logits that would dwarf all others.
        in_use = ~(self._expected < -1e4).all(1).all(0)
        by_token = distances(logits[..., in_use], self._expected[..., in_use])
        return float(by_token.flatten().quantile(0.75, interpolation="lower"))


def step_of(sequences: Tensor, chunks: Sequence[tuple[int, int]]) -> tuple[Batch, Tensor]:
    """Returns a step with a chunk of each of the [rows, tokens] sequences, and each token's row.

    The rows' blocks follow each other in the cache. An empty chunk leaves its row out.
    """

    def ints(values: Any) -> Tensor:
        return torch.tensor(values, dtype=torch.int32, device=sequences.device)

    blocks = -(-sequences.shape[1] // BLOCK_SIZE)
    spans = {row: range(*chunk) for row, chunk in enumerate(chunks) if range(*chunk)}
    rows = ints([row for row, span in spans.items() for _ in span])
    positions = ints([*itertools.chain(*spans.values())])
    ends = [*itertools.accumulate(map(len, spans.values()))]
    batch = Batch(
        token_ids=sequences[rows, positions].int(),
        feed_rows=torch.full_like(rows, -1),
        positions=positions,
        slots=rows * blocks * BLOCK_SIZE + positions,
        query_starts=ints([0, *ends]),
        lengths=ints([span.stop for span in spans.values()]),
        block_tables=ints([[*range(row * blocks, (row + 1) * blocks)] for row in spans]),
        logit_tokens=ints(ends) - 1,
        has_prompts=True,
    )
    return batch, rows
