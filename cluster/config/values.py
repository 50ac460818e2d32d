"""Reads the values that have a spelling of their own, such as sizes, ports and addresses."""

import contextlib
import ipaddress
import re
from collections.abc import Callable
from fractions import Fraction

import msgspec

from engine.protocol.address import Address

RAY_PORT = 6379
WHOLE_CONTEXT = -1


class BadValue(Exception):
    """A reader refused some text. The message says what it expected."""


class PortRange(msgspec.Struct, frozen=True, array_like=True):
    first: int
    last: int

    @property
    def ports(self) -> range:
        return range(self.first, self.last + 1)

    def __str__(self) -> str:
        return str(self.first) if self.first == self.last else f"{self.first}-{self.last}"


def text(value: str) -> str:
    if not value or re.search("[\0\ud800-\udfff]", value):
        raise BadValue("some text")
    return value


def text_or_empty(value: str) -> str:
    return value and text(value)


def name(value: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9._-]{0,63}", value):
        raise BadValue(
            "up to 64 letters, digits, dots, dashes and underscores, such as `my-cluster`"
        )
    return value


def flag(value: str) -> bool:
    if value.lower() not in ("true", "yes", "on", "1", "false", "no", "off", "0"):
        raise BadValue("true or false")
    return value.lower() in ("true", "yes", "on", "1")


def whole_number(value: str) -> int:
    """`2.0` is 2. `8.000` is refused, since in many countries it means eight thousand."""
    return int(re.sub(r"\.00?$", "", value))


def tokens(value: str) -> int:
    """As in vLLM, 4k is 4,000 and 4K is 4,096."""
    if found := re.fullmatch(r"([0-9]{1,9}(?:\.[0-9]{1,9})?)([kKmM])", value):
        unit = {"k": 10**3, "K": 1 << 10, "m": 10**6, "M": 1 << 20}[found[2]]
        return int(Fraction(found[1]) * unit)
    return whole_number(value)


def context_length(value: str) -> int:
    with contextlib.suppress(ValueError):
        if (length := tokens(value)) == WHOLE_CONTEXT or 2 <= length <= 1 << 24:
            return length
    raise BadValue(f"a whole number from 2 to {1 << 24}, or -1 for the model's whole context")


def seconds(value: str) -> float:
    return float(value.removesuffix("s"))


def duration(value: str) -> float:
    """Returns seconds. A unit is required, since other tools read 50 as ms and 2 as seconds."""
    given = re.fullmatch(r"([0-9]{1,9}\.?[0-9]*|\.[0-9]+) *(ms|s)", value.strip().lower())
    if not given or not float(given[1]):
        raise BadValue("a time above 0 with its unit, as 2s or 50ms")
    return float(given[1]) / (1000 if given[2] == "ms" else 1)


def share(value: str) -> float:
    number = re.fullmatch(
        r"([0-9]{1,4}\.?[0-9]{0,20}|\.[0-9]{1,20}) *(%|/ *[1-9][0-9]{0,3})?", value
    )
    if number:
        divisor = 100 if number[2] == "%" else int((number[2] or "/1")[1:])
        if 0.001 <= (part := float(number[1]) / divisor) <= 1:
            return part
    raise BadValue("a share of one GPU, above 0 and up to 1, such as 0.5")


def choice(*options: str, **aliases: str) -> Callable[[str], str]:
    known = {option.lower(): option for option in options} | aliases

    def read(value: str) -> str:
        if (found := known.get(value.lower().replace("-", "_"))) is None:
            raise BadValue(f"one of: {', '.join(options)}")
        return found

    return read


def size_bytes(value: str) -> int:
    pattern = r"([0-9]{1,20}(?:\.[0-9]{1,20})?(?:e\+?[0-9]{1,2})?) *(?:([kmgt])(i)?)?b?"
    size = re.fullmatch(pattern, value.lower().replace("_", ""))
    if not size:
        raise BadValue("a size, such as 536870912, 512MiB or 2GB")
    return int(Fraction(size[1]) * (1024 if size[3] else 1000) ** " kmgt".index(size[2] or " "))


def format_bytes(count: int) -> str:
    for unit, size in (("GiB", 1 << 30), ("MiB", 1 << 20), ("KiB", 1 << 10)):
        if count >= size:
            return f"{count / size:.1f}".removesuffix(".0") + f" {unit}"
    return f"{count} bytes"


