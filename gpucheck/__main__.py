"""Runs the check's parts within its time, prints what they found, and writes it as JSON."""

import argparse
import contextlib
import importlib.util
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from engine.backends.triton.availability import INTERPRET_VARIABLE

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
_LIMIT_S = 460
_KERNELS = [
    f"{kind} {dtype}"
    for kind in ("kernels", "quantized")
    for dtype in ("float32", "float16", "bfloat16")
]
_UNREHEARSED = [name for name in _KERNELS if name.endswith("16")]  # They would try nothing new.
# The parts of a stage run at once, and may take that many seconds: mostly Triton's compiling.
_STAGES = (
    (("machine",), 60),
    ((*_KERNELS, "families"), 240),
    (("graphs",), 120),
    (("handoff",), 120),
    (("speed",), 120),
)


def run_stage(names: Sequence[str], deadline: float) -> Iterator[tuple[str, dict[str, Any]]]:
    started = time.monotonic()
    with tempfile.TemporaryDirectory() as folder:
        processes = {
            name: subprocess.Popen(
                [sys.executable, "-m", "gpucheck.parts", name, Path(folder, name)],
                cwd=Path(__file__).parents[1],
                process_group=0,  # Its own workers then end with it.
            )
            for name in names
        }
        try:
            for name, process in processes.items():
                try:
                    status = process.wait(max(0, deadline - time.monotonic()))
                    result = json.loads(Path(folder, name).read_text())
                except subprocess.TimeoutExpired:
                    result = {"passed": False, "error": "it ran out of time"}
                except FileNotFoundError:
                    result = {"passed": False, "error": f"its process ended with status {status}"}
                yield name, result | {"elapsed_s": round(time.monotonic() - started, 1)}
        finally:
            for process in processes.values():
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                process.wait()


def show(name: str, result: dict[str, Any], is_rehearsal: bool) -> None:
    verdict = "passed" if result["passed"] else "FAILED"
    detail = result.get("error") or result.get("card") or ""
    print(f"{name:<18} {verdict} in {result['elapsed_s']:.0f} s  {detail}".rstrip())
    for case, failure in result.get("failures", {}).items():
        print(f"  {case}: {failure}")
    for target in () if is_rehearsal else result.get("targets", ()):
        outcome = "met" if target["met"] else "MISSED"
        print(f"  {target['figure']}: {target['measured']:.2f} ({target['target']}: {outcome})")
    sys.stdout.flush()


def main() -> None:
    parser = argparse.ArgumentParser(prog="make gpu-check", description=__doc__)
    parser.add_argument("--json", type=Path, default=Path("gpu-check.json"), metavar="FILE")
    parser.add_argument(
        "--rehearse", action="store_true", help="try the check itself, on a toy and with no GPU"
    )
    options = parser.parse_args()
    if options.json.is_dir() or not os.access(options.json.parent, os.W_OK):
        parser.error(f"--json: cannot write {options.json}")
    if missing := [name for name in _MODULES if not importlib.util.find_spec(name)]:
        packages = " ".join(missing).replace("zmq", "pyzmq")
        sys.exit(f"Nothing was checked. First run `{sys.executable} -m pip install {packages}`.")
    # Some images round float32 by default.
    os.environ.pop("TORCH_ALLOW_TF32_CUBLAS_OVERRIDE", None)
    os.environ[INTERPRET_VARIABLE] = str(int(options.rehearse))
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    parts: dict[str, dict[str, Any]] = {}
    report = {
        "version": 1,
        "started": datetime.now(UTC).isoformat(timespec="seconds"),
        "rehearsal": options.rehearse,
        "passed": False,
        "parts": parts,
    }
    patience = 2 if options.rehearse else 1  # Triton's interpreter is slow on a busy CPU.
    end = time.monotonic() + patience * _LIMIT_S
    for stage, (names, limit_s) in enumerate(_STAGES, 1):
        parts_now = [name for name in names if not (options.rehearse and name in _UNREHEARSED)]
        for name, result in run_stage(parts_now, min(end, time.monotonic() + patience * limit_s)):
            parts[name] = result
            show(name, result, options.rehearse)
        if not parts["machine"]["passed"]:
            sys.exit("Nothing was checked or written. ARGS=--rehearse runs without a GPU.")
        report["passed"] = stage == len(_STAGES) and all(part["passed"] for part in parts.values())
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
