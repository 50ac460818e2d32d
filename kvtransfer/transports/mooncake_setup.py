"""What Mooncake needs from the machine and from the port plan, and starting its engine."""

import ctypes
import importlib.util
import os
from importlib import metadata
from pathlib import Path
from types import ModuleType
from typing import Any

from engine.config import TransportSettings
from engine.errors import ConfigError
from engine.protocol.address import Address

# Mooncake silently replaces a range that has an end in here by its default of 15000-17000.
IGNORED_PORTS = range(32768, 61000)
# An engine listens on two ports, and cannot take either again for about a minute after it ends.
PORTS_PER_START = 2
MIN_PORTS = 4 * PORTS_PER_START
RDMA_FOLDER = Path("/sys/class/infiniband")
VERBS_FOLDER, DEVICE_FILES = Path("/sys/class/infiniband_verbs"), Path("/dev/infiniband")
GPU_DIRECT_FIX = (
    "For RDMA to a GPU, run `modprobe nvidia-peermem`, or set WITH_NVIDIA_PEERMEM=0 to use DMA-BUF."
    " Or write `protocol: tcp`"
)
_CUDA_EXTRAS = "the extra for torch's CUDA (`mooncake-cuda13` for 13, `mooncake` for 12)"


def import_mooncake(name: str) -> ModuleType:
    """Mooncake's CUDA builds do not look for the CUDA runtime where pip installs it for torch."""
    try:
        return importlib.import_module(name)
    except ImportError as error:
        nvidia = importlib.util.find_spec("nvidia")
        for folder in (nvidia and nvidia.submodule_search_locations) or ():
            for runtime in Path(folder).glob("*/lib/libcudart.so.*"):
                if runtime.name in str(error):
                    ctypes.CDLL(str(runtime))
                    return importlib.import_module(name)
        raise


def missing_reason() -> str | None:
    """Says why Mooncake cannot be loaded and how to fix that, or returns None."""
    try:
        import_mooncake("mooncake.engine")
    except ImportError as error:
        if any(name in str(error) for name in ("libibverbs", "libmlx5", "libcurl", "libnuma")):
            fix = "On Debian or Ubuntu, run: apt-get install ibverbs-providers libcurl4 libnuma1"
        elif "libcudart" in str(error):
            fix = f"Replace it with {_CUDA_EXTRAS}. For TCP, the `mooncake-cpu` extra will do"
        elif "libcuda" in str(error):
            fix = "Without an NVIDIA driver, replace it with kvbaton's `mooncake-cpu` extra"
        else:
            fix = f"On Linux, install the `mooncake-cpu` extra, or with a GPU {_CUDA_EXTRAS}"
        return f"Mooncake does not load ({error}). {fix}"
    return None


def gpu_missing_reason() -> str | None:
    """Says why Mooncake cannot register a GPU's memory and how to fix that, or returns None."""
    if any(metadata.distributions(name="mooncake-transfer-engine-non-cuda")):
        return (
            "this Mooncake is built without CUDA, and cannot reach a GPU over RDMA. Uninstall"
            f" mooncake-transfer-engine-non-cuda, and install {_CUDA_EXTRAS}"
        )
    return None


def rdma_devices() -> list[str]:
    return sorted(path.name for path in RDMA_FOLDER.glob("*"))


def is_active(device: str) -> bool:
    states = (RDMA_FOLDER / device).glob("ports/*/state")
    return any(state.read_text().split()[-1:] == ["ACTIVE"] for state in states)


def _can_open(device: str) -> bool:
    """A container sees its host's devices in /sys, even if it was given none of their files."""
    names = VERBS_FOLDER.glob("*/ibdev")
    files = (DEVICE_FILES / n.parent.name for n in names if n.read_text().strip() == device)
    return any(os.access(file, os.R_OK | os.W_OK) for file in files)


def rdma_problem(named: str) -> str | None:
    """Says why Mooncake could use none of the named RDMA devices, or of all if none is named."""
    if not (devices := rdma_devices()):
        return "this machine has no RDMA device. Load the adapter's driver"
    wanted = [name for name in named.split(",") if name] or devices
    if unknown := [name for name in wanted if name not in devices]:
        return f"there is no {unknown[0]!r}. In kv_transfer.device, use: {', '.join(devices)}"
    if not (active := list(filter(is_active, wanted))):
        fix = "Check the cable, and the subnet manager or the interface"
        return f"no port of {', '.join(wanted)} is active. {fix}"
    if not any(map(_can_open, active)):
        fix = f"Load ib_uverbs, and give a container {DEVICE_FILES}"
        return f"{', '.join(active)} has no file in {DEVICE_FILES} that this user can open. {fix}"
    return None


def setup_problem(protocol: str, device: str, on_gpu: bool) -> str | None:
    """Says why this host cannot run Mooncake with these keys of `kv_transfer`, or returns None."""
    if reason := missing_reason():
        return f"kv_transfer.transport: {reason}. Or write `transport: zmq`"
    if protocol != "rdma":
        return None
    if reason := rdma_problem(device) or (gpu_missing_reason() if on_gpu else None):
        return f"kv_transfer.protocol: {reason}. Or write `protocol: tcp`"
    return None


def start_engine(host: str, settings: TransportSettings) -> tuple[Any, Address]:
    """Returns the engine and its handshake address.

    Mooncake reads its settings from the environment, once: a process gets one port range.
    """
    # The plan has checked this too, but a worker may start long after it was made.
    if settings.protocol == "rdma" and (reason := rdma_problem(settings.device)):
        raise ConfigError(f"kv_transfer.protocol: {reason}. Or write `protocol: tcp`")
    os.environ["MC_MIN_RPC_PORT"] = str(settings.first_port)
    os.environ["MC_MAX_RPC_PORT"] = str(settings.last_port)
    os.environ.setdefault("MC_TCP_ENABLE_CONNECTION_POOL", "1")
    # Mooncake only tests whether these are set. `protocol` alone does not choose its transport:
    # with no adapter that it can use, it would fall back to TCP and report success.
    for name, wanted in (
        ("MC_FORCE_TCP", settings.protocol == "tcp"),
        ("MC_FORCE_HCA", settings.protocol == "rdma"),
        ("MC_USE_IPV6", ":" in host),
    ):
        os.environ.pop(name, None)
        if wanted:
            os.environ[name] = "1"
    if reason := missing_reason():
        raise ConfigError(f"kv_transfer.transport: {reason}")
    engine = importlib.import_module("mooncake.engine").TransferEngine()
    ports = f"{settings.first_port}-{settings.last_port}"
    name = str(Address(host, settings.first_port))
    if engine.initialize(name, "P2PHANDSHAKE", settings.protocol, settings.device):
        raise ConfigError(
            f"kv_transfer: Mooncake did not start over {settings.protocol} on ports {ports}."
            " Its reason is in this worker's log"
        )
    port = engine.get_rpc_port()
    if not settings.first_port <= port <= settings.last_port:
        raise ConfigError(f"kv_port: Mooncake took port {port}, outside {ports}. Move the range")
    return engine, Address(host, port)
