"""Logs: their rotation, the earlier runs, and what `cluster logs` finds in them."""

import os
import subprocess
import sys

import pytest

from cluster.cli import logs as logs_command
from cluster.host import log_files
from cluster.host.log_files import Position, append, read_after
from cluster.ray_runtime.ray_logs import prune_ray_logs
from cluster.supervisor import run_logs
from cluster.supervisor.state import StateFolder
from tests.support.clusters import ROOT, eventually

A, B, C = "0123456789abcdef" * 2, "01234567" + "f" * 24, "c" * 32
WRITER = """
import os, pathlib, sys
from cluster.host import log_files

log_files.MAX_FILE_BYTES, log_files._CHECK_S = 100, 0.01
log_files.redirect_output(pathlib.Path(sys.argv[1]))
for line in sys.stdin.buffer:
    os.write(1, line)
"""
FAILING_ROUTER = """
import asyncio, logging
from cluster.host.process_setup import start_logging

async def parse(text):
    try:
        int(text)
    except ValueError as error:
        raise ExceptionGroup(text, [KeyError(text), OSError(28, text)]) from error

async def serve():
    asyncio.create_task(parse("private".upper()))
    await asyncio.sleep(0)

start_logging(handles_text=True)
asyncio.run(serve())
"""


@pytest.fixture
def logs(tmp_path):
    (path := tmp_path / "c/logs").mkdir(parents=True)
    return path


@pytest.fixture
def small_files(monkeypatch):
    monkeypatch.setattr(log_files, "MAX_FILE_BYTES", 10)


def line(ms, request_id, text):
    return f"2026-01-02 03:04:05,{ms:03} INFO some.logger: request {request_id} {text}\n"


def test_a_process_rotates_its_native_output_and_reopens_a_log_that_was_moved(logs):
    path = logs / "router.log"
    with subprocess.Popen(
        [sys.executable, "-c", WRITER, path], stdin=subprocess.PIPE, bufsize=0, cwd=ROOT
    ) as writer:

        def write_until_in(name, text):
            def has_arrived():
                writer.stdin.write(text)
                return (logs / name).exists() and text in (logs / name).read_bytes()

            eventually(has_arrived)

        write_until_in("router.log.3", b"x" * 100 + b"\n")
        write_until_in("router.log.3", b"y" * 100 + b"\n")
        assert len(list(logs.iterdir())) <= 4
        eventually(lambda: path.exists() and not path.stat().st_size)
        path.rename(logs / "moved")
        write_until_in("router.log", b"z\n")


def test_a_reader_gets_each_line_once_across_rotations(logs, small_files):
    path, position, read = logs / "router.log", Position(), b""
    lines = [b"line %d\n" % number for number in range(100)]
    for number, written in enumerate(lines):
        append(path, written[:3])
        if number % 3 == 0:
            while (step := read_after(path, position))[0]:
                read, position = read + step[0], step[1]
        with path.open("ab") as file:
            file.write(written[3:])
    assert read == b"".join(lines[:-1])
    assert len(list(logs.iterdir())) == 4


def test_the_last_lines_span_rotated_and_renamed_files(command, logs, small_files):
    for number in range(6):
        append(logs / "decode-0.1.log", b"line %d\n" % number)
    (logs / "decode-0.1.log").rename(logs / "decode-0.1.log-20260102")
    os.utime(logs / "decode-0.1.log-20260102", (4e9, 4e9))
    (logs / "decode-0.1.log.9.gz").write_bytes(b"\x1f\x8b")
    shown = "".join(f"decode-0.1 | line {number}\n" for number in (1, 2, 3, 4, 5))
    assert command("logs", "--worker", "decode-0.1", "-n", "5") == (0, shown)


def test_a_workers_short_name_shows_its_generations_in_order(command, logs):
    names = ["decode-1", "decode-1-g9", "decode-1-g10-dp0"]
    for name in (*names, "decode-10-g9"):
        append(logs / f"{name}.log", b"line\n")
    assert command("logs", "--worker", "decode-1")[1].split()[::3] == names
    assert command("logs", "--worker", "decode-1-g10")[1].split()[::3] == names[2:]


