"""A host and a port, kept apart so that IPv6 is bracketed in one place."""

import msgspec


class Address(msgspec.Struct, frozen=True, array_like=True):
    host: str
    port: int

    @property
    def is_ipv6(self) -> bool:
        return ":" in self.host

    def shifted(self, ports: int) -> "Address":
        return Address(self.host, self.port + ports)

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if self.is_ipv6 else f"{self.host}:{self.port}"
