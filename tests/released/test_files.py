"""Cluster files and saved benchmark results of the release still open, and mean the same."""

import json
import re

import msgspec
import pytest

from cluster.config.loader import load_config
from tests.released.promises import RELEASE, leaves
from tests.support.clusters import Cluster

FILES = RELEASE / "cluster-files"


def values(path):
    """Each file's JSON twin lists the values that differ from those of defaults.yaml."""
    return json.loads(path.with_suffix(".json").read_text())


@pytest.mark.parametrize("path", sorted(FILES.glob("*.yaml")), ids=lambda path: path.stem)
def test_a_cluster_file_has_the_same_values_and_defaults(path, monkeypatch):
    monkeypatch.delenv("KVBATON_API_KEY", raising=False)
    defaults = {
        key: value
        for key, value in values(FILES / "defaults.yaml").items()
        if not any(given.startswith(f"{key}.") for given in values(path))
    }
    expected = defaults | values(path)
    loaded = dict(leaves(json.loads(msgspec.json.encode(load_config(str(path))))))
    assert {key: loaded[key] for key in expected} == expected


@pytest.mark.parametrize("name", ["result", "result-with-costs"])
def test_a_saved_result_shows_the_same_numbers(name, tmp_path):
    shown = Cluster(tmp_path, "").run("bench", "--show", RELEASE / f"{name}.json").stdout
    assert numbers(shown) == numbers((RELEASE / f"{name}.txt").read_text())


def numbers(text):
    """The words around the numbers may change."""
    return re.findall(r"\d+(?:\.\d+)?", text)


def test_plan_sizes_a_cluster_from_saved_costs(tmp_path):
    saved = RELEASE / "result-with-costs.json"
    row = {"input_length": 100, "output_length": 10, "hash_ids": []}
    rows = (json.dumps(row | {"timestamp": 1000 * second}) for second in range(20))
    (tmp_path / "trace.jsonl").write_text("\n".join(rows))
    options = ["--trace", "trace.jsonl", "--costs", saved, "--ttft=9s", "--itl=9s", "--json"]
    planned = json.loads(Cluster(tmp_path, "").run("plan", FILES / "2p1d.yaml", *options).stdout)
    assert planned["costs"] == json.loads(saved.read_text())["costs"]
    assert planned["recommended"]["units"] >= 1
