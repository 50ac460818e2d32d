"""One step of a rollout, which is all that its state machine knows of the planning."""

import msgspec


class Step(msgspec.Struct, frozen=True):
    stop: tuple[str, ...]  # These old replicas end first.
    start: tuple[str, ...]  # These new ones start once they have.
