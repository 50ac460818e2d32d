"""The release's commands, flags and offered Python names are still there, and take the same."""

import json
import pkgutil

import pytest
import torch
import typer

from cluster.cli.app import app
from engine.backends.interface import Backend
from engine.backends.reference import gumbel_noise
from tests.released import promises

SIGNATURES = json.loads((promises.RELEASE / "python-names.json").read_text())


def test_every_command_takes_the_same_arguments_with_the_same_defaults():
    lines = promises.command_lines(typer.main.get_command(app))
    assert promises.broken("commands.txt", lines) == []


@pytest.mark.parametrize("name", SIGNATURES)
def test_a_python_name_takes_the_same_parameters(name):
    released, current = SIGNATURES[name], promises.parameters(pkgutil.resolve_name(name))
    assert current[: len(released)] == released
    added = current[len(released) :]
    assert [parameter for parameter in added if "=" not in parameter and parameter != "*"] == []


def test_a_plug_in_has_no_new_method_to_implement():
    assert Backend.__abstractmethods__ <= set(promises.frozen("abstract-methods.txt"))


def test_the_sampling_noise_that_a_plug_in_must_match_is_the_same():
    noise = gumbel_noise(torch.tensor([1, -2], dtype=torch.int32), 4)
    assert noise.tolist() == pytest.approx([-0.5340986, 0.2949568, -0.8891584, 1.3728817])
