"""Every suite once, on real clusters of a tiny model. What their times are is not judged."""

import json

import pytest

from tests.sizing.test_simulation import chats
from tests.support import needs
from tests.support.clusters import ROOT, Cluster
from tests.support.models import VOCAB


@pytest.mark.timeout(600)  # It starts a cluster for each measurement.
def test_one_run_measures_everything_and_plan_reuses_its_costs(tiny, tmp_path):
    needs.mooncake()
    trace, saved = tmp_path / "trace.jsonl", tmp_path / "result.json"
    rows = [
        {"timestamp": 1000 * r.arrival_s, "input_length": 32 * r.prompt_tokens}
        | {"output_length": 200, "hash_ids": r.hash_ids}
        for r in chats(10)
    ]
    trace.write_text("\n".join(map(json.dumps, rows)))
    settings = {"model": tiny, "decode.max_num_seqs": 4, "prefill.max_num_batched_tokens": 16}
    # Only the speculation suite's 72 chats heed these, and end after about 30 tokens and not 200.
    settings["hf_overrides.eos_token_id"] = list(range(0, VOCAB, 30))
    cluster = Cluster(tmp_path, ROOT / "deploy/2p1d.yaml", settings | {"kv_pool.fetch": "always"})
    cluster.arguments += ["--set", f"kv_pool.port={Cluster(tmp_path, '').base}"]
    replay = ["--trace", trace, "--length-scale", "0.03125", "--rate", "20"]
    shown = cluster.run("bench", *cluster.arguments, *replay, "--suite", "all", "--json", saved)

    result = json.loads(saved.read_text())
    found = {finding["figure"]: finding for finding in result["findings"]}
    assert result["complete"]
    assert [run["figures"]["errors"] for run in result["runs"]] == [{}, {}]
    assert found["cache_aware: hits"]["value"] > 0
    assert 50 <= found["round_robin: busiest worker"]["value"] < 100
    assert found["tokens that came from the pool"]["value"] == 2032
    plain, drafted = (found[f"copy and edit: {side}"]["value"] for side in ("without", "with"))
    assert found["copy and edit: faster by"]["value"] == pytest.approx(drafted / plain)
    assert found["96P32D, cache_aware: hits"]["is_simulated"]
    assert [size for size, _ in result["costs"]["decode"]["curve"]["steps_s"]] == [1, 2, 4]
    assert cluster.run("bench", "--show", saved).stdout.endswith(shown.stdout)
    assert "no cluster is running" in cluster.run("status", check=False).stderr

    planned = cluster.run("plan", *cluster.arguments, *replay, "--ttft=9s", "--itl=9s", "--json")
    assert "timing" not in planned.stderr
    assert json.loads(planned.stdout)["costs"] == result["costs"]
    assert json.loads(planned.stdout)["recommended"]["units"] >= 1
