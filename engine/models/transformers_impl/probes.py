"""Tests that nothing but attention lets a token see its neighbours or its sequence's length.

A step lays tokens of several requests end to end, and a request comes in chunks. That is right only
if the rest of the model is a function of each token and its position. So these probes replace
attention with a function of one token, and require that a token's state is then always the same.
"""

import bisect
import re
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache

from engine.models.transformers_impl.attention import attention_scale, with_head_size
from engine.models.transformers_impl.comparison import distances
from engine.models.transformers_impl.modules import Modules

PROBE_TOKENS = 12
_FAR_TOKENS = 3
_CROWD = 256  # So many equal tokens overfill any expert that has a capacity.
_TOLERANCE = 2e-4


def attend_to_self(
    module: Any, query: Tensor, key: Tensor, value: Tensor, *mask: Any, **keywords: Any
) -> Tensor:
    """The result depends on all that attention is given for the token, and on no other token."""
    scale = attention_scale(query, keywords) * query.shape[-1] ** 0.5
    key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
    mixed = value + with_head_size(query * scale + key, value.shape[-1]).tanh()
    return mixed.transpose(1, 2).contiguous()


class _LengthOnlyCache(DynamicCache):
    """It claims to hold some tokens, so that a model computes the positions that follow them."""

    def __init__(self, length: int) -> None:
        super().__init__()
        self._length = length

    def get_seq_length(self, *_: Any, **__: Any) -> int:
        return self._length

    def get_query_offset(self, *_: Any, **__: Any) -> int:
        return self._length

    def update(self, key_states: Tensor, value_states: Tensor, *_: Any, **__: Any) -> Any:
        return key_states, value_states


class Probes:
    def __init__(self, modules: Modules, token_ids: Tensor) -> None:
        self._modules, self._ids = modules, token_ids
        self._positions = torch.arange(PROBE_TOKENS)
        # This is how transformers runs one sequence, with positions of its own choice.
        self._alone = modules.states(token_ids[None], attend_to_self)

    def unmet_need(self) -> str | None:
        ids, positions = self._ids, self._positions
        in_order, others_changed = self._step(ids, positions), ids.clone()
        others_changed[::2] = ids[1::2]
        if not _agree(self._step(others_changed, positions)[1::2], in_order[1::2]):
            return "a state outside attention, through which tokens reach each other"
        backwards = self._step(ids.flip(0), positions.flip(0)).flip(0)
        if not (_agree(backwards, in_order) and _agree(in_order, self._alone)):
            return "positions that do not follow `position_ids`"
        crowd = self._step(ids[-1].repeat(_CROWD), positions[-1].repeat(_CROWD))
        if not _agree(crowd[-3:], in_order[-1]):
            return "results that depend on the size of the batch, as with an expert capacity"
        return None

    def longest_context(self, positions: int, text_config: Any) -> int:
        """Returns how many positions can be served, which is 0 if not even the first few can.

        Some kinds of rope, and some scales of attention, change once a sequence is long enough.
        """
        if self._reaches(positions):
            return positions
        # Each try takes two forward passes, so only lengths that a model may have chosen are tried.
        numbers = {int(each) for each in re.findall(r"\d+", text_config.to_json_string())}
        numbers |= {1 << power for power in range(positions.bit_length())} | {positions}
        near = {number - less for number in numbers for less in (0, 1)}
        lengths = sorted(length for length in near if PROBE_TOKENS <= length < positions)
        reached = bisect.bisect(lengths, False, key=lambda length: not self._reaches(length))
        return lengths[reached - 1] if reached else 0

    def reads_cache_length(self, length: int) -> bool:
        """Whether a position in such a sequence also comes from the length of transformers' cache.

        Without that cache, the model then takes a token's place in the step for its position.
        """
        far_ids = self._ids[:_FAR_TOKENS]
        try:
            step = self._step(far_ids, torch.full_like(far_ids, length - 1))
            return not _agree(step, self._decoded(length))
        except (IndexError, RuntimeError):
            return False

    def _reaches(self, length: int) -> bool:
        """Whether tokens at the end of such a sequence can share a step with a new prompt."""
        ids = torch.cat([self._ids, self._ids[:_FAR_TOKENS]])
        positions = torch.cat([self._positions, torch.full((_FAR_TOKENS,), length - 1)])
        try:
            near, far = self._step(ids, positions).split([PROBE_TOKENS, _FAR_TOKENS])
            return _agree(near, self._alone) and _agree(far, self._decoded(length))
        except (IndexError, RuntimeError):  # A table of positions has ended.
            return False

    def _decoded(self, length: int) -> Tensor:
        """Returns the states of a few tokens, as transformers decodes each at such a length."""
        cache = self._modules.cache_argument(_LengthOnlyCache(length - 1))
        return self._modules.states(self._ids[:_FAR_TOKENS, None], attend_to_self, **cache)

    def _step(self, token_ids: Tensor, positions: Tensor) -> Tensor:
        return self._modules.states(token_ids[None], attend_to_self, position_ids=positions[None])


def _agree(states: Tensor, expected: Tensor) -> bool:
    """The median counts, because rounding may send a single token to another expert."""
    return bool(distances(states, expected).median() <= _TOLERANCE)
