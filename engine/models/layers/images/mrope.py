"""M-RoPE, on kernels that know only a table with a row of angles for each position.

A text token has the same position on all three axes, so one of the table's rows serves it. For the
tokens of images, the table has a further row for each token of a step. A step fills those with
angles that it takes from three rows each.
"""

import torch
from torch import Tensor

from engine.models.spec.vision import MropeSpec


class MropeTable:
    def __init__(self, spec: MropeSpec, cos_sin: Tensor, max_tokens: int) -> None:
        self.cos_sin, self._positions = cos_sin, len(cos_sin)
        self._column_axes = torch.tensor(2 * spec.axes, device=cos_sin.device)
        self.resize(max_tokens)

    def resize(self, max_tokens: int) -> None:
        """It works in place, because layers hold this very tensor."""
        table = self.cos_sin
        table.data = torch.cat(
            [table[: self._positions], table.new_zeros(max_tokens, table.shape[1])]
        )

    def write(self, tokens: Tensor, coordinates: Tensor) -> None:
        """See BatchImages."""
        angles = self.cos_sin.gather(0, coordinates[:, self._column_axes])
        self.cos_sin[self._positions :].index_copy_(0, tokens, angles)
