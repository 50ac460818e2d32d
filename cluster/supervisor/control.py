"""How commands reach a running supervisor: one JSON line each way, over a private Unix socket."""

import asyncio
import contextlib
import socket
from collections.abc import Awaitable, Callable
from pathlib import Path

import msgspec

from cluster.supervisor.state import ClusterError, State
from engine.errors import ConfigError
from router.config import LinkTime


class Scale(msgspec.Struct, frozen=True, tag=True):
    prefill: int | None
    decode: int | None


class Drain(msgspec.Struct, frozen=True, tag=True):
    engine_id: str


class TimeLinks(msgspec.Struct, frozen=True, tag=True):
    pass


Command = Scale | Drain | TimeLinks


class Reply(msgspec.Struct, frozen=True):
    error: str = ""
    error_is_config: bool = False
    links: list[LinkTime] = []
    kv_token_bytes: int = 0
    state_bytes: int = 0


def _path(state: State) -> str:
    return str(Path(state.ray_folder, "control"))  # The state folder's path may be too long.


def ask(state: State, command: Command) -> Reply:
    """Returns once the command is carried out. It goes on if this process is ended."""
    if state.phase != "ready":
        raise ClusterError(f"{state.name} is {state.phase}. Try again once it is ready")
    line = b""
    with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX) as connection:
        connection.connect(_path(state))
        connection.sendall(msgspec.json.encode(command) + b"\n")
        with connection.makefile("rb") as replies:
            line = replies.readline()
    if not line:
        raise ClusterError(f"{state.name}'s supervisor did not answer. See `cluster status`")
    reply = msgspec.json.decode(line, type=Reply)
    if reply.error:
        raise (ConfigError if reply.error_is_config else ClusterError)(reply.error)
    return reply


async def listen(state: State, carry_out: Callable[[Command], Awaitable[Reply]]) -> asyncio.Server:
    one_at_a_time, decoder = asyncio.Lock(), msgspec.json.Decoder(Command)

    async def answer(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        try:
            command = decoder.decode(await reader.readline())
            async with asyncio.Lock() if isinstance(command, TimeLinks) else one_at_a_time:
                reply = await carry_out(command)
        except (ClusterError, ConfigError, msgspec.DecodeError) as error:
            reply = Reply(str(error), isinstance(error, ConfigError))
        except BaseException:
            writer.close()
            raise
        writer.write(msgspec.json.encode(reply) + b"\n")
        writer.close()

    return await asyncio.start_unix_server(answer, _path(state))
