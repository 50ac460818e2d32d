"""Runs a model once, and learns from what its attention function is given which caches it needs.

A short prompt's logits reveal no window. So each mask is kept as the function that made it, which
can be asked about any position.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from transformers import AttentionMaskInterface, DynamicCache, PreTrainedModel
from transformers.masking_utils import eager_mask

from engine.models.spec import KVSpec
from engine.models.spec.transformers import AttentionCall
from engine.models.transformers_impl.modules import Modules
from engine.models.transformers_impl.probes import PROBE_TOKENS, attend_to_self

_WITH_MASKS = "kvbaton_traced"
_HEAD_SIZE_STEP, _MAX_HEAD_SIZE = 16, 512
# The attention function may get other keywords, but none that holds a tensor.
_KNOWN_TENSORS = ("attention_mask", "position_ids", "cache_position", "s_aux")

_MaskFunction = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]


@dataclass
class Trace:
    max_positions: int
    context_limit: str = ""
    max_step_tokens: int | None = None
    needs: list[str] = field(default_factory=list)
    calls: list[AttentionCall] = field(default_factory=list)
    caches: list[KVSpec] = field(default_factory=list)
    body: str = ""
    unused_modules: tuple[str, ...] = ()
    hidden_size: int = 0
    vocab_size: int = 0
    token_values: int = 0

    def limit(self, positions: int, reason: str) -> None:
        if positions < self.max_positions:
            self.max_positions, self.context_limit = positions, reason


def trace_model(modules: Modules, positions: int) -> Trace:
    trace, model = Trace(positions), modules.model
    called: set[str] = set()

    def watch(name: str) -> Callable[..., None]:
        def hook(module: object, arguments: object, output: Any) -> None:
            called.add(name)
            # The outermost module that returns final states is the last to finish.
            if isinstance(states := getattr(output, "last_hidden_state", None), Tensor):
                trace.body, trace.hidden_size = name, states.shape[-1]
                trace.token_values = max(widths)
            elif isinstance(output, Tensor):
                widths.append(output.numel() // PROBE_TOKENS)

        return hook

    widths = [0]
    hooks = [
        each.register_forward_hook(watch(name)) for name, each in model.named_modules() if name
    ]
    AttentionMaskInterface.register(_WITH_MASKS, _traced_mask)
    modules.use_attention(_WITH_MASKS)
    modules.attend = _Recorder(trace, model.config)
    try:
        with torch.no_grad():
            output = model(input_ids=torch.arange(PROBE_TOKENS)[None], use_cache=False)
    finally:
        modules.attend = None
        for hook in hooks:
            hook.remove()
    trace.vocab_size = output.logits.shape[-1]
    trace.unused_modules = _unused_modules(model, called)
    if not trace.calls:
        trace.needs.append("attention that goes through transformers' AttentionInterface")
    elif not trace.body or output.logits.shape[:-1] != (1, PROBE_TOKENS):
        trace.needs.append("inputs or outputs other than one stream of text")
    return trace


def _unused_modules(model: Any, called: set[str]) -> tuple[str, ...]:
    """Only whole models count. A small module may be an expert that no token happened to choose."""
    unused: list[str] = []
    for name, module in model.named_modules():
        if name and isinstance(module, PreTrainedModel):
            is_called = any(f"{each}.".startswith(f"{name}.") for each in called)
            if not (is_called or name.startswith(tuple(f"{each}." for each in unused))):
                unused.append(name)
    return tuple(unused)


def _traced_mask(**keywords: Any) -> Any:
    keywords["allow_is_bidirectional_skip"] = False
    mask: Any = eager_mask(**keywords)
    mask.kvbaton_origin = keywords["mask_function"], mask.clone()
    return mask


class _EndlessPrompt(TorchFunctionMode):
    """A mask may look up which tokens are text. Past the prompt's end, its last token goes on."""

    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is Tensor.__getitem__ and isinstance(args[1], tuple):
            table, indices = args
            sized = zip(indices, table.shape, strict=True)
            return table[tuple(index.clamp(max=size - 1) for index, size in sized)]
        return func(*args, **kwargs or {})


