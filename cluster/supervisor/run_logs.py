"""The logs of a cluster's runs. The latest run's are in `logs`, and the rest in `earlier-logs`."""

import shutil
from pathlib import Path

# Failed starts in a row must not push out the run that crashed, so many runs are kept.
EARLIER_RUNS = 20
EARLIER_RUNS_BYTES = 1 << 30
EARLIER_LOGS = "earlier-logs"


def run_folders(logs: Path) -> list[Path]:
    """Returns each run's folder, from the latest to the oldest."""
    numbered = (path for path in logs.with_name(EARLIER_LOGS).glob("*") if path.name.isdecimal())
    return [logs, *sorted(numbered, key=lambda path: -int(path.name))]


def begin_run(logs: Path) -> None:
    """Sets the last run's logs aside, however large they are, and removes the oldest runs."""
    if any(logs.iterdir()):
        number = max((int(run.name) for run in run_folders(logs)[1:]), default=0) + 1
        logs.with_name(EARLIER_LOGS).mkdir(mode=0o700, exist_ok=True)
        logs.rename(logs.with_name(EARLIER_LOGS) / str(number))
        logs.mkdir(mode=0o700, exist_ok=True)
    total_bytes = 0
    for age, run in enumerate(run_folders(logs)):
        total_bytes += sum(file.lstat().st_size for file in run.iterdir())
        if age > EARLIER_RUNS or (age > 1 and total_bytes > EARLIER_RUNS_BYTES):
            shutil.rmtree(run)
