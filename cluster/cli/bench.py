"""The options of `cluster bench`."""

from pathlib import Path
from typing import Annotated

import typer

from cluster.cli.arguments import Itl, LengthScale, Overrides, TimeScale, Ttft
from cluster.cli.lookup import running_cluster
from engine.errors import ConfigError

_WITH_SUITES = frozenset(
    {"servers", "suite", "overrides", "trace", "requests", "rate", "length_scale"}
    | {"ttft", "itl", "timeout", "seed", "json_path"}
)


def bench(
    context: typer.Context,
    servers: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[SERVER]...",
            help="A URL, LABEL=URL or a cluster's name. May be left out when one cluster runs.",
        ),
    ] = None,
    workload: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME",
            help="single, batch, mixed or poisson. Repeatable. The default is the first three.",
        ),
    ] = None,
    trace: Annotated[
        str | None, typer.Option(metavar="FILE", help="Replay Mooncake JSONL or Azure CSV.")
    ] = None,
    prompt_tokens: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="In mixed, of the long prompts.")
    ] = None,
    output_tokens: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="In mixed, of the chats.")
    ] = None,
    requests: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="In a run. In mixed, long prompts.")
    ] = None,
    rate: Annotated[
        list[float] | None,
        typer.Option(metavar="R", help="Mean requests/s of poisson or a trace. Repeatable."),
    ] = None,
    length_scale: LengthScale = None,
    time_scale: TimeScale = None,
    seed: Annotated[
        int, typer.Option(min=0, metavar="N", help="Of poisson's arrivals, or a suite's sample.")
    ] = 0,
    sweep: Annotated[
        bool, typer.Option("--sweep", help="Find the highest rate with 90% attainment.")
    ] = False,
    repeat: Annotated[int, typer.Option(min=1, metavar="N", help="Report medians of N runs.")] = 1,
    ttft: Ttft = "2s",
    itl: Itl = "50ms",
    timeout: Annotated[
        str, typer.Option(metavar="TIME", help="A request fails after this long with no token.")
    ] = "300s",
    model: Annotated[
        str | None, typer.Option(metavar="NAME", help="The default is each server's first.")
    ] = None,
    api_key: Annotated[
        str | None, typer.Option(metavar="KEY", help="For the servers given by URL.")
    ] = None,
    text_prompts: Annotated[
        bool, typer.Option("--text-prompts", help="Send words, for servers that refuse token ids.")
    ] = False,
    json_path: Annotated[
        Path | None, typer.Option("--json", metavar="FILE", help="Save the result.")
    ] = None,
    plot: Annotated[Path | None, typer.Option(metavar="FILE", help="Draw a PNG or SVG.")] = None,
    show: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Show a saved result. Measures nothing.")
    ] = None,
    suite: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME",
            help="costs, routing, pool, speculation, scale or all. Repeatable. It takes a cluster"
            " file in place of servers, and starts its own clusters.",
        ),
    ] = None,
    overrides: Overrides = None,
) -> None:
    """Measure OpenAI-compatible servers, side by side."""
    # The benchmark's imports would slow every other command's start.
    from cluster.bench.command import run_bench, show_saved
    from cluster.bench.options import read_duration
    from cluster.bench.results import Settings

    sources = {name: context.get_parameter_source(name) for name in context.params}
    given = {name for name, source in sources.items() if source and source.name != "DEFAULT"}
    if show:
        if given - {"show", "plot"}:
            raise ConfigError("--show measures nothing, and takes only --plot")
        show_saved(show, plot)
        return
    settings = Settings(
        workloads=tuple(workload or ()),
        trace=trace,
        prompt_tokens=prompt_tokens,
        output_tokens=output_tokens,
        requests=requests,
        rates=tuple(rate or ()),
        length_scale=length_scale,
        time_scale=time_scale,
        seed=seed,
        text_prompts=text_prompts,
        ttft_s=read_duration("--ttft", ttft),
        itl_s=read_duration("--itl", itl),
        timeout_s=read_duration("--timeout", timeout),
        repeat=repeat,
        sweep=sweep,
        suites=tuple(suite or ()),
    )
    if suite:
        if unused := sorted(given - _WITH_SUITES):
            raise ConfigError(f"--suite does not take --{unused[0].replace('_', '-')}")
        from cluster.bench.suites.command import run_suites

        run_suites(servers or (), overrides or (), settings, json_path)
        return
    if overrides:
        raise ConfigError("--set changes the cluster file of a --suite")
    run_bench(servers or (), running_cluster, api_key, model, settings, json_path, plot)
