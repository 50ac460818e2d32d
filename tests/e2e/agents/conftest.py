"""One 2P1D cluster with a key, an MCP server and a context that holds an agent's conversation."""

import socket

import anthropic
import pytest

from tests.support.clusters import ROOT
from tests.support.mcp_server import mcp_server
from tests.support.models import HERMES_TEMPLATE
from tests.support.plain import PlainCluster

KEY = "the-agents-key"
# As Qwen3.5's does, it takes a system message only in the first place.
TEMPLATE = HERMES_TEMPLATE.replace(
    "{% for m in messages %}",
    "{% for m in messages %}{% if m.role == 'system' and not loop.first %}"
    "{{ raise_exception('System message must be at the beginning.') }}{% endif %}",
)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.parent.name == "agents":
            item.add_marker(pytest.mark.xdist_group("agents"))


@pytest.fixture(scope="package")
def cluster(tiny, tmp_path_factory):
    with mcp_server() as (url, calls), socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        deaf_url = f"http://127.0.0.1:{deaf.getsockname()[1]}/mcp"
        settings = {
            "model": tiny,
            "served_model_name": "tiny",
            "chat_template": TEMPLATE,
            "poison_free_blocks": True,
            "default_chat_template_kwargs": {"enable_thinking": False},
            "router.api_key": KEY,
            "router.mcp_servers": [url, deaf_url],
        }
        cluster = PlainCluster(
            tmp_path_factory.mktemp("agents"), ROOT / "deploy/2p1d.yaml", settings
        )
        cluster.mcp_url, cluster.mcp_calls, cluster.deaf_url = url, calls, deaf_url
        with (
            cluster.up(),
            anthropic.Anthropic(base_url=cluster.url, api_key=KEY, max_retries=0) as own,
        ):
            cluster.anthropic = own
            yield cluster
            cluster.wait_until_clean()
