"""Installs plug-ins for the length of a test."""

import tomllib

import pytest

from engine.backends import registry
from tests.support.clusters import ROOT


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Registers entry points as pip would."""

    def install(groups, folder=None):
        (metadata := tmp_path / "plug_in-1.dist-info").mkdir()
        (metadata / "METADATA").write_text("Name: plug_in\nVersion: 1")
        lines = []
        for group, entries in groups.items():
            lines += [f"[{group}]", *(f"{name} = {target}" for name, target in entries.items())]
        (metadata / "entry_points.txt").write_text("\n".join(lines))
        for path in filter(None, (tmp_path, folder)):
            monkeypatch.syspath_prepend(path)

    yield install
    registry._plug_in_info.cache_clear()


def install_example(install, name):
    folder = ROOT / "tests" / name
    install(
        tomllib.loads((folder / "pyproject.toml").read_text())["project"]["entry-points"], folder
    )
    return folder
