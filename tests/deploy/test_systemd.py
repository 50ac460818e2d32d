"""deploy/kvbaton.service against systemd's own checks, and the operator's page."""

import re
import subprocess

from router.config import RouterConfig
from tests.support import needs
from tests.support.clusters import COMMAND, ROOT

UNIT = (ROOT / "deploy/kvbaton.service").read_text()


def test_systemd_finds_no_fault_in_the_unit(tmp_path):
    needs.program("systemd-analyze")
    path = tmp_path / "kvbaton.service"
    path.write_text(UNIT.replace("/opt/kvbaton/.venv/bin/cluster", str(COMMAND)))
    result = subprocess.run(["systemd-analyze", "verify", path], capture_output=True, text=True)
    assert (result.returncode, "kvbaton.service" in result.stderr) == (0, False), result.stderr


def test_systemd_waits_for_the_default_drain():
    assert int(re.search(r"TimeoutStopSec=(\d+)", UNIT)[1]) > RouterConfig().drain_timeout_s + 10


def test_the_operators_page_explains_every_alert():
    alerts, page = (
        set(re.findall(r"Kvbaton[A-Z]\w+", (ROOT / path).read_text()))
        for path in ("deploy/monitoring/alerts.yml", "docs/operations.md")
    )
    assert alerts == page != set()
