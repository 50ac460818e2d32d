import json

import pytest

from router.config import RouterConfig
from router.errors import ApiError
from router.response_store import ResponseStores
from tests.support.responses import LocalResponses


def save(store, name, earlier=()):
    store.save(f"resp_{name}", b"{}", earlier, {f"msg_{name}": b"a" * 1000})


def kept(store, names):
    def is_whole(name):
        try:
            return bool(store.conversation(f"resp_{name}"))
        except ApiError:
            return False

    return "".join(filter(is_whole, names))


def test_a_conversation_in_use_outlasts_newer_ones():
    store = ResponseStores(5000, 60).of("a")
    save(store, "a")
    save(store, "b")
    save(store, "c", tuple(store.conversation("resp_a")))
    save(store, "d")
    assert (list(store.conversation("resp_c")), kept(store, "abcd")) == (["msg_a", "msg_c"], "acd")


def test_a_tenant_that_fills_the_store_loses_only_its_own_responses():
    stores = ResponseStores(8000, 60)
    save(stores.of("quiet"), "a")
    for name in "bcdefgh":
        save(stores.of("flood"), name)
    assert [kept(stores.of(name), "abcdefgh") for name in ("quiet", "flood")] == ["a", "fgh"]


def test_a_response_expires_unless_it_is_used():
    now = 0
    store = ResponseStores(1 << 20, 60, lambda: now).of("a")
    save(store, "a")
    save(store, "b")
    now = 50
    assert kept(store, "b") == "b"
    now = 100
    assert kept(store, "ab") == "b"


def test_an_id_opens_only_what_it_names():
    save(store := ResponseStores(1 << 20, 60).of("a"), "a")
    for read, name in (
        (store.items, ["resp_a"]),
        (store.response, "msg_a"),
        (store.delete, "msg_a"),
    ):
        with pytest.raises(ApiError, match="was not found"):
            read(name)


def test_a_store_that_is_switched_off_says_so():
    dialect = LocalResponses(RouterConfig(response_store_size=0)).dialect
    assert dialect.parse(b'{"input": "a", "store": true}').own_input is None
    with pytest.raises(ApiError, match=r"stores none \(`router.response_store_size`\)"):
        dialect.parse(b'{"previous_response_id": "resp_a"}')


def test_references_cannot_multiply_a_stored_item():
    responses = LocalResponses(RouterConfig())
    item = json.dumps([{"role": "user", "content": "a" * (1 << 20)}]).encode()
    responses.store.save("resp_a", b"{}", (), {"msg_a": item})
    with pytest.raises(ApiError, match="more than 16 MiB"):
        responses.dialect.parse(json.dumps({"input": [{"id": "msg_a"}] * 10_000}).encode())
