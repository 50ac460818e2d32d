"""sentence-transformers' modules after the transformer: the pooling, and the layers that follow."""

from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn import functional

from engine.errors import ConfigError
from engine.models.native_config import one_line
from engine.models.pooling.batch import PoolingBatch
from engine.models.spec.pooling import PoolerModule, PoolingMode, PoolingSpec


class Pooler:
    """It computes in float32, whatever the model's dtype is."""

    def __init__(self, spec: PoolingSpec, folder: str | None, device: torch.device) -> None:
        self._modes = spec.modes
        torch.default_generator.manual_seed(0)  # Dummy weights must be the same in every worker.
        self._layers = nn.Sequential(*(_load(module, folder) for module in spec.modules)).to(device)

    def __call__(self, states: Tensor, batch: PoolingBatch) -> Tensor:
        """Turns the [tokens, hidden] final states into [inputs, dimensions]."""
        pooled = [_pool(mode, states.float(), batch) for mode in self._modes]
        vectors: Tensor = self._layers(torch.cat(pooled, 1))
        return vectors


def _pool(mode: PoolingMode, states: Tensor, batch: PoolingBatch) -> Tensor:
    if mode == "cls":
        return states[torch.minimum(batch.firsts + batch.skipped_tokens, batch.lasts)]
    if mode == "lasttoken":
        return states[batch.lasts]
    inputs, owners = len(batch.lengths), batch.owners
    is_kept = (batch.positions >= batch.skipped_tokens[owners])[:, None]
    if mode == "max":
        lowest = states.new_full((inputs, states.shape[1]), -torch.inf)
        kept = states.masked_fill(~is_kept, -torch.inf)
        return lowest.scatter_reduce(0, owners[:, None].expand_as(states), kept, "amax")
    weights = (is_kept * (batch.positions[:, None] + 1 if mode == "weightedmean" else 1)).float()
    sums = states.new_zeros(inputs, states.shape[1]).index_add_(0, owners, states * weights)
    totals = weights.new_zeros(inputs, 1).index_add_(0, owners, weights).clamp(min=1e-9)
    return sums / (totals.sqrt() if mode == "mean_sqrt_len_tokens" else totals)


# The modules' attributes have the names under which sentence-transformers stores the weights.


class _Dense(nn.Module):
    def __init__(self, spec: PoolerModule) -> None:
        super().__init__()
        sizes = spec.in_features, spec.out_features
        self.linear = nn.Linear(*sizes, bias=spec.bias)
        self.activation = getattr(nn, spec.activation)()
        self.residual: nn.Module | None = None
        if spec.use_residual:
            self.residual = nn.Identity() if sizes[0] == sizes[1] else nn.Linear(*sizes, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        out: Tensor = self.activation(self.linear(x))
        return out if self.residual is None else out + self.residual(x)


class _LayerNorm(nn.Module):
    def __init__(self, spec: PoolerModule) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(spec.in_features)

    def forward(self, x: Tensor) -> Tensor:
        out: Tensor = self.norm(x)
        return out


class _Normalize(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return functional.normalize(x)


def _load(spec: PoolerModule, folder: str | None) -> nn.Module:
    if spec.kind == "Normalize":
        return _Normalize()
    module = _Dense(spec) if spec.kind == "Dense" else _LayerNorm(spec)
    if folder:
        path = Path(folder, spec.path, "model.safetensors")
        if not path.is_file():
            raise ConfigError(f"model: {path} is missing. Only safetensors weights are read")
        try:
            module.load_state_dict(load_file(path))
        except (OSError, RuntimeError, SafetensorError) as error:
            raise ConfigError(f"model: cannot load {path} ({one_line(error)})") from error
    return module
