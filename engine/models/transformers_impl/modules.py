"""Calls a transformers model as a body and a head, with an attention function of our choice."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, PreTrainedConfig

# It takes the module, [rows, heads, tokens, size] queries, keys and values, the mask and keywords.
# It returns [rows, tokens, heads, value size].
Attend = Callable[..., Tensor]

# transformers builds no masks for an implementation that has no mask function.
WITHOUT_MASKS = "kvbaton"


class _BodyDone(Exception):
    """It carries the body's output past the head, which would compute every token's logits."""


def _attention(module: Any, *arguments: Any, **keywords: Any) -> tuple[Tensor, None]:
    return module.kvbaton_modules.attend(module, *arguments, **keywords), None


class Modules:
    def __init__(self, model: Any) -> None:
        self.model = model.eval().requires_grad_(False)
        self.attend: Attend | None = None
        self._stops_after_body = False
        self._body_output: Any = None  # While it is set, the body returns it without running.
        self._output_type: Any = None
        for module in model.modules():
            module.kvbaton_modules = self

    def cache_argument(self, cache: Any) -> dict[str, Any]:
        """Older releases of transformers have the second name."""
        taken = inspect.signature(self.model.forward).parameters
        return {"cache" if "cache" in taken else "past_key_values": cache, "use_cache": True}

    def use_attention(self, implementation: str) -> None:
        """Any name but one of transformers' own makes the layers call `attend`."""
        if implementation not in ("eager", "sdpa"):
            AttentionInterface.register(implementation, _attention)
        # Some modules hold a copy of the config.
        configs = (getattr(module, "config", None) for module in self.model.modules())
        for config in {id(each): each for each in configs}.values():
            if isinstance(config, PreTrainedConfig):
                config._attn_implementation = implementation

    def split(self, body_name: str, unused_modules: tuple[str, ...]) -> None:
        """Prepares `states` and `logits`, and frees the weights that text never reaches."""
        for name in unused_modules:
            # The modules stay, because a wrapper may ask them for their device or dtype.
            for module in self.model.get_submodule(name).modules():
                for key, parameter in list(module.named_parameters(recurse=False)):
                    setattr(module, key, nn.Parameter(parameter.new_empty(0), requires_grad=False))
        body = self.model.get_submodule(body_name)
        run_body = body.forward

        def forward(*arguments: Any, **keywords: Any) -> Any:
            if self._body_output is not None:
                return self._body_output
            output = run_body(*arguments, **keywords)
            if self._stops_after_body:
                raise _BodyDone(output)
            return output

        body.forward = forward

    @torch.no_grad()
    def states(self, token_ids: Tensor, attend: Attend, **inputs: Any) -> Tensor:
        """Returns the final states of [rows, tokens] ids, laid end to end."""
        self.attend, self._stops_after_body = attend, True
        try:
            self.model(input_ids=token_ids, **{"use_cache": False} | inputs)
        except _BodyDone as done:
            (output,) = done.args
        finally:
            self.attend, self._stops_after_body = None, False
        self._output_type = type(output)
        states: Tensor = output.last_hidden_state.flatten(0, 1)
        return states

    @torch.no_grad()
    def logits(self, states: Tensor) -> Tensor:
        """The model's own forward pass runs, since it may scale or cap what its head returns."""
        self._body_output = self._output_type(last_hidden_state=states[None])
        zeros = torch.zeros(1, len(states), dtype=torch.int64, device=states.device)
        try:
            output = self.model(input_ids=zeros, position_ids=zeros, use_cache=False)
        finally:
            self._body_output = None
        logits: Tensor = output.logits[0]
        return logits
