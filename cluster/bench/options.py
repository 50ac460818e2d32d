"""Refuses, before anything is sent, the options that would be ignored or would fail at the end."""

from pathlib import Path

from msgspec.structs import replace

from cluster.bench.results import Settings
from cluster.bench.workloads import BUILT_IN
from cluster.config import values
from engine.errors import ConfigError


def read_duration(flag: str, text: str) -> float:
    try:
        return values.duration(text)
    except values.BadValue as error:
        raise ConfigError(f"{flag} {text}: expected {error}") from None


def check_settings(given: Settings) -> Settings:
    """Returns the settings with the default workloads filled in."""
    names = tuple(dict.fromkeys(name.lower() for name in given.workloads))
    if not names and not given.trace:
        names = ("poisson",) if given.rates or given.sweep else ("single", "batch", "mixed")
    for name in names:
        if name not in BUILT_IN:
            raise ConfigError(f"--workload {name}: expected one of: {', '.join(BUILT_IN)}")
    check_numbers(given)
    sets_rate = given.rates or given.sweep
    if sets_rate and not given.trace and "poisson" not in names:
        raise ConfigError("--rate and --sweep need --workload poisson or --trace")
    if sets_rate and given.time_scale:
        raise ConfigError("--time-scale sets the rate, as --rate and --sweep do. Keep one")
    if given.sweep and len(given.rates) > 1:
        raise ConfigError("--sweep starts from one --rate")
    if given.sweep and given.requests == 1:
        raise ConfigError("one request has no rate to sweep. Raise --requests")
    if given.requests and names == ("single",) and not given.trace:
        raise ConfigError("single is one request. For more, use --repeat or another workload")
    return replace(given, workloads=names, rates=tuple(dict.fromkeys(given.rates)))


def check_numbers(given: Settings) -> None:
    scales = [("--length-scale", given.length_scale), ("--time-scale", given.time_scale)]
    for flag, value in [*scales, *(("--rate", rate) for rate in given.rates)]:
        if value is not None and not 1e-6 <= value <= 1e6:
            raise ConfigError(f"{flag} {value:g}: expected a number from 0.000001 to 1000000")
    for flag, value in scales:
        if value and not given.trace:
            raise ConfigError(f"{flag} needs --trace")


def check_outputs(source: Path | None, json_path: Path | None, plot_path: Path | None) -> None:
    if plot_path and plot_path.suffix.lower() not in (".png", ".svg"):
        raise ConfigError(f"--plot {plot_path}: the name must end in .png or .svg")
    files = [path.resolve() for path in (source, json_path, plot_path) if path]
    if len(set(files)) < len(files):
        raise ConfigError("--json and --plot each need a file of their own, and not the input")
    for path in filter(None, (json_path, plot_path)):
        try:
            existed = path.exists()
            path.open("ab").close()
            if not existed:
                path.resolve().unlink()
        except OSError as error:
            raise ConfigError(f"cannot write {path}: {error.strerror}") from error