class _Recorder:
    def __init__(self, trace: Trace, config: Any) -> None:
        self._trace, self._positions = trace, trace.max_positions
        self._windows: dict[_MaskFunction, int | None] = {}
        self._cached: list[tuple[Tensor, Tensor]] = []
        self._cache_layers = DynamicCache(config=config).layers

    def __call__(
        self,
        module: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attention_mask: Any = None,
        **keywords: Any,
    ) -> Tensor:
        trace, needs = self._trace, self._trace.needs
        needs += (
            f"attention that takes `{name}`"
            for name, given in keywords.items()
            if isinstance(given, Tensor) and name not in _KNOWN_TENSORS
        )
        size = max(key.shape[-1], value.shape[-1])
        if size > _MAX_HEAD_SIZE:
            needs.append(f"a head size of {size}, which is over {_MAX_HEAD_SIZE}")
        if any((len(x), x.shape[2]) != (1, PROBE_TOKENS) for x in (query, key, value)):
            needs.append("attention to something other than the text's own tokens")
            return query.new_zeros(*query.transpose(1, 2).shape[:-1], value.shape[-1])
        window = self._window(attention_mask)
        self._require_one_window(module, window, keywords)

        cache = KVSpec(key.shape[1], size + -size % _HEAD_SIZE_STEP, "float32", window)
        sources = (
            index
            for index, (keys, values) in enumerate(self._cached)
            if keys is key and values is value and trace.caches[index] == cache
        )
        index = next(sources, len(trace.caches))
        if not (is_shared := index < len(trace.caches)):
            trace.caches.append(cache)
            self._cached.append((key, value))
        has_sinks, cap = keywords.get("s_aux") is not None, keywords.get("softcap")
        trace.calls.append(AttentionCall(index, is_shared, has_sinks, float(cap) if cap else None))
        return attend_to_self(module, query, key, value, **keywords)

    def _window(self, mask: Any) -> int | None:
        whole = mask if getattr(mask, "_base", None) is None else mask._base  # It may be a view.
        function, made = getattr(whole, "kvbaton_origin", (None, whole))
        if function is None or not torch.equal(mask, made):
            self._trace.needs.append("a mask or bias of the model's own making, such as ALiBi")
            return None
        if function not in self._windows:
            with _EndlessPrompt():
                self._windows[function] = self._read_window(function)
        return self._windows[function]

    def _read_window(self, function: _MaskFunction) -> int | None:
        zero, positions = torch.tensor(0), torch.arange(self._positions)
        window = int(function(zero, zero, positions, zero).expand(self._positions).sum())
        edges = (0, 1, window - 1, window, window + 1, 2 * window + 1, self._positions - 1)
        for query in sorted({at for at in edges if 0 <= at < self._positions}):
            visible = function(zero, zero, positions[query], positions)
            if visible.eq((positions <= query) & (positions > query - window)).all():
                continue
            if query < window:
                self._trace.needs.append("attention to later tokens")
            else:  # Within the first chunk, chunked attention is full attention.
                self._trace.limit(window, "it attends in chunks of that size")
            return None
        return window if window < self._positions else None

    def _require_one_window(self, module: Any, window: int | None, given: dict[str, Any]) -> None:
        """transformers also has a window in its cache, and one for flash attention's kernels.

        Where those differ from the mask's, its own answer depends on how it is called.
        """
        others, index = [given.get("sliding_window")], getattr(module, "layer_idx", None)
        if isinstance(index, int) and index < len(self._cache_layers):
            others.append(getattr(self._cache_layers[index], "sliding_window", None))
        for other in others:
            if isinstance(other, int) and 0 < other < (window or self._positions):
                self._trace.limit(other, "its config has a window that its masks do not apply")