def port_range(value: str) -> PortRange:
    # Word processors turn the dash into an en dash.
    ends = re.fullmatch(r"([0-9]{1,5})(?: *(?:-|\u2013|\.\.|:) *([0-9]{1,5}))?", value)
    if not ends or not 1 <= int(ends[1]) <= int(ends[2] or ends[1]) <= 65535:
        raise BadValue("a port or a rising range of ports up to 65535, such as 28000-28399")
    return PortRange(int(ends[1]), int(ends[2] or ends[1]))


def kv_port(value: str) -> PortRange | int:
    """A lone port is a base, from which the role takes what it needs."""
    ports = port_range(value)
    return ports.first if value.isdigit() else ports


def host(value: str) -> str:
    value = value.removeprefix("[").removesuffix("]")
    if value.lower() == "localhost":
        return "127.0.0.1"
    try:
        return str(ipaddress.ip_address(value))
    except ValueError:
        raise BadValue("an IP address of this machine, such as 127.0.0.1 or ::1") from None


def own_host(value: str) -> str:
    """Reads an address that peers can dial, so 0.0.0.0 is refused."""
    if ipaddress.ip_address(value := host(value)).is_unspecified:
        raise BadValue("one address of this machine, which other hosts can reach")
    return value


def address(value: str) -> Address:
    parts = re.fullmatch(
        r"(?:\[([0-9A-Fa-f:.]+)\]|([A-Za-z0-9_.-]{1,253}))(?::([0-9]{1,5}))?", value
    )
    if not parts or not 1 <= int(parts[3] or RAY_PORT) <= 65535:
        raise BadValue(f"a host and a port, such as 10.0.0.1:{RAY_PORT}")
    return Address(parts[1] or parts[2], int(parts[3] or RAY_PORT))


def origin(value: str) -> str:
    """Returns the origin as a browser sends it."""
    found = re.fullmatch(r"\*|([a-z][a-z0-9+.-]*://[a-z0-9._:\[\]-]+)/?", value.lower())
    if not found:
        raise BadValue('an origin, such as `https://chat.example.com`, or "*" for any')
    return re.sub(r"^(http:.*):80$|^(https:.*):443$", r"\1\2", found[1] or "*")


def domain(value: str) -> str:
    """Reads one exact host, and returns it in the form in which it is looked up."""
    with contextlib.suppress(ValueError):
        return str(ipaddress.ip_address(value.removeprefix("[").removesuffix("]")))
    with contextlib.suppress(UnicodeError):
        name = value.removesuffix(".").encode("idna").decode().lower()
        if re.fullmatch(r"([a-z0-9_-]+\.)*[a-z_][a-z0-9_-]*", name):
            return name
    raise BadValue("one host without a scheme, port or `*`, such as `images.example.com`")


def url(value: str) -> str:
    if not re.fullmatch(r"https?://[\w.:\[\]-]+(/[!-~]*)?", value, re.ASCII):
        raise BadValue("an http or https URL, such as `http://127.0.0.1:9000/mcp`")
    return value


def otlp_endpoint(value: str) -> str:
    """vLLM's sites also write a gRPC endpoint as `grpc://HOST:PORT`, or without a scheme."""
    value = f"grpc://{value}" if re.fullmatch(r"[^/]+:[0-9]+", value) else value
    host_and_port = r"([\w.-]+|\[[0-9A-Fa-f:]+\])(:[0-9]{1,5})?"
    if not re.fullmatch(rf"(https?|grpc)://{host_and_port}(/[!-~]*)?", value, re.ASCII):
        raise BadValue("a URL, such as `grpc://127.0.0.1:4317` or `http://HOST:4318/v1/traces`")
    return value


def amount(value: str) -> float:
    if not re.fullmatch(r"[0-9]{1,9}(\.[0-9]{0,20})?|\.[0-9]{1,20}", value) or float(value) < 0.001:
        raise BadValue("a number above 0")
    return float(value)


def resource_name(value: str) -> str:
    if value in ("CPU", "GPU", "TPU", "memory", "object_store_memory"):
        raise BadValue("a resource of your own naming (see `threads` and `gpus` for Ray's own)")
    if not re.fullmatch(r"[\w.:/-]{1,100}", value):
        raise BadValue("a resource's name, such as `decode`")
    return value
