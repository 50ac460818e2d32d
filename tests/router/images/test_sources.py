"""How a file is read from a data URL, or fetched. Every URL names the test's own server."""

import asyncio
import base64
import gzip
import itertools
import random
import ssl
import textwrap
from urllib.parse import quote

import pytest

from engine.errors import ImageError
from engine.vision.inspection import ImageLayout
from router.chat.conversation import ChatImage
from router.errors import ApiError
from router.executor import SizedExecutor
from router.images import data_url, loader
from router.images.loader import ImageLoader, WantedImages
from tests.support.certificates import write_certificate
from tests.support.image_server import image_server

FILE = random.Random(0).randbytes(1000)
BASE64 = base64.b64encode(FILE).decode()


class Inspector:
    """It takes any file that is not empty, for ten tokens."""

    def __init__(self):
        self.seen = []

    async def inspect(self, data, digest, tenant):
        self.seen.append(data)
        if not data:
            raise ImageError("its file is empty")
        return ImageLayout("", 10, None)


def load(*urls, domains=("127.0.0.1",), hold=lambda size: None, inspector=None, max_tokens=None):
    wanted = WantedImages([*map(ChatImage, urls)], inspector or Inspector(), max_tokens)
    images = asyncio.run(ImageLoader(SizedExecutor(), domains, "a", hold).load(wanted))
    return [image.data for image in images]


def refusal(*urls, **options):
    with pytest.raises(ApiError) as caught:
        load(*urls, **options)
    assert (caught.value.status, caught.value.param) == (400, "messages")
    assert "secret" not in str(caught.value)
    return str(caught.value)


@pytest.fixture
def server():
    with image_server() as server:
        yield server


@pytest.mark.parametrize("piece_characters", [7, 1 << 17])
def test_data_urls_are_read_as_clients_write_them(monkeypatch, piece_characters):
    monkeypatch.setattr(data_url, "_PIECE_CHARACTERS", piece_characters)
    urls = [
        f"data:image/png;base64,{BASE64}",
        f" DATA:text/plain; charset=utf-8; BASE64, {BASE64.rstrip('=')}\n",
        "data:;base64," + "\r\n".join(textwrap.wrap(BASE64, 76)),
        f"data:image/jpg;base64,{base64.urlsafe_b64encode(FILE).decode()}",
        f"data:image/png;base64,{quote(BASE64, safe='')}",
        f"data:image/png,{quote(FILE)}",
    ]
    assert load(*urls, domains=()) == [FILE] * len(urls)


@pytest.mark.parametrize(
    ("url", "reason"),
    [
        ("data:image/png;base64", "has no comma"),
        ("data:image/png;base64,", "its file is empty"),
        ("data:image/png;base64,b'AAAA'", "not valid base64"),
        ("data:image/png;base64,AAAAA", "not valid base64"),
        ("data:image/png;base64,AA🦀", "not valid base64"),
        (BASE64, "must begin with `data:`"),
    ],
    ids=lambda value: value[:30],
)
def test_a_bad_data_url_is_named_by_its_place(url, reason):
    message = refusal(f"data:;base64,{BASE64}", url)
    assert message.startswith("Image 2 of 2 cannot be used: ")
    assert reason in message


def test_a_request_over_a_limit_fails_before_its_other_images_are_decoded(monkeypatch):
    urls, inspector = [f"data:;base64,{BASE64}"] * 9, Inspector()
    assert "3 of your 9 images alone take 30" in refusal(*urls, inspector=inspector, max_tokens=25)
    assert len(inspector.seen) == 3
    monkeypatch.setattr(loader, "MAX_IMAGES_BYTES", 2500)
    assert "files have more than" in refusal(*urls, inspector=(inspector := Inspector()))
    assert len(inspector.seen) == 2


