import pytest
from prometheus_client import CollectorRegistry, Histogram, generate_latest

from engine.models.hf_config import GenerationDefaults
from router.config import RouterConfig, RouterSettings
from router.dispatch.dispatcher import Dispatcher
from router.monitor.metrics import Metrics
from router.monitor.timer import RequestTimer
from router.routing.registry import WorkerRegistry


def make():
    settings = RouterSettings(RouterConfig(), (), "zmq", ("m",), 300, 512, GenerationDefaults(), "")
    return Metrics(settings, Dispatcher(WorkerRegistry(()), 1), lambda: True)


def lines(exposition, name):
    named = [line for line in exposition.decode().splitlines() if name in line]
    return [line.split()[0] if line.startswith(f"{name}_created") else line for line in named]


def test_a_histogram_reads_as_the_librarys_own():
    metrics, registry, name = make(), CollectorRegistry(), "vllm:request_prompt_tokens"
    buckets = [m * 10**e for e in range(6) for m in (1, 2, 5)]
    text = "A request's prompt tokens."
    theirs = Histogram(name, text, ["model_name"], registry=registry, buckets=buckets).labels("m")
    for value in (0, 1, 2, 2, 3, 499, 500, 501, 500_000, 10**7):
        metrics.prompt_size.observe(value)
        theirs.observe(value)
        assert lines(metrics.render(), name) == lines(generate_latest(registry), name)


def test_every_scrape_counts_each_token_of_a_running_request_once():
    metrics = make()
    timer = RequestTimer(metrics, "id")
    timer.admitted(5, choices=1)
    for count in (1, 2, 3):
        timer.token(0)
        assert b'vllm:generation_tokens_total{model_name="m"} %d.0' % count in metrics.render()


def test_the_live_pages_quantiles_are_finer_than_the_buckets_and_forget_the_past():
    gap = make().gap
    gap.observe(50)
    before = list(gap.counts)
    assert gap.quantile(0.5, before) is None
    for value in range(1, 101):
        gap.observe(value / 1000)
    assert [gap.quantile(q, before) for q in (0.5, 0.99)] == pytest.approx([0.05, 0.099], rel=0.03)
