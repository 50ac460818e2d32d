"""`cluster chat`: a conversation with a running cluster, in the terminal."""

import asyncio
import io
import sys
from collections.abc import Iterator
from typing import Any

import aiohttp

from cluster.bench.servers.stream import Delta, Failure, Stream, error_message
from cluster.cli import display
from cluster.cli.trust import pinned
from cluster.supervisor.state import ClusterError, State


def run_chat(
    state: State, message: str | None, system: str | None, options: dict[str, Any]
) -> None:
    """With a message, or with piped input, the command answers and ends."""
    history = [{"role": "system", "content": system}] if system else []
    interactive = message is None and sys.stdin.isatty()
    if interactive:
        display.say(
            f"Chatting with {state.model}. Ctrl-C stops an answer, and Ctrl-D leaves.", "dim"
        )
    for turn in _turns(interactive) if message is None else [message]:
        asked, answer = [*history, {"role": "user", "content": turn}], _Answer()
        try:
            asyncio.run(_ask(state, {"messages": asked, "stream": True, **options}, answer))
        except (ClusterError, KeyboardInterrupt) as error:
            if not interactive:
                raise
            if isinstance(error, ClusterError):
                display.error(str(error))
        print()
        if answer.text:
            history = [*asked, {"role": "assistant", "content": answer.text}]


class _Answer:
    """Prints an answer as it arrives, and keeps its text."""

    def __init__(self) -> None:
        self.text = ""
        self._has_reasoned = False

    def add(self, delta: Delta) -> None:
        reasoning, text = delta.reasoning or "", delta.content or ""
        self._has_reasoned |= bool(reasoning)
        gap = "\n\n" if self._has_reasoned and text and not self.text else ""
        # Reasoning goes to standard error, so that a pipe gets only the answer.
        print(display.printable(reasoning), end=gap, file=sys.stderr, flush=True)
        self.text += text
        print(display.printable(text), end="", flush=True)


def _turns(interactive: bool) -> Iterator[str]:
    if interactive:
        import readline  # noqa: F401  The import gives `input` its line editing.
    if isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(errors="replace")
    while True:
        try:
            if turn := input("> " if interactive else "").strip():
                yield turn
        except EOFError:
            return


async def _ask(state: State, body: dict[str, Any], answer: _Answer) -> None:
    headers = {"Authorization": f"Bearer {state.api_key}"} if state.api_key else {}
    stream = Stream(answer.add)
    try:
        async with aiohttp.request(
            "POST",
            f"{state.url}/v1/chat/completions",
            json=body,
            headers=headers,
            ssl=pinned(state.ssl_certfile),
            timeout=aiohttp.ClientTimeout(total=None),
        ) as response:
            if response.status != 200:
                raise ClusterError(error_message(await response.read()))
            async for data in response.content.iter_any():
                stream.feed(data, now_s=0)
    except Failure as failure:
        raise ClusterError(failure.detail) from None
    except aiohttp.ServerFingerprintMismatch:
        raise ClusterError(
            f"the router at {state.url} does not have the certificate in {state.ssl_certfile}."
            " If that was renewed, see `cluster logs --worker router`"
        ) from None
    except aiohttp.ClientError as error:
        raise ClusterError(f"the router at {state.url} did not answer: {error}") from error
