"""The stored format of a measurement, described in docs/bench.md.

Files outlive releases: a new field needs a default, and any other change needs a new version.
"""

from pathlib import Path
from typing import Literal

import msgspec

from cluster.sizing.costs import Costs
from engine.errors import ConfigError

VERSION = 1

# This says which latency figures a request feeds. Every request feeds throughput and goodput.
Measures = Literal["both", "first_token", "gaps"]
SweepOutcome = Literal["found", "never_met", "never_overloaded", "unfinished"]


class Settings(msgspec.Struct, frozen=True, kw_only=True):
    workloads: tuple[str, ...] = ()
    trace: str | None = None
    prompt_tokens: int | None = None
    output_tokens: int | None = None
    requests: int | None = None
    rates: tuple[float, ...] = ()
    length_scale: float | None = None
    time_scale: float | None = None
    seed: int = 0
    text_prompts: bool = False
    ttft_s: float = 2.0
    itl_s: float = 0.05
    timeout_s: float = 300.0
    repeat: int = 1
    sweep: bool = False
    suites: tuple[str, ...] = ()


class Host(msgspec.Struct, frozen=True):
    """Describes the machine on which the client ran."""

    cpu: str
    cpus: int
    memory_bytes: int
    system: str
    python: str
    kvbaton: str


class ServerInfo(msgspec.Struct):
    label: str
    url: str
    model: str = ""
    max_model_len: int | None = None
    refused_fields: tuple[str, ...] = ()
    lost: str | None = None  # This is the reason that its remaining turns were skipped.


class Record(msgspec.Struct, frozen=True, kw_only=True):
    """Holds what happened to one request. Times count from the start of its run."""

    arrival_s: float
    sent_s: float
    end_s: float
    measures: Measures = "both"
    prompt_tokens: int
    asked_tokens: int
    output_tokens: int
    cached_tokens: int | None = None
    token_times_s: list[float]  # Each chunk that carried tokens has one time.
    error: str | None = None
    detail: str | None = None
    cancelled: bool = False


class Spread(msgspec.Struct, frozen=True):
    p50: float
    p99: float
    max: float


class Figures(msgspec.Struct, frozen=True, kw_only=True):
    ttft_s: Spread | None
    gap_s: Spread | None
    tokens_per_s: float
    attainment: float
    goodput_per_s: float
    requests: int
    errors: dict[str, int]
    short_answers: int
    prompt_tokens: int
    cached_tokens: int | None
    output_tokens: int
    bundled_tokens: int


class Run(msgspec.Struct, frozen=True, kw_only=True):
    """Holds one server's turn at one workload."""

    server: str
    workload: str
    rate_per_s: float | None
    repetition: int
    stopped_early: bool
    client_lag_s: float
    client_cpu_s: float
    figures: Figures
    requests: list[Record]


class Summary(msgspec.Struct, frozen=True, kw_only=True):
    """Combines a run's repetitions into medians of times and rates, and totals of counts."""

    server: str
    workload: str
    rate_per_s: float | None
    runs: int
    stopped_early: bool
    figures: Figures


class Sweep(msgspec.Struct, frozen=True, kw_only=True):
    server: str
    workload: str
    outcome: SweepOutcome
    rate_per_s: float | None  # This is the highest rate that passed.
    goodput_per_s: float | None


class Finding(msgspec.Struct, frozen=True):
    """Holds one of a suite's figures, with its target if it has one."""

    suite: str
    figure: str
    value: float
    unit: str
    at_least: float | None = None
    at_most: float | None = None
    is_simulated: bool = False


class Result(msgspec.Struct, kw_only=True):
    version: int = VERSION
    started: str
    complete: bool = False
    settings: Settings
    machine: Host
    servers: list[ServerInfo]
    warnings: list[str] = []
    summaries: list[Summary] = []
    sweeps: list[Sweep] = []
    runs: list[Run] = []
    costs: Costs | None = None
    findings: list[Finding] = []


class _Versioned(msgspec.Struct):
    version: int


def encode_result(result: Result) -> bytes:
    return msgspec.json.encode(result) + b"\n"


def decode_result(text: str, source: Path) -> Result:
    try:
        version = msgspec.json.decode(text, type=_Versioned).version
        if version != VERSION:
            raise ConfigError(
                f"{source} has format version {version}, and this release reads {VERSION}."
                " Upgrade kvbaton"
            )
        return msgspec.json.decode(text, type=Result)
    except msgspec.DecodeError as error:
        raise ConfigError(f"{source} is not a result of `cluster bench --json`: {error}") from None
