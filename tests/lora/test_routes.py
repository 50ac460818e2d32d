"""Loading and unloading through real routers and a real dispatcher, before stand-in workers."""

import httpx
import pytest
from msgspec.structs import replace

from engine.lora.targets import lora_targets
from engine.models.hf_config import describe_model
from router.config import TenantConfig
from tests.support.adapters import found
from tests.support.clusters import free_ports
from tests.support.stand_in_router import stand_in_router


@pytest.fixture
def served(tiny, folders, tmp_path):
    """The cluster file has the adapter a0."""
    spec = describe_model(tiny, None)
    with stand_in_router(tmp_path, allow_runtime_lora_updating=True) as (address, workers):
        adapters = (found(folders[0], spec),)
        change_model(workers, lora=lora_targets(spec, 16), adapters=adapters)
        yield address, workers


def change_model(workers, **fields):
    workers.reconfigure(
        replace(workers.settings, models=(replace(workers.settings.model, **fields),))
    )


def with_config(workers, **keys):
    return replace(workers.settings, config=replace(workers.settings.config, **keys))


def another_router(workers):
    workers.start_router(with_config(workers, port=(port := free_ports())))
    return f"127.0.0.1:{port}"


def post(address, verb, key="", **body):
    url = f"http://{address}/v1/{verb}_lora_adapter"
    return httpx.post(url, json=body, headers={"x-api-key": key}, timeout=60)


def listed(address):
    models = httpx.get(f"http://{address}/v1/models", timeout=60).json()["data"]
    assert [each["parent"] for each in models] == [None] + ["m"] * (len(models) - 1)
    return [each["id"] for each in models[1:]]


def test_a_change_reaches_all_routers_and_outlives_the_dispatcher(served, folders):
    first, workers = served
    second = another_router(workers)
    reply = post(first, "load", lora_name="org/new", lora_path=str(folders[1]))
    assert reply.text == "Success: LoRA adapter 'org/new' added successfully."
    assert listed(second) == ["a0", "org/new"]
    assert httpx.get(f"http://{second}/v1/models/org/new").json()["parent"] == "m"
    assert post(second, "unload", lora_name="a0").status_code == 200
    assert listed(first) == ["org/new"]
    refusal = httpx.post(f"http://{first}/v1/completions", json={"model": "a0", "prompt": "Hi"})
    assert (refusal.status_code, "has: m, org/new." in refusal.text) == (404, True)

    workers.stop(workers.dispatcher)
    workers.start_dispatcher()
    workers.serve_until(lambda: workers.routers[0].update(workers.dispatcher.address).is_open)
    assert listed(another_router(workers)) == ["org/new"]


def test_a_new_file_wins_where_it_changes_a_name_or_the_model(served, tiny, folders):
    address, workers = served
    post(address, "load", lora_name="new", lora_path=str(folders[1]))
    post(address, "unload", lora_name="a0")
    change_model(workers, chat_template="{{ messages }}")
    assert listed(address) == ["new"]
    retrained = replace(found(folders[2], describe_model(tiny, None)), name="a0")
    change_model(workers, adapters=(retrained,))
    assert listed(address) == ["a0", "new"]
    change_model(workers, identity="another")
    assert listed(address) == ["a0"]


def test_a_bad_change_is_refused_with_its_cause(served, tiny, folders):
    address, workers = served
    good = {"lora_name": "a0", "lora_path": str(folders[1])}
    for verb, body, status, cause in (
        ("load", good, 400, "load_inplace"),
        ("load", good | {"lora_name": "m"}, 400, "base model's name"),
        ("load", good | {"lora_name": "a\nb"}, 400, "printable"),
        ("load", good | {"lora_path": str(tiny)}, 400, "has no adapter_config.json"),
        ("load", good | {"lora_path": "/a\0b"}, 400, "there is no folder"),
        ("load", good | {"lora_path": "./near"}, 400, "absolute path"),
        ("load", {"lora_name": "a"}, 400, "lora_path"),
        ("unload", {"lora_name": "none"}, 404, "No adapter `none`"),
        ("load", good | {"load_inplace": True}, 200, "Success"),
    ):
        reply = post(address, verb, **body)
        assert (reply.status_code, cause in reply.text) == (status, True), reply.text

    workers.reconfigure(with_config(workers, api_key="own", tenants={"t": TenantConfig("theirs")}))
    statuses = [
        post(address, "unload", key, lora_name="a0").status_code for key in ("", "theirs", "own")
    ]
    assert statuses == [401, 403, 200]
    workers.reconfigure(with_config(workers, allow_runtime_lora_updating=False))
    reply = post(address, "load", "own", **good)
    assert (reply.status_code, "allow_runtime_lora_updating" in reply.text) == (404, True)
