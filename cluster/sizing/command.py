"""Runs `cluster plan`, which finds by simulation how many workers a trace needs."""

import functools
import json
from dataclasses import dataclass
from pathlib import Path

import msgspec

from cluster.bench.options import check_numbers
from cluster.bench.output.progress import Progress
from cluster.bench.output.table import number, percent, print_table
from cluster.bench.results import Settings, decode_result
from cluster.bench.suites.costs import Calibration, require_one_group
from cluster.bench.sweep import TARGET_PERCENT, allowed_misses
from cluster.bench.traces.formats import MAX_FILE_MIB, read_trace
from cluster.bench.workloads import Workload, built_in, cut_to_fit, replay
from cluster.cli import display
from cluster.config.files import read_text
from cluster.config.schema import ClusterConfig
from cluster.planning.roles import switch_obstacle
from cluster.sizing.costs import Costs
from cluster.sizing.search import passes, smallest
from cluster.sizing.simulation import Elasticity, Layout, Outcome, Simulation
from cluster.supervisor.state import ClusterError, StateFolder
from engine.errors import ConfigError
from router.config import RoutingSettings

DEFAULT_REQUESTS = 2000


@dataclass(frozen=True)
class Question:
    config: ClusterConfig
    settings: Settings  # These give the trace, its scaling and the latency limits.
    costs_path: Path | None
    layout: Layout | None  # With a layout, only that one is simulated.


def run_plan(question: Question, as_json: bool) -> None:
    config, settings = question.config, question.settings
    check_numbers(settings)
    require_one_group(config)
    workload, warnings = _workload(settings)
    display.warn(warnings + _unmodelled(config))
    with Progress(1) as progress:
        costs = _find_costs(question, progress)
        workload = _fit(workload, costs, question.costs_path)
        outcomes = _simulate(question, costs, workload, progress)
    passing = [] if question.layout else list(filter(passes, outcomes))
    best = min(passing, key=lambda outcome: outcome.layout.units(costs), default=None)
    if as_json:
        _show_json(costs, workload, outcomes, best)
    else:
        _show(costs, settings, workload, outcomes, best)
        if _elasticity(config, costs, outcomes[0].layout).lends_cores:
            display.say(
                "All workers are taken to be on one host, where prefill borrows idle cores."
            )
    if not best and not question.layout:
        raise ClusterError(_why_not(outcomes, settings))


def _workload(settings: Settings) -> tuple[Workload, list[str]]:
    wanted, warnings = settings.requests or DEFAULT_REQUESTS, list[str]()
    if settings.trace:
        rows, warnings = read_trace(Path(settings.trace), wanted)
        workload = replay(rows[:wanted], settings)
        if not settings.requests and len(rows) > wanted:
            warnings.append(
                f"only the trace's first {wanted} requests are replayed. For more, use --requests"
            )
    else:
        workload = built_in("poisson", msgspec.structs.replace(settings, requests=wanted))
    return workload.at_rate(settings.rates[0]) if settings.rates else workload, warnings


def _unmodelled(config: ClusterConfig) -> list[str]:
    features = {
        "decode.speculative_config": any(msgspec.structs.astuple(config.decode.speculative_config)),
        "kv_pool": config.kv_pool.size,
        "autoscale": config.autoscale.max_workers,
    }
    return [
        f"{key} is not simulated, so its gain is left out" for key, on in features.items() if on
    ]


def _find_costs(question: Question, progress: Progress) -> Costs:
    config = question.config
    if path := question.costs_path:
        if not (costs := decode_result(read_text(path, MAX_FILE_MIB), path).costs):
            raise ConfigError(
                f"{path} has no step costs. Make it with `cluster bench --suite costs`"
            )
        if costs.model not in (*config.served_model_name, config.model):
            display.warn([f"{path} was measured with {costs.model}, not with {config.model}"])
    elif not (costs := (calibration := Calibration(config)).saved()):
        if StateFolder.named(config.name).running():
            raise ClusterError(
                f"the steps of {config.name}'s workers have to be timed first, and that needs its"
                f" ports and hardware. Stop it with `cluster down {config.name}`, or use --costs"
            )
        progress.step("timing one prefill and one decode worker. Later plans will reuse that")
        costs = calibration.measure(question.settings)
    reuses = costs.reuses_prefixes and config.enable_prefix_caching
    return msgspec.structs.replace(costs, reuses_prefixes=reuses)


def _fit(workload: Workload, costs: Costs, costs_path: Path | None) -> Workload:
    fitted = cut_to_fit(workload, costs.longest_tokens)
    if cut := sum(a != b for a, b in zip(workload.requests, fitted.requests, strict=True)):
        is_model = costs.longest_tokens == costs.max_model_len
        fix = f"raise {'max_model_len' if is_model else 'kv_cache_memory_bytes'}"
        fix += f" and measure {costs_path} anew" if costs_path else ""
        display.warn(
            [
                f"{cut} of the {len(fitted.requests)} requests exceed the {costs.longest_tokens}"
                f" tokens that a worker takes, and are cut to fit. Use --length-scale, or {fix}"
            ]
        )
    return fitted


