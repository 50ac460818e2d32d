"""A pooling model on its device: transformers' modules, and the head that follows them."""

import logging
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from engine.backends.base import Backend
from engine.errors import ConfigError
from engine.models.native_config import one_line
from engine.models.pooling.batch import PoolingBatch, PoolingInput
from engine.models.pooling.layouts import Padded, Unpadded, can_go_unpadded
from engine.models.pooling.pooler import Pooler
from engine.models.spec import ModelSpec
from engine.models.spec.pooling import PoolingSpec
from engine.models.transformers_impl.config import quietly
from engine.models.transformers_impl.loading import load_pretrained
from engine.models.transformers_impl.packing import pack_weights

log = logging.getLogger(__name__)

_PROBE_LENGTHS = (3, 7, 7, 12)
# The probe's results may differ from plain transformers' by this share of their size.
_TOLERANCES = {"float32": 1e-3, "float16": 0.03, "bfloat16": 0.15}

# It turns a batch's [tokens, hidden] final states into [inputs, dimensions].
Head = Callable[[Tensor, PoolingBatch], Tensor]


class PoolingModel:
    def __init__(self, spec: ModelSpec, backend: Backend, max_model_len: int) -> None:
        assert spec.pooling and spec.transformers
        self._runtime, packs = backend.runtime, backend.device.type == "cpu"
        model = load_pretrained(spec, spec.transformers, "eager" if packs else None)
        model.eval().requires_grad_(False).to(backend.device)
        model.config.use_cache = False
        self._head = _head(model, spec.pooling, spec.folder, backend.device)
        module, gives_logits = model.base_model if self._head else model, not self._head
        probe = _probe(spec.vocab_size, max_model_len)
        with quietly(), torch.inference_mode():
            plain = Padded(module, gives_logits)
            try:
                expected = torch.cat([plain(PoolingBatch([each], self._runtime)) for each in probe])
            except torch.OutOfMemoryError:
                raise
            except Exception as error:  # The model's own code may raise anything.
                raise ConfigError(
                    f"model: a forward pass of {spec.architecture} on text alone fails"
                    f" ({one_line(error)}). Use another model"
                ) from error
        if packs:  # On a GPU, torch's own products are fast.
            pack_weights(module, backend)
        is_unpadded = can_go_unpadded(model.config, max_model_len)
        self._layout = Unpadded(module, gives_logits) if is_unpadded else plain
        with quietly(), torch.inference_mode():
            _require_close(self._layout(PoolingBatch(probe, self._runtime)), expected, spec)
        log.info("%s pools %s padding", spec.architecture, "without" if is_unpadded else "with")

    @torch.inference_mode()
    def forward(self, inputs: Sequence[PoolingInput]) -> Tensor:
        """Returns [inputs, dimensions] in float32. The inputs must be sorted by their length."""
        batch = PoolingBatch(inputs, self._runtime)
        result = self._layout(batch)
        return self._head(result, batch) if self._head else result.float()


def _head(model: Any, spec: PoolingSpec, folder: str | None, device: torch.device) -> Head | None:
    """An encoder's classifier is left to the model's own forward pass."""
    if spec.head == "pooler":
        return Pooler(spec, folder, device)
    if spec.head == "answers":
        layer, rows = model.get_output_embeddings(), list(spec.answer_ids)
    elif isinstance(getattr(model, "score", None), torch.nn.Linear):  # So a decoder classifies.
        layer, rows = model.score, [0]
    else:
        return None
    signs = torch.tensor([[1.0, -1.0][: len(rows)]], device=device)
    weight = signs @ layer.weight[rows].float()
    bias = None if layer.bias is None else signs @ layer.bias[rows].float()
    return lambda states, batch: torch.nn.functional.linear(
        states[batch.lasts].float(), weight, bias
    )


def _probe(vocab_size: int, max_model_len: int) -> list[PoolingInput]:
    generator = torch.Generator().manual_seed(0)
    lengths = [min(length, max_model_len) for length in _PROBE_LENGTHS]
    return [
        PoolingInput(torch.randint(vocab_size, (n,), generator=generator).tolist(), n // 2)
        for n in lengths
    ]


def _require_close(batched: Tensor, alone: Tensor, spec: ModelSpec) -> None:
    size = alone.float().square().mean().sqrt().clamp(min=1)
    difference = float((batched.float() - alone.float()).square().mean().sqrt() / size)
    if not difference <= _TOLERANCES[spec.dtype]:
        raise ConfigError(
            f"model: {spec.architecture} is refused, because in {spec.dtype} a batch's results"
            f" differ from plain transformers' by {difference:.1%}. Try another `dtype` or"
            " `backend`, or use another model"
        )
