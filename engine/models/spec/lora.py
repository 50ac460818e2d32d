"""The room that a model has for LoRA adapters."""

import msgspec


class LoraSpec(msgspec.Struct, frozen=True):
    slots: int  # A worker holds so many adapters at a time.
    max_rank: int
