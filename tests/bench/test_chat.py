"""`cluster chat`, which shares the benchmark's stream reader, against a mock server."""

import io
import socket
from types import SimpleNamespace

import pytest
from aiohttp import web

from cluster.cli.chat import run_chat
from cluster.supervisor.state import ClusterError


def chat(url, message):
    state = SimpleNamespace(url=url, api_key="sécret", ssl_certfile=None)
    run_chat(state, message, "Be brief.", {})


def test_piped_turns_share_a_history_and_reasoning_stays_out_of_it(serve, monkeypatch, capsys):
    async def script(mock, request, nth):
        deltas = [{"role": "assistant"}, {"reasoning": "hm"}, {"content": "é"}, {"content": "!"}]
        return await mock.stream(request, [{"choices": [{"delta": each}]} for each in deltas])

    mock = serve(script)
    monkeypatch.setattr("sys.stdin", io.StringIO("one\ntwo\n"))
    chat(mock.url, None)
    assert capsys.readouterr() == ("é!\né!\n", "hm\n\nhm\n\n")
    said = [message["content"] for message in mock.bodies[1]["messages"]]
    assert (said, mock.keys_seen) == (["Be brief.", "one", "é!", "two"], {"Bearer sécret"})


@pytest.mark.parametrize("is_streamed", [False, True])
def test_the_routers_error_is_shown_in_its_own_words(serve, is_streamed):
    async def script(mock, request, nth):
        error = {"error": {"message": "too long"}}
        if is_streamed:
            return await mock.stream(request, [error])
        return web.json_response(error, status=400)

    with pytest.raises(ClusterError, match=r"^too long$"):
        chat(serve(script).url, "hi")


def test_a_router_that_is_not_listening_is_named():
    with socket.socket() as bound:
        bound.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{bound.getsockname()[1]}"
        with pytest.raises(ClusterError, match=f"the router at {url} did not answer"):
            chat(url, "hi")
