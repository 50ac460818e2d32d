"""The machine that a measurement is taken from."""

import contextlib
import importlib.metadata
import os
import platform
import re
from pathlib import Path

import psutil

from cluster.bench.results import Host


def describe_host() -> Host:
    cpu = platform.processor() or platform.machine()
    with contextlib.suppress(OSError):
        if named := re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text()):
            cpu = named[1]
    return Host(
        cpu=cpu,
        cpus=os.cpu_count() or 1,
        memory_bytes=psutil.virtual_memory().total,
        system=f"{platform.system()} {platform.machine()}",
        python=platform.python_version(),
        kvbaton=importlib.metadata.version("kvbaton"),
    )
