"""The `cluster` command, run inside the test's process to save the time of its imports."""

import sys

import pytest

from cluster.cli import app


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    """Returns a function that runs the command, and returns its exit status and its output."""
    monkeypatch.setenv("KVBATON_HOME", str(tmp_path))
    monkeypatch.setattr(app, "keep_torch_from_transformers", lambda: None)

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["cluster", *arguments])
        with pytest.raises(SystemExit) as ended:
            app.main()
        return ended.value.code, "".join(capsys.readouterr())

    return run
