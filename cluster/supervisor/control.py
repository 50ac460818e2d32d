"""How commands reach a running supervisor: one JSON line each way, over a private Unix socket.

While it works on a command, the supervisor sends a space each second. Silence means that it is
frozen, however long the command takes.
"""

import asyncio
import contextlib
import os
import socket
import time
from collections.abc import Awaitable, Callable

import msgspec

from cluster.supervisor.state import ClusterError, State, StateFolder
from engine.errors import ConfigError
from engine.models.spec.cache import CacheSizes
from router.config import LinkTime

SILENCE_S = 10.0
_LONGEST_COMMAND_BYTES = 1 << 30  # A plan holds a whole tokenizer.
_TAKEOVER_S = 30  # A command waits this long for a new supervisor.


class Scale(msgspec.Struct, frozen=True, tag=True):
    prefill: int | None
    decode: int | None


class Drain(msgspec.Struct, frozen=True, tag=True):
    engine_id: str


class TimeLinks(msgspec.Struct, frozen=True, tag=True):
    pass


class GetState(msgspec.Struct, frozen=True, tag=True):
    pass


class DescribeHost(msgspec.Struct, frozen=True, tag=True):
    pass


# Plans and proposals pass through here encoded, since a standby must not import the planner.
class PreviewChange(msgspec.Struct, frozen=True, tag=True):
    plan: msgspec.Raw
    surge: bool


class Apply(msgspec.Struct, frozen=True, tag=True):
    """It is answered once the change has begun. `State.change` has the rest."""

    plan: msgspec.Raw
    surge: bool
    number: int  # It is the proposal's.


Command = Scale | Drain | TimeLinks | DescribeHost | PreviewChange | Apply


class Host(msgspec.Struct, frozen=True):
    """The supervisor's host, as it was before the cluster started."""

    release: str  # The supervisor runs this version of kvbaton.
    cores: tuple[tuple[int, ...], ...]
    memory_bytes: int


class Reply(msgspec.Struct, frozen=True):
    error: str = ""
    error_is_config: bool = False
    links: list[LinkTime] = []
    cache_sizes: CacheSizes = CacheSizes(0, 0, 0, 0)
    state: State | None = None
    host: Host | None = None
    proposal: msgspec.Raw = msgspec.Raw(b"null")
    warnings: list[str] = []


def _path(state: State) -> str:
    return os.path.join(state.ray_folder, "control")  # The state folder's path may be too long.


def is_listening(state: State) -> bool:
    """A supervisor listens once it has its Ray. A host that has only joined never does."""
    return os.path.exists(_path(state))


def forget_listener(state: State) -> None:
    """Removes the socket of a supervisor that has died."""
    with contextlib.suppress(OSError):
        os.unlink(_path(state))


def answers(state: State, silence_s: float) -> bool:
    with contextlib.suppress(ClusterError):
        return bool(_exchange(state, GetState(), silence_s))
    return False


def current_state(recorded: State, silence_s: float = SILENCE_S) -> State:
    """The state file is out of date if the supervisor is frozen, or if the disk is full."""
    if recorded.supervisor.is_stopped():
        pid = recorded.supervisor.pid
        raise ClusterError(
            f"{recorded.name}'s supervisor has been stopped by a signal, so nothing watches or"
            f" restarts the workers for now. Continue it with `kill -CONT {pid}`, or run"
            f" `cluster down {recorded.name}`"
        )
    if not (is_listening(recorded) and recorded.supervisor.find()):
        return recorded
    return _exchange(recorded, GetState(), silence_s).state or recorded


def ask(state: State, command: Command) -> Reply:
    """Returns once the command is carried out. It goes on if this process is ended."""
    state = _after_takeover(state)
    # A frozen supervisor gets no command, since it would carry that out whenever it woke.
    _require_ready(current_state(state, SILENCE_S))
    reply = _exchange(state, command, SILENCE_S)
    if reply.error.endswith("- at `$.type`"):  # This is how msgspec refuses an unknown tag.
        raise ClusterError(
            f"{state.name} was started by an older kvbaton, which lacks this command. Run"
            f" `cluster down {state.name}` and `cluster up`"
        )
    if reply.error:
        raise (ConfigError if reply.error_is_config else ClusterError)(reply.error)
    return reply


def _after_takeover(state: State) -> State:
    deadline = time.monotonic() + _TAKEOVER_S
    while state.phase == "ready" and state.standby and state.is_supervised:
        if state.supervisor.find() and is_listening(state):
            break
        if time.monotonic() > deadline:
            raise ClusterError(
                f"{state.name}'s supervisor is still restarting after {_TAKEOVER_S} s. See"
                f" `cluster logs {state.name} --worker supervisor`"
            )
        time.sleep(0.1)
        state = StateFolder.named(state.name).read() or state
    return state


def _require_ready(state: State) -> None:
    if state.phase != "ready":
        raise ClusterError(f"{state.name} is {state.phase}. Try again once it is ready")


def _exchange(state: State, command: Command | GetState, silence_s: float) -> Reply:
    try:
        with socket.socket(socket.AF_UNIX) as connection:
            connection.settimeout(silence_s)
            connection.connect(_path(state))
            connection.sendall(msgspec.json.encode(command) + b"\n")
            with connection.makefile("rb") as replies:
                return msgspec.json.decode(replies.readline(), type=Reply)
    except (TimeoutError, BlockingIOError):  # The second means that its backlog is full.
        raise ClusterError(
            f"{state.name}'s supervisor (pid {state.supervisor.pid}) has been silent for"
            f" {silence_s:g} s, so nothing may be watching or restarting the workers. See"
            f" `cluster logs {state.name} --worker supervisor`, or run `cluster down {state.name}`"
        ) from None
    except (OSError, msgspec.DecodeError):
        last = StateFolder.named(state.name).read()
        raise ClusterError(
            f"{state.name} has ended: {last.error}"
            if last and last.error
            else f"{state.name}'s supervisor did not answer. See `cluster status`, and try again"
        ) from None


async def listen(state: State, carry_out: Callable[[Command], Awaitable[Reply]]) -> asyncio.Server:
    one_at_a_time, decoder = asyncio.Lock(), msgspec.json.Decoder(Command | GetState)

    async def reply_to(line: bytes) -> Reply:
        try:
            if isinstance(command := decoder.decode(line), GetState):
                return Reply(state=state)
            async with asyncio.Lock() if isinstance(command, TimeLinks) else one_at_a_time:
                _require_ready(state)
                return await carry_out(command)
        except (ClusterError, ConfigError, msgspec.DecodeError) as error:
            return Reply(str(error), isinstance(error, ConfigError))

    async def answer(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        try:
            reply = asyncio.create_task(reply_to(await reader.readline()))
            while not (await asyncio.wait([reply], timeout=SILENCE_S / 10))[0]:
                if not writer.is_closing():
                    writer.write(b" ")
            writer.write(msgspec.json.encode(reply.result()) + b"\n")
        finally:
            writer.close()

    return await asyncio.start_unix_server(answer, _path(state), limit=_LONGEST_COMMAND_BYTES)
