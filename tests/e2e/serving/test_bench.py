import json


def test_bench_measures_the_running_cluster_with_fresh_prompts(cluster, tmp_path):
    # Even at an eighth of its length, the second row needs more than the context.
    rows = [(0, 1024, [1, 2]), (100, 8000, [3])]
    trace, saved = tmp_path / "trace.jsonl", tmp_path / "result.json"
    trace.write_text(
        "\n".join(
            json.dumps({"timestamp": at, "input_length": n, "output_length": 64, "hash_ids": ids})
            for at, n, ids in rows
        )
    )
    options = "--workload batch --requests 2 --output-tokens 8 --length-scale 0.125 --repeat 2"
    limits = "--ttft 100s --itl 100s"
    shown = cluster.run("bench", *f"{options} {limits}".split(), "--trace", trace, "--json", saved)

    result = json.loads(saved.read_text())
    batch, replay = (summary["figures"] for summary in result["summaries"])
    assert (result["servers"][0]["model"], result["complete"]) == ("tiny", True)
    assert (batch["attainment"], batch["prompt_tokens"]) == (1, 4 * 256)
    assert (replay["attainment"], replay["prompt_tokens"]) == (1, 2 * (128 + 504))
    for run in result["runs"]:
        # The tiny model's tokens often complete no character, and each still has its time.
        assert [len(request["token_times_s"]) for request in run["requests"]] == [8] * 2
        assert run["figures"]["cached_tokens"] == 0
    assert "1 of the trace's 2 requests exceed the 512 tokens" in shown.stderr
