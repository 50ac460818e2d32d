"""The `reference` backend: plain torch, written to be read. The others are tested against it.

Plug-ins of interface version 1 import the two names that are exported here.
"""

from engine.backends.reference.sampler import gumbel_noise
from engine.backends.reference.v1 import ReferenceBackend

__all__ = ["ReferenceBackend", "gumbel_noise"]
