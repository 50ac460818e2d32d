"""`cluster bench FILE --suite NAME`, from its options to its report."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from types import MappingProxyType

from msgspec.structs import replace

from cluster.bench.options import check_numbers, check_outputs
from cluster.bench.output.report import reporting
from cluster.bench.results import Settings
from cluster.bench.suites.bench import Bench
from cluster.bench.suites.kv_store import kv_store_config, measure_kv_store
from cluster.bench.suites.routing import measure_routing
from cluster.bench.suites.scale import measure_scale
from cluster.bench.suites.speculation import measure_speculation, speculation_configs
from cluster.bench.suites.trial import baseline_config, plan_here
from cluster.bench.traces.formats import read_trace
from cluster.cli import display
from cluster.config.loader import load_config
from cluster.planning.model.pooling import require_generating
from cluster.supervisor.state import StateFolder
from engine.errors import ConfigError

SUITES: Mapping[str, Callable[[Bench], object]] = MappingProxyType(
    {
        "costs": lambda bench: bench.costs,
        "routing": measure_routing,
        "pool": measure_kv_store,
        "speculation": measure_speculation,
        "scale": measure_scale,
    }
)
_WITH_TRACE = ("routing", "scale")


def run_suites(
    files: Sequence[str], overrides: Sequence[str], settings: Settings, json_path: Path | None
) -> None:
    settings = _check(files, settings)
    trace = Path(settings.trace) if settings.trace else None
    check_outputs(trace, json_path, None)
    check_outputs(Path(files[0]), json_path, None)
    config = load_config(files[0], overrides)
    require_generating(config, "cluster bench")
    rows, warnings = read_trace(trace) if trace else ([], [])
    if trace and not any(row.hash_ids for row in rows):
        raise ConfigError(f"{trace} has no hash_ids, so nothing in it repeats. Use Mooncake's")
    # A suite that cannot be planned fails now, and not after minutes of the other suites.
    if "pool" in settings.suites:
        plan_here(kv_store_config(config))
    if "speculation" in settings.suites:
        plan_here(speculation_configs(config)[1])
    if (
        "routing" in settings.suites
        and not plan_here(baseline_config(config)).workers[0].engine_settings().can_cache_prefixes
    ):
        raise ConfigError("--suite routing: this model has no saved states, so it reuses no prefix")
    warnings += [
        f"{folder.name} is running, and may take ports, memory or time from the measurement"
        for folder in StateFolder.all()
        if folder.running()
    ]
    display.warn(warnings)
    with reporting(settings, warnings, json_path, None) as (result, progress):
        bench = Bench(config, rows, result, progress)
        for name in settings.suites:
            bench.suite = name
            SUITES[name](bench)
        result.complete = True


def _check(files: Sequence[str], settings: Settings) -> Settings:
    names = {name.lower() for name in settings.suites}
    if unknown := sorted(names - {*SUITES, "all"}):
        raise ConfigError(f"--suite {unknown[0]}: expected one of: {', '.join(SUITES)}, all")
    suites = tuple(name for name in SUITES if names & {name, "all"})
    if len(files) != 1:
        raise ConfigError("--suite starts its own clusters. Name one cluster file, and no server")
    replaying = [name for name in suites if name in _WITH_TRACE]
    if replaying and not settings.trace:
        raise ConfigError(f"the {replaying[0]} suite needs --trace, with Mooncake's hash_ids")
    if not replaying and (settings.trace or settings.requests):
        raise ConfigError(f"--trace and --requests are for {' and '.join(_WITH_TRACE)}")
    if "routing" not in suites and (settings.rates or settings.seed):
        raise ConfigError("--rate and --seed are for the routing suite")
    if len(settings.rates) > 1:
        raise ConfigError("--suite takes one --rate")
    check_numbers(settings)
    return replace(settings, suites=suites)
