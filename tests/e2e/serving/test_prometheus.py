"""The shipped Prometheus and Grafana files, with a real Prometheus that scrapes a live cluster."""

import functools
import json
import math
import re
import subprocess

import httpx
import pytest
import yaml

from tests.support import needs
from tests.support.clusters import ROOT, eventually, free_ports
from tests.support.models import random_prompt

FOLDER = ROOT / "deploy/monitoring"
RULES = yaml.safe_load((FOLDER / "alerts.yml").read_text())["groups"][0]["rules"]
EXPIRY = "kvbaton_tls_certificate_expiry_timestamp_seconds"
LOST_TRACES = "kvbaton_trace_export_failures_total"
HELD = "kvbaton_autoscale_held"
RESTARTS = "0x26 1 2x2", "0x27 1 2 3"
# For each alert: a series, its values each minute when all is well, and when it is not.
TROUBLE = {
    "KvbatonRouterDown": ('up{job="kvbaton"}', "1x30", "0x30"),
    "KvbatonRouterReplicaDown": ("kvbaton_router_up", "1x28 0 0", "0x30"),
    "KvbatonRoutersKeepRestarting": ("kvbaton_router_restarts_total", *RESTARTS),
    "KvbatonDispatcherKeepsRestarting": ("kvbaton_dispatcher_restarts_total", *RESTARTS),
    "KvbatonSupervisorKeepsRestarting": ("kvbaton_supervisor_restarts_total", *RESTARTS),
    "KvbatonChangeRolledBack": ('kvbaton_applies_total{outcome="rolled_back"}', "1x30", "0x28 1 1"),
    "KvbatonChangeStuck": ("kvbaton_apply_in_progress", "0x9 1x20", "1x30"),
    "KvbatonNotReady": ("kvbaton_ready", "1x29 0", "0x30"),
    "KvbatonRequestsFailing": ("kvbaton_requests_failed_total", "0x28 1 1", "0+1x30"),
    "KvbatonWorkerDown": ("kvbaton_worker_up", "1x28 0 0", "0x30"),
    "KvbatonWorkerKeepsRestarting": ("kvbaton_worker_restarts_total", *RESTARTS),
    "KvbatonHandoffsFailing": ("kvbaton_kv_transfer_failures_total", "0x28 1 1", "0+1x30"),
    "KvbatonOverloaded": ('kvbaton_requests_refused_total{status="429"}', "5x30", "0+9x30"),
    "KvbatonAutoscaleHeld": (HELD, "0x26 1x3", "1x30"),
    "KvbatonSlowFirstToken": ('vllm:time_to_first_token_seconds_bucket{le="10"}', "0+9x30", "0x30"),
    "KvbatonPreempting": ("vllm:num_preemptions_total", "0x28 9 9", "0+1x30"),
    "KvbatonStepsNotReplayed": ('kvbaton_decode_steps_total{mode="eager"}', "0+9x30", "0+999x30"),
    "KvbatonTenantAtItsLimit": (
        'kvbaton_tenant_requests_refused_total{reason="tenant_tokens_limit"}',
        "0x28 9 9",
        "0+1x30",
    ),
    "KvbatonTenantStarved": ("kvbaton_tenant_tokens_total", "0+1x30", "5x30"),
    "KvbatonCertificateExpiring": (EXPIRY, "1300000x30", "1200000x30"),
    "KvbatonTracesLost": (LOST_TRACES, "0x28 1 1", "0+1x30"),
}


def promtool(*arguments, **options):
    needs.program("promtool")
    return subprocess.run(["promtool", *arguments], capture_output=True, text=True, **options)


def test_each_alert_fires_on_its_trouble_and_not_on_a_blip(tmp_path):
    assert promtool("check", "config", FOLDER / "prometheus.yml").returncode == 0
    slower = [
        {"series": f'vllm:time_to_first_token_seconds_bucket{{le="{le}"}}', "values": "0+9x30"}
        for le in ("15", "+Inf")
    ]
    queued = {"series": "kvbaton_tenant_queued_requests", "values": "1x30"}
    cases = []
    for rule in RULES:
        series, *values = TROUBLE[name := rule["alert"]]
        firing = f'count(ALERTS{{alertname="{name}", alertstate="firing"}}) or vector(0)'
        for count, given in enumerate(values):
            check = {
                "expr": firing,
                "eval_time": "30m",
                "exp_samples": [{"labels": "{}", "value": count}],
            }
            inputs = [{"series": series, "values": given}, *slower, queued]
            cases.append({"interval": "1m", "input_series": inputs, "promql_expr_test": [check]})
    (file := tmp_path / "test.yml").write_text(
        yaml.safe_dump({"rule_files": [str(FOLDER / "alerts.yml")], "tests": cases})
    )
    result = promtool("test", "rules", file)
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.fixture
def prometheus(cluster, tmp_path):
    """It has the shipped configuration, except for the port and the intervals."""
    needs.program("prometheus")
    config = yaml.safe_load((FOLDER / "prometheus.yml").read_text())
    config["global"] = {"scrape_interval": "250ms", "evaluation_interval": "1s"}
    config["rule_files"] = [str(FOLDER / name) for name in config["rule_files"]]
    config["scrape_configs"][0]["static_configs"][0]["targets"] = [f"127.0.0.1:{cluster.base}"]
    (file := tmp_path / "prometheus.yml").write_text(yaml.safe_dump(config))
    address = f"127.0.0.1:{free_ports()}"
    options = {"config.file": file, "storage.tsdb.path": tmp_path, "web.listen-address": address}
    options["log.level"] = "warn"
    transport = httpx.HTTPTransport(retries=8)
    with (
        subprocess.Popen(["prometheus", *(f"--{k}={v}" for k, v in options.items())]) as process,
        httpx.Client(
            base_url=f"http://{address}/api/v1", transport=transport, trust_env=False
        ) as api,
    ):
        try:
            eventually(lambda: api.get("/rules").is_success)
            yield api
        finally:
            process.terminate()


