"""The replicas that have ranks on one node, by role and in order.

A replica's ranks start and stop together. They form `data_parallel_size` attention groups of
`tensor_parallel_size` consecutive ranks, and each group is one worker to the dispatcher.
"""

import re
from collections.abc import Mapping

import msgspec

from cluster.config.schema import ClusterConfig
from engine.protocol.messages import Role

ROLES: tuple[Role, ...] = ("prefill", "decode")
GROUP_MARK = "-dp"  # It stands between a replica's name and the number of one of its groups.
_GENERATION = re.compile(r"^((?:prefill|decode)-\d+)-g(\d+)")


def engine_ids(role: Role, count: int, generation: int = 0) -> tuple[str, ...]:
    """Returns the names of a role's replicas. Those that `cluster apply` starts end in `-g1`."""
    suffix = f"-g{generation}" if generation else ""
    return tuple(f"{role}-{index}{suffix}" for index in range(count))


def named_replicas(replicas: Mapping[Role, int], generation: int = 0) -> dict[str, Role]:
    return {name: role for role in ROLES for name in engine_ids(role, replicas[role], generation)}


def without_generation(name: str) -> str:
    """Returns the name that a replica, a group or a rank would have in the first generation."""
    return _GENERATION.sub(r"\1", name)


def generation_of(name: str) -> int | None:
    """Takes the name of any process or log, and returns None unless it is a worker's."""
    if found := _GENERATION.match(name):
        return int(found[2])
    return 0 if name.startswith(ROLES) else None


class Part(msgspec.Struct, frozen=True):
    """The ranks that one replica has on one node. Most replicas have only one part."""

    replica: str
    ranks: tuple[int, ...]


class Slots(msgspec.Struct, frozen=True):
    """A part's position decides its ports, so one that leaves from the middle leaves a None."""

    prefill: tuple[Part | None, ...] = ()
    decode: tuple[Part | None, ...] = ()

    @classmethod
    def whole(cls, config: ClusterConfig) -> "Slots":
        """Returns the slots of a node that has all of the file's replicas."""

        def parts(role: Role) -> tuple[Part, ...]:
            section = config.section(role)
            ranks = tuple(range(section.replica_ranks))
            return tuple(Part(name, ranks) for name in engine_ids(role, section.replicas))

        return cls(parts("prefill"), parts("decode"))

    @classmethod
    def one_of_each(cls, config: ClusterConfig) -> "Slots":
        """Returns the slots of a node that has the first attention group of each role."""

        def parts(role: Role) -> tuple[Part, ...]:
            section = config.section(role)
            ranks = tuple(range(section.tensor_parallel_size))
            return tuple(Part(name, ranks) for name in engine_ids(role, min(section.replicas, 1)))

        return cls(parts("prefill"), parts("decode"))

    def of(self, role: Role) -> tuple[Part | None, ...]:
        return self.prefill if role == "prefill" else self.decode

    def parts(self, role: Role) -> list[Part]:
        """Leaves out the role's empty slots."""
        return [part for part in self.of(role) if part]

    def adding(self, role: Role, part: Part) -> "Slots":
        """The part takes the role's first empty slot."""
        parts = self.of(role)
        index = parts.index(None) if None in parts else len(parts)
        added = (*parts[:index], part, *parts[index + 1 :])
        return Slots(added, self.decode) if role == "prefill" else Slots(self.prefill, added)

    def without(self, replica: str) -> "Slots":
        def emptied(role: Role) -> tuple[Part | None, ...]:
            parts = [None if part and part.replica == replica else part for part in self.of(role)]
            while parts and parts[-1] is None:
                parts.pop()
            return tuple(parts)

        return Slots(emptied("prefill"), emptied("decode"))
