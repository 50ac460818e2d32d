"""Checks kvbaton's GPU code on this host's GPU, and writes what it finds as JSON."""

import argparse
import contextlib
import importlib.util
import json
import os
import signal
import sys
from collections.abc import Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from engine.backends.triton.availability import INTERPRET_VARIABLE
from gpucheck.parts import MACHINE, PARTS, Part, stages
from gpucheck.processes import Job, Result, run_at_once

_MODULES = (
    "torch",
    "triton",
    "numpy",
    "zmq",
    "msgspec",
    "xxhash",
    "psutil",
    "safetensors",
    "huggingface_hub",
)


def jobs_of(stage: Sequence[Part], is_rehearsal: bool) -> list[Job]:
    patience = 2 if is_rehearsal else 1  # Triton's interpreter is slow on a busy CPU.
    jobs = []
    for part in stage:
        runs: dict[str, dict[str, Any]] = {part.name: {}}
        if part.dtypes:
            runs = {f"{part.name} {dtype}": {"dtype": dtype} for dtype in part.dtypes}
        elif (count := part.shards) > 1:
            runs = {
                f"{part.name} {index + 1}/{count}": {"shard": slice(index, None, count)}
                for index in range(count)
            }
        # In a rehearsal, a part's further runs would try nothing new.
        for name in list(runs)[: 1 if is_rehearsal else None]:
            jobs.append(Job(name, part.function, patience * part.limit_s, runs[name]))
    return jobs


def show(name: str, result: Result, is_rehearsal: bool) -> None:
    verdict = "SKIPPED" if "skipped" in result else "passed" if result["passed"] else "FAILED"
    detail = result.get("error") or result.get("skipped") or result.get("card") or ""
    print(f"{name:<18} {verdict} in {result['elapsed_s']:.0f} s  {detail}".rstrip())
    for case, failure in result.get("failures", {}).items():
        print(f"  {case}: {failure}")
    for target in () if is_rehearsal else result.get("targets", ()):
        outcome = "met" if target["met"] else "MISSED"
        print(f"  {target['figure']}: {target['measured']:.2f} ({target['target']}: {outcome})")
    sys.stdout.flush()


def parse_options() -> argparse.Namespace:
    listing = [
        f"  {part.name:<14}{part.limit_s:>4} s  {part.summary}"
        + (" (only when named)" if part.only_by_name else "")
        for part in PARTS
    ]
    parser = argparse.ArgumentParser(
        prog="make gpu-check",
        description=__doc__,
        epilog="\n".join(["parts, in the order in which they run, with time limits:", *listing]),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("parts", nargs="*", metavar="PART", help="run only these parts")
    parser.add_argument("--json", type=Path, default=Path("gpu-check.json"), metavar="FILE")
    parser.add_argument(
        "--rehearse", action="store_true", help="try the check itself, on a toy and with no GPU"
    )
    options, known = parser.parse_intermixed_args(), [part.name for part in PARTS]
    if unknown := [name for name in options.parts if name not in known]:
        parser.error(f"there is no part named {unknown[0]!r}. Use any of: {', '.join(known)}")
    if options.json.is_dir() or not os.access(options.json.parent, os.W_OK):
        parser.error(f"--json: cannot write {options.json}")
    return options


def main() -> None:
    options = parse_options()
    if missing := [name for name in _MODULES if not importlib.util.find_spec(name)]:
        packages = " ".join(missing).replace("zmq", "pyzmq")
        sys.exit(f"Nothing was checked. First run `{sys.executable} -m pip install {packages}`.")
    # Some images round float32 by default.
    os.environ.pop("TORCH_ALLOW_TF32_CUBLAS_OVERRIDE", None)
    os.environ[INTERPRET_VARIABLE] = str(int(options.rehearse))
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    schedule = [jobs_of(stage, options.rehearse) for stage in stages(options.parts)]
    results: dict[str, Result] = {}
    unfinished = [job.name for jobs in schedule for job in jobs]
    report: dict[str, Any] = {
        "version": 1,
        "started": datetime.now(UTC).isoformat(timespec="seconds"),
        "rehearsal": options.rehearse,
        "passed": False,
        "parts": results,
        "unfinished": unfinished,
    }
    for jobs in schedule:
        with contextlib.closing(run_at_once(jobs)) as finished:
            for name, result in finished:
                if "skipped" in result and options.parts:  # It was asked for, and checked nothing.
                    result["passed"] = False
                show(name, result, options.rehearse)
                if name == MACHINE.name and not result["passed"]:
                    sys.exit("Nothing was checked or written. ARGS=--rehearse runs without a GPU.")
                results[name] = result
                unfinished.remove(name)
                report["passed"] = not unfinished and all(r["passed"] for r in results.values())
                options.json.write_text(json.dumps(report, indent=2) + "\n")
    caveat = (
        " It is a rehearsal: no GPU ran, and its times mean nothing." if options.rehearse else ""
    )
    print(f"Wrote {options.json}.{caveat}")
    sys.exit(0 if report["passed"] else 1)


if __name__ == "__main__":
    try:
        main()
    except KeyboardInterrupt:
        sys.exit(130)
