import json
import re
from types import SimpleNamespace

import pytest
from prometheus_client import CollectorRegistry, Histogram, generate_latest

from engine.protocol.address import Address
from engine.protocol.messages import Capacity, Counters, Report, ResumeRecord, SamplingParams
from router.config import WorkerEntry
from router.dispatch.actions import Interrupted, Placed
from router.monitor.metrics import Metrics
from router.monitor.stats import RequestStats
from router.monitor.timer import RequestTimer
from tests.support.clusters import ROOT
from tests.support.engine_client import DirectClient


def make(workers=()):
    return Metrics((client := DirectClient(workers))._settings, client)


def lines(exposition, name):
    named = [line for line in exposition.decode().splitlines() if name in line]
    return [line.split()[0] if line.startswith(f"{name}_created") else line for line in named]


def test_a_histogram_reads_as_the_librarys_own():
    metrics, registry, name = make(), CollectorRegistry(), "vllm:request_prompt_tokens"
    buckets = [m * 10**e for e in range(7) for m in (1, 2, 5)]
    text = "A request's prompt tokens."
    theirs = Histogram(name, text, ["model_name"], registry=registry, buckets=buckets).labels("m")
    for value in (0, 1, 2, 2, 3, 499, 500, 501, 500_000, 10**7):
        metrics.stats.prompt_size.observe(value)
        theirs.observe(value)
        assert lines(metrics.render(), name) == lines(generate_latest(registry), name)


def test_every_scrape_counts_each_token_of_a_running_request_once():
    metrics = make()
    timer = RequestTimer(stats := RequestStats(), "id")
    timer.admitted(5, choices=1)
    for count in (1, 2, 3):
        timer.token(0)
        metrics.stats.add(stats.take())
        assert b'vllm:generation_tokens_total{model_name="m"} %d.0' % count in metrics.render()


def test_the_live_pages_quantiles_are_finer_than_the_buckets_and_forget_the_past():
    gap = make().stats.gap
    gap.observe(50)
    before = list(gap.counts)
    assert gap.quantile(0.5, before) is None
    for value in range(1, 101):
        gap.observe(value / 1000)
    assert [gap.quantile(q, before) for q in (0.5, 0.99)] == pytest.approx([0.05, 0.099], rel=0.03)


def value(metrics, name):
    [line] = (line for line in lines(metrics.render(), name) if line.startswith(name))
    return float(line.split()[-1])


@pytest.mark.parametrize(
    ("name", "bounds"),
    [
        ("time_to_first_token", (0.005, 0.5, 0.75, 7.5, 2560.0)),
        ("inter_token_latency", (0.05, 0.075, 80.0)),
        ("request_time_per_output_token", (0.05, 0.075, 80.0)),
        ("e2e_request_latency", (0.3, 0.8, 120.0, 7680.0)),
        ("request_queue_time", (0.3, 0.8, 120.0, 7680.0)),
    ],
)
def test_a_histogram_has_vllms_bounds_beside_those_of_the_first_release(name, bounds):
    for bound in (*bounds, 0.0015, 600.0):
        assert value(make(), f'vllm:{name}_seconds_bucket{{le="{bound}"') == 0


def test_a_prompt_that_waits_on_its_worker_counts_as_waiting():
    metrics = make([WorkerEntry("d", "decode", Address("d", 1))])
    dispatcher, capacity = metrics._dispatcher, Capacity(100, 16, 3)
    dispatcher.report("d", Report("epoch", capacity, Counters(), waiting=2))
    for name in "abcd":
        dispatcher.submit([name], ResumeRecord((1,), SamplingParams(9)))
    dispatcher.poll()
    assert [value(metrics, f"vllm:num_requests_{kind}") for kind in ("running", "waiting")] == [
        1,
        3,
    ]
    assert b'block_size="16"' in (info := metrics.render().partition(b"config_info{")[2])
    assert b'num_gpu_blocks="100"' in info


def test_the_queue_time_has_every_wait_in_the_router_and_on_a_worker(monkeypatch):
    times_s = iter([0, 0.5, 1, 4, 5, 43, 45, 46])
    monkeypatch.setattr("router.monitor.timer.time", SimpleNamespace(monotonic=times_s.__next__))
    timer = RequestTimer((metrics := make()).stats, "id")
    timer.admitted(5, choices=1)
    timer.follow(0, Placed("id", ("d",)))
    timer.token(0, waited_s=2)
    timer.follow(0, Interrupted("id", "worker_lost"))
    timer.follow(0, Placed("id", ("d",)))
    timer.token(0, waited_s=0.5)
    assert "queue 41.500 s, first token 1.000 s, the rest 2.500 s" in timer.end("stop")
    sums = [f"vllm:request_{stage}_time_seconds_sum" for stage in ("queue", "prefill", "inference")]
    assert [value(metrics, name) for name in sums] == [41.5, 1, 3.5]


def test_a_worker_with_a_tower_has_the_metrics_that_the_images_dashboard_shows():
    metrics = make([WorkerEntry(name, "prefill", Address(name, 1)) for name in ("p0", "p1")])
    counters = Counters(
        encoded_images=2, encoded_image_tokens=128, image_encode_s=1.5, image_cache_hits=3
    )
    for name in ("p0", "p1"):
        report = Report("epoch", Capacity(8, 16, 1), counters, encodes_images=name == "p0")
        metrics._dispatcher.report(name, report)
    dashboard = (ROOT / "deploy/monitoring/grafana/dashboards/optional/images.json").read_text()
    names = set(re.findall(r"kvbaton_image\w+", str(json.loads(dashboard)["panels"])))
    assert {name.removeprefix("kvbaton_"): value(metrics, name) for name in names} == {
        "images_encoded_total": 2,
        "image_tokens_encoded_total": 128,
        "image_encode_seconds_total": 1.5,
        "image_cache_hits_total": 3,
    }
