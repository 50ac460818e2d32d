"""Things a machine may lack. A test that needs one is skipped, except in CI, where it fails."""

import os
import shutil
import socket

import pytest

from kvtransfer.transports import mooncake_setup


def _lacking(reason):
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def mooncake():
    if reason := mooncake_setup.missing_reason():
        _lacking(reason)


def program(name):
    if not shutil.which(name):
        _lacking(f"{name} is not installed")


def namespaces():
    program("ip")
    program("tc")
    if os.geteuid() != 0:
        _lacking("network namespaces need root")


def ipv6():
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError as error:
        _lacking(f"no IPv6 loopback: {error}")
