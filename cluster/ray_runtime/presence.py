"""How a joined host tells a cluster that is starting a new Ray from one that has ended.

The supervisor and its standby keep a port open for as long as either runs. Nothing is ever
accepted there: only whether a connection is refused counts. A label of Ray's head names the port.
"""

import socket

from engine.protocol.address import Address

PORT_LABEL = "kvbaton/presence-port"


def open_port(host: str) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    return socket.create_server((host, 0), family=family, backlog=1)


def connection_error(address: Address) -> OSError | None:
    try:
        socket.create_connection((address.host, address.port), timeout=1).close()
    except OSError as error:
        return error
    return None


def is_refused(address: Address) -> bool:
    """Silence proves nothing, since a link may be cut or a backlog full."""
    return isinstance(connection_error(address), ConnectionRefusedError)