def test_a_listed_host_is_asked_with_the_url_as_it_is_and_nothing_else(
    server, monkeypatch, tmp_path
):
    (tmp_path / "netrc").write_text("machine 127.0.0.1 login user password secret\n")
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    signed, held = "/a%2Fb%7E.png?signature=a%2Bb%3D%2F", []
    server.add(signed, lambda: [FILE[:10], FILE[10:]])
    server.add("/caf%C3%A9%20au%20lait", FILE)
    url = server.add("/first", status=302, Location=signed, Set_Cookie="a=b")
    with image_server() as proxy:
        for name in ("http_proxy", "HTTP_PROXY", "all_proxy"):
            monkeypatch.setenv(name, proxy.url(""))
        for name in ("no_proxy", "NO_PROXY"):
            monkeypatch.delenv(name, raising=False)
        urls = url.replace("127.0.0.1", "LOCALHOST"), server.url("/café au lait#part")
        assert load(*urls, domains=("localhost", "127.0.0.1"), hold=held.append) == [FILE] * 2
    assert (sum(held), proxy.requests) == (2 * len(FILE), [])
    for _, headers in server.requests:
        assert set(headers) == {"Host", "Accept", "Accept-Encoding", "User-Agent"}


def test_no_other_host_is_asked_however_the_url_is_written(server, tmp_path):
    """The server answers under both names, and only `localhost` is listed."""
    other = server.add("/secret", FILE)
    (tmp_path / "secret").write_bytes(FILE)
    listed, unlisted = f"localhost:{server.server_port}", f"127.0.0.1:{server.server_port}"
    refused = {
        other: "names the host '127.0.0.1', which is not listed",
        f"{other}?localhost#@localhost": "not listed",
        f"http://{listed}@{unlisted}/secret": "a user's name or a password",
        f"http://user:secret@{listed}/secret": "a user's name or a password",
        f"http://{listed}\\@{unlisted}/secret": "backslash",
        f"http://{unlisted}\\@{listed}/secret": "backslash",
        f"http://{listed}/sec\tret": "control character",
        f"http://{listed}x/secret": "is not valid",
        f"http://{listed}/{'secret' * 1400}": "more than 8,192 characters",
        f"ftp://{listed}/secret": "http",
        (tmp_path / "secret").as_uri(): "http",
    }
    for url, reason in refused.items():
        assert reason in refusal(url, domains=("localhost",))
    assert "`router.allowed_media_domains` is empty" in refusal(other, domains=())
    assert not server.requests
    for url, reason in (refused | {f"//{unlisted}/secret": "not listed"}).items():
        server.add("/first", status=307, Location=url)
        message = refusal(server.url("/first", "localhost"), domains=("localhost",))
        assert len(url) > 8192 or ("redirects to" in message and reason in message)
    assert {path for path, _ in server.requests} == {"/first"}


def test_a_host_that_does_not_deliver_is_named(server):
    encoded = server.add("/secret.gz", gzip.compress(FILE), Content_Encoding="gzip")
    for url, reason in {
        server.url("/secret"): "'127.0.0.1' answered with the status 404",
        encoded: "Content-Encoding",
        server.add("/short?secret", FILE, Content_Length=2000): "cannot be fetched from the host",
        server.add("/loop?secret", status=301, Location="/loop?secret"): "more than 5 times",
    }.items():
        assert reason in refusal(url)
    assert sum(path.startswith("/loop") for path, _ in server.requests) == 6


def test_a_host_whose_certificate_is_not_trusted_is_not_asked(tmp_path):
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(*write_certificate(tmp_path).values())
    with image_server(tls) as server:
        assert "certificate of the host '127.0.0.1'" in refusal(server.add("/secret", FILE))
    assert not server.requests


def test_a_fetch_ends_at_the_limits_of_size_and_time(server, monkeypatch):
    def trickle():
        while not server.stopping.wait(0.01):
            yield b"a"

    monkeypatch.setattr(loader, "MAX_IMAGES_BYTES", 1 << 20)
    endless = server.add("/endless", lambda: itertools.repeat(FILE))
    announced = server.add("/announced", trickle, Content_Length=2 << 20)
    for url in (endless, announced):
        assert "files have more than 1 MiB" in refusal(url)
    monkeypatch.setattr(loader, "FETCH_TIMEOUT_S", 0.2)
    assert "did not send it in time" in refusal(server.add("/slow", trickle))
