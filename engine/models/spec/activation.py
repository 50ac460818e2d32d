"""The function between an MLP's two products."""

from typing import Literal

import msgspec

ActivationFunction = Literal["silu", "gelu_tanh", "relu2", "clamped_silu"]


class Activation(msgspec.Struct, frozen=True, omit_defaults=True):
    """A gated activation takes a gate and then an up projection, and gives f(gate) * up.

    gelu_tanh     GELU, approximated with tanh
    relu2         max(x, 0) ** 2
    clamped_silu  gpt-oss's, which is always gated. With g = min(gate, limit), it gives
                  g * sigmoid(alpha * g) * (clamp(up, -limit, limit) + 1)
    """

    function: ActivationFunction = "silu"
    is_gated: bool = True
    alpha: float = 1.0
    limit: float = 0.0

    @property
    def inputs(self) -> int:
        """Each output is made of this many inputs."""
        return 2 if self.is_gated else 1


SWIGLU = Activation()
