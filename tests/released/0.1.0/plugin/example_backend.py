"""A backend from a separate package. It replaces one kernel, and cannot capture graphs."""

import os

import torch

from engine.backends.interface import BackendOptions
from engine.backends.reference import ReferenceBackend


class ExampleBackend(ReferenceBackend):
    def __init__(self, options: BackendOptions) -> None:
        super().__init__(options)
        print("the example backend says", os.environ.get("EXAMPLE_GREETING"), flush=True)

    def gated_activation(self, out: torch.Tensor, gate_up: torch.Tensor) -> None:
        gate, up = gate_up.chunk(2, dim=-1)
        torch.mul(gate * gate.sigmoid(), up, out=out)