def _simulate(
    question: Question, costs: Costs, workload: Workload, progress: Progress
) -> list[Outcome]:
    config, requests = question.config, workload.requests
    keys = config.router
    routing = RoutingSettings(
        keys.policy, "", keys.local_prefill_steps, config.elastic, config.slo.ttft
    )

    @functools.cache
    def simulate(layout: Layout, to_the_end: bool = False) -> Outcome:
        progress.begin(f"simulating {layout}")
        simulation = Simulation(
            costs, routing, layout, requests, question.settings, _elasticity(config, costs, layout)
        )
        return simulation.run(None if to_the_end else allowed_misses(len(requests)))

    if question.layout:
        return [simulate(question.layout, to_the_end=True)]
    layouts = [smallest(simulate, costs, is_split) for is_split in (True, False)]
    return [
        outcome if (outcome := simulate(layout)).is_whole else simulate(layout, to_the_end=True)
        for layout in layouts
    ]


def _elasticity(config: ClusterConfig, costs: Costs, layout: Layout) -> Elasticity:
    is_elastic, are_alike = (
        config.elastic and layout.prefill > 0,
        costs.prefill.units == costs.decode.units,
    )
    return Elasticity(
        config.slo,
        switches_roles=is_elastic and are_alike and not switch_obstacle(config),
        lends_cores=is_elastic and costs.unit == "core" and not config.ray.spans_hosts,
    )


def _show(
    costs: Costs,
    limits: Settings,
    workload: Workload,
    outcomes: list[Outcome],
    best: Outcome | None,
) -> None:
    rate = f" at {workload.rate_per_s:.3g} a second" if workload.rate_per_s else ""
    display.say(f"{len(workload.requests)} requests{rate}, for {costs.model} on {costs.hardware}.")
    display.say(
        f"A prefill worker has {costs.amount(costs.prefill.units)} to itself, and a decode worker"
        f" {costs.amount(costs.decode.units)}."
    )
    display.say(
        f"Times in ms. Limits: first token {limits.ttft_s * 1000:g}, a request's p99 gap"
        f" {limits.itl_s * 1000:g}, for {TARGET_PERCENT}% of requests."
    )
    rows = []
    for outcome in outcomes:
        figures = outcome.figures
        times_s = [
            getattr(spread, name) if spread else None
            for spread in (figures.ttft_s, figures.gap_s)
            for name in ("p50", "p99")
        ]
        cached = (figures.cached_tokens or 0) / max(figures.prompt_tokens, 1)
        rows.append(
            [str(outcome.layout), f"{outcome.layout.units(costs):g}"]
            + [number(None if time_s is None else 1000 * time_s) for time_s in times_s]
            + [percent(cached), percent(figures.attainment)]
        )
    times = [f"{name}\n{rank}" for name in ("ttft", "gap") for rank in ("p50", "p99")]
    headings = ["workers", f"{costs.unit_name}s", *times, "cached", "met"]
    print_table("Simulated, not measured", headings, rows)
    for outcome in outcomes:
        if outcome.offloaded_share or outcome.role_switches:
            display.say(
                f"In {outcome.layout}, decode workers took {percent(outcome.offloaded_share)} of"
                f" the prefill, and there were {outcome.role_switches} changes of role."
            )
    if best:
        layout = best.layout
        display.say(f"\nRecommended: {layout}, on {costs.amount(layout.units(costs))}.", "bold")
        display.say(
            f"  --set prefill.replicas={layout.prefill} --set decode.replicas={layout.decode}"
        )


def _show_json(
    costs: Costs, workload: Workload, outcomes: list[Outcome], best: Outcome | None
) -> None:
    def describe(outcome: Outcome) -> dict[str, object]:
        layout = outcome.layout
        counts = {"prefill": layout.prefill, "decode": layout.decode, "units": layout.units(costs)}
        moved = {"offloaded_share": outcome.offloaded_share, "role_switches": outcome.role_switches}
        return counts | moved | {"passes": passes(outcome), "figures": outcome.figures}

    shown = {
        "simulated": True,
        "rate_per_s": workload.rate_per_s,
        "recommended": best and describe(best),
        "layouts": list(map(describe, outcomes)),
        "costs": costs,
    }
    print(json.dumps(msgspec.to_builtins(shown), indent=2))


def _why_not(outcomes: list[Outcome], limits: Settings) -> str:
    best = max(outcomes, key=lambda outcome: outcome.figures.attainment)
    first_s, gap_s = best.figures.ttft_s, best.figures.gap_s
    over = []
    if first_s and first_s.p99 > limits.ttft_s:
        over.append("--ttft")
    if not over or (gap_s and gap_s.p99 > limits.itl_s):
        over.append("--itl")
    return (
        f"no number of these workers meets the limits: even {best.layout} serves only"
        f" {percent(best.figures.attainment)} in time. Raise {' or '.join(over)}, or give each"
        " worker more `threads` or a higher `tensor_parallel_size`"
    )