@pytest.mark.runs_on("mooncake")
def test_every_panel_and_alert_has_data_under_traffic(cluster, prometheus):
    def values(query):
        for name, value in (
            ("$cluster", f"127.0.0.1:{cluster.base}"),
            ("$__rate_interval", "1m"),
            ("$__range", "5m"),
        ):
            query = query.replace(name, value)
        reply = prometheus.get("/query", params={"query": query}).json()
        assert reply["status"] == "success", reply
        numbers = (float(series["value"][1]) for series in reply["data"]["result"])
        return [number for number in numbers if math.isfinite(number)]

    eventually(lambda: values("kvbaton_ready"))
    # These do not fit in decode's block pool at once.
    cluster.complete([random_prompt(100, f"scrape {i}") for i in range(3)], 300)
    for _ in range(3):  # So one prefill worker meets it twice.
        cluster.tokens(random_prompt(40, "cached"), 1)
    ended = ("kvbaton_requests_aborted_total", "kvbaton_requests_refused_total")
    wanted = {name: cluster.metric(name) + 1 for name in ended}
    next(stream := cluster.stream([1], 500))
    stream.close()
    assert cluster.http.post("/v1/completions", json={}).status_code == 400
    # This does not use `settled`, whose unsigned messages would show as trouble.
    wanted |= {"kvbaton_kv_blocks_held": 0, "kvbaton_kv_transfers_open": 0}
    eventually(lambda: all(values(f"sum({name})") == [value] for name, value in wanted.items()))
    landed = functools.partial(cluster.metric, "kvbaton_kv_transfer_bytes_total")
    eventually(lambda: values("sum(kvbaton_kv_link_bytes_total)") == [landed()])

    dashboards = [json.loads(path.read_text()) for path in FOLDER.glob("grafana/dashboards/*.json")]
    panels = {panel["title"]: panel for board in dashboards for panel in board["panels"]}
    data = {title: [values(t["expr"]) for t in panel["targets"]] for title, panel in panels.items()}
    assert len(data) > 30 and [title for title, found in data.items() if not all(found)] == []
    # Those that show trouble stay at zero, as may a gauge when the traffic is over.
    quiet = {"Workers down", "Failed", "Restarts", "Running and waiting"}
    quiet |= {"Requests held", "KV cache held", "Handoffs under way"}
    quiet |= {"Failed handoffs and broken links", "Open requests, by tenant"}
    quiet |= {"Offloaded prompt tokens", "Borrowed cores"}  # This cluster is not elastic.
    assert {title for title, found in data.items() if not any(map(any, found))} == quiet
    for board in dashboards:
        [metric] = re.findall(r"label_values\((\w+), instance\)", json.dumps(board["templating"]))
        assert values(metric)
    absent = f"{EXPIRY}|{LOST_TRACES}|{HELD}"  # This cluster has no TLS, traces or autoscaling.
    for rule in (rule for rule in RULES if not re.search(absent, rule["expr"])):
        assert values(re.sub(r" (?:==|>) [\d.]+$", "", rule["expr"])), rule["alert"]
    [group] = prometheus.get("/rules").json()["data"]["groups"]
    assert {(rule["health"], rule["state"] == "firing") for rule in group["rules"]} == {
        ("ok", False)
    }

    exposition = cluster.http.get("/metrics").text
    complaints = promtool("check", "metrics", input=exposition).stderr.splitlines()
    assert {line.split(maxsplit=1)[1] for line in complaints} == {
        "metric names should not contain ':'"
    }
    manual = (ROOT / "docs/monitoring.md").read_text()
    names = re.findall(r"# TYPE (?:vllm:|kvbaton_)(\w+)(?<!_created) ", exposition)
    assert [name for name in names if f"`{name}" not in manual] == []
