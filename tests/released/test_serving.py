"""The release's plug-in still serves, behind the release's routes and with its metrics.

tests/e2e/failover/test_kv_store.py checks `status --json` and the KV store's metrics, because they
need a supervisor.
"""

import pytest

from tests.released import promises
from tests.support.models import random_prompt
from tests.support.plain import PlainCluster


@pytest.fixture(scope="module")
def cluster(tiny, tmp_path_factory):
    home = tmp_path_factory.mktemp("released")
    file = promises.RELEASE / "cluster-files/2p1d.yaml"
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(promises.RELEASE / "plugin")
        settings = {"model": tiny, "backend": "example", "prefill.replicas": 1}
        with PlainCluster(home, file, settings).up() as cluster:
            yield cluster


def test_the_plug_in_gives_the_right_tokens(cluster, oracle):
    prompt = random_prompt(40, "released")
    assert cluster.tokens(prompt, 8) == oracle.greedy(prompt, 8)
    assert "the example backend says" in (cluster.home / "decode-0.log").read_text()


def test_every_route_takes_and_returns_the_same_fields(cluster):
    lines = promises.route_lines(cluster.http.get("/openapi.json").json())
    assert promises.broken("routes.txt", lines) == []


def test_every_metric_has_the_same_type_and_labels(cluster):
    assert promises.broken("metrics.txt", promises.metric_lines(cluster.metric_families())) == []
