"""Shows progress on standard error: a bar on a terminal, and a line for each turn."""

import rich.progress

from cluster.bench.output.table import percent, point_name
from cluster.bench.results import Run
from cluster.bench.workloads import Workload
from cluster.cli import display


class Progress:
    def __init__(self, repeat: int) -> None:
        self._repeat = repeat
        self._console = display.console(stderr=True)
        self._title = ""
        self._requests = 0
        self._drawn_s = 0.0
        # `update` draws the bar, since a drawing thread would take the GIL while tokens are timed.
        self._bar = rich.progress.Progress(
            rich.progress.TextColumn("{task.description}", markup=False),
            rich.progress.BarColumn(bar_width=24),
            rich.progress.TextColumn("{task.fields[count]}"),
            rich.progress.TimeElapsedColumn(),
            console=self._console,
            auto_refresh=False,
            transient=True,
            disable=not self._console.is_terminal,
        )
        self._task = self._bar.add_task("connecting", count="")

    def __enter__(self) -> "Progress":
        self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._console.is_terminal:
            self._bar.stop()

    def begin(self, title: str, tokens: int = 1) -> None:
        self._title = title
        self._bar.reset(self._task, description=title, total=tokens, count="")

    def step(self, title: str) -> None:
        """Begins a long piece of work, which also gets a line of its own."""
        self._console.print(title, style="dim")
        self.begin(title)

    def begin_turn(self, label: str, workload: Workload, repetition: int) -> None:
        self._requests = len(workload.requests)
        which = f" ({repetition + 1}/{self._repeat})" if self._repeat > 1 else ""
        self.begin(
            f"{label}, {point_name(workload.name, workload.rate_per_s)}{which}",
            sum(request.output_tokens for request in workload.requests),
        )

    def update(self, requests_ended: int, tokens: int) -> None:
        # A drawing costs far more than a chunk does.
        if (now_s := self._bar.get_time()) - self._drawn_s >= 1:
            self._drawn_s, count = now_s, f"{requests_ended}/{self._requests} requests"
            self._bar.update(self._task, completed=tokens, count=count, refresh=True)

    def end_turn(self, run: Run) -> None:
        figures = run.figures
        facts = [
            f"{figures.tokens_per_s:.1f} tokens/s",
            f"{percent(figures.attainment)} met the limits",
        ]
        if figures.errors:
            facts.append(f"{sum(figures.errors.values())} failed")
        if run.stopped_early:
            facts.append("stopped early")
        self._console.print(f"{self._title}: {', '.join(facts)}", style="dim")
