"""`cluster chat`: a conversation with a running cluster, in the terminal."""

import io
import json
import sys
from collections.abc import Iterator
from typing import Any

import httpx

from cluster.cli import display
from cluster.supervisor.state import ClusterError, State


def run_chat(
    state: State, message: str | None, system: str | None, options: dict[str, Any]
) -> None:
    """With a message, or with piped input, it answers and ends."""
    history = [{"role": "system", "content": system}] if system else []
    interactive = message is None and sys.stdin.isatty()
    if interactive:
        display.say(
            f"Chatting with {state.model}. Ctrl-C stops an answer, and Ctrl-D leaves.", "dim"
        )
    headers = {b"Authorization": f"Bearer {state.api_key}".encode()} if state.api_key else {}
    # The cluster is on this machine, so a proxy in the environment is not meant for it.
    with httpx.Client(base_url=state.url, headers=headers, timeout=None, trust_env=False) as client:
        for turn in _turns(interactive) if message is None else [message]:
            asked, answer = [*history, {"role": "user", "content": turn}], ""
            has_reasoned = False
            try:
                for reasoning, text in _stream(
                    client, {"messages": asked, "stream": True, **options}
                ):
                    # Reasoning goes to the other stream, so that a pipe gets only the answer.
                    has_reasoned |= bool(reasoning)
                    gap = "\n\n" if has_reasoned and text and not answer else ""
                    print(display.printable(reasoning), end=gap, file=sys.stderr, flush=True)
                    answer += text
                    print(display.printable(text), end="", flush=True)
            except (ClusterError, KeyboardInterrupt) as error:
                if not interactive:
                    raise
                if isinstance(error, ClusterError):
                    display.error(str(error))
            print()
            if answer:
                history = [*asked, {"role": "assistant", "content": answer}]


def _turns(interactive: bool) -> Iterator[str]:
    if interactive:
        import readline  # noqa: F401  Gives `input` its line editing.
    if isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(errors="replace")
    while True:
        try:
            if turn := input("> " if interactive else "").strip():
                yield turn
        except EOFError:
            return


def _stream(client: httpx.Client, body: dict[str, Any]) -> Iterator[tuple[str, str]]:
    try:
        with client.stream("POST", "/v1/chat/completions", content=json.dumps(body)) as response:
            # Not iter_lines, which also breaks at Unicode's line separators inside a chunk.
            pending = b""
            for data in response.iter_bytes():
                *events, pending = (pending + data).split(b"\n\n")
                for event in events:
                    if event != b"data: [DONE]":
                        yield _content(event.removeprefix(b"data: "))
            if pending:  # An error's body.
                yield _content(pending)
    except httpx.HTTPError as error:
        raise ClusterError(f"the router at {client.base_url} did not answer: {error}") from error


def _content(data: bytes) -> tuple[str, str]:
    chunk = json.loads(data)
    if "error" in chunk:
        raise ClusterError(chunk["error"]["message"])
    delta = chunk["choices"][0]["delta"]
    return delta.get("reasoning", ""), delta["content"]