def test_follow_goes_on_through_a_rename_a_truncation_and_a_new_log(command, logs, monkeypatch):
    def rename():
        append(path, b"2\n")
        path.rename(logs / "router.log.1")
        append(logs / "router.log.1", b"3\n")

    path = logs / "router.log"
    path.write_text("1\n")
    steps = [
        rename,
        lambda: append(path, b"4 and more\n"),
        lambda: path.write_text("5\n"),
        lambda: append(logs / "decode-1.log", b"6\n"),
    ]
    monkeypatch.setattr(StateFolder, "running", lambda folder: steps[1:] or None)
    monkeypatch.setattr(logs_command.time, "sleep", lambda _: steps.pop(0)())
    _, shown = command("logs", "--follow")
    assert [each.split()[2] for each in shown.splitlines()] == list("123456")


def test_a_request_is_found_by_each_of_its_names_in_every_run(command, logs):
    access = '127.0.0.1:5123 "POST /v1/completions" 200 15 B 0.4 s caller_id='
    (logs / "router.log.1").write_text(line(0, A, "arrived, with 4 prompt tokens caller_id=a.c"))
    (logs / "router.log").write_text(line(9, A, "ended: stop") + line(9, A, f"{access}a.c"))
    (logs / "decode-0.log").write_text(line(9, A, "has its KV"))
    run_logs.begin_run(logs)
    (logs / "router.log").write_text(
        line(20, B, f"{access}a.c") + line(30, C, f"{access}{'e' * 32}")
    )

    def found(wanted, *options):
        _, shown = command("logs", "--request", wanted, *options)
        return [each.split()[1] for each in shown.splitlines() if each.startswith("request")]

    assert found(f"chatcmpl-{A}") == found(A[:9].upper()) == found("a.c", "--run", "1") == [A]
    assert found("a.c") == found(A[:8]) == [A, B]
    assert found("e" * 32) == [C]
    assert found("a.") == found("abc") == found(A[:7]) == []
    stages = command("logs", "--request", A)[1].splitlines()[1:]
    assert [each.split()[3] for each in stages] == ["arrived,", "has", "ended:", "127.0.0.1:5123"]
    assert command("logs", "--request", "a b")[0] == 2


def test_a_request_is_followed_through_its_router_and_the_dispatcher(command, logs):
    (logs / "router-0.log").write_text(line(0, B, "arrived"))
    (logs / "router-1.log").write_text(line(0, A, "arrived caller_id=x") + line(0, A, "ended"))
    (logs / "dispatcher.log").write_text(line(0, A, "sent to decode-0"))
    (logs / "decode-0.log").write_text(line(0, A, "has its KV"))
    stages = command("logs", "--request", "x")[1].splitlines()[1:]
    sources = [each.split()[2] for each in stages]
    assert sources == ["router-1", "dispatcher", "decode-0", "router-1"]
    for worker, names in (("router", {"router-0", "router-1"}), ("router-1", {"router-1"})):
        shown = command("logs", "--worker", worker)[1]
        assert {each.split()[0] for each in shown.splitlines()} == names


def test_earlier_runs_are_kept_within_their_bounds(command, logs, monkeypatch):
    def run_once(text):
        (logs / "router.log").write_text(text)
        run_logs.begin_run(logs)

    for number in range(22):
        run_once(f"run {number}")
    assert command("logs", "--run", "1") == (0, "router     | run 21\n")
    assert command("logs", "--run", "20") == (0, "router     | run 2\n")
    assert command("logs", "--run", "21")[0] == 2
    monkeypatch.setattr(run_logs, "EARLIER_RUNS_BYTES", 10)
    run_once("more than the bound")
    assert len(run_logs.run_folders(logs)) == 2
    assert "more than the bound" in command("logs", "--run", "1")[1]


def test_the_routers_tracebacks_show_frames_but_no_text():
    logged = subprocess.run(
        [sys.executable, "-c", FAILING_ROUTER], capture_output=True, text=True, cwd=ROOT
    ).stderr
    assert "PRIVATE" not in logged
    for part in ("in parse", "ValueError", "KeyError", "OSError: No space left on device"):
        assert part in logged


def test_rays_files_of_ended_processes_do_not_pile_up(tmp_path):
    (folder := tmp_path / "r/session_latest/logs").mkdir(parents=True)
    kept = {"raylet.out", f"python-core-worker-ab12_{os.getpid()}.log"}
    for name in (*kept, *(f"worker-ab12-01000000-{2**22 + n}.err" for n in range(1, 70))):
        (folder / name).touch()
    prune_ray_logs(str(tmp_path))
    left = {path.name for path in folder.iterdir()}
    assert (kept <= left, len(left)) == (True, 52)
