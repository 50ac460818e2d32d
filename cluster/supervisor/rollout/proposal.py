"""A supervisor's answer when `cluster apply` asks what a plan would change."""

import msgspec

from cluster.planning.changes import Comparison


class Proposal(msgspec.Struct, frozen=True):
    number: int  # The change gets this number, unless another is made first.
    comparison: Comparison
    steps: tuple[str, ...] = ()  # These sentences say how the workers would be replaced.
    obstacle: str = ""  # It says why there is no room for the change.
