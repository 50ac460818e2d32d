"""The options of `cluster plan`."""

import re
from pathlib import Path
from typing import Annotated

import typer

from cluster.cli.arguments import Itl, LengthScale, Overrides, Target, TimeScale, Ttft
from cluster.config.loader import load_config
from cluster.planning.model.pooling import require_generating
from engine.errors import ConfigError

_SIZES_A_WORKER = re.compile(
    r"max_model_len|(kv_cache_)?dtype|quantization|backend|(prefill|decode)\.(?!replicas|specul).+"
)


def plan(
    context: typer.Context,
    target: Target,
    trace: Annotated[
        str | None, typer.Option(metavar="FILE", help="Without one, give --rate and the lengths.")
    ] = None,
    prompt_tokens: Annotated[int | None, typer.Option(min=1, max=1 << 24, metavar="N")] = None,
    output_tokens: Annotated[int | None, typer.Option(min=1, max=1 << 24, metavar="N")] = None,
    ttft: Ttft = "2s",
    itl: Itl = "50ms",
    requests: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="The first N. The default is 2000.")
    ] = None,
    rate: Annotated[
        float | None, typer.Option(metavar="R", help="Mean requests/s. It stretches a trace.")
    ] = None,
    length_scale: LengthScale = None,
    time_scale: TimeScale = None,
    costs: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="A result of `cluster bench --suite costs --json`."),
    ] = None,
    prefill: Annotated[
        int | None, typer.Option(min=0, max=512, metavar="N", help="Simulate only this many.")
    ] = None,
    decode: Annotated[int | None, typer.Option(min=1, max=512, metavar="N")] = None,
    overrides: Overrides = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Recommend the number of workers for a trace or a rate, by simulation."""
    # The simulator's imports would slow every other command's start.
    from cluster.bench.options import read_duration
    from cluster.bench.results import Settings
    from cluster.sizing.command import Question, run_plan
    from cluster.sizing.simulation import Layout

    if not trace and None in (rate, prompt_tokens, output_tokens):
        raise ConfigError("give --trace, or all of --rate, --prompt-tokens and --output-tokens")
    if rate is not None and time_scale is not None:
        raise ConfigError("--time-scale sets the rate, as --rate does. Keep one")
    config, layout = load_config(target, overrides or ()), None
    require_generating(config, "cluster plan")

    def limit_s(flag: str, text: str, in_file_s: float | None) -> float:
        """The file's `slo` takes the place of a flag's default."""
        source = context.get_parameter_source(flag)
        if in_file_s and source and source.name == "DEFAULT":
            return in_file_s
        return read_duration(f"--{flag}", text)

    settings = Settings(
        trace=trace,
        prompt_tokens=prompt_tokens,
        output_tokens=output_tokens,
        requests=requests,
        rates=() if rate is None else (rate,),
        length_scale=length_scale,
        time_scale=time_scale,
        ttft_s=limit_s("ttft", ttft, config.slo.ttft),
        itl_s=limit_s("itl", itl, config.slo.itl),
    )
    for key in (override.partition("=")[0] for override in overrides or () if costs):
        if _SIZES_A_WORKER.fullmatch(key.lower().replace("-", "_")):
            raise ConfigError(f"--set {key}: with --costs, the workers are those that it measured")
    if prefill is not None or decode is not None:
        prefills = config.prefill.replicas if prefill is None else prefill
        layout = Layout(prefills, decode or config.decode.replicas)
    run_plan(Question(config, settings, costs, layout), as_json)
