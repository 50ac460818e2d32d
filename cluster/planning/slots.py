"""The workers of one node, by role and in order."""

import msgspec

from cluster.config.schema import ClusterConfig
from engine.protocol.messages import Role

ROLES: tuple[Role, ...] = ("prefill", "decode")


def engine_ids(role: Role, count: int) -> tuple[str, ...]:
    return tuple(f"{role}-{index}" for index in range(count))


class Slots(msgspec.Struct, frozen=True):
    """A worker's position decides its ports, so one that leaves from the middle leaves a None."""

    prefill: tuple[str | None, ...] = ()
    decode: tuple[str | None, ...] = ()

    @classmethod
    def numbered(cls, prefill: int, decode: int) -> "Slots":
        return cls(engine_ids("prefill", prefill), engine_ids("decode", decode))

    @classmethod
    def whole(cls, config: ClusterConfig) -> "Slots":
        """Returns the slots of a node that has all of the file's workers."""
        return cls.numbered(config.prefill.replicas, config.decode.replicas)

    @classmethod
    def one_of_each(cls, config: ClusterConfig) -> "Slots":
        return cls.numbered(min(config.prefill.replicas, 1), 1)

    def of(self, role: Role) -> tuple[str | None, ...]:
        return self.prefill if role == "prefill" else self.decode

    def count(self, role: Role) -> int:
        """Counts the workers of a role, and not its empty slots."""
        return sum(name is not None for name in self.of(role))

    def adding(self, role: Role, engine_id: str) -> "Slots":
        """The worker takes the role's first empty slot."""
        names = self.of(role)
        index = names.index(None) if None in names else len(names)
        added = (*names[:index], engine_id, *names[index + 1 :])
        return Slots(added, self.decode) if role == "prefill" else Slots(self.prefill, added)

    def without(self, engine_id: str) -> "Slots":
        def emptied(role: Role) -> tuple[str | None, ...]:
            names = [None if name == engine_id else name for name in self.of(role)]
            while names and names[-1] is None:
                names.pop()
            return tuple(names)

        return Slots(emptied("prefill"), emptied("decode"))
