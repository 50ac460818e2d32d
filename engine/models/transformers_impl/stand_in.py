"""A model of full size with made-up weights that take almost no memory and no time.

Planning runs it in float32, before any weights are fetched. Unlike a model on the meta device, it
computes real numbers, so its experts route and its results can be compared.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

_RANK = 16
_SPREAD = 0.05  # It is the standard deviation of a matrix's elements.
_PRODUCTS = (torch.matmul, Tensor.matmul, Tensor.__matmul__, torch.mm, torch.bmm)


def meta_model(model_class: Any, config: Any) -> Any:
    with torch.device("meta"):
        model = model_class._from_config(
            config, dtype=torch.float32, attn_implementation="eager", experts_implementation="eager"
        )
    model.tie_weights()
    return model


def stand_in_model(model_class: Any, config: Any) -> Any:
    """The model must run within `LowRankProducts`."""
    model = meta_model(model_class, config)
    # Buffers hold what the config determines, such as rope's frequencies, so they must be right.
    for module in model.modules():
        for name, buffer in list(module.named_buffers(recurse=False, remove_duplicate=False)):
            setattr(module, name, torch.zeros_like(buffer, device="cpu"))
    generator, made = torch.Generator().manual_seed(0), dict[Tensor, nn.Parameter]()

    def replace_parameters(make: Callable[[Tensor], Tensor]) -> None:
        for module in model.modules():
            for name, old in list(module.named_parameters(recurse=False, remove_duplicate=False)):
                if old not in made:  # Tied weights stay tied.
                    made[old] = nn.Parameter(make(old), requires_grad=False)
                setattr(module, name, made[old])

    # Vectors begin at the model's own initial values too, since some must be far from 1.
    replace_parameters(lambda meta: torch.zeros_like(meta, device="cpu") if meta.ndim < 2 else meta)
    for parameter in model.parameters():
        parameter._is_hf_initialized = parameter.is_meta
    model.initialize_weights()
    replace_parameters(lambda initial: _noise(initial, generator))
    return model


def _noise(initial: Tensor, generator: torch.Generator) -> Tensor:
    """A matrix is a view of one vector, in which each row begins an element after the last."""
    if not initial.is_floating_point():
        return torch.zeros_like(initial, device="cpu")
    if initial.ndim < 2:
        noise = 0.3 * torch.randn(initial.shape, generator=generator)
        return initial * (1 + noise) if initial.any() else noise
    vector = _SPREAD * torch.randn(sum(initial.shape), generator=generator)
    return vector.as_strided(initial.shape, (1,) * initial.ndim)


def _is_stand_in(tensor: Tensor) -> bool:
    return tensor.stride()[-2:] == (1, 1) and min(tensor.shape[-2:]) > 1


def _product(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Stands for x @ weight. Every input counts, but only the weight's first rows are read."""
    depth, rank = x.shape[-1], min(_RANK, x.shape[-1])
    folded = functional.pad(x, (0, -depth % rank)).unflatten(-1, (-1, rank)).sum(-2)
    out: Tensor = folded @ weight[..., :rank, :].contiguous() / (_SPREAD * depth**0.5)
    return out if bias is None else out + bias


class LowRankProducts(TorchFunctionMode):
    """Makes products with stand-in weights cheap. Any that it misses is only slower."""

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        if func is functional.linear and _is_stand_in(args[1]):
            return _product(args[0], args[1].T, *args[2:], **kwargs or {})
        if func in _PRODUCTS and _is_stand_in(args[1]) and not kwargs:
            return _product(*args)
        if func is torch.addmm and _is_stand_in(args[2]) and not kwargs:
            return _product(args[1], args[2], args[0])
        return func(*args, **kwargs or {})
